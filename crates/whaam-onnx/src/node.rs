//! One ONNX node, as the function that lowers it sees it.

use std::cell::RefCell;

use whaam_ir::{Builder, DType, Dim, IndexKind, Op, Result, Val, bail, ensure, error};

use crate::proto::{NodeProto, text};
use crate::scope::Scope;

pub(crate) struct Node<'n, 'b> {
    pub b: &'b Builder,
    pub scope: &'n Scope<'n, 'b>,
    pub proto: &'n NodeProto,
    /// The version of the standard domain.
    pub opset: i64,
    pub inputs: Vec<Option<Val<'b>>>,
    /// The attributes that lowering has asked for. Any other is refused afterwards.
    pub asked: RefCell<Vec<&'static str>>,
}

impl<'n, 'b> Node<'n, 'b> {
    pub fn new(
        scope: &'n Scope<'n, 'b>,
        proto: &'n NodeProto,
        inputs: Vec<Option<Val<'b>>>,
    ) -> Self {
        Self {
            b: scope.b,
            scope,
            proto,
            opset: scope.frame.opset,
            inputs,
            asked: RefCell::default(),
        }
    }

    pub fn op_type(&self) -> &'n str {
        text(&self.proto.op_type)
    }

    /// Whether a session of PopART's interface reads the node, which departs from the standard in places.
    pub fn is_popart(&self) -> bool {
        self.scope.context.settings.popart.is_some()
    }

    /// Whether the node names its output at `position`.
    pub fn wants(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| !name.is_empty())
    }

    pub fn optional(&self, position: usize) -> Option<Val<'b>> {
        self.inputs.get(position).copied().flatten()
    }

    pub fn input(&self, position: usize) -> Result<Val<'b>> {
        self.optional(position).ok_or_else(|| error!(Model, "input {position} is missing"))
    }

    /// All inputs from `first` on, of which none may be left out.
    pub fn inputs_from(&self, first: usize) -> Result<Vec<Val<'b>>> {
        (first..self.inputs.len()).map(|position| self.input(position)).collect()
    }

    /// All inputs, of which there must be at least one.
    pub fn all_inputs(&self) -> Result<Vec<Val<'b>>> {
        self.input(0).and(self.inputs_from(0))
    }

    /// An input with at least `rank` axes.
    pub fn input_of_rank(&self, position: usize, rank: usize) -> Result<Val<'b>> {
        let x = self.input(position)?;
        ensure!(
            x.rank() >= rank,
            Model,
            "input {position} needs at least {rank} axes, found {}",
            x.ty()
        );
        Ok(x)
    }

    /// An input with exactly `N` axes, and their lengths.
    pub fn shaped<const N: usize>(&self, position: usize) -> Result<(Val<'b>, [Dim; N])> {
        let x = self.input(position)?;
        Ok((
            x,
            x.shape()
                .try_into()
                .map_err(|_| error!(Model, "input {position} needs {N} axes, found {}", x.ty()))?,
        ))
    }

    /// An input of integers, as int64.
    pub fn integers(&self, position: usize) -> Result<Val<'b>> {
        let x = self.input(position)?;
        ensure!(
            x.dtype().is_integer(),
            Model,
            "expected integers in '{}', found {}",
            self.proto.input[position],
            x.ty()
        );
        Ok(x.cast(DType::I64))
    }

    /// Fails if one of these inputs is given.
    pub fn refuse_inputs(&self, positions: impl IntoIterator<Item = usize>) -> Result<()> {
        match positions.into_iter().find(|&position| self.optional(position).is_some()) {
            Some(position) => bail!(
                Unsupported,
                "input {position}, '{}', is not supported",
                self.proto.input[position]
            ),
            None => Ok(()),
        }
    }

    /// The elements of an integer input that decides a shape.
    pub fn dims(&self, position: usize) -> Result<Vec<Dim>> {
        self.integers(position)?;
        self.scope.dims_of(self.input(position)?)
    }

    /// The one element of an integer input that decides a shape.
    pub fn dim(&self, position: usize) -> Result<Dim> {
        match self.dims(position)?[..] {
            [only] => Ok(only),
            ref dims => {
                bail!(Model, "expected one number in input {position}, found {}", dims.len())
            }
        }
    }

    /// Integers from the input at `position` since opset `since`, and before that from `attribute`.
    pub fn dims_or_attribute(
        &self,
        position: usize,
        since: i64,
        attribute: &'static str,
    ) -> Result<Option<Vec<Dim>>> {
        match self.opset >= since {
            true => self.optional(position).map(|_| self.dims(position)).transpose(),
            false => {
                Ok(self.ints(attribute)?.map(|ints| ints.into_iter().map(Dim::from).collect()))
            }
        }
    }

    /// Like [`dims_or_attribute`](Self::dims_or_attribute), for integers that the program is built around.
    pub fn ints_or_attribute(
        &self,
        position: usize,
        since: i64,
        attribute: &'static str,
    ) -> Result<Option<Vec<i64>>> {
        let dims = self.dims_or_attribute(position, since, attribute)?;
        dims.map(|dims| {
            dims.into_iter().map(|dim| self.scope.settle(dim, &format!("'{attribute}'"))).collect()
        })
        .transpose()
    }

    /// A length that the program is built around, such as the size of a kernel.
    pub fn fixed(&self, dim: Dim, what: &str) -> Result<usize> {
        usize::try_from(self.scope.settle(dim, what)?)
            .map_err(|_| error!(Model, "{what} is negative"))
    }

    /// The axis that the attribute `axis` names.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis(self.int("axis", default)?, rank)
    }
}

/// Fails at run time unless the indices fit an axis of `len`, and resolves those from its end.
pub(crate) fn checked(indices: Val<'_>, len: Dim) -> Val<'_> {
    indices.apply(Op::CheckIndex { len, kind: IndexKind::Position })
}

pub(crate) fn required<T>(found: Option<T>, name: &str) -> Result<T> {
    found.ok_or_else(|| error!(Model, "'{name}' is missing"))
}

/// The position of `axis`, which counts from the end if it is negative.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let position =
        usize::try_from(if axis < 0 { axis.saturating_add(rank as i64) } else { axis }).ok();
    position
        .filter(|&position| position < rank)
        .ok_or_else(|| error!(Model, "axis {axis} is out of range for rank {rank}"))
}

/// The positions of `axes`, in the given order.
pub(crate) fn axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for &named in axes {
        let position = axis(named, rank)?;
        ensure!(!positions.contains(&position), Model, "axis {named} is listed twice");
        positions.push(position);
    }
    Ok(positions)
}
