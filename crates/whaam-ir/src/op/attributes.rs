//! The small types that [`Op`](crate::Op)s hold as attributes: which function, which positions,
//! which replicas. Their names and field names are also their spelling in the text form.

use serde::{Deserialize, Serialize};

use crate::{Dim, IGNORED_LABEL, Result, bail};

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
    /// Logical for truth values and bitwise for integers, as are `Or` and `Xor`.
    And,
    Or,
    Xor,
    /// An amount that is negative or too large shifts every bit out.
    ShiftLeft,
    /// Keeps the sign. An amount that is negative or too large shifts every bit out.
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

/// How [`Op::Reduce`](crate::Op::Reduce) combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the variants are the functions' usual names")]
pub enum Reduction {
    Sum,
    Max,
    Min,
    Product,
}

/// Which replicas of a program take part in one collective op. With a size of 2 and a stride of 2,
/// eight replicas form the groups {0, 2}, {1, 3}, {4, 6} and {5, 7}.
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

    /// The replicas in the group of `replica`, in order.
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

/// What the indices of [`Op::CheckIndex`](crate::Op::CheckIndex) are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum IndexKind {
    /// Positions, of which negative ones count from the end.
    Position,
    /// Class labels, of which only [`IGNORED_LABEL`] may be negative.
    Label,
    /// Positions of which none may be negative, such as the starts of windows.
    Start,
}

impl IndexKind {
    /// The index that `index` stands for on an axis of `len`, or an error if it is out of range.
    pub fn resolve(self, index: i64, len: i64) -> Result<i64> {
        match self {
            _ if (0..len).contains(&index) => Ok(index),
            Self::Position if (-len..0).contains(&index) => Ok(index + len),
            Self::Label if index == IGNORED_LABEL => Ok(index),
            Self::Position | Self::Start => {
                bail!(Input, "index {index} is out of range for an axis of length {len}")
            }
            Self::Label => bail!(
                Input,
                "label {index} is out of range: the model has {len} classes, so expected 0 to {}",
                len - 1
            ),
        }
    }
}

/// One of the three sizes of a matmul.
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
