//! Turns one example's text into tokens, and marks the tokens that a language model should learn.
//!
//! The crate `tokenizers` does the cutting. Its own padding and truncation are switched off, because
//! batches are padded later, each to its own width, and because truncation has to be counted.
//!
//! Errors here are plain strings, to which the caller adds the row and the column.

use std::cell::OnceCell;
use std::ops::Range;

use tokenizers::{AddedToken, Encoding, PostProcessor, TruncationDirection};
use whaam_ir::{IGNORED_LABEL, Result, error};

use super::chat::conversation::Conversation;
use super::chat::{Ending, Templates};
use super::recipe::Side;
use super::{Purpose, Recipe};

/// The tokens to look for if `tokenizer.json` comes without the files that name them.
const USUAL_END_TOKENS: [&str; 4] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"];
const USUAL_PADDING_TOKENS: [&str; 2] = ["<pad>", "[PAD]"];

/// The library takes hundreds of bytes for each byte of a text, so it first sees no more than this
/// many, and [`BYTES_PER_TOKEN`] for each token that is kept.
const FIRST_WINDOW: usize = 64 << 10;
const BYTES_PER_TOKEN: usize = 16;
/// How far the window may grow in search of enough tokens.
const MAX_WINDOW: usize = 4 << 20;
/// The tokens next to a window's cut may not be the whole text's, so this many more are needed.
const SPARE_TOKENS: usize = 256;

/// A [`Recipe`] that is ready for use.
pub struct Tokenizer<'r> {
    pub(super) recipe: &'r Recipe,
    pub(super) inner: tokenizers::Tokenizer,
    /// Compiled on first use, so that a missing or broken template matters only to chats.
    templates: OnceCell<Result<Templates, String>>,
    pub(super) end: Option<SpecialToken>,
    pub(super) padding: Option<SpecialToken>,
}

/// A token with a job.
#[derive(Clone, Copy)]
pub(super) struct SpecialToken {
    pub id: u32,
    /// Whether it is known only by its usual spelling, as no file names it.
    pub is_assumed: bool,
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
    /// What the user should know. Each continues "3 of 10 examples".
    pub remarks: Vec<&'static str>,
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

        inner.set_encode_special_tokens(recipe.split_special_tokens);

        let added = inner.get_added_vocabulary().get_vocab();
        let mut whole_tokens = recipe.whole_tokens.clone();
        // A token that the vocabulary lacks would get an id that the model has no row for.
        whole_tokens.retain(|text| !added.contains_key(text) && inner.token_to_id(text).is_some());
        let special = |text| AddedToken::from(text, true);
        inner.add_special_tokens(whole_tokens.into_iter().map(special)).map_err(invalid)?;

