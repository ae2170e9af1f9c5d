//! TfIdfVectorizer, which counts the n-grams of a vocabulary in each row of tokens.
//!
//! The vocabulary is the node's *pool*: all its 1-grams, then all its 2-grams laid end to end, and so
//! on. An n-gram may skip a fixed number of tokens between its items. With one skip, `a b c` also
//! holds the 2-gram `a c`. The counting runs on the host, and the weighting is a formula.

use std::collections::BTreeMap;

use whaam_ir::{DType, Dim, HostOp, Result, Tensor, TensorType, Val, bail, ensure};

use super::text::{Key, keys};
use crate::import::attributes::List;
use crate::import::node::{Node, required};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "TfIdfVectorizer" 9 None Plain => tf_idf(n)?;
}

/// Longer n-grams in the pool are never counted.
const MAX_NGRAM_LENGTH: i64 = 64;

/// The number that each n-gram has in the pool, for those of the lengths that the node counts.
fn read_vocabulary(n: &Node<'_, '_>, pool: &Tensor) -> Result<BTreeMap<Vec<Key>, usize>> {
    let pool = keys(pool);
    // Despite its name, this attribute says where the n-grams of each length start.
    let mut bounds = n.required_ints("ngram_counts")?;
    bounds.push(pool.len() as i64);
    let counted_lengths = n.required_int("min_gram_length")?..=n.required_int("max_gram_length")?;

    let mut vocabulary = BTreeMap::new();
    let mut number = 0;
    for (bounds, length) in bounds.windows(2).zip(1..=MAX_NGRAM_LENGTH) {
        let Some(section) = pool.get(bounds[0] as usize..bounds[1] as usize) else {
            bail!(Model, "ngram_counts do not fit the pool");
        };
        for ngram in section.chunks_exact(length as usize) {
            if counted_lengths.contains(&length) {
                vocabulary.insert(ngram.to_vec(), number);
            }
            number += 1;
        }
    }
    Ok(vocabulary)
}

struct NgramCounter {
    vocabulary: BTreeMap<Vec<Key>, usize>,
    /// The number of counts for a row, which is above every number in the vocabulary.
    pool_size: usize,
    /// The length of the longest n-gram in the vocabulary.
    longest: usize,
    max_skips: usize,
}

impl NgramCounter {
    /// Turns `[rows, tokens]` into `[rows, pool_size]`.
    fn count(&self, rows: &Tensor) -> Result<Tensor> {
        let shape = [rows.shape()[0], self.pool_size];
        // Going through a tensor makes a size that is too large an error.
        let mut counts = Tensor::zeros(DType::F32, &shape)?.floats();
        let tokens = keys(rows);
        let token_rows = tokens.chunks(rows.shape()[1].max(1));
        for (tokens, counts) in token_rows.zip(counts.chunks_mut(self.pool_size.max(1))) {
            self.count_row(tokens, counts);
        }
        Tensor::from_floats(DType::F32, &shape, counts)
    }

    fn count_row(&self, tokens: &[Key], counts: &mut [f64]) {
        for start in 0..tokens.len() {
            for step in 1..=tokens.len().min(self.max_skips + 1) {
                let items: Vec<_> =
                    tokens[start..].iter().step_by(step).take(self.longest).cloned().collect();
                // A single item skips nothing, so it counts only once.
                let shortest = if step == 1 { 1 } else { 2 };
                for length in shortest..=items.len() {
                    if let Some(&number) = self.vocabulary.get(&items[..length]) {
                        counts[number] += 1.0;
                    }
                }
            }
        }
    }
}

fn tf_idf<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 1)?;
    let pool =
        required(n.vector(&[List::Ints("pool_int64s"), List::Strings("pool_strings")])?, "pool")?;
    let vocabulary = read_vocabulary(n, &pool)?;
    // The column of the output for each n-gram of the pool.
    let columns = n.required_ints("ngram_indexes")?;
    let max_skips = n.required_int("max_skip_count")?;
    let pool_size = columns.len();
    let fits = vocabulary.values().all(|&number| number < pool_size)
        && columns.iter().all(|&column| column >= 0)
        && max_skips >= 0;
    ensure!(fits, Model, "ngram_indexes do not fit the pool");

    let longest = vocabulary.keys().map(Vec::len).max().unwrap_or(0);
    let counter = NgramCounter { vocabulary, pool_size, longest, max_skips: max_skips as usize };
    let rows = x.cast(pool.dtype()).flatten(x.last_axis());
    let counts_type = TensorType::new(DType::F32, [rows.dim(0), pool_size.into()]);
    let counting =
        HostOp::new("TfIdfVectorizer", counts_type, move |inputs| counter.count(&inputs[0]));
    let counts = counting.apply(n.b, &[rows]);

    let weights = match n.vector(&[List::Floats("weights")])? {
        Some(weights) => n.b.constant(weights),
        None => n.b.scalar(DType::F32, 1.0),
    };
    let values = match n.choice("mode", &["TF", "IDF", "TFIDF"])? {
        "TF" => counts,
        "IDF" => counts.min(1.0) * weights,
        _ => counts * weights,
    };

    let width = Dim::from(columns.iter().copied().max().unwrap_or(-1)) + 1;
    let zeros = n.b.filled(DType::F32, &[rows.dim(0), width], 0.0);
    let y = zeros.scatter_add(1, n.b.constant(Tensor::new(&columns, &[pool_size])?), values);
    Ok(y.reshape(&x.shape_with(x.last_axis(), width)))
}
