//! How close written texts are to the expected ones, as counts that add up over a data set.

use std::collections::HashMap;

use crate::Scores;

/// chrF compares runs of up to this many characters.
const LONGEST_GRAM: usize = 6;
/// In chrF, recall counts this many times as much as precision.
const BETA: f64 = 2.0;

/// The metrics of one task.
pub(crate) trait TextMetrics {
    /// Counts one example, and returns how wrong it is, with 0 for right.
    fn add(&mut self, expected: &str, found: &str) -> f64;

    /// `scores` with the metrics of all examples so far.
    fn added_to(&self, scores: Scores) -> Scores;
}

/// The share of texts that are equal, and chrF (Popović, 2015) from 0 to 100, as sacreBLEU computes it.
#[derive(Default)]
pub(crate) struct Overlap {
    texts: usize,
    equal_texts: usize,
    /// For each length of a run, from 1 on.
    grams: [GramCounts; LONGEST_GRAM],
}

#[derive(Clone, Copy, Default)]
struct GramCounts {
    expected: usize,
    found: usize,
    shared: usize,
}

impl GramCounts {
    fn between(expected: &[char], found: &[char], len: usize) -> Self {
        let mut counts = Self::default();
        let mut unmatched: HashMap<_, usize> = HashMap::new();
        for gram in expected.windows(len) {
            counts.expected += 1;
            *unmatched.entry(gram).or_default() += 1;
        }
        // What is found counts only at the lengths that the expected text has.
        if counts.expected == 0 {
            return counts;
        }
        for gram in found.windows(len) {
            counts.found += 1;
            if let Some(left @ 1..) = unmatched.get_mut(gram) {
                *left -= 1;
                counts.shared += 1;
            }
        }
        counts
    }
}

fn chrf(grams: &[GramCounts]) -> f64 {
    let mut precision = 0.0;
    let mut recall = 0.0;
    let mut lengths = 0.0;
    for counts in grams.iter().filter(|counts| counts.expected > 0 && counts.found > 0) {
        precision += counts.shared as f64 / counts.found as f64;
        recall += counts.shared as f64 / counts.expected as f64;
        lengths += 1.0;
    }
    if precision + recall == 0.0 {
        return 0.0;
    }
    let weight = BETA * BETA;
    100.0 * (1.0 + weight) * precision * recall / (weight * precision + recall) / lengths
}

impl TextMetrics for Overlap {
    fn add(&mut self, expected: &str, found: &str) -> f64 {
        let is_equal = expected == found;
        self.texts += 1;
        self.equal_texts += usize::from(is_equal);

        let without_spaces =
            |text: &str| Vec::from_iter(text.split_whitespace().flat_map(str::chars));
        let expected = without_spaces(expected);
        let found = without_spaces(found);
        let mut grams = Vec::new();
        for (len, total) in (1..).zip(&mut self.grams) {
            let counts = GramCounts::between(&expected, &found, len);
            total.expected += counts.expected;
            total.found += counts.found;
            total.shared += counts.shared;
            grams.push(counts);
        }
        if is_equal { 0.0 } else { 101.0 - chrf(&grams) }
    }

    fn added_to(&self, scores: Scores) -> Scores {
        let exact_match = self.equal_texts as f64 / self.texts.max(1) as f64;
        scores.with("exact_match", exact_match).with("chrf", chrf(&self.grams))
    }
}
