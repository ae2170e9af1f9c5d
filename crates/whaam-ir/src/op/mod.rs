//! The core ops: the closed set that every ONNX op lowers to.
//!
//! Gradient rules exist for these and emit only these, so every model can be differentiated, to any
//! order. The set is kept small and explicit: nothing broadcasts or converts its operands by itself.
//!
//! Each op has one type rule, in `infer.rs`. The crate `whaam-reference` defines what it computes.
//! A comment such as `(x, indices)` lists an op's operands in order, and `?` marks an optional one.

mod attributes;
mod host;
pub(crate) mod infer;
mod list;
mod random;
mod unary;
pub(crate) mod window;

use serde::{Deserialize, Serialize};

pub use self::attributes::{Binary, Combine, Group, IndexKind, MatMulAxis, Reduction, Span, Split};
pub use self::host::HostOp;
pub use self::list::ListOp;
pub use self::random::philox;
pub use self::unary::Unary;
pub use self::window::{Pads, Window, WindowAxis};
use crate::{Composite, DType, Dim, Error, ErrorKind, Shape, Tensor};

/// A number that an op holds; unlike `f64` it can be hashed.
pub type Real = ordered_float::OrderedFloat<f64>;

/// What a node computes. Operands of elementwise ops have equal shapes: broadcasts are explicit.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Op {
    /// A constant.
    Const(Tensor),
    /// An int64 constant whose elements are known once shapes are bound.
    Dims { shape: Vec<usize>, values: Vec<Dim> },
    /// The int64 vector `0, 1, ...` of this length.
    Iota(Dim),
    /// A truth value: false in the entries that evaluate a model which is being trained.
    IsTraining,
    /// The int64 input, whose elements these [measured](Dim::measured) symbols stand for from here on.
    Measure(Vec<Dim>),

    /// `f(x)` for each element.
    Unary(Unary),
    /// `f(x, y)` for each element.
    Binary(Binary),
    /// Converts each element.
    Cast(DType),
    /// The same bits as another type.
    BitCast(DType),
    /// `(condition, x, y)`: x where the condition holds, else y.
    Select,

    /// The same elements in row-major order under another shape.
    Reshape(Shape),
    /// Output axis `i` is input axis `permutation[i]`.
    Permute(Vec<usize>),
    /// Stretches the input by NumPy's rules.
    Broadcast(Shape),
    /// Evenly spaced positions along one axis.
    Slice(Span),
    /// A Cast from half precision to f32 that makes no copy: kernels widen the elements as they load
    /// them. Only late passes make it, so it has no gradient.
    Widen,

    /// Joins the inputs along this axis.
    Concat(usize),
    /// `(x, update)`: x with the update combined into the span.
    UpdateSlice(Span, Combine),
    /// `(x, starts)`: the window of `sizes` along `axes`, from one int64 start for each. It wraps
    /// around the ends.
    DynamicSlice { axes: Vec<usize>, sizes: Shape },
    /// `(x, starts, update)`: x with the update combined into such a window. `overlaps` false is a
    /// promise that nothing depends on what is replaced, so that x's gradient may pass unchanged.
    DynamicUpdate { axes: Vec<usize>, combine: Combine, overlaps: bool },
    /// Fails unless each int64 index is valid for an axis of `len`, and resolves negative ones.
    CheckIndex { len: Dim, kind: IndexKind },
    /// `(x, indices)`: the indices' shape replaces this axis. An index outside it gives zeros.
    Gather(usize),
    /// `(x, indices, updates)`: x plus the transpose of [`Op::Gather`] applied to the updates.
    ScatterAdd(usize),
    /// `(x, indices, updates)`: like [`Op::ScatterAdd`] along the first axis, with any reduction.
    Scatter(Reduction),
    /// `[n, c, spatial...]` to `[n, c, taps, positions...]`, with `fill` in the padding.
    Unfold { window: Window, fill: Real },
    /// The transpose of [`Op::Unfold`]: adds each tap back into a tensor of `shape`.
    Fold { window: Window, shape: Shape },

    /// Reduces these ascending axes to length 1.
    Reduce(Reduction, Vec<usize>),
    /// The transpose of [`Op::Broadcast`]: sums down to this shape.
    SumTo(Shape),
    /// The int64 position of the first maximum along this axis, which keeps length 1.
    ArgMax(usize),
    /// The int64 positions of the `count` largest or smallest elements along `axis`, in order. Of
    /// equal elements the earlier one wins, and NaN counts as the largest.
    TopK { axis: usize, count: Dim, largest: bool },
    /// The running sum along this axis.
    CumSum(usize),

    /// `(a, b, addend?)`: `[batch..., m, k]` times `[batch..., k, n]` or a shared `[k, n]`.
    MatMul(Option<Split>),

    /// `(x, w, addend?)`: `[n, c, spatial...]` correlated with `[out, c / groups, taps...]`.
    Conv { window: Window, groups: usize },
    /// `(dy, w, addend?)`: the gradient of a convolution's input, which has `shape`.
    ConvInputGrad { window: Window, groups: usize, shape: Shape },
    /// `(x, dy)`: the gradient of a convolution's weight.
    ConvWeightGrad { window: Window, groups: usize },

    /// `(condition, captures...)`: runs the first or the second region on the captures.
    If,
    /// `(carried..., captures...)`: runs its region `count` times on `(iteration, carried...,
    /// captures...)`. The region gives the next carried values, then values that are stacked.
    Loop { count: Dim, carried: usize },
    /// A [`Op::Loop`] that goes on while its first carried value, a truth value, holds. The
    /// [measured](Dim::measured) symbol `count` then stands for the number of iterations.
    While { count: Dim, carried: usize },
    /// Runs its region once on the inputs; a back end makes one kernel of it.
    Fused,

    /// The input of each member of this replica's group, stacked along a new first axis.
    AllGather(Group),
    /// The transpose of [`Op::AllGather`]: the members' sum, at this one's position on the first axis.
    ReduceScatter(Group),

    /// The input, through which no gradient passes.
    StopGradient,
    /// `(x, condition)`: x, or a failure with `message` unless the condition holds everywhere. The
    /// failure blames the inputs, unless it means that training has `diverged`.
    Assert { diverged: bool, message: String },

    /// An op on a sequence, an optional or a map.
    List(ListOp),
    /// A function of whole tensors.
    #[serde(skip_deserializing)]
    Host(HostOp),

    /// An op that is defined by its decomposition into core ops.
    #[serde(rename = "Call")]
    Composite(Composite),
}

