//! What the files beside a model say of generation: how a reply starts and ends, and how long it may be.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use whaam_edit::no_decoder;
use whaam_ir::{ensure, error};

use super::languages::Languages;
use crate::Result;
use crate::model::folder::{GENAI_CONFIG, TRANSFORMERS_CONFIG, read_settings};

const GENERATION_CONFIG: &str = "generation_config.json";
/// What Transformers' configurations call the length of the context.
const CONTEXT_KEYS: [&str; 5] =
    ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions"];
/// The kinds of model whose reply must start with the token of its language.
const MULTILINGUAL_TRANSLATORS: [&str; 3] = ["m2m_100", "mbart", "nllb-moe"];

/// Exports hold it as JSON, so the names of its fields are part of a stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GenerationConfig {
    /// It is `None` if no file speaks of them.
    pub end_tokens: Option<Vec<u32>>,
    pub context: Option<usize>,
    /// Only an encoder-decoder has one.
    pub opening: Option<Opening>,
}

/// How the reply of an encoder-decoder begins: with `start`, a language if it has any, and `forced`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Opening {
    pub start: u32,
    pub languages: Languages,
    /// The token of the language of all replies, if that is settled.
    pub language: Option<u32>,
    pub forced: Vec<u32>,
    /// The tokens that are never chosen.
    pub suppressed: Vec<u32>,
    /// Those that are not chosen first.
    pub suppressed_first: Vec<u32>,
}

impl GenerationConfig {
    /// Reads the files in `folder`, any of which may be missing.
    pub fn read(folder: &Path, is_encoder_decoder: bool) -> Result<Self> {
        let genai = read_settings(folder, GENAI_CONFIG)?;
        let generation = read_settings(folder, GENERATION_CONFIG)?;
        let config = read_settings(folder, TRANSFORMERS_CONFIG)?;

        // Such a model's inputs and outputs are those of a decoder.
        if let Some(kind) = config["architectures"][0].as_str()
            && kind.ends_with("ForMaskedLM")
        {
            return Err(no_decoder(format_args!("config.json calls it {kind}")));
        }

        // Each tool reads the first of these that it finds.
        let stated = [&genai["model"], &generation, &config].map(|file| &file["eos_token_id"]);
        let end_tokens = stated.into_iter().find(|ids| !ids.is_null()).map(token_ids);

        let mut lengths = vec![&genai["model"]["context_length"]];
        for file in [&config, &config["text_config"]] {
            lengths.extend(CONTEXT_KEYS.map(|key| &file[key]));
        }
        let context = lengths.into_iter().find_map(|len| usize::try_from(len.as_u64()?).ok());

        let mut opening = None;
        if is_encoder_decoder {
            let path = folder.join(GENERATION_CONFIG);
            let read = Opening::read(&generation, &config);
            opening = read.map_err(|error| error.within(path.display()))?;
        }
        Ok(Self { end_tokens, context, opening })
    }
}

impl Opening {
    /// Reads the settings as Transformers' `generate` does. It is `None` if they name no start token.
    fn read(generation: &Value, config: &Value) -> Result<Option<Self>> {
        let settings = if generation.is_null() { config } else { generation };
        let starts = [settings, config].map(|file| &file["decoder_start_token_id"]);
        let mut starts = starts.into_iter().chain([&settings["bos_token_id"]]);
        let Some(start) = starts.find_map(token_id) else { return Ok(None) };

        // Its entries are pairs of a position and a token, which may be null.
        let by_position = settings["forced_decoder_ids"].as_array().map_or(&[][..], Vec::as_slice);
        let forced_at =
            |position: u64| token_id(&by_position.iter().find(|pair| pair[0] == position)?[1]);
        let no_timestamps = token_id(&settings["no_timestamps_token_id"]);

        let mut opening = Self {
            start,
            suppressed: token_ids(&settings["suppress_tokens"]),
            suppressed_first: token_ids(&settings["begin_suppress_tokens"]),
            ..Self::default()
        };
        if settings["is_multilingual"] != false {
            opening.languages = Languages::read(&settings["lang_to_id"]);
        }
        if !opening.languages.is_empty() {
            let named = settings["language"].as_str().map(|name| opening.languages.token(name));
            opening.language = named.transpose().map_err(|why| error!(Model, "{why}"))?;
            opening.language = opening.language.or(forced_at(1));
            let task_token = |task: &str| token_id(&settings["task_to_id"][task]);
            let task = settings["task"].as_str().and_then(task_token);
            opening.forced.extend(task.or(forced_at(2)).or(task_token("transcribe")));
            opening.forced.extend(no_timestamps);
        } else if no_timestamps.is_some() {
            opening.forced.extend(no_timestamps);
        } else if by_position.is_empty() {
            opening.forced.extend(token_id(&settings["forced_bos_token_id"]));
        } else {
            opening.forced.extend((1..).map_while(forced_at));
        }

        let is_translator =
            MULTILINGUAL_TRANSLATORS.iter().any(|kind| config["model_type"] == *kind);
        ensure!(
            !is_translator || !opening.forced.is_empty(),
            Model,
            "it names no target language; set forced_bos_token_id to the id of that language's token"
        );
        Ok(Some(opening))
    }

    /// The tokens before the first that the model chooses.
    pub fn tokens(&self, language: Option<u32>) -> Vec<u32> {
        let mut tokens = vec![self.start];
        tokens.extend(language.or(self.language));
        tokens.extend(&self.forced);
        tokens
    }

    /// Whether each reply needs a language that only its input can tell.
    pub fn lacks_language(&self) -> bool {
        !self.languages.is_empty() && self.language.is_none()
    }
}

fn token_id(setting: &Value) -> Option<u32> {
    u32::try_from(setting.as_u64()?).ok()
}

/// The ids in a setting that is one or a list. Some files write -1 for none.
pub(super) fn token_ids(setting: &Value) -> Vec<u32> {
    let ids = setting.as_array().map_or(std::slice::from_ref(setting), Vec::as_slice);
    ids.iter().filter_map(token_id).collect()
}
