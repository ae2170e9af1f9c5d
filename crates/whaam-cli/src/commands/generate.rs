//! `whaam generate`: a language model's reply to a prompt, as it comes, or to each row of a table.

use serde_json::{Value, json};
use whaam::{Data, Decoding, Generator, Model, Reply, Result};

use crate::arguments::generate::Generate;
use crate::commands::Format;
use crate::{output, printable};

pub(super) fn generate(arguments: &Generate, format: Format) -> Result<()> {
    let model = Model::load(&arguments.model)?;
    let prompts = match &arguments.data {
        Some(path) => {
            let (prompts, note) =
                Generator::read_prompts(&arguments.apply_to_data(Data::from_path(path)), &model)?;
            output::note(note);
            prompts
        }
        None => Vec::from_iter(arguments.prompt.as_deref().map(Into::into)),
    };
    let generator = Generator::uncompiled(&model, &arguments.options())?;
    drop(model);
    let decoding = arguments.decoding();

    let replies = match (&arguments.prompt, format) {
        (Some(prompt), Format::Text) => vec![stream(&generator, prompt, &decoding)?],
        _ => generator.generate_batch(&prompts, &decoding)?,
    };
    show_warnings(&generator);
    if arguments.max_tokens.is_none()
        && let Some(cut) = replies.iter().find(|reply| reply.has_max_tokens())
    {
        output::note(format_args!(
            "A reply was cut after {} tokens; --max-tokens allows more",
            cut.tokens.len()
        ));
    }

    match (&arguments.prompt, format) {
        (Some(_), Format::Text) => Ok(()),
        (Some(_), Format::Json) => print_with_rates(to_json(&replies[0]), &replies[0]),
        (None, Format::Text) => {
            let texts: Vec<_> = replies.iter().map(|reply| reply.text.as_str()).collect();
            output::print(texts.join("\n\n"))
        }
        (None, Format::Json) => {
            let objects: Vec<_> = replies.iter().map(to_json).collect();
            print_with_rates(json!({"replies": objects}), &replies[0])
        }
    }
}

/// Prints each piece at once, so that Ctrl-C loses nothing.
fn stream(generator: &Generator, prompt: &str, decoding: &Decoding) -> Result<Reply> {
    let mut pieces = generator.stream(prompt, decoding)?;
    show_warnings(generator);
    output::stream_exactly(|out| {
        for piece in &mut pieces {
            let written = out.write_all(printable(&piece?).as_bytes());
            written.and_then(|()| out.flush()).map_err(output::cannot_write)?;
        }
        writeln!(out).map_err(output::cannot_write)
    })?;
    Ok(pieces.into_reply())
}

fn show_warnings(generator: &Generator) {
    generator.take_warnings().into_iter().for_each(output::warn);
}

fn to_json(reply: &Reply) -> Value {
    json!({"text": reply.text, "tokens": reply.tokens})
}

/// The rates of any one `reply` are those of the whole call.
fn print_with_rates(mut result: Value, reply: &Reply) -> Result<()> {
    result["prompt_tokens_per_second"] = reply.prompt_tokens_per_second().into();
    result["tokens_per_second"] = reply.tokens_per_second().into();
    output::print(result)
}
