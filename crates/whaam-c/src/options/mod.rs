//! Reads the JSON of options. The crate `whaam` reads the plain ones itself, and these modules those
//! that stand for Python's objects.

mod training;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use whaam::{Options, Result};
use whaam_ir::{bail, error};

pub(crate) use self::training::{lora, loss, optimizer, schedule};
use crate::ffi::{Text, warn};

/// The options that count where nothing trains.
const SESSION_KEYS: [&str; 7] =
    ["outputs", "device", "threads", "precision", "passes", "memory_limit", "seed"];

/// The keys of a JSON object that nothing has taken yet.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Keywords(Map<String, Value>);

impl Keywords {
    pub fn read(options: Text<'_>) -> Result<Self> {
        let Some(json) = options.optional("options")? else { return Ok(Self::default()) };
        serde_json::from_str(json)
            .map_err(|why| error!(Options, "the options are no JSON object: {why}"))
    }

    /// The value of `key`, unless it is missing or null.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        Option::deserialize(&value).map_err(|why| error!(Options, "{key} cannot be {value}: {why}"))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.ok_or_else(|| error!(Options, "the key '{key}' is missing"))
    }

    /// The list of texts at `key`, where one text counts as a list.
    pub fn take_texts(&mut self, key: &str) -> Result<Vec<String>> {
        match self.take_if_text(key) {
            Some(text) => Ok(vec![text]),
            None => Ok(self.take(key)?.unwrap_or_default()),
        }
    }

    /// The text at `key`. Any other value stays.
    pub fn take_if_text(&mut self, key: &str) -> Option<String> {
        let text = self.0.get(key)?.as_str()?.to_string();
        self.0.shift_remove(key);
        Some(text)
    }

    /// Fails if a key is left.
    pub fn finish(self) -> Result<()> {
        match self.0.keys().next() {
            Some(key) => bail!(Options, "there is no option '{key}'"),
            None => Ok(()),
        }
    }

    /// The keys that are left.
    pub fn into_json(self) -> String {
        Value::Object(self.0).to_string()
    }

    /// The keys that are left, as the options of a session or a generator.
    pub fn into_session_options(self) -> Result<Options> {
        if let Some(key) = self.0.keys().find(|key| !SESSION_KEYS.contains(&key.as_str())) {
            bail!(
                Options,
                "there is no option '{key}'; expected one of {}",
                SESSION_KEYS.join(", ")
            );
        }
        self.into_options()
    }

    /// The keys that are left, as the options of a trainer.
    pub fn into_options(self) -> Result<Options> {
        let options = Options::from_json(&self.into_json())?;
        warn(options.warnings());
        Ok(options)
    }
}
