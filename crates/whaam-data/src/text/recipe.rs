//! Reads a tokenizer from the folder that Hugging Face's libraries save.
//!
//! `tokenizer.json` has the vocabulary and the rules. The special tokens, the chat template and the
//! longest input are spread over the files beside it, and are gathered here into one value.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use whaam_ir::Result;

use crate::read_json;

const TOKENIZER_FILE: &str = "tokenizer.json";
/// The files beside it that are read. Where they disagree, later ones win.
const COMPANION_FILES: [&str; 3] =
    ["config.json", "special_tokens_map.json", "tokenizer_config.json"];
/// What is taken from those files.
const SETTINGS: [&str; 6] =
    ["bos_token", "eos_token", "pad_token", "eos_token_id", "chat_template", "model_max_length"];
/// Unless the user sets a limit, texts are cut here, or earlier if the tokenizer says so.
const DEFAULT_MAX_LENGTH: usize = 512;

/// All that decides how text becomes tokens. Exported models hold it as JSON, so the names of its
/// fields are part of a stored format.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    /// The whole of `tokenizer.json`.
    pub(super) tokenizer: Value,
    /// Those of the [`SETTINGS`] that were found.
    pub(super) settings: Map<String, Value>,
    /// The most tokens in an example.
    pub max_length: usize,
}

impl Recipe {
    /// Reads `tokenizer.json` and the files beside it. `path` is one of them, or their folder.
    pub fn open(path: &Path) -> Result<Self> {
        let tokenizer_file = find_tokenizer_file(path);
        let tokenizer = read_json(&tokenizer_file)?;
        let settings = read_settings(&tokenizer_file)?;
        // Tokenizers without a limit state one of 1e30, which is why this is read as a float.
        let max_length = match settings.get("model_max_length").and_then(Value::as_f64) {
            Some(stated) if stated >= 1.0 => DEFAULT_MAX_LENGTH.min(stated as usize),
            _ => DEFAULT_MAX_LENGTH,
        };
        Ok(Self { tokenizer, settings, max_length })
    }
}

fn find_tokenizer_file(path: &Path) -> PathBuf {
    if path.is_dir() {
        path.join(TOKENIZER_FILE)
    } else if COMPANION_FILES.iter().any(|name| path.ends_with(name)) {
        path.with_file_name(TOKENIZER_FILE)
    } else {
        path.to_path_buf()
    }
}

fn read_settings(tokenizer_file: &Path) -> Result<Map<String, Value>> {
    let mut settings = Map::new();
    for file_name in COMPANION_FILES {
        let path = tokenizer_file.with_file_name(file_name);
        if !path.exists() {
            continue;
        }
        let companion = read_json(&path)?;
        for name in SETTINGS {
            let value = &companion[name];
            if !value.is_null() {
                // A token is given as its text, or as an object that holds the text.
                settings.insert(name.into(), value.get("content").unwrap_or(value).clone());
            }
        }
    }

    // Newer tokenizers keep their template in a file of its own.
    let template_file = tokenizer_file.with_file_name("chat_template.jinja");
    if let Ok(template) = std::fs::read_to_string(template_file) {
        settings.insert("chat_template".into(), template.into());
    }
    Ok(settings)
}
