//! Turns text into tokens, with Hugging Face's own files.

mod chat;

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenizers::{Encoding, PostProcessor, TruncationDirection};
use whaam_ir::{IGNORED_LABEL, Result, ensure, error};

use crate::{Array, Sequences, Table, read_json};

/// The files beside `tokenizer.json` that are read, of which later ones win, and what is taken from them.
const COMPANIONS: [&str; 3] = ["config.json", "special_tokens_map.json", "tokenizer_config.json"];
const SETTINGS: [&str; 6] =
    ["bos_token", "eos_token", "pad_token", "eos_token_id", "chat_template", "model_max_length"];
/// End tokens that a lone `tokenizer.json` may hold.
const USUAL_ENDS: [&str; 4] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"];
/// Without a stated limit, texts are cut here, or earlier if the tokenizer says so.
const DEFAULT_LENGTH: usize = 512;

/// All that decides how text becomes tokens. Exported models hold it.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    tokenizer: Value,
    settings: Map<String, Value>,
    /// The most tokens in an example.
    pub max_length: usize,
}

/// What the columns of a table hold.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Layout {
    /// A text.
    Single(usize),
    /// Two texts, which the tokenizer joins.
    Pair { first: usize, second: usize },
    /// A text that is learnt whole, with an end token.
    Document(usize),
    /// A prompt, and the completion that is learnt.
    Completion { prompt: usize, completion: usize },
    /// Messages, of which the assistant's are learnt.
    Chat(usize),
}

/// The arrays that a model of text takes.
pub struct Tokens {
    /// The tokens.
    pub ids: Array,
    /// 1 but for padding.
    pub mask: Array,
    /// Which text of a pair each token is from.
    pub type_ids: Array,
    /// The tokens that are learnt, with all others ignored.
    pub labels: Array,
    /// What was cut off.
    pub notes: Vec<String>,
}

#[derive(Default)]
struct Example {
    ids: Vec<i32>,
    type_ids: Vec<i32>,
    labels: Vec<i32>,
    is_truncated: bool,
}

impl Example {
    fn extend(&mut self, ids: &[u32], is_learnt: bool) {
        let ids = ids.iter().map(|&id| id as i32);
        self.labels.extend(ids.clone().map(|id| if is_learnt { id } else { IGNORED_LABEL as i32 }));
        self.ids.extend(ids);
    }
}

impl Recipe {
    /// Reads `tokenizer.json` and the files beside it. `path` is one of them, or their folder.
    pub fn open(path: &Path) -> Result<Self> {
        let is_companion = COMPANIONS.iter().any(|name| path.ends_with(name));
        let file = match path.is_dir() {
            true => path.join("tokenizer.json"),
            false if is_companion => path.with_file_name("tokenizer.json"),
            false => path.into(),
        };
        let (tokenizer, mut settings) = (read_json(&file)?, Map::new());
        for path in
            COMPANIONS.map(|name| file.with_file_name(name)).iter().filter(|path| path.exists())
        {
            let found = read_json(path)?;
            let given = SETTINGS.into_iter().filter(|name| !found[name].is_null());
            // A token is its text, or an object that holds that.
            settings.extend(given.map(|name| {
                (name.into(), found[name].get("content").unwrap_or(&found[name]).clone())
            }));
        }
        if let Ok(template) = std::fs::read_to_string(file.with_file_name("chat_template.jinja")) {
            settings.insert("chat_template".into(), template.into());
        }
        let stated =
            settings.get("model_max_length").and_then(Value::as_f64).filter(|&len| len >= 1.0);
        let max_length = stated.map_or(DEFAULT_LENGTH, |len| DEFAULT_LENGTH.min(len as usize));
        Ok(Self { tokenizer, settings, max_length })
    }
}

/// A recipe that is ready for use.
pub struct Tokenizer<'r> {
    recipe: &'r Recipe,
    inner: tokenizers::Tokenizer,
    template: std::cell::OnceCell<Result<chat::Template, String>>,
    end: Option<u32>,
    padding: u32,
}

impl<'r> Tokenizer<'r> {
    /// Builds it.
    pub fn new(recipe: &'r Recipe) -> Result<Self> {
        let invalid =
            |why| error!(Data, "the tokenizer is not Hugging Face's tokenizer.json: {why}");
        let mut inner: tokenizers::Tokenizer =
            recipe.tokenizer.to_string().parse().map_err(invalid)?;
        let id = |name: &str| inner.token_to_id(recipe.settings.get(name)?.as_str()?);
        let stated_end =
            recipe.settings.get("eos_token_id").and_then(|id| id.get(0).unwrap_or(id).as_u64());
        let usual_end = USUAL_ENDS.iter().find_map(|token| inner.token_to_id(token));
        let end = id("eos_token").or(stated_end.map(|id| id as u32)).or(usual_end);
        let padding = id("pad_token").or(inner.get_padding().map(|padding| padding.pad_id));
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        Ok(Self {
            recipe,
            inner,
            template: Default::default(),
            end,
            padding: padding.or(end).unwrap_or(0),
        })
    }

    fn encode(&self, text: &str, adds_special: bool) -> Result<Encoding, String> {
        self.inner.encode_fast(text, adds_special).map_err(|why| why.to_string())
    }

