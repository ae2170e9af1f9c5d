//! Turns one example's text into tokens, and marks the tokens that a language model should learn.
//!
//! The crate `tokenizers` does the cutting. Its own padding and truncation are switched off, because
//! batches are padded later, each to its own width, and because truncation has to be counted.
//!
//! Errors here are plain strings, to which the caller adds the row and the column.

use std::cell::OnceCell;

use serde_json::Value;
use tokenizers::{Encoding, PostProcessor, TruncationDirection};
use whaam_ir::{IGNORED_LABEL, Result, error};

use super::Recipe;
use super::chat::Template;

/// The end tokens to look for if `tokenizer.json` comes without the files that name one.
const USUAL_END_TOKENS: [&str; 4] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"];

/// A [`Recipe`] that is ready for use.
pub struct Tokenizer<'r> {
    pub(super) recipe: &'r Recipe,
    inner: tokenizers::Tokenizer,
    /// Compiled on first use, so that a missing or broken template matters only to chats.
    template: OnceCell<Result<Template, String>>,
    end_id: Option<u32>,
    pub(super) padding_id: u32,
}

/// The tokens of one row.
#[derive(Default)]
pub(super) struct Example {
    pub ids: Vec<i32>,
    /// Which text of a pair each token is from. Empty means all from the first.
    pub type_ids: Vec<i32>,
    /// For each token, its id if it is to be learnt, and else [`IGNORED_LABEL`].
    pub labels: Vec<i32>,
    pub is_truncated: bool,
}

impl Example {
    /// Adds tokens that the model reads, but is not taught to write.
    fn push_context(&mut self, ids: &[u32]) {
        for &id in ids {
            self.ids.push(id as i32);
            self.labels.push(IGNORED_LABEL as i32);
        }
    }

    /// Adds tokens that the model is taught to write.
    fn push_learnt(&mut self, ids: &[u32]) {
        for &id in ids {
            self.ids.push(id as i32);
            self.labels.push(id as i32);
        }
    }
}

impl<'r> Tokenizer<'r> {
    /// Builds the tokenizer that `recipe` describes.
    pub fn new(recipe: &'r Recipe) -> Result<Self> {
        let invalid =
            |why| error!(Data, "the tokenizer is not Hugging Face's tokenizer.json: {why}");
        let mut inner: tokenizers::Tokenizer =
            recipe.tokenizer.to_string().parse().map_err(invalid)?;

        let id_of_setting = |name: &str| inner.token_to_id(recipe.settings.get(name)?.as_str()?);
        let end_id = id_of_setting("eos_token")
            .or_else(|| stated_end_id(recipe))
            .or_else(|| USUAL_END_TOKENS.iter().find_map(|token| inner.token_to_id(token)));
        // Padding is masked, so any valid token will do if the tokenizer has none for it.
        let padding_id = id_of_setting("pad_token")
            .or(inner.get_padding().map(|padding| padding.pad_id))
            .or(end_id)
            .unwrap_or(0);

        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        Ok(Self { recipe, inner, template: OnceCell::new(), end_id, padding_id })
    }

    /// One text or a pair for a classifier, with the tokens such as `[CLS]` and `[SEP]` around them.
    /// The texts are truncated before those are added, so that they always stay.
    pub(super) fn encode_texts(
        &self,
        first: &str,
        second: Option<&str>,
    ) -> Result<Example, String> {
        let is_pair = second.is_some();
        let processor = self.inner.get_post_processor();
        let added = processor.map_or(0, |processor| processor.added_tokens(is_pair));
        if self.recipe.max_length <= added {
            return Err(format!("the largest length must be above {added}"));
        }
        let room = self.recipe.max_length - added;

        let mut first = self.encode_bare(first)?;
        let mut second = second.map(|text| self.encode_bare(text)).transpose()?;
        let second_len = second.as_ref().map_or(0, Encoding::len);
        let is_truncated = first.len() + second_len > room;
        let [first_room, second_room] = share_room(room, first.len(), second_len);
        truncate(&mut first, first_room);
        if let Some(second) = &mut second {
            truncate(second, second_room);
        }

        let adds_special_tokens = true;
        let whole =
            self.inner.post_process(first, second, adds_special_tokens).map_err(describe)?;
        let type_ids = whole.get_type_ids().iter().map(|&id| id as i32).collect();
        let mut example = Example { type_ids, is_truncated, ..Example::default() };
        example.push_learnt(whole.get_ids());
        Ok(example)
    }

