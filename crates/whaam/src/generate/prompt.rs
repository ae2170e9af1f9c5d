//! Prompts: the forms that they take, how they become tokens, and which columns of a table hold them.

use std::sync::Arc;

use serde_json::{Value, json};
use whaam_data::Table;
use whaam_data::text::{ChatContext, PromptTokenizer, holds_messages, without_last_answer};
use whaam_edit::is_encoder_decoder;
use whaam_ir::{bail, ensure, error};

use crate::model::metadata::Key;
use crate::{Decoding, Model, Result};

/// The columns that are read without being named, in order of preference.
const PROMPT_COLUMNS: [&str; 6] =
    ["prompt", "messages", "conversations", INSTRUCTION, "question", "text"];
/// The column that an encoder-decoder reads.
pub(crate) const SOURCE_COLUMN: &str = "source";
const INSTRUCTION: &str = "instruction";

/// What a model goes on from. A `&str` or a `String` converts to one.
#[derive(Clone, Debug)]
pub struct Prompt {
    body: Body,
    context: ChatContext,
}

#[derive(Clone, Debug)]
enum Body {
    Text(String),
    /// A text that is laid out as training does it, if there is no chat template.
    Instruction(String),
    /// A JSON list.
    Messages(String),
    Tokens(Vec<u32>),
}

impl Prompt {
    /// A text, which is the user's message if the tokenizer has a chat template.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Body::Text(text.into()))
    }

    /// A conversation, as pairs of a role and its text. If the last is the assistant's, the model goes
    /// on with it.
    pub fn messages<'a>(messages: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let objects =
            messages.into_iter().map(|(role, text)| json!({"role": role, "content": text}));
        Self::from_json_messages(objects.collect::<Value>().to_string())
    }

    /// A conversation as a JSON list of objects, which may have any fields that the template reads.
    pub fn from_json_messages(json: impl Into<String>) -> Self {
        Self::new(Body::Messages(json.into()))
    }

    /// Token ids, which are taken as they are.
    pub fn tokens(ids: impl IntoIterator<Item = u32>) -> Self {
        Self::new(Body::Tokens(ids.into_iter().collect()))
    }

    fn new(body: Body) -> Self {
        Self { body, context: ChatContext::default() }
    }

    pub(super) fn is_text(&self) -> bool {
        matches!(self.body, Body::Text(_) | Body::Instruction(_))
    }

    /// The tokens for an encoder, which has no chat template.
    pub(super) fn encode_source(
        &self,
        tokenizer: Option<&PromptTokenizer>,
        decoding: &Decoding,
    ) -> Result<Vec<u32>> {
        let has_system = decoding.system.is_some() || !self.context.system.trim().is_empty();
        ensure!(!has_system, Options, "an encoder-decoder takes no system message");
        match &self.body {
            Body::Text(text) | Body::Instruction(text) => {
                tokenizer.ok_or_else(needs_tokenizer)?.encode_whole(text)
            }
            Body::Messages(_) => bail!(Options, "an encoder-decoder takes a text, not messages"),
            Body::Tokens(ids) => Ok(ids.clone()),
        }
    }

    pub(super) fn encode(
        &self,
        tokenizer: Option<&PromptTokenizer>,
        decoding: &Decoding,
    ) -> Result<Vec<u32>> {
        let mut context = self.context.clone();
        if context.system.trim().is_empty() {
            context.system = decoding.system.clone().unwrap_or_default();
        }
        let uses_template =
            !decoding.raw && tokenizer.is_some_and(PromptTokenizer::has_chat_template);
        let tokenizer = tokenizer.ok_or_else(needs_tokenizer);
        match &self.body {
            Body::Text(text) | Body::Instruction(text) if uses_template => {
                tokenizer?.encode_question(text, &context)
            }
            Body::Instruction(text) if context.system.trim().is_empty() => {
                tokenizer?.encode_text(&format!("{text}\n\n"))
            }
            Body::Instruction(text) => {
                tokenizer?.encode_text(&format!("{}\n\n{text}\n\n", context.system))
            }
            Body::Messages(_) if decoding.raw => {
                bail!(Options, "messages need the chat template, which raw switches off")
            }
            Body::Messages(messages) => tokenizer?.encode_messages(messages, &context),
            _ if !context.system.trim().is_empty() => bail!(
                Options,
                "a system message needs a chat template, and this prompt goes through none"
            ),
            Body::Text(text) => tokenizer?.encode_text(text),
            Body::Tokens(ids) => Ok(ids.clone()),
        }
    }
}

pub(crate) fn needs_tokenizer() -> crate::Error {
    error!(Options, "text needs a tokenizer, and the model has none; name one with --tokenizer")
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}

/// The prompts in a table.
pub(crate) struct TablePrompts {
    pub table: Arc<Table>,
    pub prompts: Vec<Prompt>,
    /// How they were read, in words.
    pub note: String,
}

impl TablePrompts {
    /// A prompt for each row. It is in the first of the `chosen` columns, or in a usual one, or in the
    /// first that the `model` was trained on. The answers in a table of training data are left out.
    pub fn read(table: Arc<Table>, chosen: Option<&[String]>, model: &Model) -> Result<Self> {
        ensure!(table.count() > 0, Data, "the table is empty");
        let recorded: Vec<String> = model.recorded(Key::Columns)?.unwrap_or_default();
        let trained_on = recorded.first().map(String::as_str);
        let mut names = Vec::new();
        if is_encoder_decoder(&model.document) {
            names.extend(trained_on.into_iter().chain([SOURCE_COLUMN]));
        }
        names.extend(PROMPT_COLUMNS.into_iter().chain(trained_on));
        let found = match chosen.and_then(<[_]>::first) {
            Some(name) => Some(table.column(name)?),
            None => table.first_of(names)?,
        };
        let column = match (found, &table.named_columns()[..]) {
            (Some(column), _) | (None, &[column]) => column,
            (None, all) => bail!(
                Data,
                "expected prompts in one of the columns {PROMPT_COLUMNS:?}, found {}",
                table.list_names(all)
            ),
        };
        let find = |name| table.first_of([name]);
        let is_instruction = table.name(column).eq_ignore_ascii_case(INSTRUCTION);
        let subject = if is_instruction { find("input")? } else { None };
        let system = find("system")?;
        let tools = find("tools")?;
        let documents = find("documents")?;
        let variables = find("chat_template_kwargs")?;

        let mut prompts = Vec::new();
        table.scan(|place, cells| {
            let optional = |column: Option<usize>| column.map_or("", |column| cells[column]);
            let cell = table.cell(place, cells, column)?;
            let body = if holds_messages(cell) {
                let messages = without_last_answer(cell);
                Body::Messages(messages.map_err(|why| table.bad_cell(place, column, why))?)
            } else if !is_instruction {
                Body::Text(cell.into())
            } else if optional(subject).trim().is_empty() {
                Body::Instruction(cell.into())
            } else {
                Body::Instruction(format!("{cell}\n\n{}", optional(subject)))
            };
            let context = ChatContext {
                system: optional(system).into(),
                tools: optional(tools).into(),
                documents: optional(documents).into(),
                variables: optional(variables).into(),
            };
            prompts.push(Prompt { body, context });
            Ok(())
        })?;
        let note = format!("Taking the prompts from the column '{}'", table.name(column));
        Ok(Self { table, prompts, note })
    }
}
