//! Token classification: each word of a text gets a tag, such as `B-PER` for the start of a name.
//!
//! The model scores the tags at every token, and a word's tag is that of its first token. An example
//! is one window of a text, which is all of it unless the text is too long for the model.

mod answer;
mod columns;
mod entities;
mod head;
mod judge;
mod mistakes;

use whaam_data::text::{Tokenizer, Windows, WordEncoder};
use whaam_ir::IGNORED_LABEL;
use whaam_train::LossKind;

use self::answer::Tagger;
use self::columns::{TagColumn, WordColumn};
use self::head::{TagNumbers, Tagging};
use self::judge::EntityJudge;
use crate::data::examples::Examples;
use crate::data::labels::LABELS;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::data::text_inputs::TextInputs;
use crate::model::metadata::{Key, to_json};
use crate::task::answer::Answerer;
use crate::task::judge::{Judge, Trial};
use crate::task::{Decoder, Prepared, Reason, Request, Task};
use crate::{JobOptions, Loss, Model, Result};

/// The target that says which text each window is from.
const WINDOW_PLACES: &str = "window places";

pub(super) struct TokenClassification;

impl Task for TokenClassification {
    fn name(&self) -> &'static str {
        "token-classification"
    }

    fn loss_names(&self) -> &'static [&'static str] {
        &["cross-entropy"]
    }

    fn takes_head(&self) -> bool {
        true
    }

    fn claims_outright(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        Ok(columns::has_tagged_words(source, model)?.then_some("the data has a tag for each word"))
    }

    fn prepare(&self, request: &Request<'_>) -> Result<Option<Prepared>> {
        let Tagging { model, output } = Tagging::for_data(request)?;
        let loss = Loss::new(&output, LossKind::CROSS_ENTROPY);
        Ok(Some(Prepared { model, output, loss, options: request.options.clone() }))
    }

    fn encode(&self, source: Source<'_>, inputs: &ModelInputs<'_>, _: &str) -> Result<Examples> {
        source.read_with(|| {
            encode_words(&source, inputs, Some(TagColumn::find(&source, inputs.model)?))
        })
    }

    fn judge<'a>(&self, trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        Ok(Some(Box::new(EntityJudge::new(trial)?)))
    }

    fn claims_to_answer(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        let is_claimed = columns::has_words(source, model)? && head::has_named_tags(model)?;
        Ok(is_claimed.then_some("the data has words, and the model names a tag for each token"))
    }

    fn encode_inputs(&self, source: Source<'_>, inputs: &ModelInputs<'_>) -> Result<Examples> {
        if is_tokenized(&source, inputs.model) {
            return source.encode(inputs, Targets::None);
        }
        source.read_with(|| encode_words(&source, inputs, None))
    }

    fn answerer(
        &self,
        model: &Model,
        source: Source<'_>,
        job: &JobOptions,
    ) -> Result<Option<Box<dyn Answerer>>> {
        // Finished tokens do not tell where words start, so they get only the model's outputs.
        if is_tokenized(&source, model) {
            return Ok(None);
        }
        Ok(Some(Box::new(Tagger::new(model, source, job)?)))
    }

    /// The classes are those of tokens, and not of examples.
    fn decoder(
        &self,
        _: &Model,
        _: &whaam_ir::Program,
        _: &Examples,
    ) -> Result<Option<Box<dyn Decoder>>> {
        Ok(None)
    }
}

/// Whether the data has the model's inputs, and no words.
fn is_tokenized(source: &Source<'_>, model: &Model) -> bool {
    source.table().is_none()
        || (source.has("input_ids") && WordColumn::find(source, model).is_err())
}

/// The windows of all texts. Without `tags`, the labels are 0 at each word's first token.
fn encode_words(
    source: &Source<'_>,
    inputs: &ModelInputs<'_>,
    tags: Option<TagColumn<'_>>,
) -> Result<Examples> {
    let model = inputs.model;
    let data = source.data();
    let words = WordColumn::find(source, model)?;
    let table = words.table;
    let numbers = TagNumbers::new(model.recorded(Key::Classes)?.unwrap_or_default());

    let text_inputs = TextInputs::new(&inputs.fed_by(|_| false))?;
    let mut recipe = data.tokenizer_recipe(model)?;
    recipe.max_length = text_inputs.max_length(data, recipe.max_length)?;
    recipe.separate_words();
    let tokenizer = Tokenizer::new(&recipe)?;

    let mut encoder = WordEncoder::new(&tokenizer)?;
    table.scan(|place, cells| {
        let words = words.read(place, cells)?;
        let mut labels = vec![0; words.len()];
        if let Some(tags) = &tags {
            for (label, tag) in labels.iter_mut().zip(tags.read(place, cells, words.len())?) {
                let number =
                    numbers.find(&tag).map_err(|why| table.bad_cell(place, tags.column, why))?;
                *label = number.map_or(IGNORED_LABEL as i32, |number| number as i32);
            }
        }
        encoder.push(&words, &labels)
    })?;
    let Windows { tokens, places } = encoder.finish()?;

    let mut examples = Examples { table: Some(table.clone()), ..Examples::default() };
    examples.warnings.clone_from(&tokens.notes);
    examples.add_target(LABELS, tokens.labels.clone());
    examples.add_target(WINDOW_PLACES, places);
    text_inputs.feed(&[tokens], &mut examples)?;
    examples.add_metadata(Key::Tokenizer, to_json(&recipe));
    if let Some(tags) = tags {
        let names = [table.name(words.column), table.name(tags.column)];
        examples.notes.push(format!(
            "Reading words from the column '{}', and tags from '{}'",
            names[0], names[1]
        ));
        examples.add_metadata(Key::TaggedColumns, to_json(&names));
    }
    Ok(examples)
}
