//! What all labels of a data set have in common, and how they line up with a model's output.

use std::collections::{BTreeSet, HashSet};

use whaam_data::Array;
use whaam_ir::{DType, Dim, IGNORED_LABEL, Tensor, TensorType, error};

use super::{Lanes, MOST_CLASSES, fits_shape, has_name_lists, with_rank_of};
use crate::Result;
use crate::data::checks::for_each_chunk;
use crate::data::examples::Examples;
use crate::model::classes::ProblemType;
use crate::model::output::Output;

/// From here on, a float64 no longer holds every whole number.
const FIRST_ROUNDED: f64 = (1_u64 << 53) as f64;
/// How far from 1 probabilities may add up that were stored with few digits.
const SUM_TOLERANCE: f64 = 1e-3;

/// What all labels of a data set have in common. Tasks are chosen by it.
pub(crate) struct LabelSummary {
    array: Array,
    pub shape: Vec<usize>,
    pub are_names: bool,
    /// Whether all are 0 or 1, or else names, which a single logit can tell apart if they are two.
    pub are_binary: bool,
    /// Whether all are whole numbers or names.
    pub are_whole: bool,
    /// Whether all are from 0 to 1, or else names.
    pub are_shares: bool,
    /// Whether some are floats so large that different whole numbers may have become the same.
    pub may_be_rounded: bool,
    /// The different whole numbers, up to a limit.
    pub distinct: BTreeSet<i128>,
    /// What the model's `config.json` says that they are.
    pub problem_type: Option<ProblemType>,
    has_name_lists: bool,
    /// Whether the rows are lists of numbers that differ in length.
    is_ragged: bool,
    /// Whether a row has some number twice, and so is no list of an example's classes.
    has_repeats: bool,
}

/// The axis of an output that class numbers pick from.
pub(crate) struct ClassAxis {
    pub axis: usize,
    /// Why it is that one.
    pub reason: String,
}

impl LabelSummary {
    pub fn of(examples: &Examples) -> Result<Self> {
        let labels = examples.labels.as_ref();
        let labels =
            labels.ok_or_else(|| error!(Data, "{}: there are no labels", examples.name))?;
        let shape = labels.shape();
        let has_rows = shape.first().is_some_and(|&rows| rows > 0);
        let mut summary = Self {
            array: labels.clone(),
            shape,
            are_names: labels.dtype() == DType::String,
            are_binary: true,
            are_whole: true,
            are_shares: true,
            may_be_rounded: false,
            distinct: BTreeSet::new(),
            problem_type: examples.problem_type,
            has_name_lists: has_name_lists(labels)?,
            is_ragged: has_rows && labels.length(0)?.is_some(),
            has_repeats: false,
        };
        if !summary.are_names {
            for_each_chunk(labels, &mut |chunk| {
                summary.add(&chunk.values);
                Ok(())
            })?;
        }
        Ok(summary)
    }

    fn add(&mut self, labels: &Tensor) {
        for label in labels.floats() {
            self.are_binary &= label == 0.0 || label == 1.0;
            self.are_whole &= label.fract() == 0.0;
            self.are_shares &= (0.0..=1.0).contains(&label);
            self.may_be_rounded |= labels.dtype().is_float() && label.abs() >= FIRST_ROUNDED;
        }
        if !self.are_whole {
            return;
        }
        let numbers = labels.integers();
        if self.distinct.len() < MOST_CLASSES {
            self.distinct.extend(&numbers);
        }
        if let &[_, width @ (2..)] = labels.shape() {
            self.has_repeats = self.has_repeats || numbers.chunks(width).any(has_repeats);
        }
    }

