//! The characters that a CTC model such as wav2vec2 chooses among in each frame.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use whaam_ir::{Result, bail, ensure, error};

use crate::python_json::read_beside;
use crate::{composed, read_json};

const VOCABULARY_FILE: &str = "vocab.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const ADDED_TOKENS_FILE: &str = "added_tokens.json";

/// The vocabulary of Transformers' `Wav2Vec2CTCTokenizer`. Exports hold it as JSON, so the names of
/// its fields are part of a stored format.
#[derive(Serialize, Deserialize)]
pub struct Alphabet {
    /// The class of each character. A space stands for the token between words.
    classes: BTreeMap<char, u32>,
    /// The class for no character.
    pub blank: u32,
    /// Whether the model's texts are put in lower case, though its letters are capitals.
    lowers_output: bool,
}

/// A transcript in a model's characters.
pub struct Spelling {
    /// One for each character.
    pub classes: Vec<u32>,
    /// Whether a letter has changed its case.
    pub is_recased: bool,
    /// Whether punctuation was left out.
    pub lacks_punctuation: bool,
}

impl Alphabet {
    /// Whether the folder at `path` has a vocabulary.
    pub fn is_in(path: &Path) -> bool {
        path.join(VOCABULARY_FILE).symlink_metadata().is_ok()
    }

    /// Reads `vocab.json` and the settings beside it. `path` is that file or its folder.
    pub fn open(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { path.join(VOCABULARY_FILE) } else { path.into() };
        let vocabulary = read_json(&file)?;
        let added = read_beside(&file, ADDED_TOKENS_FILE)?;
        Self::read(&vocabulary, &added, &read_beside(&file, TOKENIZER_CONFIG)?)
            .map_err(|error| error.within(file.display()))
    }

    fn read(vocabulary: &Value, added: &Value, config: &Value) -> Result<Self> {
        let class = config["tokenizer_class"].as_str().unwrap_or_default();
        ensure!(!class.contains("Phoneme"), Unsupported, "its tokens are phonemes, not characters");
        // MMS has a vocabulary for each language.
        let vocabulary =
            config["target_lang"].as_str().map_or(vocabulary, |code| &vocabulary[code]);
        let named = |key: &str, default: &'static str| {
            config[key].get("content").unwrap_or(&config[key]).as_str().unwrap_or(default)
        };
        let blank_token = named("pad_token", "<pad>");
        let delimiter = named("word_delimiter_token", "|");

        let mut classes = BTreeMap::new();
        let mut blank = None;
        for (token, class) in [vocabulary, added].into_iter().filter_map(Value::as_object).flatten()
        {
            let Some(class) = class.as_u64().and_then(|class| u32::try_from(class).ok()) else {
                bail!(Data, "expected the number of each token, but '{token}' has none");
            };
            if token == blank_token {
                blank = Some(class);
            } else if token == delimiter {
                classes.insert(' ', class);
            } else if let Ok(character) = token.parse() {
                classes.entry(character).or_insert(class);
            } else {
                let is_special = token.starts_with(['<', '[']);
                ensure!(is_special, Unsupported, "its token '{token}' is not a single character");
            }
        }
        let blank = blank.ok_or_else(|| {
            error!(Data, "it lacks the pad_token '{blank_token}', which is CTC's blank")
        })?;
        Ok(Self { classes, blank, lowers_output: config["do_lower_case"] == true })
    }

    /// The largest class that it has.
    pub fn last_class(&self) -> u32 {
        self.classes.values().copied().fold(self.blank, u32::max)
    }

    /// Spells `text`. A letter that the model has only in the other case gets that one, and punctuation
    /// that it lacks is left out. Any other character that it lacks is returned as the error.
    pub fn spell(&self, text: &str) -> Result<Spelling, char> {
        let mut spelling =
            Spelling { classes: Vec::new(), is_recased: false, lacks_punctuation: false };
        let space = self.classes.get(&' ').copied();
        for mut character in composed(text).chars() {
            if character == '’' && !self.classes.contains_key(&character) {
                character = '\'';
            }
            let mut parts_words = false;
            if character.is_whitespace() {
                parts_words = true;
            } else if let Some(&class) = self.classes.get(&character) {
                spelling.classes.push(class);
            } else if let Some(classes) = self.in_other_case(character) {
                spelling.is_recased |= !self.lowers_output;
                spelling.classes.extend(classes);
            } else if is_punctuation(character) {
                spelling.lacks_punctuation = true;
                parts_words = "-‐–—/".contains(character);
            } else {
                return Err(character);
            }
            if parts_words && spelling.classes.last().is_some_and(|&last| Some(last) != space) {
                spelling.classes.extend(space);
            }
        }
        spelling.classes.pop_if(|last| Some(*last) == space);
        Ok(spelling)
    }

    /// One letter may become several, as `ß` does.
    fn in_other_case(&self, letter: char) -> Option<Vec<u32>> {
        let class = |letter: char| self.classes.get(&letter).copied();
        let upper: Option<_> = letter.to_uppercase().map(class).collect();
        upper.or_else(|| letter.to_lowercase().map(class).collect())
    }

    /// The text of `classes`, in which the blank and other special tokens are silent.
    pub fn text(&self, classes: &[u32]) -> String {
        let characters: BTreeMap<_, _> =
            self.classes.iter().map(|(&character, &class)| (class, character)).collect();
        let text: String = classes.iter().filter_map(|class| characters.get(class)).collect();
        if self.lowers_output { text.trim().to_lowercase() } else { text.trim().into() }
    }
}

/// Signs that are read aloud, such as `%` and `&`, are none.
fn is_punctuation(character: char) -> bool {
    ".,;:!?¡¿'\"‘’‚“”„«»‹›()[]-‐–—/…。、，！？：；「」،؛؟।".contains(character)
}
