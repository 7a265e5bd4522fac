//! Times the exchange scheduler, for `tests/bench/redistribution`.
//!
//! Reads lines of `FROM TO LENGTH`, and prints `METHOD STEPS COST MILLISECONDS` for each method. The
//! time is the median of three, and includes making the matrix.

use std::{error::Error, io, time::Instant};

use muster_schedule::exchange::{Matrix, Message, Method};

fn main() -> Result<(), Box<dyn Error>> {
    let mut messages = Vec::new();
    for line in io::read_to_string(io::stdin())?.lines() {
        let [from, to, length] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!("expected FROM TO LENGTH, not {line:?}").into());
        };
        messages.push(Message { from: from.parse()?, to: to.parse()?, length: length.parse()? });
    }
    for (name, method) in [("split", Method::Split { quantum: 1 }), ("whole", Method::Whole)] {
        let mut runs = [(); 3].map(|()| {
            let start = Instant::now();
            let steps = Matrix::new(messages.iter().copied()).steps(method);
            (start.elapsed(), steps.len(), steps.cost())
        });
        runs.sort_unstable();
        let (time, steps, cost) = runs[1];
        println!("{name} {steps} {cost} {:.3}", time.as_secs_f64() * 1e3);
    }
    Ok(())
}
