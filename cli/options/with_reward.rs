//! Flags that a command takes only together with `--reward`, which alone selects tuning.

use clap::{Arg, ArgGroup, ArgMatches, Args, Command, FromArgMatches};

/// The id of `--reward`.
pub const REWARD: &str = "reward";

/// The group of the flags that need it.
const GROUP: &str = "needs-reward";

/// Adds those of `T`'s flags that the command does not have yet. With `--reward`, `T` is read from all of them.
#[derive(Debug)]
pub struct WithReward<T>(pub Option<T>);

/// Whether a setting from a variable or a file applies. One that is only for the other kind of run is skipped, as those
/// of other commands are, so that a `BROOD_MODEL` that is meant for decode workers does not disturb their coordinator.
pub fn applies(command: &Command, arg: &Arg, has_reward: bool) -> bool {
    if has_reward {
        return !command.get_arg_conflicts_with(arg).iter().any(|other| other.get_id() == REWARD);
    }
    let mut groups = command.get_groups().filter(|group| group.get_id() == GROUP);
    !groups.any(|group| group.get_args().any(|id| id == arg.get_id()))
}

impl<T: Args> Args for WithReward<T> {
    fn augment_args(command: Command) -> Command {
        let own = T::augment_args(Command::new("own"));
        let required = own.get_arguments().filter(|arg| arg.is_required_set() && arg.get_id() != REWARD);
        let required: Vec<_> = required.map(|arg| arg.get_id().clone()).collect();
        let is_new = |arg: &&Arg| command.get_arguments().all(|known| known.get_id() != arg.get_id());
        let optional = |arg: &Arg| match arg.get_id().as_str() {
            REWARD => arg.clone().required(false).requires_all(&required),
            _ => arg.clone().required(false).requires(REWARD),
        };
        let added: Vec<Arg> = own.get_arguments().filter(is_new).map(optional).collect();
        let ids = added.iter().map(|arg| arg.get_id().clone()).filter(|id| id != REWARD);
        let group = ArgGroup::new(GROUP).multiple(true).args(ids);
        command.args(added).group(group)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: FromArgMatches> FromArgMatches for WithReward<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        matches.contains_id(REWARD).then(|| T::from_arg_matches(matches)).transpose().map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}
