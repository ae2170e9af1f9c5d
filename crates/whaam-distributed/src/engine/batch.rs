//! Cuts a batch into shares, and combines the shares' metrics into those of the batch.
//!
//! A model does not say which of its inputs hold examples. The rule here is that the batch size is
//! the length of the first input whose first axis the model leaves open. Every input that is open
//! there and has that length is split; all others go whole into each share.

use whaam_ir::{Port, Result, Tensor, TensorView, ensure};
use whaam_train::mean;

use super::needs::{FINGERPRINTS, has_open_rows};
use crate::share::{LossScaling, Share};

/// The inputs of one call, for all ranks together.
pub(crate) struct Batch<'a> {
    inputs: Vec<Input<'a>>,
    /// The number of examples, or 1 if the batch cannot be split.
    pub size: usize,
}

struct Input<'a> {
    name: &'a str,
    value: TensorView<'a>,
    /// Whether it has a row for each example.
    is_split: bool,
}

/// The length of the first axis that `feed` gives to `port`, if the model leaves that open.
fn open_rows(port: &Port, feed: &[(&str, TensorView<'_>)]) -> Option<usize> {
    if !has_open_rows(port) {
        return None;
    }
    let (_, value) = feed.iter().find(|(name, _)| *name == port.name)?;
    value.shape().first().copied()
}

impl<'a> Batch<'a> {
    /// `ports` are the inputs of the whole training step.
    pub fn new(ports: &[Port], feed: &[(&'a str, TensorView<'a>)]) -> Result<Self> {
        let size = ports.iter().find_map(|port| open_rows(port, feed)).unwrap_or(1).max(1);

        let mut inputs = Vec::new();
        for (name, value) in feed {
            if *name == FINGERPRINTS {
                ensure!(
                    value.shape() == [size],
                    Internal,
                    "a partial batch would be cut elsewhere"
                );
                continue;
            }
            let has_examples =
                |port: &Port| port.name == *name && open_rows(port, feed) == Some(size);
            let is_split = size > 1 && ports.iter().any(has_examples);
            ensure!(
                value.dtype().is_plain() || !is_split,
                Unsupported,
                "input '{name}' is not numbers, so ranks cannot share it"
            );
            inputs.push(Input { name, value: value.clone(), is_split });
        }
        Ok(Self { inputs, size })
    }

    /// The batch as a single share.
    pub fn whole(&self) -> Share {
        Share::whole(self.size)
    }

    /// The batch in `count` nearly equal shares.
    pub fn shares(&self, count: usize) -> Vec<Share> {
        (0..count).map(|index| Share::new(self.size, index, count)).collect()
    }

    /// The inputs of a call on `share`.
    pub fn feed(&self, share: &Share) -> Result<Vec<(&'a str, TensorView<'a>)>> {
        let rows = share.fed_rows();
        let mut feed = Vec::new();
        for Input { name, value, is_split } in &self.inputs {
            if !is_split {
                feed.push((*name, value.clone()));
                continue;
            }
            let row_bytes = value.bytes().len() / self.size;
            let bytes = &value.bytes()[rows.start * row_bytes..rows.end * row_bytes];
            let shape = [&[rows.len()], &value.shape()[1..]].concat();
            feed.push((*name, TensorView::from_bytes(value.dtype(), &shape, bytes)?));
        }
        Ok(feed)
    }
}

/// The first two results of a step or an evaluation: the mean loss, and its count.
pub(crate) fn loss_metrics(sum: f64, count: f64) -> Result<Vec<Tensor>> {
    Ok(vec![Tensor::new(&[mean(sum, count)], &[])?, Tensor::new(&[count], &[])?])
}

/// What [`Evaluate`](whaam_train::EntryPoint::Evaluate) would give for a whole batch, from the
/// `metrics` that it gave for each of its `shares`.
pub(crate) fn merge_metrics(
    metrics: &[Vec<Tensor>],
    shares: &[Share],
    scaling: LossScaling,
) -> Result<Vec<Tensor>> {
    let mut total_sum = 0.0;
    let mut total_count = 0.0;
    // What follows the loss and the count, such as a classifier's predicted classes.
    let mut judged = vec![Vec::new(); metrics[0].len() - 2];

    for (metrics, share) in metrics.iter().zip(shares) {
        if share.rows.is_empty() {
            continue;
        }
        let mean_loss = metrics[0].floats()[0];
        let count = metrics[1].floats()[0];
        total_sum += mean_loss * count * scaling.sum_factor(share);
        total_count += count * scaling.count_factor(share);
        for (parts, part) in judged.iter_mut().zip(&metrics[2..]) {
            parts.push(part);
        }
    }

    let mut merged = loss_metrics(total_sum, total_count)?;
    for parts in judged {
        merged.push(concatenated(&parts)?);
    }
    Ok(merged)
}

/// `parts` one after the other along their first axis, or as one list if their rows differ in shape.
fn concatenated(parts: &[&Tensor]) -> Result<Tensor> {
    let first = parts[0];
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend_from_slice(part.bytes());
    }
    let mut shape = vec![parts.iter().map(|part| part.count()).sum()];
    if let Some(row_shape) = first.shape().get(1..)
        && parts.iter().all(|part| part.shape().get(1..) == Some(row_shape))
    {
        let row_count = parts.iter().map(|part| part.shape()[0]).sum();
        shape = [&[row_count], row_shape].concat();
    }
    Tensor::from_bytes(first.dtype(), &shape, &bytes)
}
