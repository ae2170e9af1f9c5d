//! The language of each clip, which a multilingual Whisper is told before it writes.
//!
//! It comes from a column, or from the model's settings. Without either, a job that needs labels has
//! the model listen to a few clips, and a prediction has it listen to each.

use whaam_data::audio::Clips;
use whaam_data::{Sequences, Table};
use whaam_ir::bail;

use super::{clip_column, holds_tensors};
use crate::data::examples::Examples;
use crate::generate::config::{GenerationConfig, Opening};
use crate::model::metadata::Key;
use crate::task::Request;
use crate::task::writing::generating::{Generating, LANGUAGE};
use crate::tensor::NamedTensor;
use crate::{Model, Result};

const LANGUAGE_COLUMN: &str = "language";
/// How many clips the model listens to.
const SAMPLE_SIZE: usize = 7;

/// The model of `request`, with a record of the language of all clips unless the data has a column.
pub(super) fn with_settled_language(request: &Request<'_>) -> Result<Model> {
    let &Request { source, job, .. } = request;
    let mut model = request.model.clone();
    if holds_tensors(source, &model)? {
        return Ok(model);
    }
    let mut config = GenerationConfig::of(&model, source.data().tokenizer.as_deref())?;
    let mut opening = config.required_opening()?.clone();
    if source.has(LANGUAGE_COLUMN) {
        opening.language = None;
    } else if opening.lacks_language() {
        let heard = hear_languages(request).map_err(|error| error.within(source.data().name()))?;
        let codes: Vec<_> = heard.iter().map(|&token| opening.languages.code(token)).collect();
        let name = source.data().name();
        let finding =
            format!("in {} of the clips, the model hears {}", heard.len(), codes.join(", "));
        let Some(language) = clear_winner(&heard) else {
            bail!(
                Data,
                "{name}: the language is unclear: {finding}. Add a column '{LANGUAGE_COLUMN}' with each clip's code, such as en"
            );
        };
        if heard.iter().all(|&token| token == language) {
            job.listener.note(format_args!("Listening for the language: {finding}"));
        } else {
            job.listener.warn([format!(
                "{name}: {finding}; if the languages really differ, add a column '{LANGUAGE_COLUMN}'"
            )]);
        }
        opening.language = Some(language);
    }
    config.opening = Some(opening);
    model.record(Key::Generation, &config);
    Ok(model)
}

/// The language of at least half of the clips, if no other has half as many. A small model's mistakes
/// are spread over many languages, while a real second language comes again and again.
fn clear_winner(heard: &[u32]) -> Option<u32> {
    let votes = |token: &u32| heard.iter().filter(|other| *other == token).count();
    let winner = heard.iter().copied().max_by_key(votes)?;
    let runner_up = heard.iter().filter(|&&token| token != winner).map(votes).max().unwrap_or(0);
    (2 * votes(&winner) >= heard.len() && votes(&winner) > 2 * runner_up).then_some(winner)
}

/// The likeliest language of each of a few clips, which are spread over the data.
fn hear_languages(request: &Request<'_>) -> Result<Vec<u32>> {
    let &Request { model, source, options, .. } = request;
    let audio = clip_column(source, model)?;
    let count = audio.table.count();
    let size = SAMPLE_SIZE.min(count);
    // With even steps, all rows could fall on one language where languages take turns.
    let step = count / size;
    let rows: Vec<_> = (0..size).map(|part| part * step + part % step).collect();
    let features = Clips::features_of(
        audio.table.clone(),
        audio.column,
        audio.folder,
        &audio.features,
        &rows,
    )?;

    let input = &model.inputs()[0];
    let features = features.view().cast(input.dtype.unwrap_or(features.dtype()))?;
    let writer = Generating::new(model, source.data(), &options.for_inference())?;
    writer.generator().languages_of(&[NamedTensor::new(&input.name, features)])
}

/// Gives `examples` the languages in the table's column, and returns that. `are_needed` says whether
/// it is an error if nothing tells them.
pub(super) fn add_languages(
    examples: &mut Examples,
    table: &Table,
    opening: &Opening,
    are_needed: bool,
) -> Result<Option<usize>> {
    if opening.languages.is_empty() {
        return Ok(None);
    }
    if !table.has(LANGUAGE_COLUMN) {
        let source = match opening.language {
            Some(token) => {
                format!("All clips are taken to be in '{}'", opening.languages.code(token))
            }
            None if are_needed => {
                bail!(Data, "it lacks the column '{LANGUAGE_COLUMN}', which the training data has")
            }
            None => "The model detects each clip's language".into(),
        };
        examples.notes.push(format!("{source}; a column '{LANGUAGE_COLUMN}' can say otherwise"));
        return Ok(None);
    }

    let column = table.column(LANGUAGE_COLUMN)?;
    let mut tokens = Sequences::default();
    table.scan(|place, cells| {
        let token = opening.languages.token(table.cell(place, cells, column)?);
        tokens.push(&[token.map_err(|why| table.bad_cell(place, column, why))? as i32])
    })?;
    examples.add_target(LANGUAGE, tokens.finish(0)?);
    Ok(Some(column))
}

#[cfg(test)]
mod tests {
    use super::clear_winner;

    #[test]
    fn scattered_mistakes_are_outvoted_but_a_second_language_is_not() {
        assert_eq!(clear_winner(&[1, 1, 2, 1, 3, 1, 4]), Some(1));
        assert_eq!(clear_winner(&[1, 2, 1, 2, 1, 2, 1]), None);
        assert_eq!(clear_winner(&[1, 1, 1, 2, 3, 4, 5]), None);
        assert_eq!(clear_winner(&[1, 2]), None);
    }
}
