//! Sends lists of tensors between ranks, outside any compiled program.
//!
//! The receiver does not know their types or shapes, so a message is a small safetensors file.

use std::ops::Range;

use whaam_data::safetensors;
use whaam_ir::{Result, Tensor, TensorView, Transfer, error};

use crate::{Job, Pending};

pub(crate) fn encode(tensors: &[Tensor]) -> Result<Vec<u8>> {
    encode_views(&Vec::from_iter(tensors.iter().map(Tensor::view)))
}

pub(crate) fn encode_views(tensors: &[TensorView<'_>]) -> Result<Vec<u8>> {
    // The reader sorts tensors by name, and the leading zeros make that their order here.
    let mut named = Vec::new();
    for (index, tensor) in tensors.iter().enumerate() {
        named.push((format!("{index:08}"), tensor.clone()));
    }
    safetensors::to_bytes(&named)
        .map_err(|why| error!(Unsupported, "cannot send it to another rank: {why}"))
}

/// Where each tensor's bytes lie in `message`.
pub(crate) fn byte_ranges(message: &[u8]) -> Result<Vec<Range<usize>>> {
    Ok(safetensors::byte_ranges(message)?.into_values().collect())
}

pub(crate) fn decode(message: &[u8]) -> Result<Vec<Tensor>> {
    let contents = safetensors::read(message, message.len() as u64)?;
    Ok(contents.tensors.into_values().collect())
}

/// Starts to send `tensors` to the rank `to`.
pub(crate) fn send(job: Job, to: usize, tensors: &[Tensor]) -> Result<Pending> {
    Ok(job.send_with_length(Transfer::Send(to), encode(tensors)?))
}

/// Waits for the tensors that the rank `from` sends.
pub(crate) fn receive(job: Job, from: usize) -> Result<Vec<Tensor>> {
    decode(&job.receive_with_length(Transfer::Receive(from)))
}

/// The `tensors` of the rank `root`, on every rank. Those of the others are ignored.
pub(crate) fn broadcast(job: Job, root: usize, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    if job.rank() != root {
        return decode(&job.receive_with_length(Transfer::Broadcast(root)));
    }
    let wait = job.send_with_length(Transfer::Broadcast(root), encode(&tensors)?);
    wait();
    Ok(tensors)
}
