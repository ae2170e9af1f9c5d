//! The loss and the head that a data set's labels call for.

use std::collections::BTreeSet;
use std::str::FromStr;

use whaam_ir::{DType, Dim, IGNORED_LABEL, TensorType, bail, ensure, error};
use whaam_train::LossKind;

use crate::data::examples::{Examples, MOST_CLASSES, scan};
use crate::{Error, Head, Loss, Result};

/// A loss by its name on the command line.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants are the losses")]
pub enum LossName {
    CrossEntropy,
    BinaryCrossEntropy,
    Mse,
    L1,
    Huber,
    Ctc,
    KlDivergence,
    NextToken,
}

const NAMES: [(LossName, &str); 8] = [
    (LossName::CrossEntropy, "cross-entropy"),
    (LossName::BinaryCrossEntropy, "binary-cross-entropy"),
    (LossName::Mse, "mse"),
    (LossName::L1, "l1"),
    (LossName::Huber, "huber"),
    (LossName::Ctc, "ctc"),
    (LossName::KlDivergence, "kl-divergence"),
    (LossName::NextToken, "next-token"),
];

impl FromStr for LossName {
    type Err = Error;

    /// Letter case and separators do not matter, so the Python classes' names work too.
    fn from_str(name: &str) -> Result<Self> {
        let plain = |name: &str| name.replace(['-', '_'], "").to_lowercase();
        let found = NAMES.into_iter().find(|own| plain(own.1) == plain(name));
        found
            .map(|own| own.0)
            .ok_or_else(|| error!(Options, "expected one of {}", NAMES.map(|own| own.1).join(", ")))
    }
}

impl LossName {
    /// The name on the command line.
    pub fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    /// This loss, with its defaults, on the tensor called `output`.
    pub fn on(self, output: &str) -> Loss {
        match self {
            Self::CrossEntropy => crate::CrossEntropy::new(output).into(),
            Self::Huber => crate::Huber::new(output).into(),
            Self::Ctc => crate::CTC::new(output).into(),
            Self::KlDivergence => crate::KLDivergence::new(output).into(),
            Self::BinaryCrossEntropy => Loss::new(output, LossKind::BinaryCrossEntropy),
            Self::Mse => Loss::new(output, LossKind::Mse),
            Self::L1 => Loss::new(output, LossKind::L1),
            Self::NextToken => Loss::new(output, LossKind::NextToken),
        }
    }
}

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
    pub fn suited_loss(&self, output: &TensorType) -> Result<LossName> {
        if self.is_language {
            return Ok(LossName::NextToken);
        }
        let Survey { shape, are_binary, are_whole, .. } = self.survey()?;
        let width = output.shape.get(1..).and_then(<[Dim]>::last).copied().unwrap_or(Dim::ONE);
        let labels_width =
            if shape.len() >= output.rank().max(2) { shape[shape.len() - 1] } else { 1 };
        let is_as_wide =
            width == labels_width.into() || (labels_width > 1 && width.known().is_none());
        Ok(match is_as_wide {
            true if are_binary => LossName::BinaryCrossEntropy,
            true => LossName::Mse,
            false if labels_width == 1 && are_whole => LossName::CrossEntropy,
            false => bail!(
                Data,
                "{}: labels of shape {shape:?} suit no loss on an output of {output}; expected whole class numbers, class names, or labels as wide as the output",
                self.place
            ),
        })
    }

    /// `head` with the classes or the width that the labels call for under `loss`.
    pub fn suited_head(&self, head: Head, loss: Option<LossName>) -> Result<Head> {
        let Survey { shape, are_whole, mut distinct, .. } = self.survey()?;
        let width = shape.iter().skip(1).product();
        if !loss.map_or(width == 1 && are_whole, |loss| loss == LossName::CrossEntropy) {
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
