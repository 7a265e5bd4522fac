//! Where the values of a compressed operation change their form.

use super::schedule::{Schedule, Step, Value};

impl Schedule {
    /// Adds the steps that compress what is sent and expand what is written, as combines of one input. Returns, for
    /// each step, whether what it yields or sends is compressed.
    ///
    /// A node uses a value that it sends as its receivers do, so all get the same bits. What it forwards stays
    /// as it came, so a hop adds no error.
    pub fn compress(&mut self) -> Vec<bool> {
        let (mut sent, mut written) = (vec![false; self.steps.len()], vec![false; self.steps.len()]);
        for step in &self.steps {
            match step {
                Step::Send { value, .. } => sent[value.0 as usize] = true,
                Step::Write { value, .. } => written[value.0 as usize] = true,
                _ => {}
            }
        }
        let (mut steps, mut compressed) = (Vec::new(), Vec::new());
        let mut push = |step, is_compressed| {
            steps.push(step);
            compressed.push(is_compressed);
            Value(steps.len() as u32 - 1)
        };
        let convert = |value| Step::Combine { inputs: vec![value], terms: None };
        // What stands for each old value in sends and combines, and in writes.
        let (mut used, mut expanded) = (Vec::new(), Vec::new());
        for (index, mut step) in self.steps.drain(..).enumerate() {
            match &mut step {
                Step::Read { .. } | Step::Recv { .. } => {}
                Step::Combine { inputs, .. } => inputs.iter_mut().for_each(|input| *input = used[input.0 as usize]),
                Step::Send { value, .. } => *value = used[value.0 as usize],
                Step::Write { value, .. } => *value = expanded[value.0 as usize],
            }
            let is_message = matches!(step, Step::Recv { .. } | Step::Send { .. });
            let mut value = push(step, is_message);
            if sent[index] && !is_message {
                value = push(convert(value), true);
            }
            used.push(value);
            if written[index] && (sent[index] || is_message) {
                value = push(convert(value), false);
            }
            expanded.push(value);
        }
        self.steps = steps;
        compressed
    }
}
