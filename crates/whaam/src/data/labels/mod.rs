//! Labels: what a data set's have in common, and how they become the numbers that a loss takes.
//!
//! | File | Its job |
//! |---|---|
//! | `summary` | What all labels have in common, and how they line up with an output |
//! | `classes` | Which output each class name stands for |
//! | `input` | Fits one batch of labels to the loss's input |
//! | `checked` | Checks all labels of a data set, and encodes them a batch at a time |

mod checked;
mod classes;
mod input;
mod summary;

use whaam_data::{Array, composed};
use whaam_ir::{DType, Dim, Tensor};

pub(crate) use self::checked::CheckedLabels;
pub(crate) use self::input::LabelInput;
pub(crate) use self::summary::{ClassAxis, LabelSummary};
use crate::Result;
use crate::data::checks::for_each_chunk;
use crate::data::literal;

/// The default name of the labels in a batch or an archive.
pub(crate) const LABELS: &str = "labels";

/// More different labels than this are taken to be a mistake.
const MOST_CLASSES: usize = 1 << 20;
/// How many class names a message lists.
pub(crate) const SHOWN_CLASSES: usize = 20;

/// The first few of `names`, for a message.
pub(crate) fn shown(names: &[String]) -> &[String] {
    &names[..names.len().min(SHOWN_CLASSES)]
}

/// The numbers that `classes` are called by, if each is a number in its plainest spelling.
pub(crate) fn as_numbers(classes: &[String]) -> Option<Vec<i128>> {
    let number =
        |name: &String| name.parse().ok().filter(|parsed: &i128| parsed.to_string() == *name);
    classes.iter().map(number).collect()
}

/// The class that each label names.
fn names_of(labels: &Tensor) -> Vec<String> {
    match labels.dtype() {
        DType::String => labels.texts().map(composed).collect(),
        // Adding zero turns -0 into 0.
        dtype if dtype.is_float() => {
            labels.floats().iter().map(|label| (label + 0.0).to_string()).collect()
        }
        _ => labels.integers().iter().map(ToString::to_string).collect(),
    }
}

/// Whether `labels` are one text for each example, and some of those are lists of names.
fn has_name_lists(labels: &Array) -> Result<bool> {
    let mut has_lists = false;
    if labels.dtype() == DType::String && labels.shape().iter().skip(1).all(|&len| len == 1) {
        for_each_chunk(labels, &mut |chunk| {
            has_lists |= chunk.values.texts().any(|cell| literal::names(cell).is_some());
            Ok(())
        })?;
    }
    Ok(has_lists)
}

/// The names in one `cell` of a column of lists. A bare name is a list of one.
fn names_in(cell: &str) -> Vec<String> {
    match literal::names(cell) {
        Some(names) => names.iter().map(|name| composed(name.trim())).collect(),
        None => vec![composed(cell)],
    }
}

/// `shape` with axes of length 1 taken out or put in, until it has as many as `wanted`. So `[n]` and
/// `[n, 1]` stand for each other, and so do masks of `[n, height, width]` with and without a channel.
fn with_rank_of(shape: &[usize], wanted: &[Dim]) -> Vec<usize> {
    let mut shape = shape.to_vec();
    // A batch of one keeps its axis, unless there is to be none at all.
    let first_axis = usize::from(!shape.is_empty() && !wanted.is_empty());
    while shape.len() > wanted.len()
        && let Some(axis) = (first_axis..shape.len()).rfind(|&axis| shape[axis] == 1)
    {
        shape.remove(axis);
    }
    for (axis, &len) in wanted.iter().enumerate().skip(first_axis) {
        let has_room = shape.len() < wanted.len() && axis <= shape.len();
        if has_room && len == Dim::ONE && shape.get(axis) != Some(&1) {
            shape.insert(axis, 1);
        }
    }
    shape
}

/// Whether each row of labels of `shape` can be a row of a tensor of the `wanted` shape.
fn fits_shape(shape: &[usize], wanted: &[Dim]) -> bool {
    // A model that takes one example at a time may give a single number, without any axis.
    if wanted.is_empty() {
        return shape.iter().skip(1).all(|&len| len == 1);
    }
    let shape = with_rank_of(shape, wanted);
    let mut row_axes = wanted.iter().zip(&shape).skip(1);
    shape.len() == wanted.len() && row_axes.all(|(dim, &len)| !dim.contradicts(len.into()))
}

/// The vectors along one axis of a tensor, such as the classes of each pixel.
struct Lanes {
    values: Vec<f64>,
    len: usize,
    /// The distance between two neighbours in a lane.
    stride: usize,
}

impl Lanes {
    /// Those along `axis`, of `values` that have `shape`.
    fn new(values: Vec<f64>, shape: &[usize], axis: usize) -> Self {
        Self { values, len: shape[axis], stride: shape[axis + 1..].iter().product() }
    }

    /// The position of each lane's first element, in row-major order.
    fn starts(&self) -> impl Iterator<Item = usize> {
        let count = self.values.len().checked_div(self.len).unwrap_or(0);
        (0..count).map(|lane| lane / self.stride * self.stride * self.len + lane % self.stride)
    }

    fn lane(&self, start: usize) -> impl Iterator<Item = f64> {
        self.values[start..].iter().copied().step_by(self.stride).take(self.len)
    }

    /// The position of the 1 in a lane that is one-hot.
    fn hot_position(&self, start: usize) -> Option<usize> {
        let zero_count = self.lane(start).filter(|&value| value == 0.0).count();
        if zero_count + 1 != self.len {
            return None;
        }
        self.lane(start).position(|value| value == 1.0)
    }
}
