//! A run's flags, for the command that can do without a run.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::groups::RunFlags;

/// Any flag of a run needs `--data` and `--out`, so that a forgotten one is not taken for a wish only to serve.
#[derive(Debug)]
pub struct OptionalRun(pub Option<RunFlags>);

impl Args for OptionalRun {
    fn augment_args(command: Command) -> Command {
        let own = RunFlags::augment_args(Command::new("run"));
        RunFlags::augment_args(command).mut_args(|arg: Arg| match arg.get_id().as_str() {
            "out" => arg.required(false).requires("data"),
            id if own.get_arguments().any(|own| own.get_id() == id) => arg.required(false).requires("out"),
            _ => arg,
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for OptionalRun {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        matches.contains_id("out").then(|| RunFlags::from_arg_matches(matches)).transpose().map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}
