//! The intermediate representation: element types, dimensions, tensors, ops and graphs.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod builder;
mod collective;
mod composite;
mod dim;
mod error;
mod graph;
mod op;
mod tensor;
mod text;

pub use builder::{Builder, FlatIndex, Val};
pub use collective::{Collective, Transfer};
pub use composite::{Activation, Attention, Composite, IGNORED_LABEL, Quantized, cell};
pub use dim::{Bindings, Dim, DimFunction, Expression};
pub use error::{Error, ErrorKind, Result};
pub use graph::program::{Entry, Port, Program, StateSlot, StateUpdate};
pub use graph::{Graph, Hints, Node, Origin, Phase, Region, Source, ValueId};
pub use op::host::HostOp;
pub use op::list::ListOp;
pub use op::random::philox;
pub use op::unary::Unary;
pub use op::window::{Pads, Window, WindowAxis};
pub use op::{Binary, Combine, Group, IndexKind, MatMulAxis, Op, Real, Reduction, Span, Split};
pub use tensor::buffer::Buffer;
pub use tensor::dtype::{DType, Element};
pub use tensor::object::Object;
pub use tensor::types::{Shape, TensorType, broadcast_shapes, element_count, inverse_permutation};
pub use tensor::{Tensor, TensorView, row_major_strides};
