//! Fits one batch of labels to the input that a loss has for them.

use whaam_ir::{Port, Shape, Tensor, TensorView, bail, ensure};
use whaam_train::LabelKind;

use super::{Lanes, fits_shape, with_rank_of};
use crate::Result;

pub(super) const NOT_ONE_HOT: &str = "the labels have a number for each class, but are not one-hot; \
     cross-entropy needs a single 1 among zeros, and binary cross-entropy takes any";

/// The input that takes a loss's labels.
#[derive(Clone)]
pub(crate) struct LabelInput {
    pub port: Port,
    pub kind: LabelKind,
    /// How many values a label can take, if the loss is one for classes.
    pub class_count: Option<usize>,
}

/// The shape that one-hot labels have for a loss on classes.
pub(super) struct OneHot {
    shape: Shape,
    axis: usize,
}

impl OneHot {
    /// The labels of each position, one for each class.
    pub fn lanes(&self, labels: &TensorView<'_>) -> Lanes {
        Lanes::new(labels.floats(), &with_rank_of(labels.shape(), &self.shape), self.axis)
    }
}

impl LabelInput {
    /// `labels` in the type and rank of the input. One-hot labels become class numbers.
    pub fn conform(&self, labels: &TensorView<'_>) -> Result<Tensor> {
        let Port { name, ty, .. } = &self.port;
        if labels.dtype().is_plain()
            && let Some(one_hot) = self.one_hot(labels.shape())
        {
            let lanes = one_hot.lanes(labels);
            let mut classes = Vec::new();
            for start in lanes.starts() {
                let Some(class) = lanes.hot_position(start) else {
                    bail!(Input, "input '{name}': {NOT_ONE_HOT}");
                };
                classes.push(class as i128);
            }
            let mut shape = with_rank_of(labels.shape(), &one_hot.shape);
            shape.remove(one_hot.axis);
            return Tensor::from_integers(ty.dtype, &shape, classes);
        }

        let would_truncate = labels.dtype().is_float() && !ty.dtype.is_float();
        ensure!(
            labels.dtype().is_plain() && !would_truncate,
            Input,
            "input '{name}': expected class numbers, as {ty}, found {}",
            labels.ty()
        );
        let shape = with_rank_of(labels.shape(), &ty.shape);
        // Labels that cannot fit keep their shape, for the error to show.
        let shape = if shape.len() == ty.rank() { &shape } else { labels.shape() };
        labels.cast(ty.dtype)?.reshaped(shape)
    }

    /// How labels of `shape` are laid out, if they can only be one-hot.
    pub(super) fn one_hot(&self, shape: &[usize]) -> Option<OneHot> {
        let LabelKind::Classes { axis } = self.kind else { return None };
        let mut with_classes = self.port.ty.shape.clone();
        if fits_shape(shape, &with_classes) {
            return None;
        }
        let rank = with_classes.len() + 1;
        let axis = whaam_onnx::resolve_axis(axis, rank).ok().filter(|&axis| axis > 0)?;
        with_classes.insert(axis, self.class_count?.into());
        fits_shape(shape, &with_classes).then_some(OneHot { shape: with_classes, axis })
    }

    /// The number of classes, if the loss asks of each whether an example has it.
    pub fn multi_label_width(&self) -> Option<usize> {
        if self.kind != LabelKind::Probabilities {
            return None;
        }
        let row: Option<Vec<_>> = self.port.ty.shape.iter().skip(1).map(|dim| dim.size()).collect();
        let mut long_axes = row?.into_iter().filter(|&len| len > 1);
        let width = long_axes.next().unwrap_or(1);
        long_axes.next().is_none().then_some(width)
    }
}
