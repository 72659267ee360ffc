//! Writes `docs/reference.md` from the flags themselves.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use clap::Arg;

use super::layers::{flags, tree};

const INTRODUCTION: &str = "\
# Command reference

<!-- Generated from the flags by `UPDATE_REFERENCE=1 cargo test --bin brood reference`. -->

Every flag is also a variable: `--seq-len` is `BROOD_SEQ_LEN`. Where a command takes `--config`, it is a key of that file
too. [Pretraining](training.md#settings) gives the order among them. A count `N` may be written `65536`, `65_536` or `1e9`.
Linked as `coordinator` or `worker`, the binary acts as that command.

Results go to standard output, and progress and logs to standard error.

| Exit status | Meaning |
|---|---|
| 0 | Finished |
| 1 | A failure that is not the input's fault |
| 2 | Bad usage or input |
| 130, 143 | Stopped by SIGINT or SIGTERM, with the run saved |
";

fn row(arg: &Arg) -> String {
    let several = arg.get_num_args().is_some_and(|range| range.max_values() > 1);
    let value = arg.get_value_names().filter(|_| arg.get_action().takes_values());
    let value = value.map_or_else(String::new, |names| format!(" {}{}", names[0], if several { "..." } else { "" }));
    let help = arg.get_help().expect("every flag has help").to_string();
    let (help, default) = match (help.split_once(" [default: "), arg.get_default_values()) {
        (Some((help, default)), _) => (help, default.trim_end_matches(']')),
        _ if arg.is_required_set() => (&*help, "required"),
        (None, [default]) if !value.is_empty() => (&*help, default.to_str().unwrap()),
        _ => (&*help, ""),
    };
    let usage = arg.get_long().map_or_else(|| value.trim().to_owned(), |long| format!("--{long}{value}"));
    format!("| `{usage}` | {help} | {default} |\n")
}

/// Describes each flag once, under the first command that has it.
#[derive(Default)]
struct Page {
    text: String,
    /// For each row so far, its command.
    described: HashMap<String, String>,
}

impl Page {
    fn add(&mut self, command: &clap::Command, path: &str) {
        for inner in command.get_subcommands().filter(|inner| inner.get_name() != "help") {
            self.add(inner, &format!("{path} {}", inner.get_name()));
        }
        if command.has_subcommands() {
            return;
        }
        let mut own_rows = String::new();
        let mut shared = BTreeMap::<String, Vec<String>>::new();
        for arg in command.get_positionals().chain(flags(command)) {
            match self.described.entry(row(arg)) {
                Entry::Occupied(earlier) => {
                    let name = arg.get_long().expect("commands share only flags");
                    shared.entry(earlier.get().clone()).or_default().push(format!("`--{name}`"));
                }
                Entry::Vacant(new) => {
                    own_rows += new.key();
                    new.insert(path.to_owned());
                }
            }
        }
        let about = command.get_about().expect("every command has help");
        write!(self.text, "\n## {path}\n\n{about}.\n").unwrap();
        if !own_rows.is_empty() {
            write!(self.text, "\n| Flag | Meaning | Default |\n|---|---|---|\n{own_rows}").unwrap();
        }
        for (other, names) in shared {
            write!(self.text, "\nAs for [`{other}`](#{}): {}.\n", other.replace(' ', "-"), names.join(", ")).unwrap();
        }
    }
}

#[test]
fn the_reference_is_current() {
    let mut root = tree();
    root.build();
    let mut page = Page::default();
    page.add(&root, "brood");
    let page = INTRODUCTION.to_owned() + &page.text;
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference.md");
    if std::env::var_os("UPDATE_REFERENCE").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    let stored = std::fs::read_to_string(path).unwrap();
    assert!(stored == page, "docs/reference.md is stale; run `UPDATE_REFERENCE=1 cargo test --bin brood reference`");
}
