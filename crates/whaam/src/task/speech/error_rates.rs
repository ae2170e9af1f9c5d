//! Word and character error rates, as jiwer computes them.

use crate::Scores;
use crate::task::writing::metrics::TextMetrics;

#[derive(Default)]
pub(super) struct ErrorRates {
    words: Edits,
    characters: Edits,
}

/// The insertions, deletions and substitutions that turn the found texts into the expected ones.
#[derive(Default)]
struct Edits {
    count: usize,
    expected_len: usize,
}

impl Edits {
    /// Returns the rate of this pair alone.
    fn add<T: PartialEq>(
        &mut self,
        expected: impl Iterator<Item = T>,
        found: impl Iterator<Item = T>,
    ) -> f64 {
        let expected: Vec<_> = expected.collect();
        let count = strsim::generic_levenshtein(&expected, &Vec::from_iter(found));
        self.count += count;
        self.expected_len += expected.len();
        Self { count, expected_len: expected.len() }.rate()
    }

    fn rate(&self) -> f64 {
        self.count as f64 / self.expected_len.max(1) as f64
    }
}

impl TextMetrics for ErrorRates {
    fn add(&mut self, expected: &str, found: &str) -> f64 {
        self.words.add(expected.split_whitespace(), found.split_whitespace());
        self.characters.add(expected.chars(), found.chars())
    }

    fn added_to(&self, scores: Scores) -> Scores {
        scores.with("wer", self.words.rate()).with("cer", self.characters.rate())
    }
}
