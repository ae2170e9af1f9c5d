//! Chat templates.

use std::ops::Range;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

/// A template comes with a model, so it may not run for ever.
const FUEL: u64 = 50_000_000;

pub(super) struct Template {
    environment: Environment<'static>,
    settings: Map<String, Value>,
}

pub(super) fn messages(cell: &str) -> Result<Vec<Value>, String> {
    let is_valid = |all: &Vec<Value>| all.iter().all(|message| message["role"].is_string());
    let parsed = serde_json::from_str(cell).ok().filter(is_valid);
    parsed.ok_or_else(|| "expected a list of messages, each with a role and content".into())
}

fn failed(why: Error) -> String {
    format!("the chat template failed: {why}")
}

impl Template {
    pub fn new(settings: &Map<String, Value>) -> Result<Self, String> {
        let stated = settings.get("chat_template").unwrap_or(&Value::Null);
        let named =
            stated.as_array().and_then(|all| all.iter().find(|own| own["name"] == "default"));
        let source = named.map_or(stated, |own| &own["template"]).as_str();
        let source = source.ok_or("the tokenizer has no chat template; give its whole folder, or use the columns prompt and completion")?;
        // Transformers adds this tag to Jinja, and it changes no text.
        let source = ["{% ", "{%- "].iter().fold(source.to_string(), |source, open| {
            let source = source.replace(&format!("{open}generation "), &format!("{open}if true "));
            source.replace(&format!("{open}endgeneration "), &format!("{open}endif "))
        });
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()
                .map_err(failed)?,
        );
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_template_owned("chat", source).map_err(failed)?;
        let tokens = settings.iter().filter(|setting| setting.0.ends_with("_token"));
        Ok(Self {
            environment,
            settings: tokens.map(|(name, token)| (name.clone(), token.clone())).collect(),
        })
    }

    fn render(&self, messages: &[Value], prompts: bool) -> Result<String, String> {
        let mut context = self.settings.clone();
        context.insert("messages".into(), messages.into());
        context.insert("add_generation_prompt".into(), prompts.into());
        self.environment
            .get_template("chat")
            .and_then(|own| own.render(Serde(context)))
            .map_err(failed)
    }

    /// The text of `messages`, and the bytes of it that the assistant writes.
    pub fn render_marked(&self, messages: &[Value]) -> Result<(String, Vec<Range<usize>>), String> {
        let (whole, mut spans) = (self.render(messages, false)?, Vec::new());
        // Some templates write the last turn differently, so only what is shared counts.
        let shared =
            |part: String| part.bytes().zip(whole.bytes()).take_while(|(a, b)| a == b).count();
        for turn in (1..messages.len()).filter(|&turn| messages[turn]["role"] == "assistant") {
            let start = shared(self.render(&messages[..turn], true)?);
            spans.push(start..shared(self.render(&messages[..=turn], false)?));
        }
        match spans.iter().all(Range::is_empty) {
            true => Err(
                "no message of the role 'assistant' follows another, so there is nothing to learn"
                    .into(),
            ),
            false => Ok((whole, spans)),
        }
    }
}
