//! Checks all labels of a data set before a run, and encodes them for the loss a batch at a time.

use std::collections::HashMap;

use whaam_data::{Array, BatchOptions, composed};
use whaam_ir::{DType, IGNORED_LABEL, Tensor, ensure, error};
use whaam_train::LabelKind;

use super::input::{NOT_ONE_HOT, OneHot};
use super::{LabelInput, LabelSummary, as_numbers, names_in, names_of, shown};
use crate::Result;
use crate::data::checks::{Chunk, for_each_chunk};
use crate::data::examples::Examples;
use crate::tensor::NamedTensor;

/// A data set's labels, all of which a loss can take.
pub(crate) struct CheckedLabels {
    input: LabelInput,
    array: Array,
    encoding: Encoding,
}

enum Encoding {
    /// The labels are what the loss takes.
    Numbers,
    /// Each label names a class, and becomes its number.
    Names(ClassNumbers),
    /// Each row lists some of `width` classes, and becomes a 0 or a 1 for each.
    Lists { classes: ClassNumbers, width: usize },
}

/// The position of each class by its name, or `None` for a name that two classes have.
struct ClassNumbers {
    positions: HashMap<String, Option<usize>>,
    /// The first few names, for messages.
    shown: Vec<String>,
}

impl ClassNumbers {
    fn new(classes: &[String]) -> Self {
        let mut positions = HashMap::new();
        for (position, name) in classes.iter().enumerate() {
            positions
                .entry(composed(name))
                .and_modify(|first| *first = None)
                .or_insert(Some(position));
        }
        Self { positions, shown: shown(classes).to_vec() }
    }

    /// The position of the class called `name`, or `None` for a label that `may_be_ignored` and is.
    fn find(&self, name: &str, may_be_ignored: bool) -> Result<Option<usize>, String> {
        match self.positions.get(name) {
            Some(Some(position)) => Ok(Some(*position)),
            Some(None) => Err(format!("two classes are called '{name}'; give class numbers")),
            None if may_be_ignored && name.parse() == Ok(IGNORED_LABEL) => Ok(None),
            None => Err(format!("label '{name}' is none of the model's classes, {:?}", self.shown)),
        }
    }
}

/// A label that no loss can take.
struct BadLabel {
    /// Its position among the elements of its batch.
    position: usize,
    why: String,
}

impl CheckedLabels {
    /// Checks `array`, which holds the labels of `examples`. `classes` are the model's, or none.
    pub fn new(
        input: &LabelInput,
        array: Array,
        examples: &Examples,
        classes: &[String],
    ) -> Result<Self> {
        let encoding = Encoding::choose(input, &array, examples, classes)?;
        // Shorter rows are padded with the ignored label, which only losses on classes know.
        let takes_padding =
            input.port.ty.dtype.is_integer() || matches!(encoding, Encoding::Lists { .. });
        ensure!(
            takes_padding || array.length(0)?.is_none(),
            Data,
            "{}: the rows have different numbers of labels",
            examples.name
        );

        let labels = Self { input: input.clone(), array, encoding };
        for_each_chunk(&labels.array, &mut |chunk| {
            if matches!(labels.encoding, Encoding::Numbers) {
                return check_numbers(input, examples, chunk);
            }
            let encoded = labels.encode(&chunk.values)?;
            encoded.map(drop).map_err(|bad| examples.bad_element(chunk, bad.position, bad.why))
        })?;
        Ok(labels)
    }

    /// The labels in these `rows`, as the loss's input.
    pub fn batch(&self, rows: &[usize], options: BatchOptions) -> Result<NamedTensor> {
        // A row that was left blank might be no valid label.
        let options = BatchOptions { needed: None, ..options };
        let encoded = self.encode(&self.array.take(rows, options)?)?;
        let tensor = encoded.map_err(|bad| error!(Data, "{}", bad.why))?;
        Ok(NamedTensor::new(&self.input.port.name, tensor))
    }

    fn encode(&self, labels: &Tensor) -> Result<Result<Tensor, BadLabel>> {
        let dtype = self.input.port.ty.dtype;
        let mut shape = labels.shape().to_vec();
        let numbers = match &self.encoding {
            Encoding::Numbers => return labels.view().cast(dtype).map(Ok),
            Encoding::Names(classes) => class_numbers(classes, labels, dtype.is_integer()),
            Encoding::Lists { classes, width } => {
                shape = vec![shape[0], *width];
                multi_hot(classes, labels, *width)
            }
        };
        match numbers {
            Ok(numbers) => Tensor::from_integers(dtype, &shape, numbers).map(Ok),
            Err(bad) => Ok(Err(bad)),
        }
    }
}

