//! Turns prompts into tokens and a model's answer back into text, for generation.
//!
//! Unlike an example that is learnt, a prompt is never truncated.

use whaam_ir::{Result, ensure, error};

use super::chat::conversation::{self, Conversation, ExtraCells, Message};
use super::chat::{Ending, Templates};
use super::{Recipe, Tokenizer, with_system};

/// The library takes hundreds of bytes for each byte of a text. This is some two million tokens.
const LONGEST_PROMPT: usize = 8 << 20;

/// A tokenizer for generation, which any number of threads may use.
pub struct PromptTokenizer {
    recipe: Recipe,
    inner: tokenizers::Tokenizer,
    end: Option<u32>,
}

/// What a chat template is given beside the messages. Each may be blank.
#[derive(Clone, Debug, Default)]
pub struct ChatContext {
    /// A system message, unless the messages have their own.
    pub system: String,
    /// A JSON list of the tools that the model may call.
    pub tools: String,
    /// A JSON list of documents.
    pub documents: String,
    /// A JSON object of further variables.
    pub variables: String,
}

impl PromptTokenizer {
    /// Builds the tokenizer that `recipe` describes.
    pub fn new(recipe: Recipe) -> Result<Self> {
        let Tokenizer { inner, end, .. } = Tokenizer::new(&recipe)?;
        Ok(Self { inner, end: end.map(|token| token.id), recipe })
    }

    /// Whether it can take messages.
    pub fn has_chat_template(&self) -> bool {
        self.recipe.has_chat_template()
    }

    /// The most tokens that the tokenizer's files say the model takes.
    pub fn stated_max_length(&self) -> Option<usize> {
        self.recipe.stated_max_length()
    }

    /// The token that ends a text.
    pub fn end_token(&self) -> Option<u32> {
        self.end
    }

    /// The `eos_token_id` of the model's `config.json`: null, an id, or a list of them.
    pub fn stated_end_tokens(&self) -> &serde_json::Value {
        self.recipe.settings.get("eos_token_id").unwrap_or_default()
    }

    /// The id of the special token that is spelt `text`, which [`decode`](Self::decode) leaves out.
    pub fn special_token(&self, text: &str) -> Option<u32> {
        let is_special = self.inner.get_added_vocabulary().is_special_token(text);
        if is_special { self.inner.token_to_id(text) } else { None }
    }

    /// A text to go on from, with any start token, and without an end token.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        let adds_special_tokens = true;
        let encoding = self.encode(text, adds_special_tokens)?;
        let mut ids = encoding.get_ids().to_vec();
        let was_last_added = encoding.get_special_tokens_mask().last() == Some(&1);
        // A lone token stays, since some models start a text with their end token.
        if was_last_added && ids.len() > 1 && ids.last() == self.end.as_ref() {
            ids.pop();
        }
        Ok(ids)
    }

    /// A text for an encoder, with all the special tokens that go around it.
    pub fn encode_whole(&self, text: &str) -> Result<Vec<u32>> {
        let adds_special_tokens = true;
        Ok(self.encode(text, adds_special_tokens)?.get_ids().to_vec())
    }

    /// One message of the user's, through the chat template.
    pub fn encode_question(&self, text: &str, context: &ChatContext) -> Result<Vec<u32>> {
        self.encode_chat(vec![conversation::message("user", text)], context)
    }

    /// A JSON list of messages, through the chat template. If the last is the assistant's, the model
    /// goes on with it.
    pub fn encode_messages(&self, messages: &str, context: &ChatContext) -> Result<Vec<u32>> {
        self.encode_chat(conversation::parse_messages(messages).map_err(bad_prompt)?, context)
    }

    fn encode_chat(&self, mut messages: Vec<Message>, context: &ChatContext) -> Result<Vec<u32>> {
        let begun = messages.pop_if(|last| conversation::is_answer(last));
        let begun_answer = match &begun {
            Some(answer) => answer.get("content").and_then(|content| content.as_str()),
            None => Some(""),
        };
        let begun_answer = begun_answer.ok_or_else(|| {
            error!(Data, "the last message is the assistant's, and has no text to go on from")
        })?;

        let ChatContext { system, tools, documents, variables } = context;
        let cells = ExtraCells { tools, documents, variables };
        let conversation =
            Conversation::new(with_system(system, messages), 0, &cells).map_err(bad_prompt)?;
        let templates = Templates::new(&self.recipe).map_err(bad_prompt)?;
        let transcript =
            templates.transcript(&conversation, Ending::GenerationPrompt).map_err(bad_prompt)?;
        // The template writes all special tokens itself.
        let adds_special_tokens = false;
        let encoding =
            self.encode(&[transcript.text(), begun_answer].concat(), adds_special_tokens)?;
        Ok(encoding.get_ids().to_vec())
    }

    fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<tokenizers::Encoding> {
        let len = text.len();
        ensure!(
            len <= LONGEST_PROMPT,
            Input,
            "the prompt has {len} bytes, which is longer than any context; the limit is {LONGEST_PROMPT}"
        );
        self.inner.encode_fast(text, adds_special_tokens).map_err(bad_prompt)
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let skips_special_tokens = true;
        let text = self.inner.decode(tokens, skips_special_tokens);
        text.map_err(|why| error!(Data, "the tokenizer cannot decode the reply: {why}"))
    }
}

/// A JSON list of `messages` without the assistant's at its end, so that the model answers afresh.
pub fn without_last_answer(messages: &str) -> Result<String> {
    let mut messages = conversation::parse_messages(messages).map_err(bad_prompt)?;
    while messages.pop_if(|last| conversation::is_answer(last)).is_some() {}
    Ok(serde_json::Value::from(messages).to_string())
}

fn bad_prompt(why: impl std::fmt::Display) -> whaam_ir::Error {
    error!(Data, "{why}")
}
