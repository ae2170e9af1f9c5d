//! Turns the texts in a table into the arrays of tokens that a model takes.
//!
//! A [`Recipe`] is read from Hugging Face's own files, so the tokens are those that the model was
//! trained on. A [`Layout`] says what the table's columns hold, and [`Tokenizer::tokens`] encodes
//! every row once, before training.

mod chat;
mod collect;
mod encode;
mod family;
mod folder;
mod identity;
mod preference;
mod prompt;
mod recipe;
mod words;

use whaam_ir::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::chat::conversation::holds_messages;
use self::chat::conversation::{self, Conversation, ExtraCells, Message};
use self::collect::{Batching, TokensBuilder};
use self::encode::Example;
pub use self::encode::Tokenizer;
pub use self::identity::text_hashes;
use self::preference::PairCells;
pub use self::prompt::{ChatContext, PromptTokenizer, without_last_answer};
pub use self::recipe::Recipe;
use self::recipe::Side;
pub use self::words::{WindowPlace, Windows, WordEncoder};
use crate::{Array, Table};

/// What the columns of a table hold. The numbers are the columns' positions.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Layout {
    /// A text.
    Single(usize),
    /// Two texts, which the tokenizer joins.
    Pair { first: usize, second: usize },
    /// A text that is learnt whole, with an end token.
    Document(usize),
    /// A prompt, and the completion that is learnt. Each is a text or a list of messages.
    Completion { prompt: usize, completion: usize },
    /// Messages, of which the assistant's are learnt, and maybe a system message to put first.
    Chat { messages: usize, system: Option<usize> },
    /// Alpaca's columns, of which the output is learnt.
    Instruction(InstructionColumns),
    /// A prompt with two answers, as texts or messages. A batch gets two rows for each example.
    Preference { prompt: Option<usize>, chosen: usize, rejected: usize },
}

/// The columns of [`Layout::Instruction`]. Cells of the optional ones may be blank.
#[derive(Clone, Copy)]
pub struct InstructionColumns {
    /// What the user asks for.
    pub instruction: usize,
    /// What the instruction is about.
    pub input: Option<usize>,
    /// The answer.
    pub output: usize,
    /// A system message.
    pub system: Option<usize>,
    /// Earlier pairs of an instruction and an output, which are learnt too.
    pub history: Option<usize>,
}

/// What the tokens are for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A language model is trained or judged on them.
    Learn,
    /// A language model is run on them.
    Continue,
    /// Any other model reads them.
    Read,
}

impl Layout {
    /// The column that an error about a whole example names.
    fn first_column(self) -> usize {
        match self {
            Self::Single(column) | Self::Document(column) => column,
            Self::Pair { first, .. } => first,
            Self::Completion { prompt, .. } => prompt,
            Self::Chat { messages, .. } => messages,
            Self::Instruction(columns) => columns.instruction,
            Self::Preference { chosen, .. } => chosen,
        }
    }
}

/// The arrays that a model of text takes, each with one row for each row of the table.
pub struct Tokens {
    /// The tokens.
    pub ids: Array,
    /// 1 for each token, and 0 for padding.
    pub mask: Array,
    /// Which text of a pair each token is from.
    pub type_ids: Array,
    /// The tokens that are learnt, with [`whaam_ir::IGNORED_LABEL`] in place of all others.
    pub labels: Array,
    /// What the user should know, such as how many examples were truncated.
    pub notes: Vec<String>,
}

/// One row of a table that is being encoded.
struct Row<'a> {
    table: &'a Table,
    place: &'a str,
    cells: &'a [&'a str],
    extras: ExtraColumns,
}

/// The columns that a chat template is given beside the messages, under TRL's names.
#[derive(Clone, Copy)]
struct ExtraColumns {
    tools: Option<usize>,
    documents: Option<usize>,
    variables: Option<usize>,
}

