//! The likelihood of connectionist temporal classification (CTC), by the forward recursion of
//! Graves et al. (2006). It is made of core ops, so autodiff gives its gradient.
//!
//! A model emits a class or a blank for each frame. Merging repeats and dropping blanks turns that
//! path into a text: `a a - b` and `- a b b` both spell `ab`. The likelihood of a text is the sum over
//! all paths that spell it. The recursion walks through the text's *states*, `- a - b -`, and keeps
//! for each the log-probability of all paths that have reached it.

use crate::{Dim, Result, Val};

/// Stands for the logarithm of 0, whose gradient would be NaN.
const IMPOSSIBLE: f64 = -1e30;

impl Val<'_> {
    /// For log-probabilities `[batch, time, classes]`, a column with each example's log-likelihood, and
    /// one that says whether its frames can hold its labels at all.
    ///
    /// `labels` are `[batch, longest]` and padded with the blank. `label_counts` and `frame_counts`
    /// are columns of each example's real lengths.
    pub fn ctc_likelihoods(
        self,
        labels: Self,
        [label_counts, frame_counts]: [Self; 2],
        blank: usize,
    ) -> Result<[Self; 2]> {
        let builder = self.builder;
        let batch = self.dim(0);
        let time = self.dim(1);
        let blank = blank as f64;

        // The states are the labels with a blank before each, and one at the end.
        let pairs = labels.unsqueeze(2).pad(2, [Dim::ONE, Dim::ZERO], blank);
        let states = pairs.flatten(1).pad(1, [Dim::ZERO, Dim::ONE], blank);
        // A path may skip the blank between two labels only if they differ.
        let may_skip = !states.equal(shift_right(states, 2, blank));

        // Each frame's log-probability of each state's class, as `[time, batch, states]`.
        let states_per_frame = states.unsqueeze(1).broadcast(&[batch, time, states.dim(1)]);
        let emissions = self.take_along(2, states_per_frame).move_axis(1, 0);

        let shape = states.shape();
        let is_first_state = builder.positions(&shape, 1).equal(0.0).broadcast(&shape);
        let start = is_first_state.select(builder.scalar(self.dtype(), 0.0), IMPOSSIBLE);
        let captures = [emissions, may_skip, frame_counts];
        let end = builder.repeat(time, &[start], &captures, |frame, carried, captures| {
            Ok(vec![advance(frame, carried[0], [captures[0], captures[1], captures[2]])])
        })?[0];

        // A path ends in the final blank, or in the last label just before it.
        let final_blank = label_counts * 2.0;
        let endings =
            [end, shift_right(end, 1, IMPOSSIBLE)].map(|paths| paths.take_along(1, final_blank));
        let likelihood = log_sum_exp(&endings);
        let is_possible = !likelihood.less(IMPOSSIBLE / 2.0);
        Ok([likelihood, is_possible])
    }
}

/// One step of the recursion: each path stays in its state, moves on by one, or skips a blank.
fn advance<'r>(
    frame: Val<'r>,
    paths: Val<'r>,
    [emissions, may_skip, frame_counts]: [Val<'r>; 3],
) -> Val<'r> {
    let skips = may_skip.select(shift_right(paths, 2, IMPOSSIBLE), IMPOSSIBLE);
    let arrivals = log_sum_exp(&[paths, shift_right(paths, 1, IMPOSSIBLE), skips]);
    // An example whose frames have run out keeps what it has.
    let is_running = frame.less(frame_counts);
    is_running.select(arrivals + emissions.gather(0, frame), paths)
}

/// `log(exp(a) + exp(b) + ...)` for each element, without overflow.
fn log_sum_exp<'b>(terms: &[Val<'b>]) -> Val<'b> {
    let mut largest = terms[0];
    for &term in terms {
        largest = largest.max(term);
    }
    let largest = largest.detach();

    let mut sum = (terms[0] - largest).exp();
    for &term in &terms[1..] {
        sum = sum + (term - largest).exp();
    }
    sum.log() + largest
}

/// Moves each row's elements this many `places` to the right, and lets `fill` in from the left.
fn shift_right(rows: Val<'_>, places: i64, fill: f64) -> Val<'_> {
    rows.pad(1, [places.into(), Dim::ZERO], fill).narrow(1, 0, rows.dim(1))
}
