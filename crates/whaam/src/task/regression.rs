//! Regression: the model's outputs should equal the labels, which are any numbers.

use whaam_ir::TensorType;
use whaam_train::{LabelKind, LossKind};

use crate::data::labels::LabelSummary;
use crate::task::Task;

pub(super) struct Regression;

impl Task for Regression {
    fn default_loss(&self) -> LossKind {
        LossKind::Mse
    }

    fn has_loss(&self, loss: &LossKind) -> bool {
        loss.labels() == LabelKind::Values
    }

    fn fits(&self, labels: &LabelSummary, output: Option<&TensorType>) -> bool {
        output.is_none_or(|output| labels.are_as_wide_as(output))
    }
}
