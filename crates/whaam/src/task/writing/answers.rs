//! Makes an encoder-decoder's own inputs and its labels, for the texts that it should write.
//!
//! An answer is the opening, the text's tokens and an end token. The decoder reads all of it but the
//! last token, and each position's label is the token after it.

use std::sync::Arc;

use whaam_data::text::{Recipe, Tokenizer};
use whaam_data::{Array, Sequences, Table};
use whaam_edit::DECODER_TOKENS;
use whaam_ir::{IGNORED_LABEL, Port, Tensor, error};

use super::EXPECTED;
use crate::data::examples::Examples;
use crate::data::labels::LABELS;
use crate::data::source::ModelInputs;
use crate::generate::config::GenerationConfig;
use crate::generate::encoder::DECODER_MASK;
use crate::generate::prompt::needs_tokenizer;
use crate::generate::settings::Settings;
use crate::model::metadata::{Key, to_json};
use crate::{Data, Result};

/// How the answers of one model become tokens.
pub(crate) struct AnswerFormat {
    pub recipe: Recipe,
    pub config: GenerationConfig,
    /// The decoder's inputs that the data must feed.
    ports: Vec<Port>,
}

/// The expected texts.
pub(crate) struct Expected<'a> {
    pub table: &'a Table,
    pub column: usize,
    /// The column of their languages, for a model that has some.
    pub language_column: Option<usize>,
    /// Whether one that is too long is cut. Otherwise it is an error.
    pub may_truncate: bool,
}

/// Whether `port` is one of the inputs that [`AnswerFormat`] feeds.
pub(crate) fn is_for_decoder(port: &Port) -> bool {
    [DECODER_TOKENS, DECODER_MASK].contains(&port.name.as_str())
}

impl AnswerFormat {
    pub fn new(inputs: &ModelInputs<'_>, data: &Data) -> Result<Self> {
        let Settings { recipe, config } = Settings::read(inputs.model, data.tokenizer.as_deref())?;
        let mut recipe = recipe.ok_or_else(needs_tokenizer)?;
        config.required_opening()?;

        let ports = inputs.fed_by(|_| false);
        let token_ports = ports.iter().filter(|port| port.ty.dtype.is_integer());
        let fixed_lengths = token_ports.filter_map(|port| port.ty.shape.get(1)?.size());
        let wanted = data.max_length.unwrap_or(recipe.max_length);
        recipe.max_length = fixed_lengths.chain(config.context).fold(wanted, usize::min);
        recipe.pad_on_right();

        let ports = ports.into_iter().filter(|port| is_for_decoder(port)).cloned().collect();
        Ok(Self { recipe, config, ports })
    }

    /// Adds the decoder's inputs and the labels for `expected` to `examples`.
    pub fn add_answers(
        &self,
        examples: &mut Examples,
        tokenizer: &Tokenizer<'_>,
        expected: &Expected<'_>,
    ) -> Result<()> {
        let &Expected { table, column, .. } = expected;
        let opening = self.config.required_opening()?;
        let stated_end = self.config.end_tokens.iter().flatten().next().copied();
        let end = tokenizer.end_token().or(stated_end);
        let end = end.ok_or_else(|| error!(Data, "the tokenizer names no end token"))?;
        let max_length = self.recipe.max_length;

        let mut columns = AnswerColumns::default();
        let mut truncated = 0;
        let mut unknown = UnknownTokens::default();
        table.scan(|place, cells| {
            let bad_cell = |column, why: String| table.bad_cell(place, column, why);
            let mut language = None;
            if let Some(column) = expected.language_column {
                let token = opening.languages.token(table.cell(place, cells, column)?);
                language = Some(token.map_err(|why| bad_cell(column, why))?);
            }
            let mut answer = opening.tokens(language);

            // Forced tokens take the place of those that the tokenizer would put first.
            let adds_special_tokens = opening.forced.is_empty();
            let text = table.cell(place, cells, column)?.trim();
            let tokens = tokenizer.encode_start(text, adds_special_tokens);
            let tokens = tokens.map_err(|why| bad_cell(column, why))?;
            let tokens = tokens.strip_suffix(&[end]).unwrap_or(&tokens);
            answer.extend(tokens.strip_prefix(&[opening.start]).unwrap_or(tokens));
            if tokenizer.unknown_token().is_some_and(|token| tokens.contains(&token)) {
                unknown.add(table, columns.count)?;
            }

            if answer.len() > max_length {
                if !expected.may_truncate {
                    let why = format!(
                        "the text is too long: the model writes at most {max_length} tokens"
                    );
                    return Err(bad_cell(column, why));
                }
                answer.truncate(max_length);
                truncated += 1;
            }
            answer.push(end);
            columns.push(&answer)
        })?;

        let count = columns.count;
        if truncated > 0 {
            let warning =
                format!("{truncated} of {count} targets were truncated to {max_length} tokens");
            examples.warnings.push(warning);
        }
        if let Some(first) = unknown.first {
            examples.warnings.push(format!(
                "{} of {count} targets have characters that the tokenizer lacks, so the model cannot write them; the first is at {first}",
                unknown.count
            ));
        }
        examples.add_target(LABELS, columns.labels.finish(IGNORED_LABEL as i32)?);
        examples.add_target(EXPECTED, table.text(column)?);
        examples.add_metadata(Key::Labels, to_json(&[table.name(column)]));
        examples.add_metadata(Key::Tokenizer, to_json(&self.recipe));
        examples.add_metadata(Key::Generation, to_json(&self.config));
        // No position sees a later one, so the padding may be any token.
        let tokens = columns.tokens.finish(opening.start as i32)?;
        self.feed_decoder(examples, &tokens, &columns.mask.finish(0)?)
    }

    /// Gives the decoder only its start token, for the raw outputs of `count` examples.
    pub fn add_starts(&self, examples: &mut Examples, count: usize) -> Result<()> {
        let start = self.config.required_opening()?.start;
        let width = self.ports.iter().find_map(|port| port.ty.shape.get(1)?.size()).unwrap_or(1);
        let filled = |value: u32| -> Result<Array> {
            Ok(Arc::new(Tensor::new(&vec![value as i32; count * width], &[count, width])?))
        };
        self.feed_decoder(examples, &filled(start)?, &filled(1)?)
    }

    fn feed_decoder(&self, examples: &mut Examples, tokens: &Array, mask: &Array) -> Result<()> {
        for port in &self.ports {
            let array = if port.name == DECODER_MASK { mask } else { tokens };
            examples.add_input(port, array.clone(), None)?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct AnswerColumns {
    tokens: Sequences,
    mask: Sequences,
    labels: Sequences,
    count: usize,
}

impl AnswerColumns {
    fn push(&mut self, answer: &[u32]) -> Result<()> {
        let answer: Vec<_> = answer.iter().map(|&token| token as i32).collect();
        let read = answer.len() - 1;
        self.count += 1;
        self.tokens.push(&answer[..read])?;
        self.mask.push(&vec![1; read])?;
        self.labels.push(&answer[1..])
    }
}

/// The rows whose texts have the token for an unknown character.
#[derive(Default)]
struct UnknownTokens {
    count: usize,
    first: Option<String>,
}

impl UnknownTokens {
    fn add(&mut self, table: &Table, row: usize) -> Result<()> {
        self.count += 1;
        if self.first.is_none() {
            self.first = Some(table.locate(row)?);
        }
        Ok(())
    }
}
