//! The intermediate representation: element types, dimensions, tensors, ops and graphs.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod buffer;
mod builder;
mod composite;
mod ctc;
mod dim;
mod dtype;
mod error;
mod formulas;
mod graph;
mod host;
mod infer;
mod list;
mod minifloat;
mod object;
mod op;
mod program;
mod random;
mod tensor;
mod text;
mod transport;
mod types;
mod unary;
mod val;
mod verify;
mod window;

pub use buffer::Buffer;
pub use builder::Builder;
pub use composite::{Activation, Attention, Composite, IGNORED_LABEL, Quantized, cell};
pub use dim::{Bindings, Dim, DimFunction, Expression};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use graph::{Graph, Hints, Node, Origin, Phase, Region, Source, ValueId};
pub use host::HostOp;
pub use list::ListOp;
pub use object::Object;
pub use op::{Binary, Combine, Group, IndexKind, Op, ProductAxis, Real, Reduction, Span, Split};
pub use program::{Entry, Port, Program, StateSlot};
pub use random::philox;
pub use tensor::{Tensor, TensorView, row_major_strides};
pub use transport::{Collective, Job, Pending, Transfer, Transport};
pub use types::{Shape, TensorType, broadcast_shapes, element_count, inverse_permutation};
pub use unary::Unary;
pub use val::Val;
pub use window::{Window, WindowAxis};
