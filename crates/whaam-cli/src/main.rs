//! The `whaam` command.

fn main() -> std::process::ExitCode {
    whaam_cli::main(std::env::args_os()).into()
}
