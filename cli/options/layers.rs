//! Flags beat `BROOD_*` variables, which beat the settings file.
//!
//! The command line is parsed twice. The first time tells the command and the flags that were typed. Whatever the lower
//! layers add to those is then appended as flags, so that every value is checked in one way, wherever it came from.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error as _;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches};

use super::commands::{Command, TYPED_ONLY};
use super::with_reward::{self, REWARD};
use super::{config, log_format};
use crate::failure::{Failure, Result};

pub type Environment = BTreeMap<OsString, OsString>;

/// A flag's values from a variable or a file.
pub struct Setting {
    /// Its name without the dashes in front.
    pub flag: String,
    pub values: Vec<OsString>,
    /// The variable, or the file and line.
    pub source: String,
}

/// The command that `arguments`, with the program's name first, ask for.
pub fn parse(mut arguments: Vec<OsString>, environment: &Environment) -> Result<Command> {
    let linked_as = arguments.first().and_then(|program| Path::new(program).file_name()).map(OsStr::to_owned);
    if let Some(name) = linked_as.filter(|name| name == "coordinator" || name == "worker") {
        arguments.insert(1, name);
    }
    log_format::guess(&arguments, environment);
    let mut root = tree();
    let Ok(typed) = lenient(tree()).try_get_matches_from(&arguments) else {
        return Ok(Command::from_arg_matches(&root.try_get_matches_from(arguments)?)?);
    };
    root.build();
    let (command, typed) = innermost(&root, &typed);
    let was_typed = |arg: &&Arg| typed.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let mut layers = Layers { command, decided: flags(command).filter(was_typed).collect(), added: Vec::new() };

    warn_of_misspelt(environment, &flag_names(&root, |_| true));
    let variables: Vec<Setting> = flags(command).filter_map(|arg| from_environment(arg, environment)).collect();
    let mut file = Vec::new();
    if let Some(arg) = flags(command).find(|arg| arg.get_id() == "config") {
        let from_variable = || Some(from_environment(arg, environment)?.values.pop()?.into());
        if let Some(path) = typed.get_one::<PathBuf>("config").cloned().or_else(from_variable) {
            // One file may serve a coordinator and its workers, so each skips the other's settings.
            let mut known = flag_names(&root, |command| flags(command).any(|arg| arg.get_id() == "config"));
            known.remove("config");
            file = config::read(&path, &known)?;
        }
    }
    let has_reward = layers.decided.iter().any(|arg| arg.get_id() == REWARD)
        || variables.iter().chain(&file).any(|setting| setting.flag == REWARD && !setting.values.is_empty());
    layers.add(variables, has_reward)?;
    layers.add(file, has_reward)?;
    let flags_end = arguments.iter().position(|word| word == "--").unwrap_or(arguments.len());
    arguments.splice(flags_end..flags_end, layers.added);
    let matches = root.try_get_matches_from(arguments)?;
    log_format::apply(&matches);
    Ok(Command::from_arg_matches(&matches)?)
}

/// Every command and flag. A negative number is taken as a value, so that its flag can say what is wrong with it.
pub fn tree() -> clap::Command {
    fn negatives(command: clap::Command) -> clap::Command {
        let allow = |arg: Arg| if arg.get_action().takes_values() { arg.allow_negative_numbers(true) } else { arg };
        command.mut_args(allow).mut_subcommands(negatives)
    }
    negatives(Command::command().arg(log_format::flag()))
}

/// Requires nothing, since a lower layer may yet give it.
fn lenient(mut command: clap::Command) -> clap::Command {
    for group in command.get_groups().map(|group| group.get_id().clone()).collect::<Vec<_>>() {
        command = command.mut_group(group, |group| group.required(false));
    }
    command.mut_args(|arg| arg.required(false).requires(clap::builder::Resettable::Reset)).mut_subcommands(lenient)
}

fn innermost<'a>(command: &'a clap::Command, matches: &'a ArgMatches) -> (&'a clap::Command, &'a ArgMatches) {
    let inner = matches.subcommand().and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)));
    inner.map_or((command, matches), |(command, matches)| innermost(command, matches))
}

pub fn flags(command: &clap::Command) -> impl Iterator<Item = &Arg> {
    let named = command.get_arguments().filter(|arg| !arg.is_positional());
    named.filter(|arg| !matches!(arg.get_action(), ArgAction::Help | ArgAction::Version))
}

fn name(arg: &Arg) -> &str {
    arg.get_long().unwrap_or_default()
}

/// The names of the flags of `command` and those below it, where they are `wanted`.
fn flag_names(command: &clap::Command, wanted: fn(&clap::Command) -> bool) -> BTreeSet<String> {
    let own =
        flags(command).filter(|arg| wanted(command) && arg.get_id() != TYPED_ONLY).map(|arg| name(arg).to_owned());
    own.chain(command.get_subcommands().flat_map(|command| flag_names(command, wanted))).collect()
}

fn variable(flag: &str) -> String {
    format!("BROOD_{}", flag.to_uppercase().replace('-', "_"))
}

