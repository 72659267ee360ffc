//! `--log-format`, which every command takes.

use std::ffi::{OsStr, OsString};

use clap::{Arg, ArgMatches};

use super::layers::Environment;
use crate::screen::log;

const NAME: &str = "log-format";

pub fn flag() -> Arg {
    let is_json = |format: &str| match format {
        "text" | "json" => Ok(format == "json"),
        _ => Err("expected text or json"),
    };
    let flag = Arg::new(NAME).long(NAME).value_name("FORMAT").global(true).value_parser(is_json);
    flag.help("text, or json for one object on each line of standard error [default: text]").help_heading("Options")
}

/// Chooses before the flags are parsed, since what is wrong with them belongs in the log too.
pub fn guess(arguments: &[OsString], environment: &Environment) {
    let words: Vec<&str> = arguments.iter().filter_map(|word| word.to_str()).flat_map(|word| word.split('=')).collect();
    let typed = words.windows(2).rfind(|pair| pair[0].strip_prefix("--") == Some(NAME)).map(|pair| pair[1]);
    log::use_json(typed.or_else(|| environment.get(OsStr::new("BROOD_LOG_FORMAT"))?.to_str()) == Some("json"));
}

pub fn apply(matches: &ArgMatches) {
    log::use_json(matches.get_one(NAME) == Some(&true));
}
