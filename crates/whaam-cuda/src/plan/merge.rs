//! The pass `merge-launches`. A launch costs as much time as a few megabytes of traffic, and a step
//! has hundreds of small kernels, such as one update for each weight. So a small kernel waits until
//! something needs its results or overwrites its operands. All that wait and have the same code then
//! run as the *jobs* of one launch.

use std::collections::BTreeSet;

use whaam_compile::bind::Storage;
use whaam_ir::Phase;

use super::{Access, Launch, Step, Work};

/// A kernel that moves more gains little from a shared launch, and its operands may still be in cache.
const MOST_BYTES_OF_A_SMALL_KERNEL: usize = 8 << 20;
/// Waiting kernels keep their operands alive. All run once these temporaries exceed this size.
const MOST_HELD_BYTES: usize = 64 << 20;
/// Each new step is compared with all that wait, so their number is bounded.
const MOST_WAITING: usize = 512;

struct Waiting {
    step: Step,
    accesses: Vec<Access>,
    /// The size of the temporaries that it touches.
    held_bytes: usize,
    /// Its position among all steps.
    position: usize,
    /// The positions of the steps that waited before it, and must run before it.
    follows: Vec<usize>,
}

impl Waiting {
    fn launch(&self) -> &Launch {
        let Work::Launch(launch) = &self.step.kernel else { unreachable!("only launches wait") };
        launch
    }
}

#[derive(Default)]
struct Merger {
    ordered: Vec<Step>,
    /// In their original order.
    waiting: Vec<Waiting>,
    /// For each position, whether its step is in `waiting`.
    is_waiting: Vec<bool>,
}

/// `steps` in an order with the same effect, and with fewer launches. `kept_copies` are the buffers
/// that look like temporaries, but are not.
pub(super) fn merge_launches(
    steps: Vec<Step>,
    buffers: &[Storage],
    kept_copies: &BTreeSet<usize>,
) -> Vec<Step> {
    let mut merger = Merger { is_waiting: vec![false; steps.len()], ..Merger::default() };
    for (position, step) in steps.into_iter().enumerate() {
        let accesses = step.kernel.accesses();
        let follows = merger.conflicts_with(&accesses);
        if !may_wait(&step) {
            // What comes after the delivery is only the updates that were scheduled there.
            if matches!(step.kernel, Work::Deliver(_)) {
                merger.run_all();
            } else {
                merger.run(follows);
            }
            merger.ordered.push(step);
            continue;
        }

        let is_temporary = |access: &&Access| {
            let buffer = access.start.buffer;
            matches!(buffers[buffer], Storage::Arena { .. }) && !kept_copies.contains(&buffer)
        };
        let held_bytes = accesses.iter().filter(is_temporary).map(|access| access.bytes).sum();
        merger.is_waiting[position] = true;
        merger.waiting.push(Waiting { step, accesses, held_bytes, position, follows });
        let all_held_bytes: usize = merger.waiting.iter().map(|waiting| waiting.held_bytes).sum();
        if all_held_bytes > MOST_HELD_BYTES || merger.waiting.len() >= MOST_WAITING {
            merger.run_all();
        }
    }
    merger.run_all();
    merger.ordered
}

fn may_wait(step: &Step) -> bool {
    let is_small = step.info.bytes <= MOST_BYTES_OF_A_SMALL_KERNEL;
    matches!(&step.kernel, Work::Launch(launch) if launch.may_be_shared && !launch.overflows)
        && (is_small || step.info.phase == Phase::Update)
}

impl Merger {
    /// The positions of the waiting steps that must run before one with these accesses.
    fn conflicts_with(&self, accesses: &[Access]) -> Vec<usize> {
        let mut positions = Vec::new();
        for waiting in &self.waiting {
            let conflicts =
                |access: &Access| accesses.iter().any(|other| access.conflicts_with(other));
            if waiting.accesses.iter().any(conflicts) {
                positions.push(waiting.position);
            }
        }
        positions
    }

    fn run_all(&mut self) {
        self.run(self.waiting.iter().map(|waiting| waiting.position).collect());
    }

    /// Runs the waiting steps at `positions`, after those that they follow.
    fn run(&mut self, mut positions: Vec<usize>) {
        for waiting in self.waiting.iter().rev() {
            if positions.contains(&waiting.position) {
                positions.extend(&waiting.follows);
                positions.sort();
                positions.dedup();
            }
        }
        for position in positions {
            if self.is_waiting[position] {
                self.run_with_its_like(position);
            }
        }
    }

    /// Launches the step at `position`, together with all that have its code and can run now.
    fn run_with_its_like(&mut self, position: usize) {
        let index = self.waiting.partition_point(|waiting| waiting.position < position);
        let first = self.waiting.remove(index);
        let can_join = |other: &mut Waiting| {
            other.follows.iter().all(|&earlier| !self.is_waiting[earlier])
                && other.launch().has_code_of(first.launch())
        };
        let others: Vec<Waiting> = self.waiting.extract_if(.., can_join).collect();

        self.is_waiting[position] = false;
        let mut merged = first.step;
        let job_count = others.len() + 1;
        for other in others {
            self.is_waiting[other.position] = false;
            merged.info.absorb(other.step.info);
            if let Work::Launch(launch) = &mut merged.kernel
                && let Work::Launch(job) = other.step.kernel
            {
                launch.add_job(job);
            }
        }
        if job_count > 1 {
            merged.info.name += &format!(" ({job_count} jobs)");
        }
        self.ordered.push(merged);
    }
}
