//! The `brood` command: flags and settings files in, progress and results out, and a coordinator wired to workers.

mod commands;
mod failure;
mod options;
mod prompts;
mod screen;
mod signals;
mod tasks;

use std::io::Write;

use failure::Failure;

fn main() {
    brood_kernels::OptionName::show_as_flags();
    screen::log::log_panics();
    let installed = screen::subscriber::install();
    let command = options::parse(std::env::args_os().collect(), &std::env::vars_os().collect());
    // The warning waits for the flags, since they choose the log's format.
    if let Err(error) = installed {
        screen::log::warning(&format!(
            "RUST_LOG is ignored: {error}; write it like debug, or tonic=debug,rustls=trace"
        ));
    }
    let result = command.and_then(commands::run);
    match &result {
        Err(Failure::Usage(message) | Failure::Other(message)) => screen::log::error(message),
        Err(Failure::Flags(error)) if error.use_stderr() && screen::log::is_json() => {
            screen::log::error(error.to_string().trim().trim_start_matches("error: "));
        }
        Err(Failure::Flags(error)) => drop(error.print()),
        Ok(()) | Err(Failure::Stopped(_) | Failure::OutputClosed) => {}
    }
    let _ = std::io::stdout().flush();
    // However a command ends, a worker's thread may still be inside CUDA or NCCL, which crash if their exit handlers
    // run under it. This exit runs none.
    signal_hook::low_level::exit(result.map_or_else(|failure| failure.status().into(), |()| 0))
}
