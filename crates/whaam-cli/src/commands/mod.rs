//! The subcommands. Each calls the library, and prints what it returns as text or as JSON.

mod generate;
mod grad;
mod inspect;
mod profile;
mod run;
mod selftest;
mod train;

use std::path::{Path, PathBuf};

use clap::CommandFactory;
use serde_json::json;
use whaam::{Model, Result};
use whaam_data::destination::check_destination;

use crate::arguments::{Cli, Command, Eval};
use crate::output;

/// How a result is printed.
#[derive(Clone, Copy, PartialEq)]
enum Format {
    Text,
    Json,
}

/// Fails if `out` cannot be written, or if it is the model, a file of the model's folder, or the data.
fn check_output(out: &Path, model: &Path, data: Option<&Path>) -> Result<()> {
    let mut inputs = vec![model.to_path_buf()];
    inputs.extend(data.map(PathBuf::from));
    // This covers the files of weights too, such as `model.onnx.data`.
    if let Some(name) = out.file_name()
        && name.to_string_lossy().contains(".onnx")
    {
        inputs.extend([model.join(name), model.join("onnx").join(name)]);
    }
    check_destination(out, &inputs.iter().map(PathBuf::as_path).collect::<Vec<_>>())
}

pub(crate) fn run(cli: &Cli) -> Result<()> {
    let format = if cli.json { Format::Json } else { Format::Text };
    match &cli.command {
        Command::Inspect(arguments) => inspect::inspect(arguments, format),
        Command::Train(arguments) => train::train(arguments, format),
        Command::Eval(arguments) => evaluate(arguments, format),
        Command::Run(arguments) => run::run(arguments, format),
        Command::Generate(arguments) => generate::generate(arguments, format),
        Command::Grad(arguments) => grad::grad(arguments, format),
        Command::Profile(arguments) => profile::profile(arguments, format),
        Command::Selftest(arguments) => selftest::selftest(arguments, format),
        Command::Completions { shell } => print_completions(*shell),
    }
}

fn evaluate(arguments: &Eval, format: Format) -> Result<()> {
    let model = Model::load(&arguments.common.model)?;
    let options = arguments.job_options().on_event(output::show_event);
    let scores = whaam::evaluate(model, &arguments.common.data(), &options)?;
    match format {
        Format::Text => output::print(scores),
        Format::Json => output::print(json!(scores)),
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if it cannot write, so it is not given standard output itself.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "whaam", &mut script);
    output::stream_result(|out| out.write_all(&script).map_err(output::cannot_write))
}