    /// How many labels each example has.
    pub fn per_example(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// The different whole numbers, without the label that is ignored.
    pub fn class_numbers(&self) -> BTreeSet<i128> {
        let mut numbers = self.distinct.clone();
        numbers.remove(&IGNORED_LABEL.into());
        numbers
    }

    /// Whether each example lists the classes that it has, by name or by number.
    ///
    /// Lists of numbers that are all as long could also be values to regress on. They count only if
    /// the caller `expects_classes`.
    pub fn are_lists(&self, expects_classes: bool) -> bool {
        if self.are_names {
            return self.has_name_lists;
        }
        let could_be_lists = self.shape.len() == 2 && self.are_whole && !self.has_repeats;
        let are_several = self.per_example() > 1 && !self.are_binary;
        could_be_lists && (self.is_ragged || (expects_classes && are_several))
    }

    /// How many labels stand beside each row of `output`, that is each vector along its last axis.
    pub fn per_row_of(&self, output: &TensorType) -> usize {
        let has_axis_for_rows = self.shape.len() >= output.rank().max(2);
        if has_axis_for_rows { self.shape[self.shape.len() - 1] } else { 1 }
    }

    /// Whether there is a label for each number in `output`.
    pub fn are_as_wide_as(&self, output: &TensorType) -> bool {
        // One label beside an axis of open length picks a position on it.
        let has_open_width =
            output.rank() >= 2 && output.shape[output.rank() - 1].known().is_none();
        let picks_position =
            has_open_width && with_rank_of(&self.shape, &output.shape).last() == Some(&1);
        !self.has_name_lists && !picks_position && fits_shape(&self.shape, &output.shape)
    }

    /// The axis of `output` that the labels pick from, if they have a class number for each position
    /// of its other axes.
    pub fn class_axis(&self, output: &Output) -> Option<ClassAxis> {
        let shape = &output.ty.shape;
        let fits = |axis: usize| {
            let mut others = shape.clone();
            others.remove(axis) != Dim::ONE && fits_shape(&self.shape, &others)
        };
        let last = output.last_axis();
        let fits_last = self.per_row_of(&output.ty) == 1 && !self.are_as_wide_as(&output.ty);
        let on_last = |reason: &str| ClassAxis { axis: last, reason: reason.into() };
        if output.ty.rank() <= 2 {
            return fits_last.then(|| on_last("it has no other"));
        }

        match output.channels {
            Some(channels) if fits(channels.axis) => {
                // A model may also pick a position of a sequence, for each of a few channels.
                let class_count = shape[channels.axis].size().unwrap_or(usize::MAX) as i128;
                let overflows = self.distinct.last().is_some_and(|&label| label >= class_count);
                if channels.axis == last || !overflows || !fits(last) {
                    let reason = format!("the model's last {} puts them there", channels.made_by);
                    return Some(ClassAxis { axis: channels.axis, reason });
                }
            }
            None if fits(1) && !fits(last) => {
                return Some(ClassAxis { axis: 1, reason: "the labels lack that axis".into() });
            }
            None if fits(1) => {
                return Some(on_last(
                    "it is the last, and nothing in the graph or the labels decides",
                ));
            }
            _ => {}
        }
        fits_last.then(|| on_last("the labels lack that axis"))
    }

    /// Whether the labels give each of the classes of `output` a probability, and those add up to 1.
    pub fn are_distributions_for(&self, output: &Output) -> Result<bool> {
        let axis = output.class_axis();
        if self.are_names || !self.are_shares || axis == 0 || !self.are_as_wide_as(&output.ty) {
            return Ok(false);
        }
        let mut add_up = with_rank_of(&self.shape, &output.ty.shape)[axis] > 1;
        for_each_chunk(&self.array, &mut |chunk| {
            let shape = with_rank_of(chunk.values.shape(), &output.ty.shape);
            let lanes = Lanes::new(chunk.values.floats(), &shape, axis);
            let is_one = |start| (lanes.lane(start).sum::<f64>() - 1.0).abs() < SUM_TOLERANCE;
            add_up = add_up && lanes.starts().all(is_one);
            Ok(())
        })?;
        Ok(add_up)
    }

    /// Whether each example has several labels, of which one is 1 and the others are 0.
    pub fn are_one_hot(&self) -> Result<bool> {
        if self.are_names || !self.are_binary || self.shape.len() != 2 || self.shape[1] < 2 {
            return Ok(false);
        }
        let mut has_single_ones = true;
        for_each_chunk(&self.array, &mut |chunk| {
            let values = chunk.values.floats();
            has_single_ones &=
                values.chunks(self.shape[1]).all(|row| row.iter().sum::<f64>() == 1.0);
            Ok(())
        })?;
        Ok(has_single_ones)
    }

    /// Whether the labels mark exactly one of the classes of `output` with a 1, and the rest with 0.
    pub fn are_one_hot_for(&self, output: &Output) -> Result<bool> {
        Ok(self.are_binary && self.are_distributions_for(output)?)
    }
}

fn has_repeats(row: &[i128]) -> bool {
    let mut seen = HashSet::new();
    row.iter().any(|&label| label != i128::from(IGNORED_LABEL) && !seen.insert(label))
}
