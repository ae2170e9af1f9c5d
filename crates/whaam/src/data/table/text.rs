//! Feeds a model from columns of text, through a Hugging Face tokenizer.

use whaam_data::text::{Layout, Recipe, Tokenizer};
use whaam_ir::{Port, bail, ensure, error};

use crate::Result;
use crate::data::source::Targets;
use crate::data::table::Encoder;
use crate::model::metadata::{Key, to_json};

/// Which of a tokenizer's results an input takes.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Tokens,
    Mask,
    TypeIds,
}

/// The names that exporters give to such inputs.
const INPUT_NAMES: [(&str, Role); 6] = [
    ("input_ids", Role::Tokens),
    ("tokens", Role::Tokens),
    ("attention_mask", Role::Mask),
    ("input_mask", Role::Mask),
    ("token_type_ids", Role::TypeIds),
    ("segment_ids", Role::TypeIds),
];

/// The columns that are read without being named, in order of preference.
const LANGUAGE_MODEL_COLUMNS: [&[&str]; 3] = [&["messages"], &["prompt", "completion"], &["text"]];
const LABELLED_TEXT_COLUMNS: [&[&str]; 3] = [&["text", "text_pair"], &["text"], &["sentence"]];

/// An input that a tokenizer feeds.
struct TextInput<'a> {
    port: &'a Port,
    role: Role,
    /// What comes before the usual name. Each call of a model in a custom loss has its own prefix.
    prefix: &'a str,
}

impl<'a> TextInput<'a> {
    /// A model's only input takes the tokens, whatever its name.
    fn new(port: &'a Port, is_only_input: bool) -> Result<Self> {
        let by_name = INPUT_NAMES.into_iter().find_map(|(name, role)| {
            Some(Self { port, role, prefix: port.name.strip_suffix(name)? })
        });
        let fallback = is_only_input.then_some(Self { port, role: Role::Tokens, prefix: "" });
        match by_name.or(fallback) {
            // An encoder-decoder's second input takes the answer, not this text again.
            Some(input) if input.prefix != "decoder_" && port.ty.rank() == 2 => Ok(input),
            _ => bail!(
                Data,
                "a tokenizer cannot feed the input '{}' of {}; give it a fixed value, or use an .npz archive",
                port.name,
                port.ty
            ),
        }
    }
}

impl Encoder<'_> {
    /// Adds every input to the examples, with a language model's labels, and returns the columns
    /// that it read.
    pub(super) fn encode_text(&mut self, targets: Targets<'_>) -> Result<Vec<usize>> {
        let is_language_model = matches!(targets, Targets::Tokens { .. });
        let mut recipe = self.tokenizer_recipe()?;
        let mut inputs = Vec::new();
        for &port in &self.ports {
            inputs.push(TextInput::new(port, self.ports.len() == 1)?);
        }
        recipe.max_length = self.max_length(&recipe)?;

        let token_inputs = inputs.iter().filter(|input| input.role == Role::Tokens);
        let prefixes: Vec<_> = token_inputs.map(|input| input.prefix).collect();
        let columns = self.text_columns(prefixes.len(), is_language_model)?;
        let tokenizer = Tokenizer::new(&recipe)?;

        // Each call of a model in a custom loss takes its own column, if there are as many.
        // Otherwise all calls see the same tokens.
        let is_column_per_call =
            prefixes.len() > 1 && prefixes.len() == columns.len() && !is_language_model;
        let groups =
            if is_column_per_call { columns.chunks(1).collect() } else { vec![&columns[..]] };
        let mut tokenized = Vec::new();
        for group in groups {
            let layout = self.layout(group, is_language_model)?;
            tokenized.push(tokenizer.tokens(&self.source.table, layout)?);
        }

        for input in inputs {
            let call = prefixes.iter().position(|prefix| *prefix == input.prefix);
            let tokens = &tokenized[if is_column_per_call { call.unwrap_or(0) } else { 0 }];
            let array = match input.role {
                Role::Tokens => &tokens.ids,
                Role::Mask => &tokens.mask,
                Role::TypeIds => &tokens.type_ids,
            };
            self.examples.add_input(input.port, array.clone(), None)?;
        }
        if is_language_model {
            self.examples.labels = Some(tokenized[0].labels.clone());
        }
        for tokens in tokenized {
            self.examples.warnings.extend(tokens.notes);
        }
        self.examples.add_metadata(Key::Tokenizer, to_json(&recipe));
        Ok(columns)
    }

    /// The tokenizer that the user names, or else the one that the model was trained with.
    fn tokenizer_recipe(&self) -> Result<Recipe> {
        if let Some(path) = &self.source.data.tokenizer {
            return Recipe::open(path);
        }
        self.model
            .recorded(Key::Tokenizer)?
            .ok_or_else(|| error!(Options, "text needs a tokenizer"))
    }

    /// The most tokens in an example. A model that fixes the length can take no more than that.
    fn max_length(&self, recipe: &Recipe) -> Result<usize> {
        let given = self.source.data.max_length;
        let max_length = match self.ports.iter().find_map(|port| port.ty.shape[1].size()) {
            Some(fixed) => given.unwrap_or(fixed).min(fixed),
            None => given.unwrap_or(recipe.max_length),
        };
        ensure!(max_length > 0, Options, "the largest length must be at least 1");
        Ok(max_length)
    }

    fn text_columns(&self, call_count: usize, is_language_model: bool) -> Result<Vec<usize>> {
        if self.chosen_columns.is_none() && call_count == 1 {
            let usual =
                if is_language_model { LANGUAGE_MODEL_COLUMNS } else { LABELLED_TEXT_COLUMNS };
            for names in usual {
                if names.iter().all(|name| self.source.table.has(name)) {
                    return self.source.positions(names);
                }
            }
        }
        self.non_numeric_columns()
    }

    /// How `columns` make one sequence of tokens.
    fn layout(&self, columns: &[usize], is_language_model: bool) -> Result<Layout> {
        Ok(match *columns {
            [column] if !is_language_model => Layout::Single(column),
            [column] if self.holds_messages(column)? => Layout::Chat(column),
            [column] => Layout::Document(column),
            [first, second] if !is_language_model => Layout::Pair { first, second },
            [prompt, completion] => Layout::Completion { prompt, completion },
            _ => bail!(
                Data,
                "expected one or two columns of text, found {:?}. Name the columns to use",
                self.source.names(columns)
            ),
        })
    }

    fn holds_messages(&self, column: usize) -> Result<bool> {
        let table = &self.source.table;
        if table.name(column).eq_ignore_ascii_case("messages") {
            return Ok(true);
        }
        table.with_row(0, |_, cells| Ok(cells[column].trim_start().starts_with("[{")))
    }
}