/// An empty variable counts as unset. One for several paths separates them with colons, as `PATH` does.
/// A reward has colons of its own, so several stand on a line each.
fn from_environment(arg: &Arg, environment: &Environment) -> Option<Setting> {
    let source = variable(name(arg));
    let value = environment.get(OsStr::new(&source)).filter(|value| !value.is_empty())?;
    let several = arg.get_num_args().is_some_and(|range| range.max_values() > 1) && !Path::new(value).exists();
    let values = match value.to_str() {
        Some(lines) if arg.get_id() == REWARD => lines.lines().map(Into::into).collect(),
        _ if several => std::env::split_paths(value).map(Into::into).collect(),
        _ => vec![value.clone()],
    };
    Some(Setting { flag: name(arg).to_owned(), values, source })
}

/// Unknown variables cannot be refused: Kubernetes sets `BROOD_PORT` and more for a Service named `brood`.
fn warn_of_misspelt(environment: &Environment, known: &BTreeSet<String>) {
    for given in environment.keys().filter_map(|name| name.to_str()) {
        let Some(flag) = given.strip_prefix("BROOD_").map(|rest| rest.to_lowercase().replace('_', "-")) else {
            continue;
        };
        if let Some(near) = nearest(&flag, known).filter(|_| !known.contains(&flag) && given != "BROOD_TOKEN") {
            tracing::warn!("{given} is not a setting, and is ignored; did you mean {}?", variable(near));
        }
    }
}

/// The known name that `name` is a slip of the fingers away from.
pub fn nearest<'a>(name: &str, known: &'a BTreeSet<String>) -> Option<&'a str> {
    let distances = known.iter().filter(|_| name.len() < 64).map(|near| (strsim::osa_distance(name, near), near));
    distances.min().filter(|&(distance, _)| distance <= 1 + name.len() / 8).map(|(_, near)| near.as_str())
}

struct Layers<'a> {
    command: &'a clap::Command,
    /// The flags that the layers so far have a value for.
    decided: Vec<&'a Arg>,
    added: Vec<OsString>,
}

impl Layers<'_> {
    /// Adds a layer below those so far. A setting gives way to a higher one of its name, or of one that excludes it.
    fn add(&mut self, settings: Vec<Setting>, has_reward: bool) -> Result<()> {
        let higher = self.decided.len();
        for setting in settings {
            let arg = flags(self.command).find(|arg| name(arg) == setting.flag && arg.get_id() != TYPED_ONLY);
            let Some(arg) = arg.filter(|arg| with_reward::applies(self.command, arg, has_reward)) else {
                continue;
            };
            match self.decided.iter().position(|&other| other == arg || self.exclusive(arg, other)) {
                Some(rival) if rival < higher => continue,
                Some(rival) => {
                    let source = &setting.source;
                    let rival = name(self.decided[rival]);
                    return Err(Failure::Usage(format!("{source}: give {} or {rival}, not both", setting.flag)));
                }
                None => self.decided.push(arg),
            }
            let words = as_flags(arg, &setting.values);
            self.added.extend(words.map_err(|cause| Failure::Usage(format!("{}: {cause}", setting.source)))?);
        }
        Ok(())
    }

    fn exclusive(&self, one: &Arg, other: &Arg) -> bool {
        let mut groups = self.command.get_groups().filter(|&group| !group.clone().is_multiple());
        groups.any(|group| [one, other].iter().all(|arg| group.get_args().any(|id| id == arg.get_id())))
    }
}

/// The words that would give `arg` these values, once they are checked.
fn as_flags(arg: &Arg, values: &[OsString]) -> std::result::Result<Vec<OsString>, String> {
    let flag = name(arg);
    match (arg.get_action(), values) {
        (ArgAction::SetTrue, [value]) => match &*value.to_string_lossy().trim().to_lowercase() {
            "true" | "1" | "yes" | "on" => Ok(vec![format!("--{flag}").into()]),
            "false" | "0" | "no" | "off" => Ok(Vec::new()),
            _ => Err(format!("invalid {flag} {value:?}: expected true or false")),
        },
        (ArgAction::Append, _) | (_, [_]) => values.iter().map(|value| checked(arg, value)).collect(),
        _ => Err(format!("{flag} takes one value, not a list")),
    }
}

fn checked(arg: &Arg, value: &OsStr) -> std::result::Result<OsString, String> {
    let alone = Arg::new("value").value_parser(arg.get_value_parser().clone());
    let probe = clap::Command::new("probe").arg(alone.value_delimiter(arg.get_value_delimiter()));
    probe.try_get_matches_from([OsStr::new("probe"), OsStr::new("--"), value]).map_err(|error| {
        let cause = error.source().map_or_else(|| "it is empty or not text".to_owned(), ToString::to_string);
        format!("invalid {} {value:?}: {cause}", name(arg))
    })?;
    Ok([OsStr::new("--"), OsStr::new(name(arg)), OsStr::new("="), value].into_iter().collect())
}

#[cfg(test)]
mod tests;
