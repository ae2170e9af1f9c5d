//! The intermediate representation: element types, dimensions, tensors, ops and graphs.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod buffer;
mod builder;
mod composite;
mod dim;
mod dtype;
mod error;
mod float8;
mod graph;
mod infer;
mod op;
mod program;
mod tensor;
mod text;
mod types;
mod val;
mod verify;
mod window;

pub use buffer::Buffer;
pub use builder::Builder;
pub use composite::{Activation, Attention, Composite, IGNORED_LABEL};
pub use dim::{Bindings, Dim};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use graph::{Graph, Node, Origin, Phase, Region, Source, ValueId};
pub use op::{Binary, Combine, IndexKind, Op, ProductAxis, Real, Reduction, Span, Split, Unary};
pub use program::{Entry, Port, Program, StateSlot};
pub use tensor::{Tensor, TensorView, row_major_strides};
pub use types::{Shape, TensorType, broadcast_shapes, element_count, inverse_permutation};
pub use val::Val;
pub use window::{Window, WindowAxis};
