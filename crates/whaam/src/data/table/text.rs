//! Feeds a model from columns of text, through a Hugging Face tokenizer.

use whaam_data::text::{InstructionColumns, Layout, Purpose, Recipe, Tokenizer, holds_messages};
use whaam_ir::bail;

use crate::Result;
use crate::data::source::Targets;
use crate::data::table::Encoder;
use crate::data::text_inputs::TextInputs;
use crate::model::metadata::{Key, to_json};
use crate::task::language_model::is_language_model;

/// The columns that are read without being named, in order of preference.
pub(super) const LANGUAGE_MODEL_COLUMNS: [&[&str]; 5] =
    [&[MESSAGES], &PROMPT_COLUMNS, &["text"], &["conversations"], &["conversation"]];
const LABELLED_TEXT_COLUMNS: [&[&str]; 3] = [&["text", "text_pair"], &["text"], &["sentence"]];
const MESSAGES: &str = "messages";
const PROMPT_COLUMNS: [&str; 2] = ["prompt", "completion"];
/// What data sets call a text that answers another.
const ANSWER_COLUMNS: [&str; 6] =
    ["answer", "response", "completion", "output", "target", "summary"];
const SYSTEM: &str = "system";
/// Alpaca's columns, of which the instruction and the output are needed.
const INSTRUCTION_COLUMNS: [&str; 5] = [SYSTEM, "history", "instruction", "input", "output"];

