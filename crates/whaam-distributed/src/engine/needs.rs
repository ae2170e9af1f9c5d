//! Tells which rows of a batch a rank's program reads, so that the rank need not decode the others.
//!
//! Such a *partial* batch keeps the shape of the whole, with anything in the rows that are not needed.
//! Ranks cannot compare those by their contents, so each has one more input, the [`FINGERPRINTS`].

use std::collections::HashMap;
use std::ops::Range;

use whaam_ir::{Port, Program};

use crate::Job;
use crate::share::Share;

/// The name of the input that has a hash for each example of a partial batch.
pub const FINGERPRINTS: &str = "the examples' fingerprints";

/// What one rank needs of each input, to take a step or to evaluate. By default that is all of it.
#[derive(Clone, Default)]
pub struct BatchNeeds(HashMap<String, Need>);

#[derive(Clone, Copy)]
enum Need {
    Share { rank: usize, ranks: usize },
    OnlyShape,
}

impl BatchNeeds {
    /// For data parallelism, which cuts those of the `divisible_inputs` whose first axis is open.
    pub(super) fn of_share(divisible_inputs: &[Port], job: Job) -> Self {
        let mut needs = HashMap::new();
        for port in divisible_inputs.iter().filter(|port| has_open_rows(port)) {
            needs.insert(port.name.clone(), Need::Share { rank: job.rank(), ranks: job.size() });
        }
        Self(needs)
    }

    /// For a stage of a pipeline, which sees every example, but may never read some inputs.
    pub(super) fn of_stage(stage: &Program) -> Self {
        let use_counts = stage.graph.use_counts();
        let mut needs = HashMap::new();
        for port in &stage.feeds {
            if has_open_rows(port) && use_counts[port.value.index()] == 0 {
                needs.insert(port.name.clone(), Need::OnlyShape);
            }
        }
        Self(needs)
    }

    /// Notes that other inputs are made from `input`, row by row. So its shape alone is never enough.
    pub fn add_source(&mut self, input: &str) {
        if matches!(self.0.get(input), Some(Need::OnlyShape)) {
            self.0.remove(input);
        }
    }

    /// The positions at which `input` must hold its true values, in a batch of this size.
    pub fn rows(&self, input: &str, batch_size: usize) -> Range<usize> {
        match self.0.get(input) {
            Some(&Need::Share { rank, ranks }) => Share::new(batch_size, rank, ranks).fed_rows(),
            Some(Need::OnlyShape) => 0..0,
            None => 0..batch_size,
        }
    }
}

/// Whether the model leaves the first axis of `port` open.
pub fn has_open_rows(port: &Port) -> bool {
    port.ty.shape.first().is_some_and(|rows| rows.size().is_none())
}
