//! The intermediate representation (IR), which every other crate of the compiler speaks.
//!
//! | Folder | What it defines |
//! |---|---|
//! | `dim` | [`Dim`], a length that may depend on the inputs' sizes |
//! | `tensor` | Element types, tensor types, and [`Tensor`]s in host memory |
//! | `op` | The closed set of core [`Op`]s, and the type rule of each |
//! | `composite` | Larger ops, such as Softmax, that are defined in terms of core ops |
//! | `graph` | [`Graph`]s of ops, their invariants, and [`Program`]s, which add state |
//! | `builder` | [`Builder`] and [`Val`], with which graphs are written as formulas |
//! | `text` | A text form of graphs, for tests and for people |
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
pub use composite::{
    Activation, Attention, Composite, HeadGradients, HeadOperands, IGNORED_LABEL, ProjectedLoss,
    Quantized, Rotary, Rounded, cell, mask,
};
pub use dim::{Bindings, Dim, DimFunction, Expression};
pub use error::{Error, ErrorKind, Result};
pub use graph::{
    Entry, Graph, Hints, Node, Origin, Phase, Port, Program, Region, Source, StateSlot,
    StateUpdate, ValueId,
};
pub use op::{
    Binary, Combine, Group, HostOp, IndexKind, ListOp, MatMulAxis, Op, Pads, Real, Reduction, Span,
    Split, Unary, Window, WindowAxis, philox,
};
pub use tensor::{
    Buffer, DType, Element, Object, Shape, Tensor, TensorType, TensorView, broadcast_shapes,
    element_count, inverse_permutation, row_major_strides,
};