impl Op {
    /// Whether each output element depends only on the operands' elements at the same position.
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Unary(_)
                | Self::Binary(_)
                | Self::Cast(_)
                | Self::Select
                | Self::Composite(Composite::Activation(_) | Composite::ActivationGrad(_))
        )
    }

    /// Whether the output is the first input seen another way, so that it may share its memory.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Self::Reshape(_)
                | Self::Permute(_)
                | Self::Broadcast(_)
                | Self::Slice(_)
                | Self::Widen
                | Self::StopGradient
                | Self::Assert { .. }
        )
    }

    /// Whether the op is a matmul or a convolution, whose kernel can take over the elementwise work
    /// after it.
    pub fn is_matmul_like(&self) -> bool {
        matches!(
            self,
            Self::MatMul(_)
                | Self::Conv { .. }
                | Self::ConvInputGrad { .. }
                | Self::ConvWeightGrad { .. }
                | Self::Composite(
                    Composite::LiveMatMul
                        | Composite::QuantizedMatMul(_)
                        | Composite::RoundedMatMul(_)
                )
        )
    }

    /// Whether the op checks the values of its inputs, and so may stop a run.
    pub fn is_check(&self) -> bool {
        matches!(self, Self::CheckIndex { .. } | Self::Assert { .. } | Self::Measure(_))
    }

    /// The symbols that get their values when this op runs.
    pub fn measures(&self) -> &[Dim] {
        match self {
            Self::Measure(symbols) => symbols,
            Self::While { count, .. } => std::slice::from_ref(count),
            _ => &[],
        }
    }

    /// The op's name without its attributes.
    pub fn name(&self) -> String {
        let text = match self {
            Self::Const(_) => return "Const".into(),
            Self::Host(op) => return op.name.to_string(),
            Self::List(op) => format!("List{op:?}"),
            Self::Unary(function) => format!("{function:?}"),
            Self::Binary(function) => format!("{function:?}"),
            Self::Reduce(reduction, _) => format!("Reduce{reduction:?}"),
            Self::Composite(Composite::Activation(function)) => format!("{function:?}"),
            Self::Composite(composite) => format!("{composite:?}"),
            _ => format!("{self:?}"),
        };
        // The derived `Debug` starts with the variant's name, which spares a table of names.
        text.chars().take_while(char::is_ascii_alphanumeric).collect()
    }

    /// The error of an [`Op::Assert`] whose condition does not hold.
    pub fn assertion_failure(diverged: bool, message: &str) -> Error {
        let kind = if diverged { ErrorKind::Diverged } else { ErrorKind::Input };
        Error::new(kind, message)
    }

    /// Every dimension among the op's attributes, except those that it [measures](Self::measures).
    /// These are what binding replaces by numbers, so a new op with a [`Dim`] must be listed here.
    pub fn dims_mut(&mut self) -> Vec<&mut Dim> {
        match self {
            Self::Dims { values: dims, .. }
            | Self::DynamicSlice { sizes: dims, .. }
            | Self::Reshape(dims)
            | Self::Broadcast(dims)
            | Self::SumTo(dims) => dims.iter_mut().collect(),
            Self::Iota(dim)
            | Self::CheckIndex { len: dim, .. }
            | Self::Loop { count: dim, .. }
            | Self::TopK { count: dim, .. }
            | Self::List(ListOp::Lens { count: dim, .. }) => vec![dim],
            Self::List(ListOp::At(ty) | ListOp::Join { ty, .. }) => ty.shape.iter_mut().collect(),
            Self::Host(op) => op.outputs.iter_mut().flat_map(|ty| &mut ty.shape).collect(),
            Self::Slice(span) | Self::UpdateSlice(span, _) => vec![&mut span.start, &mut span.len],
            Self::Unfold { window, .. }
            | Self::Conv { window, .. }
            | Self::ConvWeightGrad { window, .. }
            | Self::Composite(Composite::MaxPool(window)) => window::pads_mut(window),
            Self::Fold { window, shape }
            | Self::ConvInputGrad { window, shape, .. }
            | Self::Composite(Composite::MaxPoolGrad { window, shape }) => {
                let mut dims = window::pads_mut(window);
                dims.extend(shape);
                dims
            }
            _ => Vec::new(),
        }
    }
}
