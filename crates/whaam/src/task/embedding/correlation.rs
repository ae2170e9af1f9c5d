//! Judges scored pairs by Spearman's correlation between their cosines and their scores.

use crate::task::embedding::loss::SCORES;
use crate::task::judge::{Evaluation, Judge, JudgedBatch};
use crate::{Result, Scores};

#[derive(Default)]
pub(super) struct Correlation {
    cosines: Vec<f64>,
    scores: Vec<f64>,
}

impl Judge for Correlation {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        self.cosines.extend(batch.judged[0].floats());
        self.scores.extend(batch.tensor(SCORES)?.floats());
        Ok(())
    }

    fn finish(self: Box<Self>, loss: f64) -> Result<Evaluation> {
        let spearman = pearson(&ranks(&self.cosines), &ranks(&self.scores));
        Ok(Evaluation::new(Scores::of_loss(loss).with("spearman", spearman)))
    }
}

/// The rank of each value, from 0. Equal values share the mean of their ranks.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&left, &right| values[left].total_cmp(&values[right]));

    let mut ranks = vec![0.0; values.len()];
    let mut first_rank = 0;
    for tied in order.chunk_by(|&left, &right| values[left] == values[right]) {
        for &position in tied {
            ranks[position] = first_rank as f64 + (tied.len() - 1) as f64 / 2.0;
        }
        first_rank += tied.len();
    }
    ranks
}

/// Pearson's correlation of two lists of ranks. It is 0 if either is all ties.
fn pearson(left: &[f64], right: &[f64]) -> f64 {
    let mean = (left.len() as f64 - 1.0) / 2.0;
    let covariance = |xs: &[f64], ys: &[f64]| -> f64 {
        xs.iter().zip(ys).map(|(x, y)| (x - mean) * (y - mean)).sum()
    };
    let spread = (covariance(left, left) * covariance(right, right)).sqrt();
    if spread > 0.0 { covariance(left, right) / spread } else { 0.0 }
}
