//! Finds the parts of a conversation's text that the assistant writes.
//!
//! A template may say so with `{% generation %}`. Most do not. There an answer starts where the
//! earlier messages and the generation prompt end, and ends where the conversation would if it
//! stopped after that answer.
//!
//! Those shorter texts are not always the start of the whole one. Qwen3 gives only the last answer
//! a thinking block, Mistral Nemo moves the tools to the last question, and gpt-oss ends only the
//! last answer with `<|return|>`. So the texts are lined up at an *anchor*: the place where each of
//! them changes if a character is added to the end of one message. What follows the anchor is the
//! template's own text, and is compared. If it differs in a way that is not understood, the
//! conversation is refused.

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::Value;
use serde_json::Value as Json;

use super::conversation::{Message, has_role, is_answer};
use super::{Ending, Transcript, python};

/// Added to a message to see where it stands in a text. It is never part of an example.
const PROBE: char = '\u{e000}';
/// The most bytes in a tag such as `<|im_end|>` or `[/INST]`.
const MAX_TAG_LEN: usize = 64;

/// The ranges of bytes that the assistant writes, in order.
pub(in crate::text) struct Spans {
    ranges: Vec<Range<usize>>,
    are_marked_by_template: bool,
}

impl Spans {
    /// Whether the token with these bytes is learnt.
    pub fn hold(&self, token: Range<usize>) -> bool {
        // Transformers takes each token that touches a marked block. An unmarked answer may end in
        // a space that belongs to the next turn's first token, so there the last byte decides.
        let byte = if self.are_marked_by_template { token.start } else { token.end.max(1) - 1 };
        let next = self.ranges.partition_point(|range| range.end <= byte);
        self.ranges.get(next).is_some_and(|range| range.start < token.end)
    }
}

/// The text of the first `count` messages.
struct Part {
    count: usize,
    ending: Ending,
    text: String,
}

/// How far the end of a [`Part`] is found in the whole text.
struct Match<'p> {
    /// The place in the whole text up to which they agree.
    end: usize,
    /// What the part has after that.
    rest: &'p str,
}