    /// Cuts the longer text first, so that the tokens around them stay.
    fn joined(&self, first: &str, second: Option<&str>) -> Result<Example, String> {
        let added =
            self.inner.get_post_processor().map_or(0, |own| own.added_tokens(second.is_some()));
        let room = self.recipe.max_length.checked_sub(added).filter(|&room| room > 0);
        let room = room.ok_or(format!("the largest length must be above {added}"))?;
        let (mut first, mut second) =
            (self.encode(first, false)?, second.map(|text| self.encode(text, false)).transpose()?);
        let (a, b) = (first.len(), second.as_ref().map_or(0, Encoding::len));
        let shorter = a.min(b).min(room / 2);
        let kept = if a > b { [room - shorter, shorter] } else { [shorter, room - shorter] };
        for (text, kept) in [Some(&mut first), second.as_mut()].into_iter().flatten().zip(kept) {
            text.truncate(kept, 0, TruncationDirection::Right);
            text.take_overflowing();
        }
        let whole = self.inner.post_process(first, second, true).map_err(|why| why.to_string())?;
        let type_ids = whole.get_type_ids().iter().map(|&id| id as i32).collect();
        let mut example = Example { type_ids, is_truncated: a + b > room, ..Example::default() };
        example.extend(whole.get_ids(), true);
        Ok(example)
    }

    /// The prompt keeps the tokens that it has alone, as it is when the model is used.
    fn completed(&self, prompt: &str, learnt: &str) -> Result<Example, String> {
        let end = self.end.ok_or("the tokenizer names no end token; give its whole folder")?;
        let (mut example, start) = (Example::default(), self.encode(prompt, true)?);
        let is_added_end = start.get_ids().last() == Some(&end)
            && start.get_special_tokens_mask().last() == Some(&1)
            && start.len() > 1;
        example.extend(&start.get_ids()[..start.len() - usize::from(is_added_end)], false);
        // Some tokenizers put a space before a text, which a continuation must not get.
        let (alone, whole) =
            (self.encode(prompt, false)?, self.encode(&[prompt, learnt].concat(), false)?);
        match whole.get_ids().strip_prefix(alone.get_ids()) {
            Some(rest) => example.extend(rest, true),
            None => example.extend(self.encode(learnt, false)?.get_ids(), true),
        }
        if example.labels.last() != Some(&(end as i32)) {
            example.extend(&[end], true);
        }
        Ok(example)
    }

    fn conversation(&self, messages: &[Value]) -> Result<Example, String> {
        let template = self.template.get_or_init(|| chat::Template::new(&self.recipe.settings));
        let (text, learnt) = template.as_ref()?.render_marked(messages)?;
        let (mut example, whole) =
            (Example::default(), self.inner.encode(text, false).map_err(|why| why.to_string())?);
        for (&id, &(_, end)) in whole.get_ids().iter().zip(whole.get_offsets()) {
            example.extend(&[id], learnt.iter().any(|span| span.start < end && end <= span.end));
        }
        Ok(example)
    }

    fn example(
        &self,
        table: &Table,
        place: &str,
        cells: &[&str],
        layout: Layout,
    ) -> Result<Example> {
        let cell = |column| table.cell(place, cells, column);
        let (column, example) = match layout {
            Layout::Single(only) => (only, self.joined(cell(only)?.trim(), None)),
            Layout::Pair { first, second } => {
                (first, self.joined(cell(first)?.trim(), Some(cell(second)?.trim())))
            }
            Layout::Document(only) => (only, self.completed("", cell(only)?)),
            Layout::Chat(only) => {
                (only, chat::messages(cell(only)?).and_then(|all| self.conversation(&all)))
            }
            Layout::Completion { prompt, completion: learnt } => {
                let (texts, column) = ([cell(prompt)?, cell(learnt)?], prompt);
                match texts.map(chat::messages) {
                    [Ok(before), Ok(after)] => {
                        (column, self.conversation(&[before, after].concat()))
                    }
                    _ => (column, self.completed(texts[0], texts[1])),
                }
            }
        };
        let example = example.map_err(|why| table.bad_cell(place, column, why))?;
        match example.ids.is_empty() {
            true => Err(table.bad_cell(place, column, "the text gives no tokens")),
            false => Ok(example),
        }
    }

    /// Encodes each row of `table`.
    pub fn tokens(&self, table: &Table, layout: Layout) -> Result<Tokens> {
        let [mut ids, mut mask, mut type_ids, mut labels] = <[Sequences; 4]>::default();
        let (limit, mut truncated, mut emptied) = (self.recipe.max_length, 0, 0);
        table.scan(|place, cells| {
            let mut example = self.example(table, place, cells, layout)?;
            let len = example.ids.len().min(limit);
            let is_truncated = example.is_truncated || example.ids.len() > limit;
            truncated += usize::from(is_truncated);
            emptied +=
                usize::from(is_truncated && example.labels[..len].iter().all(|&label| label < 0));
            example.type_ids.resize(len, 0);
            ids.push(&example.ids[..len]).and(mask.push(&vec![1; len]))?;
            type_ids.push(&example.type_ids).and(labels.push(&example.labels[..len]))
        })?;
        let count = table.count();
        ensure!(
            emptied < count,
            Data,
            "every prompt is longer than {limit} tokens; raise the largest length"
        );
        let notes = [
            (
                truncated,
                format!("{truncated} of {count} examples were truncated to {limit} tokens"),
            ),
            (emptied, format!("{emptied} of them have nothing left to learn")),
        ];
        Ok(Tokens {
            ids: ids.finish(self.padding as i32)?,
            mask: mask.finish(0)?,
            type_ids: type_ids.finish(0)?,
            labels: labels.finish(IGNORED_LABEL as i32)?,
            notes: notes.into_iter().filter(|note| note.0 > 0).map(|note| note.1).collect(),
        })
    }
}
