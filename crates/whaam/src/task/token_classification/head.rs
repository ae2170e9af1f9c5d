//! Matches a data set's tags to a model's head for each token, or gives the model a new one for them.

use std::collections::{BTreeSet, HashMap};

use whaam_data::composed;
use whaam_ir::{IGNORED_LABEL, bail, ensure};

use crate::data::labels::{as_numbers, shown};
use crate::data::source::Source;
use crate::model::head::Backbone;
use crate::model::metadata::Key;
use crate::task::Request;
use crate::task::language_model::is_hidden_state;
use crate::task::token_classification::columns::{TagColumn, WordColumn};
use crate::{Data, Head, JobOptions, Model, Result};

/// More different tags than this are taken to be a mistake, such as a column of lemmas.
const MOST_TAGS: usize = 10_000;

/// A model whose `output` scores the tags that it records as its classes.
pub(super) struct Tagging {
    pub model: Model,
    pub output: String,
}

/// The position of each of a model's tags among its scores.
pub(super) struct TagNumbers {
    names: Vec<String>,
    positions: HashMap<String, usize>,
    /// Whether a tag that is a number stands for that position.
    takes_positions: bool,
}

/// The head for each token that a model has already.
pub(super) struct ExistingHead {
    pub output: String,
    pub width: usize,
    pub names: Option<Vec<String>>,
}

impl TagNumbers {
    pub fn new(names: Vec<String>) -> Self {
        let positions = names.iter().map(|name| composed(name)).zip(0..).collect();
        Self { takes_positions: as_numbers(&names).is_none(), names, positions }
    }

    /// The position of `tag`, or none for a word that is not to be learnt.
    pub fn find(&self, tag: &str) -> Result<Option<usize>, String> {
        if let Some(&position) = self.positions.get(tag) {
            return Ok(Some(position));
        }
        match tag.parse::<i64>() {
            Ok(IGNORED_LABEL) => Ok(None),
            Ok(number @ 0..) if self.takes_positions && number < self.names.len() as i64 => {
                Ok(Some(number as usize))
            }
            _ => Err(format!("tag '{tag}' is none of the model's, {:?}", shown(&self.names))),
        }
    }
}

impl ExistingHead {
    /// The head of `model`, if it has one. That of a language model looks the same, and has no names.
    pub fn of(model: &Model, data: &Data, job: &JobOptions) -> Result<Option<Self>> {
        let output = match (&job.output, model.default_output()) {
            (Some(name), _) => name.clone(),
            (None, Ok(default)) if !is_hidden_state(&default.name) => default.name,
            _ => return Ok(None),
        };
        let ty = model.type_of(&output)?;
        if ty.rank() != 3 || !ty.dtype.is_float() {
            return Ok(None);
        }
        let Some(width) = ty.shape[2].size() else { return Ok(None) };

        let mut classes = model.fixed_classes()?;
        if classes.is_none() {
            classes = model.declared(&data.model_folders())?.classes;
        }
        let names = classes.map(|classes| classes.names).filter(|names| names.len() == width);
        Ok(Some(Self { output, width, names }))
    }

    /// Its names, or else its positions.
    pub fn names_or_numbers(&self) -> Vec<String> {
        self.names.clone().unwrap_or_else(|| numbers_below(self.width))
    }

    /// The names under which it scores the data's `tags`, if it can.
    fn names_for(&self, tags: &DataTags, trains: bool) -> Option<Vec<String>> {
        let names = self.names_or_numbers();
        let numbers = TagNumbers::new(names.clone());
        let has_all = tags.occurring.iter().all(|tag| numbers.find(tag).is_ok());
        if self.names.is_some() {
            return has_all.then_some(names);
        }
        // A file's own order is likely to be that of a model trained on it. Sorted names are a guess,
        // which only training makes true.
        if tags.in_order.len() == self.width && (trains || tags.is_order_stated) {
            return Some(tags.in_order.clone());
        }
        (has_all && self.width <= 2 * tags.in_order.len()).then_some(names)
    }
}

fn numbers_below(end: usize) -> Vec<String> {
    (0..end).map(|number| number.to_string()).collect()
}

/// Whether `model` names the classes of an output that has a row for each token.
pub(super) fn has_named_tags(model: &Model) -> Result<bool> {
    let has_three_axes =
        |output: &crate::TensorInfo| output.shape.as_ref().is_some_and(|shape| shape.len() == 3);
    Ok(model.outputs().iter().all(has_three_axes) && model.classes().is_some())
}

