//! The functions of `whaam_generator`.

use std::ffi::c_void;

use serde_json::{Value, json};
use whaam::{Decoding, Generator, GeneratorOptions, Model, Prompt, Reply, Result, Stream};
use whaam_ir::{bail, ensure};

use crate::ffi::{
    Callback, Function, Out, OwnedBytes, Status, Text, giving, giving_if_wanted, required, warn,
};
use crate::options::Keywords;

#[unsafe(no_mangle)]
extern "C" fn whaam_generator_new(
    model: Option<&Model>,
    options: Text<'_>,
    generator: Out<'_, Generator>,
) -> Status {
    giving(generator, || {
        let mut keywords = Keywords::read(options)?;
        let mut options = GeneratorOptions::new();
        if let Some(path) = keywords.take::<String>("tokenizer")? {
            options = options.tokenizer(path);
        }
        if let Some(path) = keywords.take::<String>("adapter")? {
            options = options.adapter(path);
        }
        let session_options = keywords.into_session_options()?;
        let options = options.options(|_| session_options);
        let generator = Generator::with_options(required(model, "model")?, &options)?;
        warn(generator.take_warnings());
        Ok(generator)
    })
}

#[unsafe(no_mangle)]
extern "C" fn whaam_generator_generate(
    generator: Option<&Generator>,
    prompt: Text<'_>,
    options: Text<'_>,
    function: Function,
    context: *mut c_void,
    json: Out<'_, OwnedBytes>,
) -> Status {
    giving_if_wanted(json, || {
        let generator = required(generator, "generator")?;
        let mut keywords = Keywords::read(options)?;
        let prompt = take_prompt(prompt, &mut keywords)?;
        let decoding = Decoding::from_json(&keywords.into_json())?;
        // Only a stream needs a tokenizer.
        let reply = match function {
            Some(_) => {
                follow(generator.stream(prompt, &decoding)?, Callback::new(function, context))
            }
            None => generator.generate(prompt, &decoding),
        };
        warn(generator.take_warnings());
        let Reply { text, tokens, .. } = reply?;
        OwnedBytes::json(json!({ "text": text, "tokens": tokens }))
    })
}

fn take_prompt(text: Text<'_>, keywords: &mut Keywords) -> Result<Prompt> {
    let messages: Option<Value> = keywords.take("messages")?;
    let tokens: Option<Vec<u32>> = keywords.take("tokens")?;
    match (text.optional("prompt")?, messages, tokens) {
        (Some(text), None, None) => Ok(Prompt::text(text)),
        (None, Some(messages), None) => Ok(Prompt::from_json_messages(messages.to_string())),
        (None, None, Some(tokens)) => Ok(Prompt::tokens(tokens)),
        _ => {
            bail!(Options, "expected exactly one of a prompt, and the options messages and tokens")
        }
    }
}

/// Passes each piece of `stream` to `callback`.
fn follow(mut stream: Stream, callback: Callback) -> Result<Reply> {
    for piece in &mut stream {
        let goes_on = callback.tell("text", json!({ "text": piece? })).is_continue();
        ensure!(goes_on, Interrupted, "the callback has cancelled the reply");
    }
    Ok(stream.into_reply())
}

#[unsafe(no_mangle)]
extern "C" fn whaam_generator_free(_generator: Option<Box<Generator>>) {}