impl Encoding {
    fn choose(
        input: &LabelInput,
        array: &Array,
        examples: &Examples,
        classes: &[String],
    ) -> Result<Self> {
        let check_room = |room: usize| {
            ensure!(
                classes.len() <= room,
                Data,
                "{}: the labels name {} classes, {:?}, but the output and the loss have room for {room}",
                examples.name,
                classes.len(),
                shown(classes)
            );
            Ok(())
        };
        // Classes such as 3 and 5 are names, even where an array holds them as numbers.
        let are_renumbered = as_numbers(classes)
            .is_some_and(|numbers| !numbers.into_iter().eq(0..classes.len() as i128));
        let is_text = array.dtype() == DType::String;

        if let Some(width) = input.multi_label_width() {
            let labels = LabelSummary::of(examples)?;
            let is_dense = labels.are_as_wide_as(&input.port.ty) && !labels.are_lists(false);
            let names_one = labels.per_example() == 1 && labels.are_whole;
            if !is_dense && (labels.are_lists(true) || names_one) {
                if is_text || are_renumbered {
                    check_room(width)?;
                    return Ok(Self::Lists { classes: ClassNumbers::new(classes), width });
                }
                let positions: Vec<_> = (0..width).map(|class| class.to_string()).collect();
                return Ok(Self::Lists { classes: ClassNumbers::new(&positions), width });
            }
        }

        // One-hot and multi-hot labels say yes or no to each class, whatever it is called.
        let are_flags = input.one_hot(&array.shape()).is_some()
            || (input.kind == LabelKind::Probabilities && input.multi_label_width() != Some(1));
        if is_text || (are_renumbered && input.class_count.is_some() && !are_flags) {
            check_room(input.class_count.unwrap_or(0))?;
            return Ok(Self::Names(ClassNumbers::new(classes)));
        }
        Ok(Self::Numbers)
    }
}

fn class_numbers(
    classes: &ClassNumbers,
    labels: &Tensor,
    may_be_ignored: bool,
) -> Result<Vec<i128>, BadLabel> {
    let mut numbers = Vec::new();
    for (position, name) in names_of(labels).iter().enumerate() {
        let class = classes.find(name, may_be_ignored).map_err(|why| BadLabel { position, why })?;
        numbers.push(class.map_or(IGNORED_LABEL.into(), |class| class as i128));
    }
    Ok(numbers)
}

/// For each row of `labels`, `width` numbers that are 1 for the classes that it lists.
fn multi_hot(classes: &ClassNumbers, labels: &Tensor, width: usize) -> Result<Vec<i128>, BadLabel> {
    let row_count = labels.shape()[0];
    let mut flags = vec![0; row_count * width];
    for (position, cell) in names_of(labels).iter().enumerate() {
        let row = position / (labels.count() / row_count);
        for name in names_in(cell) {
            // Shorter lists of numbers are padded with the ignored label.
            if let Some(class) =
                classes.find(&name, true).map_err(|why| BadLabel { position, why })?
            {
                flags[row * width + class] = 1;
            }
        }
    }
    Ok(flags)
}

/// Fails at the first label that does not fit the input's type, or is no class.
fn check_numbers(input: &LabelInput, examples: &Examples, chunk: &Chunk) -> Result<()> {
    if let Some(one_hot) = input.one_hot(chunk.values.shape()) {
        return check_one_hot(&one_hot, examples, chunk);
    }
    let dtype = input.port.ty.dtype;
    examples.check_values("label", chunk, dtype)?;

    let Some(class_count) = input.class_count else { return Ok(()) };
    let last_class = class_count as f64 - 1.0;
    for (position, label) in chunk.values.floats().into_iter().enumerate() {
        let is_ignored = dtype.is_integer() && label == IGNORED_LABEL as f64;
        if !is_ignored && !(0.0..=last_class).contains(&label) {
            let why = format!("label {label} is out of range; expected 0 to {last_class}");
            return Err(examples.bad_element(chunk, position, why));
        }
    }
    Ok(())
}

fn check_one_hot(one_hot: &OneHot, examples: &Examples, chunk: &Chunk) -> Result<()> {
    let lanes = one_hot.lanes(&chunk.values.view());
    match lanes.starts().find(|&start| lanes.hot_position(start).is_none()) {
        Some(start) => Err(examples.bad_element(chunk, start, NOT_ONE_HOT)),
        None => Ok(()),
    }
}
