//! A training loop that goes on when it loses a host, takes in replacements and hands them the model.
//!
//!     MUSTER_JOB=fit MUSTER_RENDEZVOUS=host1 MUSTER_RANK=0 MUSTER_SIZE=3 elastic     (and so on, for each rank)
//!     MUSTER_JOB=fit MUSTER_RENDEZVOUS=host1 MUSTER_NEWCOMER=1 elastic               (at any time, on any host)

use muster::{ErrorKind, Group, Reduction, Result};

/// How long it trains.
pub const STEPS: usize = 300;
/// What the weights should become.
pub const TRUTH: [f64; 4] = [3.0, -1.0, 0.5, 2.0];

#[derive(Clone, Copy, Default)]
struct Model {
    step: usize,
    weights: [f64; 4],
}

/// One step of a least-squares fit, in which each rank has a sample of its own.
fn descend(group: &Group, model: Model) -> Result<Model> {
    let sample = (model.step * group.size() + group.rank()) as f64;
    let inputs = [1.0, 1.7, 2.3, 2.9].map(|frequency| (frequency * sample).sin());
    let miss: f64 = (0..4).map(|i| (model.weights[i] - TRUTH[i]) * inputs[i]).sum();
    let mut gradient = inputs.map(|input| miss * input);
    group.allreduce(&mut gradient, Reduction::Avg)?;
    Ok(Model { step: model.step + 1, weights: std::array::from_fn(|i| model.weights[i] - 0.3 * gradient[i]) })
}

/// Rank 0 is the oldest member, so it has the model.
fn hand_over(group: &Group, mut model: Model) -> Result<Model> {
    let mut step = [model.step as u64];
    group.broadcast(&mut step, 0)?;
    group.broadcast(&mut model.weights, 0)?;
    Ok(Model { step: step[0] as usize, ..model })
}

/// Turns the loss of a rank into `None`.
fn unless_lost<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::RankFailed => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Returns the weights. `report` is told of each step that has been taken.
pub fn train(mut group: Group, mut report: impl FnMut(usize, &Group)) -> Result<[f64; 4]> {
    let (mut model, mut all_have_it) = (Model::default(), false);
    while !all_have_it || model.step < STEPS {
        let next = unless_lost(if all_have_it { descend(&group, model) } else { hand_over(&group, model) })?;
        // One survivor may have finished a call that another saw fail, so all keep its result or none does.
        let is_kept = group.agree(next.is_some())?;
        if let Some(next) = next.filter(|_| is_kept) {
            (model, all_have_it) = (next, true);
            report(model.step, &group);
            if let Some(grown) = unless_lost(group.grow(0))? {
                all_have_it = grown.size() == group.size();
                group = grown;
                continue;
            }
        }
        group = group.shrink()?;
    }
    Ok(model.weights)
}

fn main() -> Result<()> {
    let mut size = 0;
    let weights = train(muster::init()?, |step, group| {
        if std::mem::replace(&mut size, group.size()) != size && group.rank() == 0 {
            println!("step {step}: {size} ranks");
        }
        // Stands for the work of a real step.
        std::thread::sleep(std::time::Duration::from_millis(2));
    })?;
    println!("weights {weights:.3?}");
    Ok(())
}
