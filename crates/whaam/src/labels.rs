//! Fits labels to a loss, and a loss to labels.

use std::str::FromStr;

use whaam_data::Array;
use whaam_ir::{Dim, Port, Tensor, TensorType, TensorView, bail, ensure, error};

use crate::{BinaryCrossEntropy, CrossEntropy, Error, Loss, MSE, Result};

/// The default name of the labels in a batch or an archive.
pub(crate) const LABELS: &str = "labels";

/// `labels` in the type and rank of `port`: `[n]` and `[n, 1]` stand for each other.
pub(crate) fn conform(labels: &TensorView<'_>, port: &Port) -> Result<Tensor> {
    let Port { name, ty, .. } = port;
    let is_lossless = ty.dtype.is_float() || !labels.dtype().is_float();
    ensure!(
        is_lossless,
        Input,
        "input '{name}': expected class numbers, as {ty}, found {}",
        labels.ty()
    );
    let shape = match labels.shape() {
        [leading @ .., 1] if leading.len() == ty.rank() => leading.to_vec(),
        shape if shape.len() + 1 == ty.rank() && ty.shape.last() == Some(&Dim::ONE) => {
            [shape, &[1]].concat()
        }
        shape => shape.to_vec(),
    };
    labels.cast(ty.dtype)?.reshaped(&shape)
}

/// A loss by its name on the command line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LossName {
    /// [`CrossEntropy`].
    CrossEntropy,
    /// [`BinaryCrossEntropy`].
    BinaryCrossEntropy,
    /// [`MSE`].
    Mse,
}

impl FromStr for LossName {
    type Err = Error;

    /// Letter case and separators do not matter, so the Python classes' names work too.
    fn from_str(name: &str) -> Result<Self> {
        let plain = |name: &str| name.replace(['-', '_'], "").to_lowercase();
        let all = [Self::CrossEntropy, Self::BinaryCrossEntropy, Self::Mse];
        let found = all.into_iter().find(|loss| plain(loss.name()) == plain(name));
        found.ok_or_else(|| error!(Options, "expected one of {}", all.map(Self::name).join(", ")))
    }
}

impl LossName {
    /// The name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::CrossEntropy => "cross-entropy",
            Self::BinaryCrossEntropy => "binary-cross-entropy",
            Self::Mse => "mse",
        }
    }

    /// This loss on the tensor called `output`.
    pub fn on(self, output: &str) -> Loss {
        match self {
            Self::CrossEntropy => CrossEntropy::new(output).into(),
            Self::BinaryCrossEntropy => BinaryCrossEntropy::new(output).into(),
            Self::Mse => MSE::new(output).into(),
        }
    }

    /// The loss that `labels` call for on an output of type `output`.
    pub(crate) fn suited_to(labels: &Array, output: &TensorType) -> Result<Self> {
        let (shape, values) = match labels {
            Array::Numbers(tensor) => (tensor.shape().to_vec(), tensor.floats()),
            Array::Text(names) => (vec![names.len()], Vec::new()),
        };
        let width = output.shape.get(1..).and_then(<[Dim]>::last).copied().unwrap_or(Dim::ONE);
        let labels_width =
            if shape.len() >= output.rank().max(2) { shape[shape.len() - 1] } else { 1 };
        let is_as_wide =
            width == labels_width.into() || (labels_width > 1 && width.known().is_none());
        Ok(match is_as_wide {
            true if values.iter().all(|&value| value == 0.0 || value == 1.0) => {
                Self::BinaryCrossEntropy
            }
            true => Self::Mse,
            false if labels_width == 1 && values.iter().all(|value| value.fract() == 0.0) => {
                Self::CrossEntropy
            }
            false => bail!(
                Data,
                "labels of shape {shape:?} suit no loss on an output of {output}; expected whole class numbers, class names, or labels as wide as the output"
            ),
        })
    }
}
