//! Chat templates: the Jinja programs with which a tokenizer turns a list of messages into one text.
//!
//! This file picks a template and renders it as Transformers' `apply_chat_template` does.
//! `conversation` reads the messages from a row, `python` and `tojson` make Jinja behave as it does
//! in Python, and `spans` finds what the assistant writes.
//!
//! Errors here are plain strings, to which the caller adds the row and the column.

pub(super) mod conversation;
mod python;
mod spans;
mod tojson;

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::{Environment, Error, Value};
use serde_json::{Map, Value as Json};

use self::conversation::Conversation;
use super::Recipe;

/// How many instructions one rendering may take. A template comes with a downloaded model, so it
/// must not be able to run for ever.
const FUEL: u64 = 50_000_000;
/// The template that is used unless a conversation has tools and there is one for those.
pub(super) const DEFAULT_TEMPLATE: &str = "default";
const TOOL_TEMPLATE: &str = "tool_use";

/// A tokenizer's compiled chat templates.
pub(super) struct Templates {
    environment: Environment<'static>,
    /// The variables such as `eos_token`.
    special_tokens: Map<String, Json>,
    /// What the running template has written, which its `{% generation %}` blocks must know.
    output: SharedOutput,
    has_read_clock: Arc<AtomicBool>,
}

/// A conversation as one text.
pub(super) struct Transcript<'a> {
    renderer: Renderer<'a>,
    conversation: &'a Conversation,
    messages: Vec<Value>,
    whole: Rendering,
}

/// Renders any messages with the template and the variables of one conversation.
struct Renderer<'a> {
    template: minijinja::Template<'a, 'a>,
    variables: BTreeMap<String, Value>,
    output: &'a SharedOutput,
}

/// Where a rendered text stops.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    LastMessage,
    /// After the opening of the assistant's next turn, from where a model would generate.
    GenerationPrompt,
}

#[derive(Default)]
struct Rendering {
    text: String,
    blocks: Vec<GenerationBlock>,
}

/// What a template wrote between `{% generation %}` and `{% endgeneration %}`.
struct GenerationBlock {
    /// The length of the output before it.
    start: usize,
    text: String,
}

#[derive(Clone, Default)]
struct SharedOutput(Arc<Mutex<Rendering>>);

impl Templates {
    pub fn new(recipe: &Recipe) -> Result<Self, String> {
        let mut environment = python::environment().map_err(describe)?;
        environment.set_fuel(Some(FUEL));

        let output = SharedOutput::default();
        let recorder = output.clone();
        environment.add_filter("generation", move |text: String| {
            let mut output = recorder.lock();
            let start = output.text.len();
            output.blocks.push(GenerationBlock { start, text: text.clone() });
            text
        });

        // The clock is read once, so that all renderings of a conversation agree.
        let now = chrono::Local::now().naive_local();
        let has_read_clock = Arc::new(AtomicBool::new(false));
        let clock_flag = Arc::clone(&has_read_clock);
        environment.add_function("strftime_now", move |format: &str| -> Result<String, Error> {
            clock_flag.store(true, Ordering::Relaxed);
            let mut text = String::new();
            write!(text, "{}", now.format(format))
                .map_err(|_| python::failure(format!("strftime_now cannot write '{format}'")))?;
            Ok(text)
        });

        for name in [DEFAULT_TEMPLATE, TOOL_TEMPLATE] {
            if let Some(source) = recipe.chat_template(name) {
                // Jinja reads every line ending as a line feed.
                let source = source.replace("\r\n", "\n").replace('\r', "\n");
                let source = with_generation_filters(&source);
                environment.add_template_owned(name, source).map_err(describe)?;
            }
        }
        Ok(Self { environment, special_tokens: recipe.special_tokens(), output, has_read_clock })
    }

    /// Whether any text so far depends on the date.
    pub fn has_read_clock(&self) -> bool {
        self.has_read_clock.load(Ordering::Relaxed)
    }

