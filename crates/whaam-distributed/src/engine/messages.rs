//! Sends lists of tensors between ranks, outside any compiled program.
//!
//! The receiver does not know their types or shapes, so a message is a small safetensors file.

use std::collections::HashMap;

use whaam_data::safetensors;
use whaam_ir::{Result, Tensor, Transfer, error};

use crate::{Job, Pending};

pub(crate) fn encode(tensors: &[Tensor]) -> Result<Vec<u8>> {
    // The reader sorts tensors by name, and the leading zeros make that their order here.
    let mut types = Vec::new();
    for (index, tensor) in tensors.iter().enumerate() {
        types.push((format!("{index:08}"), tensor.ty()));
    }
    let mut message = Vec::new();
    safetensors::write(&mut message, HashMap::new(), &types, |index| Ok(tensors[index].clone()))
        .map_err(|why| error!(Unsupported, "cannot send it to another rank: {why}"))?;
    Ok(message)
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
