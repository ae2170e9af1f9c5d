//! The `whaam` command, as a library so that the Python package can ship it too.
//!
//! It only parses arguments and prints results: the work is done by the crate `whaam`, through its
//! public interface. Only the command itself is a stable interface.

#![forbid(unsafe_code)]

mod arguments;
mod commands;
mod output;
mod printable;
mod progress;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};

use crate::arguments::Cli;
pub use crate::printable::printable;

/// Runs the command and returns its exit status: 0, 1 for a failure, or 2 for wrong usage.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(message) => {
            // There is nowhere left to report that printing failed.
            let _ = message.print();
            return message.exit_code() as u8;
        }
    };
    match commands::run(&cli) {
        Ok(()) => 0,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            1
        }
    }
}

/// The options of the subcommand called `name`, with underscores, as Python's keywords spell them.
pub fn option_names(name: &str) -> Vec<String> {
    let cli = Cli::command();
    let Some(subcommand) = cli.find_subcommand(name) else { return Vec::new() };
    let flags = subcommand.get_arguments().filter_map(clap::Arg::get_long);
    flags.map(|flag| flag.replace('-', "_")).collect()
}
