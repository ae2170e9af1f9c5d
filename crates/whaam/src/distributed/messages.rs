//! Tensors between ranks, and shares of a batch.

use std::collections::HashMap;

use whaam_data::safetensors;
use whaam_distributed::{Job, Pending};
use whaam_ir::{Port, Tensor, TensorView, Transfer, ensure, error};
use whaam_train::distributed::Share;

use crate::Result;
use crate::tensor::InnerFeed;

pub(super) fn encode(tensors: &[Tensor]) -> Result<Vec<u8>> {
    let types: Vec<_> =
        tensors.iter().enumerate().map(|(at, own)| (format!("{at:08}"), own.ty())).collect();
    let mut bytes = Vec::new();
    safetensors::write(&mut bytes, HashMap::new(), &types, |at| Ok(tensors[at].clone()))
        .map_err(|why| error!(Unsupported, "cannot send it to another rank: {why}"))?;
    Ok(bytes)
}

pub(super) fn decode(bytes: &[u8]) -> Result<Vec<Tensor>> {
    Ok(safetensors::read(bytes, bytes.len() as u64)?.tensors.into_values().collect())
}

pub(super) fn send(job: Job, to: usize, tensors: &[Tensor]) -> Result<Pending> {
    Ok(job.tell(Transfer::Send(to), encode(tensors)?))
}

/// What rank `from` sends, or nothing if there is no such rank.
pub(super) fn receive(job: Job, from: Option<usize>) -> Result<Vec<Tensor>> {
    from.map_or(Ok(Vec::new()), |from| decode(&job.hear(Transfer::Receive(from))))
}

/// The tensors of rank `root`, on every rank.
pub(super) fn broadcast(job: Job, root: usize, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    if job.rank() != root {
        return decode(&job.hear(Transfer::Broadcast(root)));
    }
    job.tell(Transfer::Broadcast(root), encode(&tensors)?)();
    Ok(tensors)
}

/// A whole batch, whose examples lie along the first axis of the inputs that leave that open.
pub(super) struct Batch<'a> {
    /// Each input, and whether it has a row for each example.
    inputs: Vec<(&'a str, TensorView<'a>, bool)>,
    /// The number of examples, or 1 if the batch cannot be split.
    pub count: usize,
}

impl<'a> Batch<'a> {
    pub fn new(ports: &[Port], feed: &InnerFeed<'a>) -> Result<Self> {
        let rows = |port: &Port| {
            let value = &feed.iter().find(|input| input.0 == port.name)?.1;
            port.ty
                .shape
                .first()
                .filter(|dim| dim.size().is_none())
                .and(value.shape().first().copied())
        };
        let count = ports.iter().find_map(rows).unwrap_or(1).max(1);
        let input = |(name, value): &(&'a str, TensorView<'a>)| {
            let is_split = count > 1
                && ports.iter().any(|port| port.name == *name && rows(port) == Some(count));
            let is_plain = value.dtype().is_plain();
            ensure!(
                is_plain || !is_split,
                Unsupported,
                "input '{name}' is not numbers, so ranks cannot share it"
            );
            Ok((*name, value.clone(), is_split))
        };
        Ok(Self { inputs: feed.iter().map(input).collect::<Result<_>>()?, count })
    }

    pub fn feed(&self, share: &Share) -> Result<Vec<(&'a str, TensorView<'a>)>> {
        let rows = if share.rows.is_empty() { 0..1 } else { share.rows.clone() };
        let part = |value: &TensorView<'a>| {
            let (size, shape) =
                (value.bytes().len() / self.count, [&[rows.len()], &value.shape()[1..]].concat());
            TensorView::from_bytes(
                value.dtype(),
                &shape,
                &value.bytes()[rows.start * size..rows.end * size],
            )
        };
        self.inputs
            .iter()
            .map(|(name, value, is_split)| {
                Ok((*name, if *is_split { part(value)? } else { value.clone() }))
            })
            .collect()
    }
}

/// The metrics of a batch, from those of its shares, each with its [weights](Share::weights).
pub(super) fn merged_metrics(parts: &[(Vec<Tensor>, [f64; 2])]) -> Result<Vec<Tensor>> {
    let parts: Vec<_> = parts.iter().filter(|part| part.1[1] > 0.0).collect();
    let (mut sum, mut count) = (0.0, 0.0);
    for (metrics, weights) in &parts {
        let [mean, own] = [0, 1].map(|at| metrics[at].floats()[0]);
        (sum, count) = (sum + mean * own * weights[0], count + own * weights[1]);
    }
    let guesses = (2..parts[0].0.len()).map(|at| {
        let all: Vec<_> =
            parts.iter().flat_map(|part| part.0[at].integers()).map(|own| own as i64).collect();
        Tensor::new(&all, &[all.len()])
    });
    [crate::trainer::metrics::mean(sum, count), count]
        .map(|own| Tensor::new(&[own], &[]))
        .into_iter()
        .chain(guesses)
        .collect()
}
