//! Reads a [`Recipe`] from the folder that Hugging Face's libraries save, as `AutoTokenizer` does.
//!
//! `tokenizer.json` has the vocabulary and the rules. The special tokens, the chat templates and
//! some options that overrule those rules are spread over the files beside it.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use whaam_ir::{Result, bail, ensure, error};

use super::chat::DEFAULT_TEMPLATE;
use super::family::Family;
use super::recipe::{Recipe, Side};
use crate::python_json::read_beside;
use crate::{read_json, unreadable};

const TOKENIZER_FILE: &str = "tokenizer.json";
const MODEL_CONFIG: &str = "config.json";
const TOKEN_MAP: &str = "special_tokens_map.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The keys that hold further special tokens: a list of them, or an object of named ones.
const EXTRA_TOKEN_KEYS: [&str; 3] =
    ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"];
/// Unless the user sets a limit, texts are cut here, or earlier if the tokenizer says so.
const DEFAULT_MAX_LENGTH: usize = 512;

/// A tokenizer's files. One that is missing is null.
struct Folder {
    tokenizer_file: PathBuf,
    model_config: Value,
    token_map: Value,
    config: Value,
    family: Option<&'static Family>,
}

impl Recipe {
    /// Reads `tokenizer.json` and the files beside it. `path` is one of them, or their folder.
    pub fn open(path: &Path) -> Result<Self> {
        let tokenizer_file = find_tokenizer_file(path);
        let mut tokenizer = read_json(&tokenizer_file)?;
        ensure!(
            tokenizer["model"].is_object(),
            Data,
            "{}: the tokenizer is not Hugging Face's tokenizer.json: it has no model",
            tokenizer_file.display()
        );
        let model_config = read_beside(&tokenizer_file, MODEL_CONFIG)?;
        let token_map = read_beside(&tokenizer_file, TOKEN_MAP)?;
        let config = read_beside(&tokenizer_file, TOKENIZER_CONFIG)?;
        let family = Family::find(&tokenizer, &config, &model_config);
        let folder = Folder { tokenizer_file, model_config, token_map, config, family };

        folder.add_tokens(&mut tokenizer)?;
        folder.apply_options(&mut tokenizer);
        let mut settings = folder.named_tokens(&tokenizer);
        let whole_tokens = folder.whole_tokens(&settings);
        settings.extend(folder.other_settings()?);
        let usual_padding_side = family.map_or(Side::Right, |family| family.padding_side);

        let mut recipe = Self {
            padding_side: folder.side(&tokenizer, "padding")?.unwrap_or(usual_padding_side),
            truncation_side: folder.side(&tokenizer, "truncation")?.unwrap_or(Side::Right),
            split_special_tokens: folder.config["split_special_tokens"] == true,
            follows_transformers: true,
            max_length: DEFAULT_MAX_LENGTH,
            tokenizer,
            settings,
            whole_tokens,
        };
        if let Some(stated) = recipe.stated_max_length() {
            recipe.max_length = stated.min(DEFAULT_MAX_LENGTH);
        }
        Ok(recipe)
    }
}

impl Folder {
    /// The special tokens that have names, such as `eos_token`.
    fn named_tokens(&self, tokenizer: &Value) -> Map<String, Value> {
        let mut tokens = Map::new();
        for (name, token) in self.family.iter().flat_map(|family| family.tokens()) {
            // A null switches a default off, and a model's own id says more than a default does.
            let is_stated = self.config.get(name).is_some()
                || (name == "eos_token" && self.has_other_end(tokenizer, token));
            if !is_stated {
                tokens.insert(name.into(), token.into());
            }
        }

        // Later files win. The map is from before `added_tokens_decoder`, and yields only to that.
        let mut files = [&self.model_config, &self.config, &self.token_map];
        if self.config.get("added_tokens_decoder").is_some() {
            files.swap(1, 2);
        }
        for file in files {
            let mut named: Vec<_> = entries(file).filter(|(k, _)| k.ends_with("_token")).collect();
            named.extend(EXTRA_TOKEN_KEYS.iter().flat_map(|key| entries(&file[key])));
            for (name, token) in named {
                if let Some(text) = token_text(token) {
                    tokens.insert(name.clone(), text.into());
                }
            }
        }
        tokens
    }