        let named = |name: &str| inner.token_to_id(recipe.settings.get(name)?.as_str()?);
        let stated =
            |name: &str| recipe.stated_id(name).filter(|&id| inner.id_to_token(id).is_some());
        let choose = |id: Option<u32>, usual: &[&str]| match id {
            Some(id) => Some(SpecialToken { id, is_assumed: false }),
            None => {
                let id = usual.iter().find_map(|token| inner.token_to_id(token))?;
                Some(SpecialToken { id, is_assumed: true })
            }
        };
        let end = choose(named("eos_token").or(stated("eos_token_id")), &USUAL_END_TOKENS);
        let padding_id = named("pad_token")
            .or(inner.get_padding().map(|padding| padding.pad_id))
            .or(stated("pad_token_id"));
        let usual_padding: &[&str] =
            if recipe.follows_transformers { &USUAL_PADDING_TOKENS } else { &[] };
        let padding = choose(padding_id, usual_padding);

        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        Ok(Self { recipe, inner, templates: OnceCell::new(), end, padding })
    }

    /// The token that ends a text.
    pub fn end_token(&self) -> Option<u32> {
        self.end.map(|token| token.id)
    }

    /// The token for characters that the vocabulary lacks.
    pub fn unknown_token(&self) -> Option<u32> {
        self.inner.token_to_id(self.recipe.settings.get("unk_token")?.as_str()?)
    }

    /// What messages call a token.
    pub(super) fn spell(&self, id: u32) -> String {
        format!("{:?} (id {id})", self.inner.id_to_token(id).unwrap_or_default())
    }

    /// Whether any example so far depends on the date.
    pub(super) fn has_read_clock(&self) -> bool {
        matches!(self.templates.get(), Some(Ok(templates)) if templates.has_read_clock())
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

        let mut first = self.encode_window(first)?;
        let mut second = second.map(|text| self.encode_window(text)).transpose()?;
        let second_len = second.as_ref().map_or(0, |second| second.whole_len);
        let is_truncated = first.whole_len + second_len > room;
        let [first_room, second_room] = share_room(room, first.whole_len, second_len);
        self.truncate(&mut first.encoding, first_room);
        if let Some(second) = &mut second {
            self.truncate(&mut second.encoding, second_room);
        }
        let first = first.encoding;
        let second = second.map(|second| second.encoding);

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
        let end_id = self.end.ok_or("the tokenizer names no end token; give its whole folder")?.id;
        let prompt = &prompt[self.window(prompt)?];
        let completion = &completion[self.window(completion)?];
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

        // A start token stays when a text is cut from the left.
        let start_len = start.get_special_tokens_mask().iter().take_while(|&&is| is == 1).count();
        let excess = example.ids.len().saturating_sub(self.recipe.max_length);
        let cut_at = match self.recipe.truncation_side {
            Side::Left => start_len.min(self.recipe.max_length - 1),
            Side::Right => self.recipe.max_length,
        };
        if excess > 0 {
            example.ids.drain(cut_at..cut_at + excess);
            example.labels.drain(cut_at..cut_at + excess);
            example.is_truncated = true;
        }
        Ok(example)
    }

    /// A conversation, of which a language model learns the assistant's turns after the prompt.
    pub(super) fn encode_chat(
        &self,
        conversation: &Conversation,
        purpose: Purpose,
    ) -> Result<Example, String> {
        let templates = self.templates.get_or_init(|| Templates::new(self.recipe));
        let awaits_answer = purpose == Purpose::Continue && !conversation.ends_with_answer();
        let ending = if awaits_answer { Ending::GenerationPrompt } else { Ending::LastMessage };
        let transcript = templates.as_ref()?.transcript(conversation, ending)?;

        // The template writes all special tokens itself. Unlike `encode_fast`, this gives offsets.
        let adds_special_tokens = false;
        let window = self.window(transcript.text())?;
        let text = &transcript.text()[window.clone()];
        let mut encoding = self.inner.encode(text, adds_special_tokens).map_err(describe)?;
        let is_truncated = encoding.len() > self.recipe.max_length;
        self.truncate(&mut encoding, self.recipe.max_length);
        let in_transcript =
            |&(start, end): &(usize, usize)| window.start + start..window.start + end;
        let tokens: Vec<_> = encoding.get_offsets().iter().map(in_transcript).collect();

        let remarks = transcript.remarks(&window);
        let mut example = Example { is_truncated, remarks, ..Example::default() };
        if purpose != Purpose::Learn {
            example.push_learnt(encoding.get_ids());
            return Ok(example);
        }

        let kept = match (self.recipe.truncation_side, &tokens[..]) {
            (Side::Left, [first, ..]) if is_truncated => first.start..window.end,
            (Side::Right, [.., last]) if is_truncated => 0..last.end,
            _ => window,
        };
        let spans = transcript.spans(&kept)?;
        for (&id, bytes) in encoding.get_ids().iter().zip(tokens) {
            if spans.hold(bytes) {
                example.push_learnt(&[id]);
            } else {
                example.push_context(&[id]);
            }
        }
        if !is_truncated && example.labels.iter().all(|&label| label < 0) {
            return Err("the chat template writes no answer, so there is nothing to learn".into());
        }
        Ok(example)
    }

    /// How the end token is written.
    pub(super) fn end_text(&self) -> Result<String, String> {
        let text = self.end.and_then(|token| self.inner.id_to_token(token.id));
        text.ok_or_else(|| "the tokenizer names no end token; give its whole folder".into())
    }

    /// The text that the chat template makes of `conversation`.
    pub(super) fn render(
        &self,
        conversation: &Conversation,
        ending: Ending,
    ) -> Result<String, String> {
        let templates = self.templates.get_or_init(|| Templates::new(self.recipe));
        Ok(templates.as_ref()?.transcript(conversation, ending)?.text().into())
    }

    /// The first tokens of `text`: all, or more than the largest length.
    pub fn encode_start(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>, String> {
        let start = &text[..text.floor_char_boundary(self.window(text)?.len())];
        let encoding = self.inner.encode_fast(start, adds_special_tokens).map_err(describe)?;
        Ok(encoding.get_ids().into())
    }

    /// The bytes of `text` that have all the tokens which truncation keeps, and some more.
    fn window(&self, text: &str) -> Result<Range<usize>, String> {
        let max_length = self.recipe.max_length;
        let first_len = FIRST_WINDOW.saturating_add(max_length.saturating_mul(BYTES_PER_TOKEN));
        let max_len = first_len.max(MAX_WINDOW);
        let mut len = first_len;
        while len < text.len() {
            let window = match self.recipe.truncation_side {
                Side::Right => 0..text.floor_char_boundary(len),
                Side::Left => {
                    // Digits are grouped from a word's start, so the window starts at one if it can.
                    let start = text.floor_char_boundary(text.len() - len);
                    let mut first_half = text[start..].bytes().take(len / 2);
                    start + first_half.position(|byte| byte == b' ').unwrap_or(0)..text.len()
                }
            };
            if self.encode_bare(&text[window.clone()])?.len() > max_length + SPARE_TOKENS {
                return Ok(window);
            }
            if len == max_len {
                return Err(format!(
                    "the text has hardly any tokens in {max_len} bytes, which is the limit for that"
                ));
            }
            len = max_len.min(len * 2);
        }
        Ok(0..text.len())
    }

    fn encode_window(&self, text: &str) -> Result<EncodedWindow, String> {
        let window = self.window(text)?;
        let encoding = self.encode_bare(&text[window.clone()])?;
        let scale = text.len() as f64 / window.len().max(1) as f64;
        Ok(EncodedWindow { whole_len: (encoding.len() as f64 * scale) as usize, encoding })
    }

    fn truncate(&self, encoding: &mut Encoding, len: usize) {
        let overlap = 0;
        let direction = match self.recipe.truncation_side {
            Side::Left => TruncationDirection::Left,
            Side::Right => TruncationDirection::Right,
        };
        encoding.truncate(len, overlap, direction);
        // The library keeps what was cut off, and would post-process that too.
        encoding.take_overflowing();
    }

    /// The tokens of `text` alone, without special ones around it.
    fn encode_bare(&self, text: &str) -> Result<Encoding, String> {
        let adds_special_tokens = false;
        self.inner.encode_fast(text, adds_special_tokens).map_err(describe)
    }
}

/// The tokens of a text's window.
struct EncodedWindow {
    encoding: Encoding,
    /// How many tokens the whole text has. It is an estimate if the window is only a part.
    whole_len: usize,
}

/// How many tokens each text of a pair may keep. The longer one is cut first.
fn share_room(room: usize, first_len: usize, second_len: usize) -> [usize; 2] {
    let for_shorter = first_len.min(second_len).min(room / 2);
    let for_longer = room - for_shorter;
    if first_len > second_len { [for_longer, for_shorter] } else { [for_shorter, for_longer] }
}

fn describe(why: tokenizers::Error) -> String {
    why.to_string()
}