/// The tags of a data set.
struct DataTags {
    occurring: BTreeSet<String>,
    /// The classes of a new head.
    in_order: Vec<String>,
    is_order_stated: bool,
}

impl DataTags {
    /// Reads every row, and so finds those whose tags do not match their words.
    fn read(source: &Source<'_>, model: &Model) -> Result<Self> {
        let words = WordColumn::find(source, model)?;
        let tags = TagColumn::find(source, model)?;
        let mut occurring = BTreeSet::new();
        tags.table.scan(|place, cells| {
            occurring.extend(tags.read(place, cells, words.read(place, cells)?.len())?);
            let name = tags.table.name(tags.column);
            ensure!(
                occurring.len() <= MOST_TAGS,
                Data,
                "column '{name}' has over {MOST_TAGS} different tags; --label names another"
            );
            Ok(())
        })?;
        occurring.remove(&IGNORED_LABEL.to_string());
        ensure!(!occurring.is_empty(), Data, "no word has a tag");

        if let Some(stated) = tags.stated_names() {
            return Ok(Self { occurring, in_order: stated.into(), is_order_stated: true });
        }
        let mut in_order = Vec::from_iter(occurring.iter().cloned());
        let numbers: Option<Vec<usize>> = occurring.iter().map(|tag| tag.parse().ok()).collect();
        match numbers.and_then(|numbers| numbers.into_iter().max()) {
            Some(highest) if highest < MOST_TAGS => in_order = numbers_below(highest + 1),
            // As in most published models, the tag for all other words comes first.
            _ => in_order.sort_by_key(|tag| tag != "O"),
        }
        Ok(Self { occurring, in_order, is_order_stated: false })
    }
}

impl Tagging {
    /// The model of `request` with a head for the tags of its data.
    pub fn for_data(request: &Request<'_>) -> Result<Self> {
        let Request { model, source, job, trains, .. } = *request;
        ensure!(job.pool.is_none(), Options, "a head for each token pools nothing");
        let data = source.data();
        let tags = DataTags::read(source, model).map_err(|error| error.within(data.name()))?;
        let existing =
            if job.head.is_some() && trains { None } else { ExistingHead::of(model, data, job)? };

        let tagging = match existing {
            Some(existing) => match existing.names_for(&tags, trains) {
                Some(names) => Self::with_names(model, existing.output, &names),
                // Reading the data then names the first row with a tag that the model lacks.
                None if !trains && existing.names.is_some() => {
                    Self::with_names(model, existing.output.clone(), &existing.names_or_numbers())
                }
                None if !trains => bail!(
                    Data,
                    "{}: the model has no names for its {} tags; give their numbers, or id2label in a config.json",
                    data.name(),
                    existing.width
                ),
                None => {
                    let output = &existing.output;
                    job.listener.warn([format!("'{output}' does not score all of the data's tags, so a new head replaces it")]);
                    Self::with_new_head(request, &tags)?
                }
            },
            None if trains => Self::with_new_head(request, &tags)?,
            None => bail!(Model, "the model has no head for each token; whaam train adds one"),
        };
        if tagging.model.classes().is_some_and(|names| as_numbers(&names).is_some()) {
            let warning = "the tags are numbers without names, so F1 counts single words and not whole entities";
            job.listener.warn([format!("{}: {warning}", data.name())]);
        }
        Ok(tagging)
    }

    fn with_names(model: &Model, output: String, names: &[String]) -> Self {
        let mut model = model.clone();
        model.record(Key::Classes, &names);
        Self { model, output }
    }

    fn with_new_head(request: &Request<'_>, tags: &DataTags) -> Result<Self> {
        let Request { model, source, job, .. } = *request;
        ensure!(
            tags.occurring.len() > 1,
            Data,
            "{}: all words have the same tag, and a classifier needs two",
            source.data().name()
        );
        let head = Head::new(job.head.as_deref().unwrap_or("auto"))
            .class_names(&tags.in_order)
            .for_each_token();
        let backbone = Backbone::new(model, &head)?;
        job.listener.note(backbone.describe_features());
        Ok(Self { model: backbone.with_head(&head)?, output: "logits".into() })
    }
}