    /// Whether `config.json` ends texts with an added token other than `token`.
    fn has_other_end(&self, tokenizer: &Value, token: &str) -> bool {
        let stated = &self.model_config["eos_token_id"];
        let id = stated.get(0).unwrap_or(stated);
        items(&tokenizer["added_tokens"])
            .any(|added| added["id"] == *id && added["content"] != token)
    }

    fn whole_tokens(&self, named: &Map<String, Value>) -> Vec<String> {
        let mut tokens: Vec<_> = named.values().collect();
        for file in [&self.config, &self.token_map] {
            tokens.extend(EXTRA_TOKEN_KEYS.iter().flat_map(|key| items(&file[key])));
        }
        tokens.into_iter().filter_map(token_text).map(String::from).collect()
    }

    fn other_settings(&self) -> Result<Map<String, Value>> {
        let mut settings = Map::new();
        // A model of text and pictures keeps its language model's settings in `text_config`.
        for file in [&self.model_config["text_config"], &self.model_config, &self.config] {
            for name in ["eos_token_id", "pad_token_id", "chat_template", "model_max_length"] {
                if !file[name].is_null() {
                    settings.insert(name.into(), file[name].clone());
                }
            }
        }
        if self.config["max_len"].is_number() {
            settings.entry("model_max_length").or_insert(self.config["max_len"].clone());
        }
        if let Some(stated) = settings.get("model_max_length") {
            ensure!(
                stated.is_number(),
                Data,
                "the tokenizer's model_max_length {stated} is no number"
            );
        }

        let mut templates = self.template_files()?;
        if templates.is_empty() {
            // A processor's folder keeps the template in a file that its tokenizer does not read.
            if !settings.contains_key("chat_template") {
                let file = read_beside(&self.tokenizer_file, "chat_template.json")?;
                settings.extend(
                    entries(&file)
                        .filter(|(key, _)| *key == "chat_template")
                        .map(|(key, template)| (key.clone(), template.clone())),
                );
            }
            if let Some(Value::Object(by_name)) = settings.get("chat_template") {
                templates = by_name.clone();
            }
        }
        if !templates.is_empty() {
            let named = |(name, template)| json!({"name": name, "template": template});
            settings.insert("chat_template".into(), templates.into_iter().map(named).collect());
        }
        Ok(settings)
    }

    /// The templates that have files of their own, by name.
    fn template_files(&self) -> Result<Map<String, Value>> {
        let mut templates = Map::new();
        for (name, file_name) in [
            (DEFAULT_TEMPLATE, "chat_template.jinja"),
            (DEFAULT_TEMPLATE, "additional_chat_templates/default.jinja"),
            ("tool_use", "additional_chat_templates/tool_use.jinja"),
        ] {
            let path = self.tokenizer_file.with_file_name(file_name);
            if is_present(&path) {
                let source = std::fs::read_to_string(&path)
                    .map_err(|why| unreadable(why).within(path.display()))?;
                templates.insert(name.into(), source.trim_start_matches('\u{feff}').into());
            }
        }
        Ok(templates)
    }

    /// The side of `step`, which is "padding" or "truncation", if a file states it.
    fn side(&self, tokenizer: &Value, step: &str) -> Result<Option<Side>> {
        let key = format!("{step}_side");
        let stated = match &self.config[&key] {
            Value::Null => &tokenizer[step]["direction"],
            stated => stated,
        };
        match stated.as_str() {
            Some("left" | "Left") => Ok(Some(Side::Left)),
            Some("right" | "Right") => Ok(Some(Side::Right)),
            None if stated.is_null() => Ok(None),
            _ => bail!(Data, "the tokenizer's {key} is {stated}; expected \"left\" or \"right\""),
        }
    }

