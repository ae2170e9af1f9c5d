//! The `whaam` command, as a library so that the Python package can ship it too.
//!
//! Only the command is a stable interface.

#![forbid(unsafe_code)]

mod arguments;
mod grad;
mod inspect;
mod output;
mod profile;
mod progress;
mod ranks;
mod report;
mod run;
mod safety;
mod selftest;
mod settings;
mod task;
mod train;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};

use crate::arguments::{Cli, Command};

/// Runs the command and returns its exit status: 0, 1 for a failure, or 2 for wrong usage.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Cli { command, json } = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(message) => {
            // There is nowhere left to report that printing failed.
            let _ = message.print();
            return message.exit_code() as u8;
        }
    };
    let result = match command {
        Command::Inspect(arguments) => inspect::inspect(&arguments, json),
        Command::Train(arguments) => ranks::train(&arguments, json),
        Command::Eval(arguments) => task::evaluate(&arguments, json),
        Command::Grad(arguments) => grad::grad(&arguments, json),
        Command::Profile(arguments) => profile::profile(&arguments, json),
        Command::Run(arguments) => run::run(&arguments, json),
        Command::Selftest(arguments) => selftest::selftest(&arguments, json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "whaam", &mut script);
            output::write_result(|out| out.write_all(&script))
        }
    };
    result.map_or_else(
        |error| {
            output::note(format_args!("error: {error}"));
            1
        },
        |()| 0,
    )
}
