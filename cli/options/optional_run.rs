//! A run's flags, for the command that can do without a run.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::groups::RunFlags;
use super::tuning::TuneFlags;
use super::with_reward::REWARD;

/// Any flag of a run needs `--data` and `--out`, so that a forgotten one is not taken for a wish only to serve.
/// Those that only pretraining has cannot go with `--reward`.
#[derive(Debug)]
pub struct OptionalRun(pub Option<RunFlags>);

impl Args for OptionalRun {
    fn augment_args(command: Command) -> Command {
        let own = RunFlags::augment_args(Command::new("run"));
        let tuning = TuneFlags::augment_args(Command::new("tuning"));
        let has = |flags: &Command, id: &str| flags.get_arguments().any(|arg| arg.get_id() == id);
        RunFlags::augment_args(command).mut_args(|arg: Arg| match arg.get_id().as_str() {
            "out" => arg.required(false).requires("data"),
            id if has(&own, id) && has(&tuning, id) => arg.required(false).requires("out"),
            id if has(&own, id) => arg.requires("out").conflicts_with(REWARD),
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