impl Encoder<'_> {
    /// Adds every input to the examples, with a language model's labels, and returns the columns
    /// that it read.
    pub(super) fn encode_text(&mut self, targets: Targets<'_>) -> Result<Vec<usize>> {
        let purpose = match targets {
            Targets::Tokens { .. } | Targets::Pairs { .. } => Purpose::Learn,
            Targets::None if is_language_model(self.model)? => Purpose::Continue,
            Targets::None | Targets::Labels { .. } => Purpose::Read,
        };
        let mut recipe = self.source.data.tokenizer_recipe(self.model)?;
        let inputs = TextInputs::new(&self.ports)?;
        recipe.max_length = inputs.max_length(self.source.data, recipe.max_length)?;

        let prefixes = inputs.prefixes();
        let are_pairs = matches!(targets, Targets::Pairs { .. });
        let columns = if are_pairs {
            self.pair_columns()?
        } else {
            self.text_columns(prefixes.len(), purpose)?
        };
        if matches!(targets, Targets::Tokens { .. }) {
            self.mention_pairs(&columns);
        }
        let is_masked = inputs.is_masked();
        if !self.may_need_left_padding(is_masked) {
            recipe.pad_on_right();
        }
        let tokenizer = Tokenizer::new(&recipe)?;

        // Each call of a model in a custom loss takes its own column, if there are as many.
        // Otherwise all calls see the same tokens.
        let is_column_per_call =
            prefixes.len() > 1 && prefixes.len() == columns.len() && purpose != Purpose::Learn;
        let groups =
            if is_column_per_call { columns.chunks(1).collect() } else { vec![&columns[..]] };
        let mut tokenized = Vec::new();
        for group in groups {
            let layout = if are_pairs {
                self.pair_layout(group)?
            } else {
                self.layout(group, purpose, &recipe)?
            };
            // Plain texts may be for a classifier of tokens, whose output looks like a language model's.
            let is_plain = matches!(layout, Layout::Single(_) | Layout::Pair { .. });
            let purpose = if is_plain && !self.model.has_recorded(Key::Loss) {
                Purpose::Read
            } else {
                purpose
            };
            tokenized.push(tokenizer.tokens(&self.source.table, layout, purpose, is_masked)?);
        }

        inputs.feed(&tokenized, &mut self.examples)?;
        if purpose == Purpose::Learn {
            self.examples.labels = Some(tokenized[0].labels.clone());
        }
        for tokens in tokenized {
            self.examples.warnings.extend(tokens.notes);
        }
        self.examples.add_metadata(Key::Tokenizer, to_json(&recipe));
        Ok(columns)
    }

    /// Only a model that picks a position itself can need its tokenizer's side. On the right, each text
    /// gives what it would alone, and each token keeps the place of its label.
    fn may_need_left_padding(&self, is_masked: bool) -> bool {
        if whaam_edit::has_new_head(&self.model.document) {
            return !is_masked;
        }
        let outputs = self.model.outputs();
        outputs.iter().any(|output| output.shape.as_ref().is_none_or(|shape| shape.len() < 3))
    }

    fn text_columns(&self, call_count: usize, purpose: Purpose) -> Result<Vec<usize>> {
        if self.chosen_columns.is_some() || call_count != 1 {
            return self.non_numeric_columns();
        }
        let table = &self.source.table;
        let usual = match purpose {
            Purpose::Learn => LANGUAGE_MODEL_COLUMNS.to_vec(),
            Purpose::Continue => [&LABELLED_TEXT_COLUMNS[..], &LANGUAGE_MODEL_COLUMNS].concat(),
            Purpose::Read => [&LABELLED_TEXT_COLUMNS[..], &[&[MESSAGES]]].concat(),
        };
        for names in usual {
            if names.iter().all(|name| table.has(name)) {
                let columns = self.source.positions(names)?;
                // Under these names, a table may also have a conversation's number or title.
                let is_doubtful = names[0].starts_with("conversation")
                    || (names == [MESSAGES] && purpose == Purpose::Read);
                if !is_doubtful || self.holds_messages(columns[0])? {
                    return Ok(columns);
                }
            }
        }
        if purpose != Purpose::Read && table.has("instruction") && table.has("output") {
            let mut names = INSTRUCTION_COLUMNS.to_vec();
            names.retain(|name| table.has(name));
            return self.source.positions(&names);
        }
        self.non_numeric_columns()
    }

    /// How `columns` make one sequence of tokens.
    fn layout(&mut self, columns: &[usize], purpose: Purpose, recipe: &Recipe) -> Result<Layout> {
        let mut is_chat = false;
        for &column in columns {
            is_chat |= self.holds_messages(column)?;
        }
        if is_chat && purpose == Purpose::Read {
            is_chat = recipe.follows_transformers && recipe.has_chat_template();
            if !is_chat {
                self.warn("the messages are read as JSON text, not through a chat template");
            }
        }
        let is_learnt = purpose == Purpose::Learn;
        let is_prompted = match purpose {
            Purpose::Learn => true,
            Purpose::Continue => {
                let are_named = |names: [&str; 2]| {
                    columns.iter().zip(names).all(|(&column, name)| self.is_named(column, name))
                };
                self.model.has_recorded(Key::Loss)
                    || are_named(PROMPT_COLUMNS)
                    || are_named(["instruction", "output"])
            }
            Purpose::Read => false,
        };

        Ok(match *columns {
            [column] if is_chat || (is_learnt && self.is_named(column, MESSAGES)) => {
                Layout::Chat { messages: column, system: self.system_column(column)? }
            }
            [column] if is_learnt => Layout::Document(column),
            [column] => Layout::Single(column),
            [prompt, completion] if is_chat || is_prompted => {
                if !is_chat && recipe.has_chat_template() && self.is_named(prompt, "instruction") {
                    self.warn(
                        "the two columns are joined as plain text; Alpaca's go through the chat \
                         template if there is a column 'input', even an empty one",
                    );
                }
                if is_learnt {
                    self.doubt_prompt(prompt, completion);
                }
                Layout::Completion { prompt, completion }
            }
            [first, second] => Layout::Pair { first, second },
            _ => match self.instruction_columns(columns) {
                Some(columns) if purpose != Purpose::Read => Layout::Instruction(columns),
                _ => bail!(
                    Data,
                    "expected one or two columns of text, found {:?}. Name the columns to use",
                    self.source.names(columns)
                ),
            },
        })
    }

    /// Warns if the names of a table's columns suggest another prompt and completion than these.
    fn doubt_prompt(&mut self, prompt: usize, completion: usize) {
        let is_reversed = ANSWER_COLUMNS.iter().any(|name| self.is_named(prompt, name));
        if self.chosen_columns.is_none() && (is_reversed || self.is_named(completion, "rejected")) {
            let table = &self.source.table;
            self.warn(&format!(
                "'{}' is taken for the prompt and '{}' is learnt, by their order; --columns \
                 chooses otherwise",
                table.name(prompt),
                table.name(completion)
            ));
        }
        let reads_system = self.is_named(prompt, SYSTEM) || self.is_named(completion, SYSTEM);
        if self.source.table.has(SYSTEM) && !reads_system {
            self.warn("the column 'system' is not read; make it part of the prompt");
        }
    }

    /// ShareGPT's data sets may have the system message in a column. Transformers knows of none.
    fn system_column(&mut self, messages: usize) -> Result<Option<usize>> {
        if !self.source.table.has(SYSTEM) {
            return Ok(None);
        }
        if self.is_named(messages, MESSAGES) {
            self.warn("the column 'system' is not read; make it the first of the messages");
            return Ok(None);
        }
        self.source.table.column(SYSTEM).map(Some)
    }

    /// What each of `columns` is, if all are Alpaca's.
    fn instruction_columns(&self, columns: &[usize]) -> Option<InstructionColumns> {
        let found = INSTRUCTION_COLUMNS
            .map(|name| columns.iter().copied().find(|&column| self.is_named(column, name)));
        if found.iter().flatten().count() < columns.len() {
            return None;
        }
        let [system, history, instruction, input, output] = found;
        Some(InstructionColumns {
            instruction: instruction?,
            input,
            output: output?,
            system,
            history,
        })
    }

    /// Whether the column's first cell is a list of messages.
    fn holds_messages(&self, column: usize) -> Result<bool> {
        self.source.table.with_row(0, |_, cells| Ok(holds_messages(cells[column])))
    }

    fn is_named(&self, column: usize, name: &str) -> bool {
        self.source.table.name(column).eq_ignore_ascii_case(name)
    }

    fn warn(&mut self, warning: &str) {
        self.examples.warnings.push(warning.into());
    }
}