    pub fn transcript<'a>(
        &'a self,
        conversation: &'a Conversation,
        ending: Ending,
    ) -> Result<Transcript<'a>, String> {
        let renderer = self.renderer(conversation)?;
        let mut messages: Vec<_> = conversation.messages.iter().map(python::dict).collect();
        let mut whole = renderer.render(&messages, ending);

        // Transformers drops a null content, but DeepSeek's templates know a tool call only by it.
        if whole.is_err() && conversation.messages.iter().any(|m| !m.contains_key("content")) {
            messages.clear();
            for mut message in conversation.messages.iter().cloned() {
                message.entry("content").or_insert(Json::Null);
                messages.push(python::dict(&message));
            }
            whole = renderer.render(&messages, ending).or(whole);
        }
        let transcript = Transcript { renderer, conversation, messages, whole: whole? };
        transcript.check_bodies_are_read(ending)?;
        Ok(transcript)
    }

    fn renderer(&self, conversation: &Conversation) -> Result<Renderer<'_>, String> {
        let find = |name| self.environment.get_template(name).ok();
        let for_tools = if conversation.tools.is_some() { find(TOOL_TEMPLATE) } else { None };
        let template = for_tools.or_else(|| find(DEFAULT_TEMPLATE)).ok_or(
            "the tokenizer has no chat template, or none called 'default'; give its whole folder, \
             or use texts in the columns prompt and completion",
        )?;

        let mut variables = BTreeMap::new();
        for (name, list) in [("tools", &conversation.tools), ("documents", &conversation.documents)]
        {
            let value = match list {
                Some(Ok(list)) => python::value(list),
                // A column of that name may hold anything if the template has no use for it.
                Some(Err(why)) if template.source().contains(name) => return Err(why.clone()),
                Some(Err(_)) | None => Value::from(()),
            };
            variables.insert(name.to_string(), value);
        }
        for (name, value) in self.special_tokens.iter().chain(&conversation.variables) {
            variables.insert(name.clone(), python::value(value));
        }
        Ok(Renderer { template, variables, output: &self.output })
    }
}

impl Transcript<'_> {
    pub fn text(&self) -> &str {
        &self.whole.text
    }

    /// Fails if a message comes out empty, because its body has a name that the template does not know.
    fn check_bodies_are_read(&self, ending: Ending) -> Result<(), String> {
        let mut messages = self.messages.clone();
        let mut first_removed = None;
        for (turn, message) in self.conversation.messages.iter().enumerate() {
            if let Some(field) = conversation::unusual_body(message) {
                let mut without = message.clone();
                without.shift_remove(field);
                messages[turn] = python::dict(&without);
                first_removed.get_or_insert((turn, field));
            }
        }
        let Some((turn, field)) = first_removed else { return Ok(()) };
        if self.renderer.render(&messages, ending).is_ok_and(|bare| bare.text == self.text()) {
            return Err(format!(
                "message {} has no 'content' or 'tool_calls', and the chat template does not read \
                 its '{field}'",
                turn + 1
            ));
        }
        Ok(())
    }

    /// What the template has silently left out or garbled in the bytes `kept`. Each remark
    /// continues "3 of 10 examples".
    pub fn remarks(&self, kept: &Range<usize>) -> Vec<&'static str> {
        let text = &self.text()[kept.clone()];
        let mut remarks = Vec::new();
        if self.conversation.tools.is_some() && !self.renderer.template.source().contains("tools") {
            remarks.push("have tools, for which the chat template has no place");
        }
        if text.contains("{'type': 'text', 'text': ") || text.contains("', 'type': 'text'}") {
            remarks.push(
                "have a list of parts as content, which the chat template prints with its \
                 brackets; give it as one text",
            );
        }
        let is_whole = text.len() == self.text().len();
        if is_whole && self.conversation.answer_words().any(|word| !text.contains(word)) {
            remarks.push("have an answer or a tool call that the chat template leaves out");
        }
        remarks
    }
}

impl Renderer<'_> {
    fn render(&self, messages: &[Value], ending: Ending) -> Result<Rendering, String> {
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.iter().cloned().collect());
        let adds_prompt = ending == Ending::GenerationPrompt;
        variables.insert("add_generation_prompt".into(), adds_prompt.into());

        let result = self.template.render_captured_to(variables, self.output.clone());
        let rendering = std::mem::take(&mut *self.output.lock());
        result.map_err(describe)?;
        Ok(rendering)
    }
}

impl SharedOutput {
    fn lock(&self) -> MutexGuard<'_, Rendering> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl io::Write for SharedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.lock().text.push_str(str::from_utf8(bytes).map_err(io::Error::other)?);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Transformers adds the block `{% generation %}` to Jinja. Here it becomes a filter, which notes
/// its text, around a scope of its own.
fn with_generation_filters(source: &str) -> String {
    let is_around_keyword = |c: char| c.is_whitespace() || c == '-' || c == '+';
    let mut tags = Vec::new();
    for piece in source.split("{%") {
        let statement = piece.split_once("%}").map(|(statement, _)| statement);
        tags.push(match statement.map(|statement| statement.trim_matches(is_around_keyword)) {
            Some("generation") => piece.replacen("generation", "filter generation %}{% with", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endwith %}{% endfilter", 1),
            _ => piece.to_string(),
        });
    }
    tags.join("{%")
}

fn describe(why: Error) -> String {
    format!("the chat template failed: {why}")
}
