//! What the files beside a language model say of generation: where a reply ends, and how long a text may be.

use std::path::Path;

use serde_json::Value;
use whaam_data::destination::folder_of;
use whaam_data::text::{PromptTokenizer, Recipe};
use whaam_edit::no_decoder;

use crate::model::folder::{GENAI_CONFIG, has_tokenizer, read_settings};
use crate::model::metadata::Key;
use crate::{Model, Result};

/// What Transformers' configurations call the length of the context.
const CONTEXT_KEYS: [&str; 4] =
    ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length"];

pub(super) struct Settings {
    pub tokenizer: Option<PromptTokenizer>,
    pub end_tokens: Vec<u32>,
    pub context: Option<usize>,
}

impl Settings {
    /// The tokenizer is the `named` one, or the one that `model` was trained with, or the one beside it.
    /// The other settings are in the folder that the model was loaded as, or else beside a tokenizer file.
    pub fn read(model: &Model, named: Option<&Path>) -> Result<Self> {
        let root = model.folder.as_ref().map(|folder| folder.root.as_path());
        let beside =
            root.or(model.path.as_deref().map(folder_of)).filter(|folder| has_tokenizer(folder));
        let mut folder = root;
        let recipe = if let Some(path) = named {
            folder = folder.or(Some(if path.is_dir() { path } else { folder_of(path) }));
            Some(Recipe::open(path)?)
        } else if let Some(recorded) = model.recorded(Key::Tokenizer)? {
            folder = folder.or(beside);
            Some(recorded)
        } else {
            folder = folder.or(beside);
            beside.map(Recipe::open).transpose()?
        };
        let tokenizer = recipe.map(PromptTokenizer::new).transpose()?;

        let read = |name| folder.map_or(Ok(Value::Null), |folder| read_settings(folder, name));
        let genai = read(GENAI_CONFIG)?;
        let generation = read("generation_config.json")?;
        let config = read("config.json")?;

        // Such a model's inputs and outputs are those of a decoder.
        if let Some(kind) = config["architectures"][0].as_str()
            && kind.ends_with("ForMaskedLM")
        {
            return Err(no_decoder(format_args!("config.json calls it {kind}")));
        }

        // Each tool reads the first of these that it finds. Training teaches the tokenizer's token.
        let mut stated = vec![
            &genai["model"]["eos_token_id"],
            &generation["eos_token_id"],
            &config["eos_token_id"],
        ];
        stated.extend(tokenizer.as_ref().map(PromptTokenizer::stated_end_tokens));
        let mut end_tokens =
            stated.into_iter().find(|ids| !ids.is_null()).map(token_ids).unwrap_or_default();
        end_tokens.extend(tokenizer.as_ref().and_then(PromptTokenizer::end_token));

        let mut lengths = vec![&genai["model"]["context_length"]];
        for file in [&config, &config["text_config"]] {
            lengths.extend(CONTEXT_KEYS.map(|key| &file[key]));
        }
        let context = lengths.into_iter().find_map(|len| usize::try_from(len.as_u64()?).ok());
        Ok(Self { tokenizer, end_tokens, context })
    }
}

/// The ids in a setting that is one or a list. Some files write -1 for none.
fn token_ids(setting: &Value) -> Vec<u32> {
    let ids = setting.as_array().map_or(std::slice::from_ref(setting), Vec::as_slice);
    ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}
