//! The loss and the head that a data set's labels call for.

use std::collections::BTreeSet;

use whaam_ir::{DType, Dim, IGNORED_LABEL, TensorType, bail, ensure, error};
use whaam_train::{LabelKind, LossKind};

use crate::data::examples::{Examples, MOST_CLASSES, scan};
use crate::{Head, Result};

/// What all labels have in common. Names count as 0 and 1.
struct Survey {
    shape: Vec<usize>,
    are_binary: bool,
    are_whole: bool,
    /// The different ones, up to a limit.
    distinct: BTreeSet<i64>,
}

impl Examples {
    fn survey(&self) -> Result<Survey> {
        let labels = self
            .labels
            .as_ref()
            .ok_or_else(|| error!(Data, "{}: there are no labels", self.place))?;
        let mut survey = Survey {
            shape: labels.shape(),
            are_binary: true,
            are_whole: true,
            distinct: BTreeSet::new(),
        };
        if labels.dtype() != DType::String {
            scan(labels, |_, part| {
                for value in part.floats() {
                    survey.are_binary &= value == 0.0 || value == 1.0;
                    survey.are_whole &= value.fract() == 0.0;
                    survey.distinct.extend(
                        (survey.are_whole && survey.distinct.len() < MOST_CLASSES)
                            .then_some(value as i64),
                    );
                }
                Ok(())
            })?;
        }
        Ok(survey)
    }

    /// Whether each example has a single label.
    pub fn has_one_label_each(&self) -> bool {
        !self.is_language
            && self
                .labels
                .as_ref()
                .is_some_and(|own| own.shape().iter().skip(1).all(|&len| len == 1))
    }

    /// The loss that the labels call for on an output of type `output`.
    pub fn suited_loss(&self, output: &TensorType) -> Result<LossKind> {
        if self.is_language {
            return Ok(LossKind::NextToken);
        }
        let Survey { shape, are_binary, are_whole, .. } = self.survey()?;
        let width = output.shape.get(1..).and_then(<[Dim]>::last).copied().unwrap_or(Dim::ONE);
        let labels_width =
            if shape.len() >= output.rank().max(2) { shape[shape.len() - 1] } else { 1 };
        let is_as_wide =
            width == labels_width.into() || (labels_width > 1 && width.known().is_none());
        Ok(match is_as_wide {
            true if are_binary => LossKind::BinaryCrossEntropy,
            true => LossKind::Mse,
            false if labels_width == 1 && are_whole => LossKind::CROSS_ENTROPY,
            false => bail!(
                Data,
                "{}: labels of shape {shape:?} suit no loss on an output of {output}; expected whole class numbers, class names, or labels as wide as the output",
                self.place
            ),
        })
    }

    /// `head` with the classes or the width that the labels call for under `loss`.
    pub fn suited_head(&self, head: Head, loss: Option<&LossKind>) -> Result<Head> {
        let Survey { shape, are_whole, mut distinct, .. } = self.survey()?;
        let width = shape.iter().skip(1).product();
        if !loss.map_or(width == 1 && are_whole, |loss| {
            matches!(loss.labels(), LabelKind::Classes { .. })
        }) {
            return Ok(head.classes(width));
        }
        distinct.remove(&IGNORED_LABEL);
        let names = self.class_names()?;
        let count = names.as_ref().map_or(distinct.len(), Vec::len);
        ensure!(
            count > 1,
            Data,
            "{}: all labels are the same, and a classifier needs two classes",
            self.place
        );
        Ok(match (names, distinct.first().zip(distinct.last())) {
            (Some(names), _) => head.class_names(names),
            // Class numbers may leave a few out. Others, such as -1 and 1, are names.
            (_, Some((0.., &last))) if last < 2 * count as i64 => head.classes(last as usize + 1),
            _ => head.class_names(distinct.iter().map(ToString::to_string)),
        })
    }
}
