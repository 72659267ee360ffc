//! The `brood` command: flags and settings files in, progress and results out, and a coordinator wired to workers.

mod commands;
mod failure;
mod options;
mod prompts;
mod screen;
mod signals;

use std::process::ExitCode;

use failure::Failure;

fn main() -> ExitCode {
    screen::log::install();
    let result = options::parse(std::env::args_os().collect(), &std::env::vars_os().collect()).and_then(commands::run);
    let Err(failure) = result else { return ExitCode::SUCCESS };
    match &failure {
        Failure::Usage(message) | Failure::Other(message) => screen::log::error(message),
        Failure::Flags(error) => drop(error.print()),
        // A worker may be deep in a device's library, whose exit handlers must not run under it.
        Failure::Stopped(_) => signal_hook::low_level::exit(failure.status().into()),
        Failure::OutputClosed => {}
    }
    ExitCode::from(failure.status())
}