    /// Adds the tokens that only the other files list, and takes over how they are matched.
    fn add_tokens(&self, tokenizer: &mut Value) -> Result<()> {
        let mut added: Vec<Value> = items(&tokenizer["added_tokens"]).cloned().collect();
        let mut listed = Vec::new();
        if let Some(by_id) = self.config["added_tokens_decoder"].as_object() {
            for (id, token) in by_id {
                let invalid =
                    || error!(Data, "{TOKENIZER_CONFIG}: the added token '{id}' is damaged");
                let id: u32 = id.parse().map_err(|_| invalid())?;
                let mut entry = added_token(id.into(), token_text(token).ok_or_else(invalid)?);
                entry["normalized"] = (token["special"] != true).into();
                for (flag, value) in entries(token).filter(|(_, value)| value.is_boolean()) {
                    entry[flag] = value.clone();
                }
                listed.push(entry);
            }
        } else {
            for (text, id) in entries(&read_beside(&self.tokenizer_file, "added_tokens.json")?) {
                listed.push(added_token(id.clone(), text));
            }
            // This file has no flags, so those of `tokenizer.json` stay.
            std::mem::swap(&mut added, &mut listed);
        }

        let mut by_id = std::collections::BTreeMap::new();
        for token in added.into_iter().chain(listed) {
            by_id.insert(token["id"].as_u64(), token);
        }
        tokenizer["added_tokens"] = by_id.into_values().collect();
        Ok(())
    }

    /// Applies the options with which a tokenizer's class overrules `tokenizer.json`.
    fn apply_options(&self, tokenizer: &mut Value) {
        let Some(family) = self.family else { return };
        let prefix_space = self.config["add_prefix_space"].as_bool();

        if family.is_llama() && tokenizer["model"]["type"] == "BPE" {
            // Older files put a space after each special token too, which `legacy` asks for.
            let is_legacy = self.config["legacy"] == true;
            let scheme = match prefix_space {
                Some(false) => "never",
                _ if is_legacy => "always",
                _ => "first",
            };
            tokenizer["normalizer"] = Value::Null;
            tokenizer["pre_tokenizer"] = json!(
                {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}
            );
            return;
        }

        if let Some(normalizer) = find_step(&mut tokenizer["normalizer"], "BertNormalizer") {
            for (option, field) in [
                ("do_lower_case", "lowercase"),
                ("strip_accents", "strip_accents"),
                ("tokenize_chinese_chars", "handle_chinese_chars"),
            ] {
                if self.config[option].is_boolean() {
                    normalizer[field] = self.config[option].clone();
                }
            }
        }
        if let Some(adds_space) = prefix_space
            && let Some(step) = find_step(&mut tokenizer["pre_tokenizer"], "ByteLevel")
        {
            step["add_prefix_space"] = adds_space.into();
        }
    }
}

fn find_tokenizer_file(path: &Path) -> PathBuf {
    if path.is_dir() {
        path.join(TOKENIZER_FILE)
    } else if [MODEL_CONFIG, TOKEN_MAP, TOKENIZER_CONFIG].iter().any(|name| path.ends_with(name)) {
        path.with_file_name(TOKENIZER_FILE)
    } else {
        path.to_path_buf()
    }
}

/// A link that leads nowhere, as in a hub cache that was copied in part, counts and is an error.
fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A token is given as its text, or as an object that holds the text.
fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// An entry of `added_tokens` in `tokenizer.json`.
fn added_token(id: Value, text: &str) -> Value {
    json!({
        "id": id, "content": text, "special": false, "normalized": true,
        "single_word": false, "lstrip": false, "rstrip": false,
    })
}

/// The normalizer or pre-tokenizer of type `kind`, which may be one of a sequence.
pub(super) fn find_step<'v>(step: &'v mut Value, kind: &str) -> Option<&'v mut Value> {
    if step["type"] == kind {
        return Some(step);
    }
    let steps = step.as_object_mut()?.values_mut().find_map(Value::as_array_mut)?;
    steps.iter_mut().find(|step| step["type"] == kind)
}
