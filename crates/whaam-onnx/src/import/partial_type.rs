//! What is known of a value whose shape may differ from run to run, or from item to item.

use whaam_ir::{DType, Dim, ListOp, Result, TensorType, Val, ensure, error};

use crate::import::scope::Scope;

/// A type in which lengths, and even the rank, may be open.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PartialType {
    pub dtype: DType,
    pub axes: Option<Vec<Option<Dim>>>,
    /// For a container the form of all its items, unless it is certainly empty. For a map, its values.
    pub item: Option<Box<PartialType>>,
}

impl PartialType {
    pub fn holding(dtype: DType, item: Option<Self>) -> Self {
        Self { dtype, axes: Some(Vec::new()), item: item.map(Box::new) }
    }

    pub fn tensor(dtype: DType, axes: impl IntoIterator<Item = Option<Dim>>) -> Self {
        Self { dtype, axes: Some(axes.into_iter().collect()), item: None }
    }

    /// The type, if nothing of it is open.
    pub fn ty(&self) -> Option<TensorType> {
        Some(TensorType::new(
            self.dtype,
            self.axes.as_ref()?.iter().copied().collect::<Option<Vec<_>>>()?,
        ))
    }

    /// What is true of both.
    pub fn join(&self, other: &Self) -> Result<Self> {
        ensure!(
            self.dtype == other.dtype,
            Model,
            "a value is {} in one place and {} in another",
            self.dtype,
            other.dtype
        );
        let both = self.axes.as_ref().zip(other.axes.as_ref()).filter(|(a, b)| a.len() == b.len());
        let axes =
            both.map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| a.filter(|_| a == b)).collect());
        let item = match (&self.item, &other.item) {
            (Some(a), Some(b)) => Some(a.join(b)?.into()),
            (a, b) => a.clone().or(b.clone()),
        };
        Ok(Self { dtype: self.dtype, axes, item })
    }

    /// What stays true outside a region whose measurements start at the serial number `first`.
    pub fn outside(mut self, first: u32) -> Self {
        self.axes
            .iter_mut()
            .flatten()
            .for_each(|axis| _ = axis.take_if(|dim| dim.newest_measurement() >= Some(first)));
        Self { item: self.item.map(|item| item.outside(first).into()), ..self }
    }
}

impl<'b> Scope<'_, 'b> {
    pub fn partial_type(&self, value: Val<'b>) -> PartialType {
        let item = self.facts.borrow().items.get(&value.id).cloned().map(Box::new);
        PartialType {
            item,
            ..PartialType::tensor(value.dtype(), value.shape().into_iter().map(Some))
        }
    }

    /// Notes what `container` holds.
    pub fn with_item_type(&self, container: Val<'b>, item: Option<PartialType>) -> Val<'b> {
        self.facts.borrow_mut().items.extend(item.map(|item| (container.id, item)));
        container
    }

    /// Notes that `value` has `form`.
    pub fn with_partial_type(&self, value: Val<'b>, form: &PartialType) -> Val<'b> {
        self.with_item_type(value, form.item.as_deref().cloned())
    }

    /// The shape of the item at `position`, with whatever `form` leaves open measured.
    pub fn item_shape(
        &self,
        list: Val<'b>,
        position: Val<'b>,
        form: &PartialType,
    ) -> Result<Vec<Dim>> {
        let axes = form.axes.as_ref().ok_or_else(|| {
            error!(Unsupported, "a tensor whose rank depends on data is not supported here")
        })?;
        let open: Vec<_> = (0..axes.len()).filter(|&axis| axes[axis].is_none()).collect();
        if open.is_empty() {
            return Ok(axes.iter().flatten().copied().collect());
        }
        let measured =
            self.measure(self.b.op(ListOp::ShapeAt(axes.len()), &[list, position]), true)?;
        Ok(axes.iter().zip(measured).map(|(known, measured)| known.unwrap_or(measured)).collect())
    }

    /// The item at `position`, which has `form`.
    pub fn item(&self, list: Val<'b>, position: Val<'b>, form: &PartialType) -> Result<Val<'b>> {
        Ok(self.with_partial_type(
            list.item(
                position,
                TensorType::new(form.dtype, self.item_shape(list, position, form)?),
            ),
            form,
        ))
    }

    /// The inverse of [`boxed`].
    pub fn unboxed(&self, value: Val<'b>, form: &PartialType) -> Result<Val<'b>> {
        match form.ty() {
            Some(_) => Ok(self.with_partial_type(value, form)),
            None => self.item(value, self.b.scalar(DType::I64, 0.0), form),
        }
    }
}

/// `value` in a list of its own if `form` is open, which gives it one type whatever its shape.
pub(crate) fn boxed<'b>(value: Val<'b>, form: &PartialType) -> Val<'b> {
    if form.ty().is_some() {
        value
    } else {
        value.builder.op(ListOp::Of(DType::Sequence), &[value])
    }
}
