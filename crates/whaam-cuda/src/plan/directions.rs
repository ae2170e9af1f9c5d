//! Runs the two directions of a recurrent layer side by side, as part of the pass `merge-launches`.
//!
//! Each direction is a *chain* of time steps with one launch each. If a later chain has the same code
//! and does not depend on an earlier one, its steps become further jobs of that one's launches. What
//! it needs from in between, such as the matmul of its inputs, then runs before both.

use std::collections::{BTreeSet, VecDeque};

use super::{Launch, Step, Work};

/// The other direction follows within a few dozen steps, so the search for it may end early.
const MOST_STEPS_BETWEEN: usize = 128;

/// `steps` in an order with the same effect, in which independent chains share their launches.
pub(super) fn pair_directions(steps: Vec<Step>) -> Vec<Step> {
    let mut rest = VecDeque::from(steps);
    let mut ordered = Vec::new();
    while let Some(step) = rest.pop_front() {
        if time_step(&step).is_none() {
            ordered.push(step);
            continue;
        }
        rest.push_front(step);
        let mut chain: Vec<Step> = rest.drain(..chain_len(&rest, 0)).collect();
        if let Some(twin) = find_twin(&chain, &rest) {
            let between: Vec<Step> = rest.drain(..twin.is_needed.len()).collect();
            for (step, other) in chain.iter_mut().zip(rest.drain(..twin.len)) {
                add_job(step, other);
            }
            let mut needed = Vec::new();
            for (step, is_needed) in between.into_iter().zip(twin.is_needed).rev() {
                if is_needed { needed.push(step) } else { rest.push_front(step) }
            }
            ordered.extend(needed.into_iter().rev());
        }
        ordered.append(&mut chain);
    }
    ordered
}

fn time_step(step: &Step) -> Option<&Launch> {
    match &step.kernel {
        Work::Launch(launch) if launch.time.is_some() && !launch.overflows => Some(launch),
        _ => None,
    }
}

/// The number of steps of the chain that begins at `start`.
fn chain_len(steps: &VecDeque<Step>, start: usize) -> usize {
    let continues = |step: &&Step| time_step(step).is_some_and(|launch| launch.time != Some(0));
    1 + steps.range(start + 1..).take_while(continues).count()
}

/// A chain that can run beside an earlier one.
struct Twin {
    len: usize,
    /// For each step between the two chains, whether it must run before this one.
    is_needed: Vec<bool>,
}

/// The next chain among the `later` steps, if it can run beside `chain`.
fn find_twin(chain: &[Step], later: &VecDeque<Step>) -> Option<Twin> {
    let start = later.iter().take(MOST_STEPS_BETWEEN).position(|step| time_step(step).is_some())?;
    let len = chain_len(later, start);
    let twin = later.range(start..start + len);
    let have_one_code = |(first, second)| match (time_step(first), time_step(second)) {
        (Some(first), Some(second)) => first.has_code_of(second),
        _ => false,
    };
    if len != chain.len() || !chain.iter().zip(twin.clone()).all(have_one_code) {
        return None;
    }

    let mut moved = Footprint::of(twin);
    let mut is_needed = vec![false; start];
    for (position, step) in later.range(..start).enumerate().rev() {
        if !step.kernel.is_recordable() || matches!(step.kernel, Work::Deliver(_)) {
            return None;
        }
        if moved.conflicts_with(&Footprint::of([step])) {
            is_needed[position] = true;
            moved.add(step);
        }
    }
    // A write to state must not overtake a check that could stop it.
    let can_move = !moved.writes_state && !moved.conflicts_with(&Footprint::of(chain));
    can_move.then_some(Twin { len, is_needed })
}

fn add_job(step: &mut Step, other: Step) {
    step.info.absorb(other.info);
    step.info.name += " (2 jobs)";
    if let Work::Launch(launch) = &mut step.kernel
        && let Work::Launch(job) = other.kernel
    {
        launch.add_job(job);
    }
}

/// The buffers that some steps touch.
#[derive(Default)]
struct Footprint {
    touched: BTreeSet<usize>,
    written: BTreeSet<usize>,
    writes_state: bool,
}

impl Footprint {
    fn of<'s>(steps: impl IntoIterator<Item = &'s Step>) -> Self {
        let mut footprint = Self::default();
        for step in steps {
            footprint.add(step);
        }
        footprint
    }

    fn add(&mut self, step: &Step) {
        for access in step.kernel.accesses() {
            self.touched.insert(access.start.buffer);
            if access.writes {
                self.written.insert(access.start.buffer);
            }
        }
        self.writes_state |=
            matches!(&step.kernel, Work::Launch(launch) if launch.skips_after_failure);
    }

    /// Whether the order of the two may matter.
    fn conflicts_with(&self, other: &Self) -> bool {
        !self.written.is_disjoint(&other.touched) || !self.touched.is_disjoint(&other.written)
    }
}
