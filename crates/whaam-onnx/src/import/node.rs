//! One ONNX node, as the function that lowers it sees it.
//!
//! Every lowering gets a [`Node`], by convention called `n`. It reads its inputs through the methods
//! here and its attributes through those in `attributes.rs`, and adds core ops to the builder `n.b`.
//! The file is not trusted, so each accessor checks what it promises and fails with a message for the
//! user.

use std::cell::{Cell, RefCell};

use whaam_ir::{Builder, DType, Dim, IndexKind, Op, Result, Val, bail, ensure, error};

use crate::import::scope::Scope;
use crate::proto::{NodeProto, text};

pub(crate) struct Node<'n, 'b> {
    /// The builder that the node's core ops go to.
    pub b: &'b Builder,
    /// The graph around the node, and what is known of its values.
    pub scope: &'n Scope<'n, 'b>,
    pub proto: &'n NodeProto,
    /// The version of the standard domain.
    pub opset: i64,
    /// An optional input that the node leaves out is `None`.
    pub inputs: Vec<Option<Val<'b>>>,
    /// The attributes that lowering has asked for. Any other is refused afterwards.
    pub asked: RefCell<Vec<&'static str>>,
    /// The position after the last input that lowering has asked for.
    pub asked_inputs: Cell<usize>,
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
            asked_inputs: Cell::new(0),
        }
    }

    /// Applies `lower` to this node as if it had `inputs`, and were in a model of `opset`. The
    /// attributes and inputs that it reads count as read for this node.
    pub fn lower_with<T>(
        &self,
        opset: i64,
        inputs: Vec<Option<Val<'b>>>,
        lower: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let changed = Self { opset, ..Self::new(self.scope, self.proto, inputs) };
        let lowered = lower(&changed);
        self.ignore(&changed.asked.take());
        self.asked_inputs.update(|count| count.max(changed.asked_inputs.get()));
        lowered
    }

    pub fn op_type(&self) -> &'n str {
        text(&self.proto.op_type)
    }

    /// Whether the node names its output at `position`.
    pub fn wants_output(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| !name.is_empty())
    }
}

/// Inputs as tensors.
impl<'b> Node<'_, 'b> {
    /// The input at `position`, unless the node leaves it out.
    pub fn optional(&self, position: usize) -> Option<Val<'b>> {
        self.asked_inputs.update(|count| count.max(position + 1));
        self.inputs.get(position).copied().flatten()
    }

    /// The input at `position`, which must be there.
    pub fn input(&self, position: usize) -> Result<Val<'b>> {
        self.optional(position).ok_or_else(|| error!(Model, "input {position} is missing"))
    }

    /// All inputs from `first` on, of which none may be left out.
    pub fn inputs_from(&self, first: usize) -> Result<Vec<Val<'b>>> {
        (first..self.inputs.len()).map(|position| self.input(position)).collect()
    }

    /// All inputs, of which there must be at least one.
    pub fn all_inputs(&self) -> Result<Vec<Val<'b>>> {
        self.input(0)?;
        self.inputs_from(0)
    }

    /// An input with at least `rank` axes.
    pub fn input_with_min_rank(&self, position: usize, rank: usize) -> Result<Val<'b>> {
        let input = self.input(position)?;
        ensure!(
            input.rank() >= rank,
            Model,
            "input {position} needs at least {rank} axes, found {}",
            input.ty()
        );
        Ok(input)
    }

    /// An input with exactly `rank` axes.
    pub fn input_with_rank(&self, position: usize, rank: usize) -> Result<Val<'b>> {
        let input = self.input(position)?;
        let found = input.ty();
        ensure!(found.rank() == rank, Model, "input {position} needs {rank} axes, found {found}");
        Ok(input)
    }

    /// An input with exactly `N` axes, and their lengths, to destructure at once:
    /// `let (matrix, [rows, columns]) = n.shaped(0)?`.
    pub fn shaped<const N: usize>(&self, position: usize) -> Result<(Val<'b>, [Dim; N])> {
        let input = self.input_with_rank(position, N)?;
        Ok((input, input.dims()?))
    }

    /// An input of integers, as int64.
    pub fn integers(&self, position: usize) -> Result<Val<'b>> {
        let input = self.input(position)?;
        ensure!(
            input.dtype().is_integer(),
            Model,
            "expected integers in '{}', found {}",
            self.proto.input[position],
            input.ty()
        );
        Ok(input.cast(DType::I64))
    }

    /// Like [`integers`](Self::integers), for an input that may be left out.
    pub fn optional_integers(&self, position: usize) -> Result<Option<Val<'b>>> {
        self.optional(position).map(|_| self.integers(position)).transpose()
    }

    /// Fails if the node has an input beyond all that lowering has asked for.
    pub fn refuse_further_inputs(&self) -> Result<()> {
        self.refuse_inputs(self.asked_inputs.get()..self.inputs.len())
    }

    /// Fails if one of these inputs is given.
    pub fn refuse_inputs(&self, positions: impl IntoIterator<Item = usize>) -> Result<()> {
        for position in positions {
            ensure!(
                self.optional(position).is_none(),
                Unsupported,
                "input {position}, '{}', is not supported",
                self.proto.input[position]
            );
        }
        Ok(())
    }
}

