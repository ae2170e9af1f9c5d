//! Reads what sentence-transformers' files say of the steps around a model.
//!
//! | File | What it states |
//! |---|---|
//! | `modules.json` | The steps, each with its folder |
//! | `1_Pooling/config.json` | How the vectors of a text's tokens become one |
//! | `sentence_bert_config.json` | The most tokens in a text, and whether it is made lower case |
//! | `config_sentence_transformers.json` | A prompt that goes before each text |

use std::path::Path;

use serde_json::Value;
use whaam_data::text::Recipe;
use whaam_ir::bail;

use crate::model::folder::read_settings;
use crate::{Data, Model, Pool, Result};

const MODULES: &str = "modules.json";
const USUAL_POOLING_FOLDER: &str = "1_Pooling";
const TOKENIZER_SETTINGS: &str = "sentence_bert_config.json";

/// Each kind of pooling, with the key that switches it on in files from before `pooling_mode`.
const OLD_POOLING_KEYS: [(&str, &str); 6] = [
    ("cls", "pooling_mode_cls_token"),
    ("max", "pooling_mode_max_tokens"),
    ("mean", "pooling_mode_mean_tokens"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    ("weightedmean", "pooling_mode_weightedmean_tokens"),
    ("lasttoken", "pooling_mode_lasttoken"),
];

/// A folder that has some of those files.
pub(super) struct SentenceFolder<'a>(pub &'a Path);

/// The steps after a model.
pub(super) struct StatedPooling {
    pub pool: Pool,
    pub normalizes: bool,
}

impl<'a> SentenceFolder<'a> {
    /// The model's own folder, or else its tokenizer's.
    pub fn find(model: &'a Model, data: &'a Data) -> Option<Self> {
        let mut folders = Vec::from_iter(model.folder.as_ref().map(|folder| folder.root.as_path()));
        folders.extend(model.folders());
        folders.extend(data.model_folders());
        let names = [MODULES, USUAL_POOLING_FOLDER, TOKENIZER_SETTINGS];
        folders
            .into_iter()
            .find(|folder| names.iter().any(|name| folder.join(name).exists()))
            .map(Self)
    }

    /// The pooling, if it is stated. It fails if whaam cannot compute what sentence-transformers would.
    pub fn pooling(&self) -> Result<Option<StatedPooling>> {
        let modules = read_settings(self.0, MODULES)?;
        let mut pooling_folder = USUAL_POOLING_FOLDER;
        let mut normalizes = modules.is_null();
        for module in modules.as_array().into_iter().flatten() {
            let class = module["type"].as_str().unwrap_or_default();
            match class.rsplit('.').next() {
                Some("Transformer") => {}
                Some("Pooling") => {
                    pooling_folder = module["path"].as_str().unwrap_or(pooling_folder)
                }
                Some("Normalize") => normalizes = true,
                _ => bail!(
                    Unsupported,
                    "{}: the step '{class}' is not in the ONNX file. Export the whole model, which then \
                     gives sentence_embedding, or leave the step out with --pool",
                    self.0.join(MODULES).display()
                ),
            }
        }

        let folder = self.0.join(pooling_folder);
        let config = read_settings(&folder, "config.json")?;
        if config.is_null() {
            return Ok(None);
        }
        let pool = match pooling_modes(&config)[..] {
            [] | ["mean"] => Pool::Mean,
            ["cls"] => Pool::First,
            ["lasttoken"] => Pool::Last,
            ref modes => bail!(
                Unsupported,
                "{}: the pooling {modes:?} is not supported. Export the whole model, which then gives \
                 sentence_embedding, or choose mean, first or last with --pool",
                folder.join("config.json").display()
            ),
        };
        Ok(Some(StatedPooling { pool, normalizes }))
    }

    /// Makes `recipe` give the tokens that sentence-transformers does. Returns a warning if it cannot.
    pub fn adapt_tokenizer(&self, recipe: &mut Recipe) -> Result<Option<String>> {
        let settings = read_settings(self.0, TOKENIZER_SETTINGS)?;
        if let Some(max_length) = settings["max_seq_length"].as_u64() {
            recipe.max_length = max_length as usize;
        }
        if settings["do_lower_case"] == true {
            recipe.lower_case();
        }

        let settings = read_settings(self.0, "config_sentence_transformers.json")?;
        let prompt = settings["default_prompt_name"]
            .as_str()
            .and_then(|name| settings["prompts"][name].as_str());
        Ok(prompt.filter(|prompt| !prompt.is_empty()).map(|prompt| {
            format!("the model's default prompt {prompt:?} is not added; start each text with it")
        }))
    }
}

/// The kinds of pooling that `config` asks for. Their vectors would be joined end to end.
fn pooling_modes(config: &Value) -> Vec<&str> {
    match &config["pooling_mode"] {
        Value::String(mode) => vec![mode],
        Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
        _ => {
            let switched_on = OLD_POOLING_KEYS.iter().filter(|(_, key)| config[key] == true);
            switched_on.map(|(mode, _)| *mode).collect()
        }
    }
}
