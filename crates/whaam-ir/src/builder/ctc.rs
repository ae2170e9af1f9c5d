//! Connectionist temporal classification, by the forward recursion of Graves et al. (2006).

use crate::{Dim, Result, Val};

/// Stands for the logarithm of 0, whose gradient would be NaN.
const IMPOSSIBLE: f64 = -1e30;

fn log_sum_exp<'b>(terms: &[Val<'b>]) -> Val<'b> {
    let largest = terms.iter().fold(terms[0], |largest, &term| largest.max(term)).detach();
    let first = (terms[0] - largest).exp();
    terms[1..].iter().fold(first, |sum, &term| sum + (term - largest).exp()).log() + largest
}

/// Moves each row `by` places to the right.
fn shifted(rows: Val<'_>, by: i64, fill: f64) -> Val<'_> {
    rows.pad(1, [by.into(), Dim::ZERO], fill).narrow(1, 0, rows.dim(1))
}

impl Val<'_> {
    /// For log-probabilities `[batch, time, classes]`, a column with each example's log-likelihood, and
    /// one that says whether its frames can hold its labels. `labels` are `[batch, longest]` and padded
    /// with the blank, and `counts` and `frames` are columns of their lengths.
    pub fn ctc_likelihoods(
        self,
        labels: Self,
        [counts, frames]: [Self; 2],
        blank: usize,
    ) -> Result<[Self; 2]> {
        let (b, batch, time, blank) = (self.builder, self.dim(0), self.dim(1), blank as f64);
        // The states are the labels with a blank before each, and one at the end.
        let pairs = labels.unsqueeze(2).pad(2, [Dim::ONE, Dim::ZERO], blank);
        let states = pairs.flatten(1).pad(1, [Dim::ZERO, Dim::ONE], blank);
        let may_skip = !states.equal(shifted(states, 2, blank));
        let everywhere = states.unsqueeze(1).broadcast(&[batch, time, states.dim(1)]);
        let emissions = self.take_along(2, everywhere).move_axis(1, 0);

        let is_first = b.positions(&states.shape(), 1).equal(0.0).broadcast(&states.shape());
        let start = is_first.select(b.scalar(self.dtype(), 0.0), IMPOSSIBLE);
        let end =
            b.repeat(time, &[start], &[emissions, may_skip, frames], |frame, carried, outer| {
                let paths = carried[0];
                let skips = outer[1].select(shifted(paths, 2, IMPOSSIBLE), IMPOSSIBLE);
                let arrivals = log_sum_exp(&[paths, shifted(paths, 1, IMPOSSIBLE), skips]);
                Ok(vec![frame.less(outer[2]).select(arrivals + outer[0].gather(0, frame), paths)])
            })?[0];

        let last = counts * 2.0;
        let endings = [end, shifted(end, 1, IMPOSSIBLE)].map(|paths| paths.take_along(1, last));
        let likelihood = log_sum_exp(&endings);
        Ok([likelihood, !likelihood.less(IMPOSSIBLE / 2.0)])
    }
}