/// Inputs that decide shapes.
///
/// A [`Dim`] may be a formula of the inputs' sizes, or be measured while the model runs. An `i64` or
/// a `usize` is a number that the program is built around, such as an axis.
impl Node<'_, '_> {
    /// The elements of an integer input.
    pub fn dims(&self, position: usize) -> Result<Vec<Dim>> {
        // This only checks the type. What is known of the input is kept for the input itself.
        self.integers(position)?;
        self.scope.dims_of(self.input(position)?)
    }

    /// The one element of an integer input.
    pub fn dim(&self, position: usize) -> Result<Dim> {
        let dims = self.dims(position)?;
        let [only] = dims[..] else {
            bail!(Model, "expected one number in input {position}, found {}", dims.len());
        };
        Ok(only)
    }

    /// Like [`dim`](Self::dim), for an input that may be left out.
    pub fn optional_dim(&self, position: usize) -> Result<Option<Dim>> {
        self.optional(position).map(|_| self.dim(position)).transpose()
    }

    /// Integers from the input at `position` since opset `since`, and before that from `attribute`.
    pub fn dims_or_attribute(
        &self,
        position: usize,
        since: i64,
        attribute: &'static str,
    ) -> Result<Option<Vec<Dim>>> {
        if self.opset >= since {
            return self.optional(position).map(|_| self.dims(position)).transpose();
        }
        ensure!(
            self.optional(position).is_none(),
            Model,
            "'{attribute}' is an input only since opset {since}, and the model has opset {}",
            self.opset
        );
        Ok(self.ints(attribute)?.map(|ints| ints.into_iter().map(Dim::from).collect()))
    }

    /// Like [`dims_or_attribute`](Self::dims_or_attribute), for integers that must be fixed.
    pub fn ints_or_attribute(
        &self,
        position: usize,
        since: i64,
        attribute: &'static str,
    ) -> Result<Option<Vec<i64>>> {
        match self.dims_or_attribute(position, since, attribute)? {
            Some(dims) => self.fixed_all(&dims, &format!("'{attribute}'")).map(Some),
            None => Ok(None),
        }
    }

    /// A length that must be fixed, such as the size of a kernel. Errors call it `what`.
    pub fn fixed(&self, dim: Dim, what: &str) -> Result<usize> {
        let number = self.scope.specialize(dim, what)?;
        usize::try_from(number).map_err(|_| error!(Model, "{what} is negative"))
    }

    /// Like [`fixed`](Self::fixed), for several numbers, which may be negative.
    pub fn fixed_all(&self, dims: &[Dim], what: &str) -> Result<Vec<i64>> {
        dims.iter().map(|&dim| self.scope.specialize(dim, what)).collect()
    }

    /// The axis that the attribute `axis` names, in a tensor of `rank`.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis(self.int("axis", default)?, rank)
    }
}

/// `indices` into an axis of `len`, with the negative ones counted from its end. The run fails if
/// one is out of range.
pub(crate) fn checked_indices(indices: Val<'_>, len: Dim) -> Val<'_> {
    indices.apply(Op::CheckIndex { len, kind: IndexKind::Position })
}

/// Like [`checked_indices`], for labels and the like, which must not be negative.
pub(crate) fn checked_labels(labels: Val<'_>, count: Dim) -> Val<'_> {
    labels.apply(Op::CheckIndex { len: count, kind: IndexKind::Start })
}

/// The attribute or input called `name`, which must be there.
pub(crate) fn required<T>(found: Option<T>, name: &str) -> Result<T> {
    found.ok_or_else(|| error!(Model, "'{name}' is missing"))
}

/// The position of `axis`, which counts from the end if it is negative.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let from_start = if axis < 0 { axis.saturating_add(rank as i64) } else { axis };
    let is_in_range = (0..rank as i64).contains(&from_start);
    ensure!(is_in_range, Model, "axis {axis} is out of range for rank {rank}");
    Ok(from_start as usize)
}

/// The positions of `axes`, in the given order. None may repeat.
pub(crate) fn axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for &stated in axes {
        let position = axis(stated, rank)?;
        ensure!(!positions.contains(&position), Model, "axis {stated} is listed twice");
        positions.push(position);
    }
    Ok(positions)
}

/// The first `count` axes, which is what most ops mean when they list none.
pub(crate) fn first_axes(count: usize) -> Vec<i64> {
    (0..count as i64).collect()
}
