//! Chooses a token from its logits.

use fastrand::Rng;

use crate::Decoding;

pub(super) struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    rng: Rng,
}

struct Candidate {
    token: u32,
    /// Its probability, times a factor that all share.
    weight: f64,
}

impl Sampler {
    pub fn new(decoding: &Decoding, rng: Rng) -> Self {
        Self {
            temperature: decoding.temperature,
            top_k: decoding.top_k.unwrap_or(usize::MAX),
            top_p: decoding.top_p.unwrap_or(1.0),
            rng,
        }
    }

    /// It is `None` if the logits are no distribution, because one is NaN or the largest is infinite.
    /// As in Transformers, the temperature comes first, then top-k, then top-p.
    pub fn choose(&mut self, logits: &[f32]) -> Option<u32> {
        let mut likeliest = 0;
        let mut largest = f32::NEG_INFINITY;
        for (token, &logit) in (0..).zip(logits) {
            if logit.is_nan() {
                return None;
            }
            if logit > largest {
                likeliest = token;
                largest = logit;
            }
        }
        if !largest.is_finite() {
            return None;
        }
        if self.temperature == 0.0 {
            return Some(likeliest);
        }

        let mut candidates = Vec::with_capacity(logits.len());
        for (token, &logit) in (0..).zip(logits) {
            let weight = (f64::from(logit - largest) / self.temperature).exp();
            candidates.push(Candidate { token, weight });
        }
        if self.top_k < candidates.len() {
            candidates.select_nth_unstable_by(self.top_k, likeliest_first);
            candidates.truncate(self.top_k);
            candidates.sort_unstable_by(likeliest_first);
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut candidates, self.top_p);
        }
        let drawn = self.rng.f64() * total_weight(&candidates);
        Some(
            position_beyond(&candidates, drawn)
                .map_or(likeliest, |position| candidates[position].token),
        )
    }
}

fn likeliest_first(left: &Candidate, right: &Candidate) -> std::cmp::Ordering {
    right.weight.total_cmp(&left.weight).then(left.token.cmp(&right.token))
}

fn total_weight(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| candidate.weight).sum()
}

/// The first candidate with which the sum of the weights passes `limit`.
fn position_beyond(candidates: &[Candidate], limit: f64) -> Option<usize> {
    let mut sum = 0.0;
    candidates.iter().position(|candidate| {
        sum += candidate.weight;
        sum > limit
    })
}

/// Keeps the fewest candidates that together have `share` of the probability.
fn keep_nucleus(candidates: &mut Vec<Candidate>, share: f64) {
    let total = total_weight(candidates);
    // All below this together weigh less than what is dropped, which spares sorting most of them.
    let negligible = (1.0 - share) * total / candidates.len() as f64;
    candidates.retain(|candidate| candidate.weight >= negligible);
    candidates.sort_unstable_by(likeliest_first);
    if let Some(last) = position_beyond(candidates, (share * total).next_down()) {
        candidates.truncate(last + 1);
    }
}