    /// A prompt, the completion that is learnt, and an end token. The prompt has just the tokens that
    /// it has alone, since that is how the model will get it when it is used.
    pub(super) fn encode_completion(
        &self,
        prompt: &str,
        completion: &str,
    ) -> Result<Example, String> {
        let end_id =
            self.end_id.ok_or("the tokenizer names no end token; give its whole folder")?;
        let mut example = Example::default();

        // A start token is wanted here, but not an end token between prompt and completion.
        let adds_special_tokens = true;
        let start = self.inner.encode_fast(prompt, adds_special_tokens).map_err(describe)?;
        let was_last_added = start.get_special_tokens_mask().last() == Some(&1);
        match start.get_ids().split_last() {
            // A lone token stays, since some models start a text with their end token.
            Some((&last, rest)) if last == end_id && was_last_added && !rest.is_empty() => {
                example.push_context(rest);
            }
            _ => example.push_context(start.get_ids()),
        }

        // Some tokenizers put a space before a text, which a continuation must not get. So the
        // completion is cut from the joined text, unless a token there spans the seam.
        let prompt_alone = self.encode_bare(prompt)?;
        let joined = self.encode_bare(&[prompt, completion].concat())?;
        match joined.get_ids().strip_prefix(prompt_alone.get_ids()) {
            Some(rest) => example.push_learnt(rest),
            None => example.push_learnt(self.encode_bare(completion)?.get_ids()),
        }

        if example.labels.last() != Some(&(end_id as i32)) {
            example.push_learnt(&[end_id]);
        }
        Ok(example)
    }

    /// A conversation, of which the assistant's turns are learnt.
    pub(super) fn encode_chat(&self, messages: &[Value]) -> Result<Example, String> {
        let template = self.template.get_or_init(|| Template::new(&self.recipe.settings));
        let transcript = template.as_ref()?.transcript(messages)?;
        // The template writes all special tokens itself. Unlike `encode_fast`, this gives offsets.
        let adds_special_tokens = false;
        let encoding =
            self.inner.encode(transcript.text.as_str(), adds_special_tokens).map_err(describe)?;

        let mut example = Example::default();
        for (&id, &(_, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            // A token belongs to the turn that its last byte is in.
            if transcript.assistant_spans.iter().any(|span| span.start < end && end <= span.end) {
                example.push_learnt(&[id]);
            } else {
                example.push_context(&[id]);
            }
        }
        Ok(example)
    }

    /// The tokens of `text` alone, without special ones around it.
    fn encode_bare(&self, text: &str) -> Result<Encoding, String> {
        let adds_special_tokens = false;
        self.inner.encode_fast(text, adds_special_tokens).map_err(describe)
    }
}

/// The id in a model's `config.json`, or the first of them.
fn stated_end_id(recipe: &Recipe) -> Option<u32> {
    let stated = recipe.settings.get("eos_token_id")?;
    let first = stated.get(0).unwrap_or(stated);
    Some(first.as_u64()? as u32)
}

/// How many tokens each text of a pair may keep. The longer one is cut first.
fn share_room(room: usize, first_len: usize, second_len: usize) -> [usize; 2] {
    let for_shorter = first_len.min(second_len).min(room / 2);
    let for_longer = room - for_shorter;
    if first_len > second_len { [for_longer, for_shorter] } else { [for_shorter, for_longer] }
}

fn truncate(encoding: &mut Encoding, len: usize) {
    let overlap = 0;
    encoding.truncate(len, overlap, TruncationDirection::Right);
    // The library keeps what was cut off, and would post-process that too.
    encoding.take_overflowing();
}

fn describe(why: tokenizers::Error) -> String {
    why.to_string()
}
