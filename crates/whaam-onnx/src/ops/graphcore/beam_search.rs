//! CtcBeamSearchDecoder: the prefix beam search of Hannun et al. (2014), without a language model.
//!
//! A CTC model gives each frame a log-probability for each class, one of which is the blank. A path of
//! classes spells a labelling once its repeats are merged and its blanks removed: `a a - a b` spells
//! `a a b`. The search looks for the labellings whose paths are likeliest in sum. Its steps depend on
//! the data, so it runs as plain code on the host.

use std::collections::BTreeMap;
use std::sync::Arc;

use whaam_ir::{DType, Dim, HostOp, Op, Result, Tensor, TensorType, Val, ensure};

use crate::import::node::Node;
use crate::ops::index::sequence_lengths;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "CtcBeamSearchDecoder" 1 None Plain => decoder(n)?;
}

/// The logarithm of a probability of zero.
const IMPOSSIBLE: f64 = f64::NEG_INFINITY;

/// Takes log-probabilities `[time, batch, classes]` and each example's number of frames. For the best
/// labellings of each example, it gives their log-probabilities, their lengths and their labels.
fn decoder<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (log_probabilities, [time, batch, classes]) = n.shaped(0)?;
    let blank = n.int("blank", 0)?;
    let beam_width = n.count("beam_width", Some(100))? as usize;
    let top_paths = n.count("top_paths", Some(1))? as usize;
    let class_count = n.fixed(classes, "the number of classes")?;
    let fits = (0..class_count as i64).contains(&blank)
        && top_paths <= beam_width
        && log_probabilities.dtype().is_float();
    ensure!(
        fits,
        Model,
        "expected floats, a blank among their {classes} classes, and no more paths than the beam's width"
    );

    let search = BeamSearch { blank: blank as usize, beam_width, top_paths };
    let paths = Dim::from(top_paths);
    let op = HostOp {
        name: "CtcBeamSearchDecoder".into(),
        outputs: vec![
            TensorType::new(log_probabilities.dtype(), [batch, paths]),
            TensorType::new(DType::U32, [batch, paths]),
            TensorType::new(DType::U32, [batch, paths, time]),
        ],
        run: Arc::new(move |inputs: &[Tensor]| search.decode_batch(&inputs[0], &inputs[1])),
        direct: None,
        collective: None,
        gradient: None,
    };
    let inputs = [log_probabilities.detach(), sequence_lengths(n, 1, time)?.reshape(&[batch])];
    Ok(n.b.ops::<3>(Op::Host(op), &inputs).into())
}

struct BeamSearch {
    blank: usize,
    /// How many prefixes are kept from one frame to the next.
    beam_width: usize,
    /// How many labellings are given for each example.
    top_paths: usize,
}

/// A labelling of the frames so far.
#[derive(Clone)]
struct Prefix {
    labels: Vec<usize>,
    score: Score,
}

/// The log-probability of the paths that spell a prefix, in two parts. They must be kept apart because
/// the last label, seen again, is a new label after a blank and a repeat otherwise.
#[derive(Clone, Copy)]
struct Score {
    ending_in_blank: f64,
    ending_in_label: f64,
}

impl Score {
    const IMPOSSIBLE: Self = Self { ending_in_blank: IMPOSSIBLE, ending_in_label: IMPOSSIBLE };

    fn total(self) -> f64 {
        log_add(self.ending_in_blank, self.ending_in_label)
    }
}

/// The prefixes after one more frame. The map is ordered, so that ties always break the same way.
#[derive(Default)]
struct Candidates(BTreeMap<Vec<usize>, Score>);

impl Candidates {
    fn add_ending_in_blank(&mut self, labels: Vec<usize>, log_probability: f64) {
        let score = self.0.entry(labels).or_insert(Score::IMPOSSIBLE);
        score.ending_in_blank = log_add(score.ending_in_blank, log_probability);
    }

    fn add_ending_in_label(&mut self, labels: Vec<usize>, log_probability: f64) {
        let score = self.0.entry(labels).or_insert(Score::IMPOSSIBLE);
        score.ending_in_label = log_add(score.ending_in_label, log_probability);
    }
}

impl BeamSearch {
    /// The op's three results.
    fn decode_batch(&self, log_probabilities: &Tensor, lengths: &Tensor) -> Result<Vec<Tensor>> {
        let &[time, batch, classes] = log_probabilities.shape() else {
            unreachable!("the rank was checked")
        };
        let values = log_probabilities.floats();
        // A short example may have fewer labellings than are asked for.
        let missing = Prefix { labels: Vec::new(), score: Score::IMPOSSIBLE };
        let mut labels = Tensor::zeros(DType::U32, &[batch, self.top_paths, time])?;

        let mut best = Vec::new();
        for (example, length) in lengths.integers().into_iter().enumerate() {
            let mut beam = vec![Prefix {
                labels: Vec::new(),
                score: Score { ending_in_blank: 0.0, ending_in_label: IMPOSSIBLE },
            }];
            for frame in values.chunks(classes).skip(example).step_by(batch).take(length as usize) {
                beam = self.advance(&beam, frame);
            }
            beam.resize(self.top_paths, missing.clone());
            best.extend(beam);
        }

        let rows = labels.bytes_mut()?.chunks_mut(size_of::<u32>() * time.max(1));
        for (row, prefix) in rows.zip(&best) {
            for (element, &label) in row.chunks_mut(size_of::<u32>()).zip(&prefix.labels) {
                element.copy_from_slice(&(label as u32).to_ne_bytes());
            }
        }
        let shape = [batch, self.top_paths];
        let scores = best.iter().map(|prefix| prefix.score.total());
        let label_counts = best.iter().map(|prefix| prefix.labels.len() as i128);
        Ok(vec![
            Tensor::from_floats(log_probabilities.dtype(), &shape, scores)?,
            Tensor::from_integers(DType::U32, &shape, label_counts)?,
            labels,
        ])
    }

    /// The beam after one more frame, best first.
    fn advance(&self, beam: &[Prefix], frame: &[f64]) -> Vec<Prefix> {
        let mut candidates = Candidates::default();
        for Prefix { labels, score } in beam {
            for (class, &log_probability) in frame.iter().enumerate() {
                if class == self.blank {
                    candidates.add_ending_in_blank(labels.clone(), score.total() + log_probability);
                    continue;
                }
                let longer = [&labels[..], &[class]].concat();
                if labels.last() == Some(&class) {
                    let repeated = score.ending_in_label + log_probability;
                    candidates.add_ending_in_label(labels.clone(), repeated);
                    candidates.add_ending_in_label(longer, score.ending_in_blank + log_probability);
                } else {
                    candidates.add_ending_in_label(longer, score.total() + log_probability);
                }
            }
        }

        let mut next: Vec<_> =
            candidates.0.into_iter().map(|(labels, score)| Prefix { labels, score }).collect();
        next.sort_by(|a, b| b.score.total().total_cmp(&a.score.total()));
        next.truncate(self.beam_width);
        next
    }
}

/// `log(exp(a) + exp(b))`, without overflow.
fn log_add(a: f64, b: f64) -> f64 {
    if a == IMPOSSIBLE { b } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}
