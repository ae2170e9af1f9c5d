//! Chat templates: the Jinja programs with which a tokenizer turns a list of messages into one text.
//!
//! A model learns only what the assistant says, but a template does not tell which part of its text
//! that is. So the conversation is also rendered up to each of the assistant's turns, with and
//! without that turn, and the difference is what the assistant wrote.
//!
//! Errors here are plain strings, to which the caller adds the row and the column.

use std::ops::Range;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

/// How many instructions one rendering may take. A template comes with a downloaded model, so it
/// must not be able to run for ever.
const FUEL: u64 = 50_000_000;
/// What the one template in the environment is called.
const TEMPLATE_NAME: &str = "chat";

/// A compiled chat template.
pub(super) struct Template {
    environment: Environment<'static>,
    /// The variables such as `eos_token` that templates use.
    special_tokens: Map<String, Value>,
}

/// A conversation as one text.
pub(super) struct Transcript {
    pub text: String,
    /// The ranges of bytes in `text` that the assistant writes.
    pub assistant_spans: Vec<Range<usize>>,
}

/// Where a rendered text stops.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    LastMessage,
    /// After the opening of the assistant's next turn, from where a model would generate.
    GenerationPrompt,
}

/// Reads a cell such as `[{"role": "user", "content": "Hi"}]`.
pub(super) fn parse_messages(cell: &str) -> Result<Vec<Value>, String> {
    match serde_json::from_str(cell) {
        Ok(Value::Array(messages))
            if messages.iter().all(|message| message["role"].is_string()) =>
        {
            Ok(messages)
        }
        _ => Err("expected a list of messages, each with a role and content".into()),
    }
}

impl Template {
    /// Compiles the template among a tokenizer's `settings`, in the dialect that Transformers uses.
    pub fn new(settings: &Map<String, Value>) -> Result<Self, String> {
        let source = find_source(settings).ok_or(
            "the tokenizer has no chat template; give its whole folder, or use the columns prompt \
             and completion",
        )?;

        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(describe)?);
        environment.set_fuel(Some(FUEL));
        // Templates are written for Python, and call its methods on strings.
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment
            .add_template_owned(TEMPLATE_NAME, without_generation_tags(source))
            .map_err(describe)?;

        let mut special_tokens = settings.clone();
        special_tokens.retain(|name, _| name.ends_with("_token"));
        Ok(Self { environment, special_tokens })
    }

    /// The text of `messages`, and the parts of it that the assistant writes.
    pub fn transcript(&self, messages: &[Value]) -> Result<Transcript, String> {
        let text = self.render(messages, Ending::LastMessage)?;
        let mut assistant_spans = Vec::new();
        for turn in 1..messages.len() {
            if messages[turn]["role"] != "assistant" {
                continue;
            }
            let before = self.render(&messages[..turn], Ending::GenerationPrompt)?;
            let after = self.render(&messages[..=turn], Ending::LastMessage)?;
            // Some templates write the last turn differently, so only what is shared counts.
            assistant_spans
                .push(common_prefix_len(&before, &text)..common_prefix_len(&after, &text));
        }

        if assistant_spans.iter().all(Range::is_empty) {
            let why =
                "no message of the role 'assistant' follows another, so there is nothing to learn";
            return Err(why.into());
        }
        Ok(Transcript { text, assistant_spans })
    }

    fn render(&self, messages: &[Value], ending: Ending) -> Result<String, String> {
        let mut variables = self.special_tokens.clone();
        variables.insert("messages".into(), messages.into());
        let adds_prompt = ending == Ending::GenerationPrompt;
        variables.insert("add_generation_prompt".into(), adds_prompt.into());
        let template = self.environment.get_template(TEMPLATE_NAME).map_err(describe)?;
        template.render(Serde(variables)).map_err(describe)
    }
}

/// The setting is one template, or a list of named ones.
fn find_source(settings: &Map<String, Value>) -> Option<&str> {
    match settings.get("chat_template")? {
        Value::Array(templates) => {
            let default = templates.iter().find(|template| template["name"] == "default")?;
            default["template"].as_str()
        }
        template => template.as_str(),
    }
}

/// Transformers adds the block `{% generation %}` to Jinja. It changes no text, and so can become
/// `{% if true %}`.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_string();
    for open in ["{% ", "{%- "] {
        source = source.replace(&format!("{open}generation "), &format!("{open}if true "));
        source = source.replace(&format!("{open}endgeneration "), &format!("{open}endif "));
    }
    source
}

/// What a template calls to refuse a conversation.
fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn describe(why: Error) -> String {
    format!("the chat template failed: {why}")
}

fn common_prefix_len(first: &str, second: &str) -> usize {
    first.bytes().zip(second.bytes()).take_while(|(first, second)| first == second).count()
}
