//! What crosses the boundary to C: arguments, results, statuses and callbacks.

mod arguments;
mod bytes;
mod callback;
mod status;
mod tensors;

pub(crate) use arguments::{Out, Text, giving, giving_if_wanted, required, slice};
pub(crate) use bytes::OwnedBytes;
pub(crate) use callback::{Callback, Function};
pub(crate) use status::{Status, guarded, warn};
pub(crate) use tensors::{Inputs, OwnedTensors, RawTensor};