impl Transcript<'_> {
    /// The spans of the answers that are learnt. Those outside the bytes `kept` may be missing.
    pub fn spans(&self, kept: &Range<usize>) -> Result<Spans, String> {
        if self.conversation.answers().next().is_none() {
            return Err("no message has the role 'assistant', so there is nothing to learn".into());
        }
        self.conversation.check_roles()?;
        let weightless = self.conversation.weightless_answers()?;
        let mut turns: Vec<_> = self.conversation.answers().collect();
        turns.retain(|turn| !weightless.contains(turn));
        if turns.is_empty() {
            return Err("every answer has the weight 0, so there is nothing to learn".into());
        }
        if let Some(ranges) = self.marked_spans(&weightless)? {
            return Ok(Spans { ranges, are_marked_by_template: true });
        }

        // Each answer costs a few renderings, so the search stops where the text is cut off.
        if kept.start > 0 {
            turns.reverse();
        }
        let mut ranges = Vec::new();
        for turn in turns {
            let span = self.span(turn).map_err(|why| {
                format!(
                    "cannot tell which text the chat template writes for message {}: {why}. Mark \
                     the assistant's text in the template with {{% generation %}}",
                    turn + 1
                )
            })?;
            if span.start > kept.end || span.end < kept.start {
                break;
            }
            ranges.push(span);
        }
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| range.start);
        Ok(Spans { ranges, are_marked_by_template: false })
    }

    /// The template's `{% generation %}` blocks, if it has any and writes them straight out. Those
    /// of the prompt and of the `weightless` answers are left out.
    fn marked_spans(
        &self,
        weightless: &BTreeSet<usize>,
    ) -> Result<Option<Vec<Range<usize>>>, String> {
        let mut ranges = Vec::new();
        for block in &self.whole.blocks {
            // A block within a macro or a variable is written later, or never.
            if !self.text()[block.start..].starts_with(&block.text) {
                return Ok(None);
            }
            ranges.push(block.start..block.start + block.text.len());
        }
        if ranges.is_empty() {
            return Ok(None);
        }

        for &turn in weightless {
            let next_answer = self.conversation.answers().find(|&answer| answer > turn);
            let first = self.block_count(turn)?;
            let end = self.block_count(next_answer.unwrap_or(self.messages.len()))?;
            for range in ranges.iter_mut().take(end).skip(first) {
                range.end = range.start;
            }
        }

        let prompt_len = self.conversation.prompt_len;
        if prompt_len > 0 {
            let prompt =
                self.renderer.render(&self.messages[..prompt_len], Ending::GenerationPrompt)?;
            ranges.drain(..prompt.blocks.len().min(ranges.len()));
            // A block may hold the opening of its turn, which a prompt includes.
            if let Some(first) = ranges.first_mut() {
                first.start = first.start.max(agreed_len(&prompt.text, self.text()));
            }
        }
        ranges.retain(|range| !range.is_empty());
        Ok(Some(ranges))
    }

    /// How many blocks the first `count` messages give.
    fn block_count(&self, count: usize) -> Result<usize, String> {
        // A template may fail on an empty list.
        if count == 0 {
            return Ok(0);
        }
        Ok(self.renderer.render(&self.messages[..count], Ending::LastMessage)?.blocks.len())
    }

    fn span(&self, turn: usize) -> Result<Range<usize>, String> {
        let start = if turn == 0 { self.start_of_greeting()? } else { self.start(turn)? };
        let end = self.end(turn, start)?;
        if end < start {
            return Err("it ends before it starts".into());
        }
        Ok(start..end)
    }

    fn start(&self, turn: usize) -> Result<usize, String> {
        let prompt = self.part(turn, Ending::GenerationPrompt)?;
        if self.text().starts_with(&prompt.text) {
            return Ok(prompt.text.len());
        }

        // A generation prompt may begin the answer, say with `<think>`, where the history does not.
        let history = self.part(turn, Ending::LastMessage)?;
        let opening_len = prompt.text.len() - agreed_len(&prompt.text, &history.text);
        let agreed = agreed_len(&prompt.text, self.text());
        if prompt.text.len() - agreed <= opening_len {
            return Ok(agreed);
        }

        let Match { end, rest } = self.find_end_of(&prompt)?;
        // Some templates join answers in a row into one turn.
        let follows_answer = is_answer(&self.conversation.messages[turn - 1]);
        if rest.len() <= opening_len || follows_answer || is_only_tags(rest) {
            return Ok(end);
        }
        Err(format!("the prompt for it ends in {}, and the whole text does not", quoted(rest)))
    }

    /// An answer that opens the conversation has no prompt, so it starts with its content.
    fn start_of_greeting(&self) -> Result<usize, String> {
        let mut greeting = self.conversation.messages[0].clone();
        let content = greeting.get_mut("content").and_then(|content| match content {
            Json::Array(parts) => parts.first_mut()?.get_mut("text"),
            text => Some(text),
        });
        let Some(Json::String(text)) = content else {
            return Err("it is the first message, and has no text".into());
        };
        text.insert(text.len() - text.trim_start().len(), PROBE);
        let anchor =
            self.anchor(self.text(), self.messages.len(), Ending::LastMessage, 0, &greeting);
        anchor?.ok_or_else(|| "it leaves the message out".into())
    }

    fn end(&self, turn: usize, start: usize) -> Result<usize, String> {
        let mut part = self.part(turn + 1, Ending::LastMessage)?;
        part.text.truncate(part.text.len() - self.needless_opening_len(&part.text));
        if self.text().starts_with(&part.text) {
            return Ok(part.text.len());
        }

        let Match { end, rest } = self.find_end_of(&part)?;
        if !is_only_tags(rest) {
            return Err(format!("it ends in {} only as the last message", quoted(rest)));
        }
        // The last answer has a closing tag that this one lacks. This one may have another instead.
        let following = &self.text()[end..];
        match (tag(rest), tag(following)) {
            (Some(_), Some(other)) if self.is_closing(other, turn, start) => {
                Ok(self.text().len() - following[other.len()..].trim_start_matches('\n').len())
            }
            _ => Ok(end),
        }
    }

    /// Whether `tag`, which follows the answer at `start`, ends it and does not open the next turn.
    fn is_closing(&self, tag: &str, turn: usize, start: usize) -> bool {
        let history = self.part(turn, Ending::LastMessage);
        if history.is_ok_and(|history| history.text.trim_end().ends_with(tag)) {
            return true;
        }
        // The opening of a question has been seen before, in the first one.
        let messages = &self.conversation.messages;
        let is_question = |message| has_role(message, "user");
        let opens_question = || self.text()[..start].contains(tag);
        messages.get(turn + 1).is_some_and(is_question)
            && messages[..turn].iter().any(is_question)
            && !opens_question()
    }

    /// Some templates always end by opening a turn of the assistant's, even with no messages.
    fn needless_opening_len(&self, text: &str) -> usize {
        let Ok(empty) = self.part(0, Ending::LastMessage) else { return 0 };
        let mut starts = empty.text.char_indices().map(|(start, _)| &empty.text[start..]);
        match starts.find(|ending| tag(ending).is_some() && text.ends_with(ending)) {
            Some(opening) if opening.to_lowercase().contains("assistant") => opening.len(),
            _ => 0,
        }
    }

    fn part(&self, count: usize, ending: Ending) -> Result<Part, String> {
        let text = self.renderer.render(&self.messages[..count], ending)?.text;
        Ok(Part { count, ending, text })
    }

    /// Lines `part` up with the whole text at the anchor of its last message.
    fn find_end_of<'p>(&self, part: &'p Part) -> Result<Match<'p>, String> {
        let turn = part.count - 1;
        for probed in probed_copies(&self.conversation.messages[turn]) {
            let in_part = self.anchor(&part.text, part.count, part.ending, turn, &probed)?;
            let in_whole =
                self.anchor(self.text(), self.messages.len(), Ending::LastMessage, turn, &probed)?;
            if let Some(in_part) = in_part
                && let Some(in_whole) = in_whole
            {
                let tail = &part.text[in_part..];
                let agreed = agreed_len(tail, &self.text()[in_whole..]);
                return Ok(Match { end: in_whole + agreed, rest: &tail[agreed..] });
            }
        }
        Err(format!("no text of message {} is found in it", turn + 1))
    }

    /// Where `text`, of `count` messages, first changes if message `turn` is replaced by `probed`.
    fn anchor(
        &self,
        text: &str,
        count: usize,
        ending: Ending,
        turn: usize,
        probed: &Message,
    ) -> Result<Option<usize>, String> {
        let mut messages: Vec<Value> = self.messages[..count].to_vec();
        messages[turn] = python::dict(probed);
        let changed = self.renderer.render(&messages, ending)?.text;
        Ok((!changed.starts_with(text) || changed[text.len()..].starts_with(PROBE))
            .then(|| common_prefix_len(text, &changed)))
    }
}

