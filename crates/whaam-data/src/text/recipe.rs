//! The facts that decide how text becomes tokens, in the form that exported models store them.
//!
//! `folder.rs` gathers them from Hugging Face's files.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::chat::DEFAULT_TEMPLATE;
use super::folder::find_step;

/// All that decides how text becomes tokens. Exported models hold it as JSON, so the names of its
/// fields are part of a stored format. A field that an export lacks has the meaning it had then.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    /// The whole of `tokenizer.json`, with the changes that the files beside it make.
    pub(super) tokenizer: Value,
    /// The named special tokens, such as `eos_token`, and where the files give them
    /// `eos_token_id`, `pad_token_id`, `chat_template` and `model_max_length`.
    pub(super) settings: Map<String, Value>,
    /// The most tokens in an example.
    pub max_length: usize,
    /// Whether a classifier's cells are read as in Transformers. The first release trimmed them,
    /// and took a list of messages for a text.
    #[serde(default)]
    pub follows_transformers: bool,
    #[serde(default)]
    pub(super) padding_side: Side,
    #[serde(default)]
    pub(super) truncation_side: Side,
    /// Tokens of the vocabulary that are never cut up, though `tokenizer.json` may not say so.
    #[serde(default)]
    pub(super) whole_tokens: Vec<String>,
    /// Whether a special token in a text is cut up like any other text.
    #[serde(default)]
    pub(super) split_special_tokens: bool,
}

/// An end of a sequence.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Side {
    Left,
    #[default]
    Right,
}

impl Recipe {
    /// Whether lists of messages can be made into a text.
    pub fn has_chat_template(&self) -> bool {
        self.settings.contains_key("chat_template")
    }

    /// Pads on the right, whatever the tokenizer's files say.
    pub fn pad_on_right(&mut self) {
        self.padding_side = Side::Right;
    }

    /// Puts a space before each word of a text that is already cut into words. A byte-level tokenizer
    /// would otherwise take them all for the middles of words.
    pub fn separate_words(&mut self) {
        if let Some(step) = find_step(&mut self.tokenizer["pre_tokenizer"], "ByteLevel") {
            step["add_prefix_space"] = true.into();
        }
    }

    /// Makes all text lower case, before the tokenizer's own normaliser sees it.
    pub fn lower_case(&mut self) {
        let mut steps = vec![json!({"type": "Lowercase"})];
        let normalizer = self.tokenizer["normalizer"].take();
        if !normalizer.is_null() {
            steps.push(normalizer);
        }
        self.tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": steps});
    }

    /// The source of the template called `name`. The setting is one template, or a list of named ones.
    pub(super) fn chat_template(&self, name: &str) -> Option<&str> {
        match self.settings.get("chat_template")? {
            Value::Array(templates) => {
                templates.iter().find(|template| template["name"] == name)?["template"].as_str()
            }
            template if name == DEFAULT_TEMPLATE => template.as_str(),
            _ => None,
        }
    }

    /// The variables such as `eos_token` that templates use.
    pub(super) fn special_tokens(&self) -> Map<String, Value> {
        let mut tokens = self.settings.clone();
        tokens.retain(|name, value| value.is_string() && name != "chat_template");
        tokens
    }

    /// The id in a setting such as `eos_token_id`, or the first of several. Some files write -1 for none.
    pub(super) fn stated_id(&self, name: &str) -> Option<u32> {
        let stated = self.settings.get(name)?;
        u32::try_from(stated.get(0).unwrap_or(stated).as_u64()?).ok()
    }

    /// The most tokens that the model takes. Tokenizers without a limit state one of 1e30.
    pub(super) fn stated_max_length(&self) -> Option<usize> {
        let stated = self.settings.get("model_max_length")?.as_f64()?;
        (stated >= 1.0).then_some(stated as usize)
    }
}