impl Tokenizer<'_> {
    /// Encodes each row of `table`. `is_masked` says whether the model is told where padding is.
    pub fn tokens(
        &self,
        table: &Table,
        layout: Layout,
        purpose: Purpose,
        is_masked: bool,
    ) -> Result<Tokens> {
        let find = |name| table.has(name).then(|| table.column(name)).transpose();
        let extras = ExtraColumns {
            tools: find("tools")?,
            documents: find("documents")?,
            variables: find("chat_template_kwargs")?,
        };
        let mut builder = TokensBuilder::default();
        table.scan(|place, cells| {
            for example in self.encode_row(&Row { table, place, cells, extras }, layout, purpose)? {
                builder.push(example)?;
            }
            Ok(())
        })?;

        let batching = Batching {
            // Masked padding may be any token.
            padding_id: self.padding.or(self.end).map_or(0, |token| token.id),
            // No token of a language model sees what follows it, so with padding on the right each
            // example gives what it would alone. The left is for generating.
            padding_side: match purpose {
                Purpose::Learn | Purpose::Continue => Side::Right,
                Purpose::Read => self.recipe.padding_side,
            },
            is_paired: matches!(layout, Layout::Preference { .. }),
            digest: self.has_read_clock().then(|| self.timeless_digest(table)).transpose()?,
        };

        let mut notes = Vec::new();
        let is_padding_read =
            purpose == Purpose::Read && !is_masked && builder.shortest != Some(builder.longest);
        if is_padding_read && self.padding.is_none_or(|token| token.is_assumed) {
            notes.push(format!(
                "the model takes no mask and the tokenizer names no pad_token, so texts are padded with {}",
                self.spell(batching.padding_id)
            ));
        }
        if matches!(layout, Layout::Document(_) | Layout::Completion { .. })
            && let Some(end) = self.end.filter(|token| token.is_assumed)
        {
            notes.push(format!(
                "the tokenizer names no eos_token, so texts end with {}; give its whole folder",
                self.spell(end.id)
            ));
        }
        if let Some(stated) = self.recipe.stated_max_length()
            && builder.longest > stated
        {
            let longest = builder.longest;
            notes.push(format!(
                "an example has {longest} tokens, but the tokenizer's model_max_length is {stated}"
            ));
        }

        let mut tokens = builder.finish(self.recipe.max_length, batching)?;
        tokens.notes.extend(notes);
        Ok(tokens)
    }

    /// A hash of what the tokens are made from, so that a run whose template writes the date can be
    /// resumed on another day.
    fn timeless_digest(&self, table: &Table) -> Result<u64> {
        let recipe = serde_json::to_vec(self.recipe).unwrap_or_default();
        let mut digest = xxh3_64_with_seed(&recipe, 0);
        table.scan(|_, cells| {
            for cell in cells {
                digest = xxh3_64_with_seed(cell.as_bytes(), digest);
            }
            Ok(())
        })?;
        Ok(digest)
    }

    fn encode_row(&self, row: &Row<'_>, layout: Layout, purpose: Purpose) -> Result<Vec<Example>> {
        let text = |column| {
            let cell = row.cell(column);
            if self.recipe.follows_transformers { cell } else { cell.map(str::trim) }
        };
        let bad_cell = |why| row.table.bad_cell(row.place, layout.first_column(), why);
        let encoded = match layout {
            Layout::Single(column) => self.encode_texts(text(column)?, None),
            Layout::Pair { first, second } => self.encode_texts(text(first)?, Some(text(second)?)),
            Layout::Document(column) => self.encode_completion("", row.cell(column)?),
            Layout::Completion { prompt, completion } => {
                self.encode_prompted(row, row.cell(prompt)?, row.cell(completion)?, purpose)
            }
            Layout::Chat { messages, system } => conversation::parse_messages(row.cell(messages)?)
                .and_then(|messages| {
                    let messages = with_system(row.optional(system), messages);
                    self.encode_chat(&row.conversation(messages, 0)?, purpose)
                }),
            Layout::Instruction(columns) => {
                let instruction = row.cell(columns.instruction)?;
                let output = row.cell(columns.output)?;
                self.encode_instruction(row, columns, instruction, output, purpose)
            }
            Layout::Preference { prompt, chosen, rejected } => {
                let prompt = prompt.map(|column| row.cell(column)).transpose()?;
                let cells = PairCells { prompt, answers: [row.cell(chosen)?, row.cell(rejected)?] };
                return self.encode_pair(row, &cells).map(Vec::from).map_err(bad_cell);
            }
        };

        let example = encoded.map_err(bad_cell)?;
        if example.ids.is_empty() {
            return Err(bad_cell("the text gives no tokens".into()));
        }
        Ok(vec![example])
    }

    /// If only one of the two is a list of messages, the other is the content of one message.
    fn encode_prompted(
        &self,
        row: &Row<'_>,
        prompt: &str,
        completion: &str,
        purpose: Purpose,
    ) -> Result<Example, String> {
        let is_chat = holds_messages(prompt) || holds_messages(completion);
        if !is_chat && purpose == Purpose::Read {
            return self.encode_texts(prompt, Some(completion));
        }
        if !is_chat {
            return self.encode_completion(prompt, completion);
        }
        let mut messages = conversation::messages_or_one(prompt, "user")?;
        let prompt_len = messages.len();
        messages.extend(conversation::messages_or_one(completion, "assistant")?);
        self.encode_chat(&row.conversation(messages, prompt_len)?, purpose)
    }

    fn encode_instruction(
        &self,
        row: &Row<'_>,
        columns: InstructionColumns,
        instruction: &str,
        output: &str,
        purpose: Purpose,
    ) -> Result<Example, String> {
        let paragraphs = |texts: &[&str]| {
            let filled = texts.iter().copied().filter(|text| !text.trim().is_empty());
            filled.collect::<Vec<_>>().join("\n\n")
        };
        let system = row.optional(columns.system);
        let question = paragraphs(&[instruction, row.optional(columns.input)]);
        let mut messages = conversation::parse_history(row.optional(columns.history))?;
        if !self.recipe.has_chat_template() && messages.is_empty() {
            let prompt = paragraphs(&[system, &question]) + "\n\n";
            let mut example = self.encode_completion(&prompt, output)?;
            example
                .remarks
                .push("are joined by blank lines, as the tokenizer has no chat template");
            return Ok(example);
        }
        messages.push(conversation::message("user", &question));
        messages.push(conversation::message("assistant", output));
        self.encode_chat(&row.conversation(with_system(system, messages), 0)?, purpose)
    }
}

impl<'a> Row<'a> {
    /// A cell that must not be blank.
    fn cell(&self, column: usize) -> Result<&'a str> {
        self.table.cell(self.place, self.cells, column)
    }

    /// A cell that is blank if the table lacks its column.
    fn optional(&self, column: Option<usize>) -> &'a str {
        column.map_or("", |column| self.cells[column])
    }

    fn conversation(
        &self,
        messages: Vec<Message>,
        prompt_len: usize,
    ) -> Result<Conversation, String> {
        let cells = ExtraCells {
            tools: self.optional(self.extras.tools),
            documents: self.optional(self.extras.documents),
            variables: self.optional(self.extras.variables),
        };
        Conversation::new(messages, prompt_len, &cells)
    }
}

/// `messages` after the system message `system`, unless that is blank or they have their own.
fn with_system(system: &str, mut messages: Vec<Message>) -> Vec<Message> {
    let has_system = messages.first().is_some_and(|first| conversation::has_role(first, "system"));
    if !has_system && !system.trim().is_empty() {
        messages.insert(0, conversation::message("system", system));
    }
    messages
}