/// Copies of `message` that each have the probe at the end of one text: the name of its last tool
/// call, and its content. A template may leave either out.
fn probed_copies(message: &Message) -> Vec<Message> {
    let mut copies = Vec::new();
    for field in ["tool_calls", "content"] {
        let mut copy = message.clone();
        if let Some(text) = copy.get_mut(field).and_then(last_text) {
            // Templates may trim the text, and must still trim the same.
            text.insert(text.trim_end().len(), PROBE);
            copies.push(copy);
        }
    }
    copies
}

/// The last text in a content, or the name of the last of some tool calls.
fn last_text(value: &mut Json) -> Option<&mut String> {
    match value {
        Json::String(text) => Some(text),
        Json::Array(items) => items.iter_mut().rev().find_map(last_text),
        Json::Object(fields) => {
            let telling =
                ["function", "text", "name"].into_iter().find(|&k| fields.contains_key(k));
            match telling {
                Some(key) => last_text(fields.get_mut(key)?),
                None => fields.values_mut().rev().find_map(last_text),
            }
        }
        _ => None,
    }
}

fn common_prefix_len(first: &str, second: &str) -> usize {
    let pairs = first.chars().zip(second.chars());
    pairs.take_while(|(first, second)| first == second).map(|(same, _)| same.len_utf8()).sum()
}

/// The length of the common prefix, without the start of a tag, as `<|end|>` and `<|user|>` share.
fn agreed_len(part: &str, whole: &str) -> usize {
    let len = common_prefix_len(part, whole);
    match part[..len].rfind(['<', '[']) {
        Some(start) if tag(&part[start..]).is_some_and(|tag| start + tag.len() > len) => start,
        _ => len,
    }
}

/// The tag that `text` starts with, such as `<|im_end|>` or `[/INST]`.
fn tag(text: &str) -> Option<&str> {
    let closer = match text.chars().next()? {
        '<' => '>',
        '[' => ']',
        _ => return None,
    };
    let mut inside = text.char_indices().skip(1).take_while(|&(at, _)| at < MAX_TAG_LEN);
    let (end, last) =
        inside.find(|&(_, c)| c == closer || c.is_whitespace() || "<[".contains(c))?;
    (last == closer).then(|| &text[..=end])
}

fn is_only_tags(text: &str) -> bool {
    let mut rest = text.trim_start();
    while let Some(tag) = tag(rest) {
        rest = rest[tag.len()..].trim_start();
    }
    rest.is_empty()
}

fn quoted(text: &str) -> String {
    const SHOWN: usize = 60;
    format!("{:?}", text.chars().take(SHOWN).collect::<String>())
}
