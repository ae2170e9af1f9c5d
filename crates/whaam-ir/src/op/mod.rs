//! The core ops. Every ONNX op lowers to these, and gradient rules emit only these.

pub(crate) mod host;
pub(crate) mod infer;
pub(crate) mod list;
pub(crate) mod random;
pub(crate) mod unary;
pub(crate) mod window;

use serde::{Deserialize, Serialize};

use crate::{
    Composite, DType, Dim, ErrorKind, HostOp, ListOp, Result, Shape, Tensor, Unary, Window,
};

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

    /// Joins the inputs along this axis.
    Concat(usize),
    /// `(x, update)`: x with the update combined into the span.
    UpdateSlice(Span, Combine),
    /// `(x, starts)`: the window of `sizes` along `axes`, from one int64 start for each. It wraps
    /// around the ends.
    DynamicSlice { axes: Vec<usize>, sizes: Shape },
    /// `(x, starts, update)`: x with the update combined into such a window. With `overlaps` false,
    /// nothing is meant to depend on what is replaced, and x's gradient passes unchanged.
    DynamicUpdate { axes: Vec<usize>, combine: Combine, overlaps: bool },
    /// Fails unless each int64 index is valid for an axis of `len`, and resolves negative ones.
    CheckIndex { len: Dim, kind: IndexKind },
    /// `(x, indices)`: the indices' shape replaces this axis. An index outside it gives zeros.
    Gather(usize),
    /// `(x, indices, updates)`: x plus the transpose of [`Op::Gather`] applied to the updates.
    ScatterAdd(usize),
    /// The same along the first axis, with another reduction than the sum.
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
    /// The int64 positions of the `count` largest or smallest along `axis`, in order, and of equal
    /// ones the first first. NaN is the largest.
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
    /// `(x, condition)`: x, or a failure unless the condition holds everywhere.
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

/// A function of two elements of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants are the functions' usual names")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round towards zero, and give zero when divided by it.
    Div,
    /// The remainder with the dividend's sign.
    Rem,
    Pow,
    /// NaN if either is NaN.
    Min,
    /// NaN if either is NaN.
    Max,
    Equal,
    Less,
    LessEqual,
    /// Of truth values, or of each bit of integers.
    And,
    /// Likewise.
    Or,
    /// Likewise.
    Xor,
    /// A negative amount counts as a huge one.
    ShiftLeft,
    /// Likewise. It keeps the sign.
    ShiftRight,
    /// [`philox`](crate::philox) of an int64 key and counter.
    Philox,
}

impl Binary {
    /// Whether the result is a bool whatever the operands are.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessEqual)
    }
}

/// How [`Op::Reduce`] combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants are the functions' usual names")]
pub enum Reduction {
    Sum,
    Max,
    Min,
    Product,
}

/// Which replicas of a program work together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Group {
    /// The number of members.
    pub size: usize,
    /// The distance between two members.
    pub stride: usize,
}

impl Group {
    /// The position of `replica` in its group.
    pub fn position(self, replica: usize) -> usize {
        replica / self.stride % self.size
    }

    /// The group of `replica`.
    pub fn members(self, replica: usize) -> impl Iterator<Item = usize> {
        let first = replica - self.position(replica) * self.stride;
        (0..self.size).map(move |position| first + position * self.stride)
    }
}

/// What an update does with the elements that are already there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Combine {
    /// Overwrites them.
    Replace,
    /// Adds to them.
    Add,
}

/// What the indices of [`Op::CheckIndex`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum IndexKind {
    /// Positions, of which negative ones count from the end.
    Position,
    /// Class labels, of which only [`IGNORED_LABEL`](crate::IGNORED_LABEL) may be negative.
    Label,
    /// Positions of which none may be negative, such as the starts of windows.
    Start,
}

/// One of the three sizes of a matrix product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MatMulAxis {
    /// The rows of the result.
    Rows,
    /// The axis that is summed over.
    Depth,
    /// The columns of the result.
    Columns,
}

/// Asks for a matmul to be computed in pieces. The text form writes it as a pair, such as `Rows,2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(MatMulAxis, usize)", into = "(MatMulAxis, usize)")]
pub struct Split {
    /// The axis that is cut.
    pub axis: MatMulAxis,
    /// The number of pieces.
    pub count: usize,
}

impl Split {
    /// The same cut, for a matmul in which the axes `first` and `second` have changed places.
    pub fn swapping(self, first: MatMulAxis, second: MatMulAxis) -> Self {
        if self.axis == first {
            Self { axis: second, ..self }
        } else if self.axis == second {
            Self { axis: first, ..self }
        } else {
            self
        }
    }
}

impl From<(MatMulAxis, usize)> for Split {
    fn from((axis, count): (MatMulAxis, usize)) -> Self {
        Self { axis, count }
    }
}

impl From<Split> for (MatMulAxis, usize) {
    fn from(split: Split) -> Self {
        (split.axis, split.count)
    }
}

impl IndexKind {
    /// The index that `index` stands for on an axis of `len`.
    pub fn resolve(self, index: i64, len: i64) -> Result<i64> {
        match self {
            _ if (0..len).contains(&index) => Ok(index),
            Self::Position if (-len..0).contains(&index) => Ok(index + len),
            Self::Label if index == crate::IGNORED_LABEL => Ok(index),
            Self::Position | Self::Start => {
                crate::bail!(Input, "index {index} is out of range for an axis of length {len}")
            }
            Self::Label => crate::bail!(
                Input,
                "label {index} is out of range: the model has {len} classes, so expected 0 to {}",
                len - 1
            ),
        }
    }
}

/// The positions `start, start + step, ...` along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span {
    /// The axis.
    pub axis: usize,
    /// The first position.
    pub start: Dim,
    /// The number of positions.
    pub len: Dim,
    /// The distance between positions, which may be negative.
    pub step: i64,
}

impl Span {
    /// `len` neighbouring positions.
    pub fn new(axis: usize, start: impl Into<Dim>, len: impl Into<Dim>) -> Self {
        Self { axis, start: start.into(), len: len.into(), step: 1 }
    }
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
                | Self::StopGradient
                | Self::Assert { .. }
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
        text.chars().take_while(char::is_ascii_alphanumeric).collect()
    }

    /// The error of an [`Op::Assert`] whose condition does not hold.
    pub fn assertion_failure(diverged: bool, message: &str) -> crate::Error {
        crate::Error::new(if diverged { ErrorKind::Diverged } else { ErrorKind::Input }, message)
    }

    /// Every dimension among the op's attributes, but for those that it [measures](Self::measures).
    pub fn dims_mut(&mut self) -> Vec<&mut Dim> {
        fn pads(window: &mut Window) -> impl Iterator<Item = &mut Dim> {
            window.iter_mut().flat_map(|axis| [&mut axis.pads.before, &mut axis.pads.after])
        }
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
            | Self::Composite(Composite::MaxPool(window)) => pads(window).collect(),
            Self::Fold { window, shape }
            | Self::ConvInputGrad { window, shape, .. }
            | Self::Composite(Composite::MaxPoolGrad { window, shape }) => {
                pads(window).chain(shape).collect()
            }
            _ => Vec::new(),
        }
    }
}
