//! Types of values whose shape may differ from run to run, or from item to item.
//!
//! Every tensor in the IR has one shape, over symbols. But the two branches of an If may give
//! different shapes, and so may the items of a sequence. A [`PartialType`] holds what such values
//! have in common. They travel *boxed*, as the one item of a list, and the lengths that are open
//! are measured when they are taken out.

use whaam_ir::{DType, Dim, ListOp, Result, TensorType, Val, bail, ensure};

use crate::import::scope::Scope;

/// A type in which lengths, and even the rank, may be open.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PartialType {
    pub dtype: DType,
    /// `None` leaves the rank open, and a `None` inside leaves one length open.
    pub axes: Option<Vec<Option<Dim>>>,
    /// For a container the type of all its items, unless it is certainly empty. For a map, its values.
    pub item: Option<Box<PartialType>>,
}

impl PartialType {
    /// The type of a container, such as a sequence.
    pub fn holding(container: DType, item: Option<Self>) -> Self {
        Self { dtype: container, axes: Some(Vec::new()), item: item.map(Box::new) }
    }

    /// The type of a tensor whose rank is known.
    pub fn tensor(dtype: DType, axes: impl IntoIterator<Item = Option<Dim>>) -> Self {
        Self { dtype, axes: Some(axes.into_iter().collect()), item: None }
    }

    /// The type, if nothing of its own shape is open.
    pub fn ty(&self) -> Option<TensorType> {
        let shape: Vec<Dim> = self.axes.as_ref()?.iter().copied().collect::<Option<_>>()?;
        Some(TensorType::new(self.dtype, shape))
    }

    /// Whether its rank is open, or that of anything in it.
    pub fn has_open_rank(&self) -> bool {
        self.axes.is_none() || self.item.as_deref().is_some_and(Self::has_open_rank)
    }

    /// This type, with the ranks that it leaves open taken from `observed`.
    pub fn with_ranks_from(mut self, observed: Option<&Self>) -> Self {
        let Some(observed) = observed else { return self };
        if self.axes.is_none() {
            self.axes.clone_from(&observed.axes);
        }
        self.item = self.item.map(|item| item.with_ranks_from(observed.item.as_deref()).into());
        self
    }

    /// What is true of both. `[2, n]` and `[3, n]` give `[?, n]`.
    pub fn join(&self, other: &Self) -> Result<Self> {
        let dtype = self.dtype;
        ensure!(
            dtype == other.dtype,
            Model,
            "a value is {dtype} in one place and {} in another",
            other.dtype
        );
        let axes = match (&self.axes, &other.axes) {
            (Some(left), Some(right)) if left.len() == right.len() => {
                let pairs = left.iter().zip(right);
                Some(pairs.map(|(left, right)| if left == right { *left } else { None }).collect())
            }
            _ => None,
        };
        // An empty container agrees with items of any type.
        let item = match (&self.item, &other.item) {
            (Some(left), Some(right)) => Some(left.join(right)?.into()),
            (only, None) | (None, only) => only.clone(),
        };
        Ok(Self { dtype, axes, item })
    }

    /// What stays true outside a region. Lengths that were measured inside, whose symbols have
    /// serial numbers from `first_measurement` on, become open.
    pub fn outside(mut self, first_measurement: u32) -> Self {
        for axis in self.axes.iter_mut().flatten() {
            if axis.is_some_and(|dim| dim.newest_measurement() >= Some(first_measurement)) {
                *axis = None;
            }
        }
        self.item = self.item.map(|item| item.outside(first_measurement).into());
        self
    }
}

/// `value` in a list of its own if `partial` is open, which gives it one type whatever its shape.
pub(crate) fn boxed<'b>(value: Val<'b>, partial: &PartialType) -> Val<'b> {
    if partial.ty().is_some() {
        return value;
    }
    value.builder.op(ListOp::Of(DType::Sequence), &[value])
}

impl<'b> Scope<'_, 'b> {
    /// The type of `value`, with what is known of its items.
    pub fn partial_type(&self, value: Val<'b>) -> PartialType {
        let item = self.facts.borrow().items.get(&value.id).cloned().map(Box::new);
        let axes = Some(value.shape().into_iter().map(Some).collect());
        PartialType { dtype: value.dtype(), axes, item }
    }

    /// Notes what `container` holds, which its type in the IR does not say, and returns it.
    pub fn with_item_type(&self, container: Val<'b>, item: Option<PartialType>) -> Val<'b> {
        if let Some(item) = item {
            self.facts.borrow_mut().items.insert(container.id, item);
        }
        container
    }

    /// Notes that `value` has the type `partial`, and returns it.
    pub fn with_partial_type(&self, value: Val<'b>, partial: &PartialType) -> Val<'b> {
        self.with_item_type(value, partial.item.as_deref().cloned())
    }

    /// The shape of the item at `position`, with whatever `item_type` leaves open measured.
    pub fn item_shape(
        &self,
        list: Val<'b>,
        position: Val<'b>,
        item_type: &PartialType,
    ) -> Result<Vec<Dim>> {
        let Some(axes) = &item_type.axes else {
            bail!(Unsupported, "a tensor whose rank depends on data is not supported here");
        };
        if let Some(ty) = item_type.ty() {
            return Ok(ty.shape);
        }
        let shape = self.b.op(ListOp::ShapeAt(axes.len()), &[list, position]);
        let measured = self.measure_lengths(shape)?;
        Ok(axes.iter().zip(measured).map(|(known, measured)| known.unwrap_or(measured)).collect())
    }

    /// The item at `position`, which has `item_type`.
    pub fn item(
        &self,
        list: Val<'b>,
        position: Val<'b>,
        item_type: &PartialType,
    ) -> Result<Val<'b>> {
        let shape = self.item_shape(list, position, item_type)?;
        let item = list.item(position, TensorType::new(item_type.dtype, shape));
        Ok(self.with_partial_type(item, item_type))
    }

    /// The inverse of [`boxed`].
    pub fn unboxed(&self, value: Val<'b>, partial: &PartialType) -> Result<Val<'b>> {
        if partial.ty().is_some() {
            return Ok(self.with_partial_type(value, partial));
        }
        self.item(value, self.b.scalar(DType::I64, 0.0), partial)
    }
}
