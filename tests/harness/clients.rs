//! Other people's programs that tests point at brood. `.ci/clients` installs them.
#![allow(dead_code)]

use std::io::Write;
use std::process::{Command, Output};

const DEMAND: &str = "BROOD_TEST_CLIENTS";

/// Whether the program `name` is on PATH. If it is not, the test is said to be skipped, and should return.
pub fn has_program(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).any(|dir| dir.join(name).is_file());
    or_skip(found, DEMAND, &format!("{name} is not on PATH"))
}

/// Whether `python3` has the package `name`. If it has not, the test is said to be skipped, and should return.
pub fn has_python_package(name: &str) -> bool {
    let probe = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)";
    let found = Command::new("python3").args(["-c", probe, name]).status().is_ok_and(|status| status.success());
    or_skip(found, DEMAND, &format!("python3 has no package {name}"))
}

/// What is not `found` fails the test if the variable `demand` is set, and otherwise skips it.
pub fn or_skip(found: bool, demand: &str, lack: &str) -> bool {
    if !found {
        assert!(std::env::var_os(demand).is_none(), "{demand} is set, but {lack}");
        // Written past the test harness, which would hide it for a test that passes.
        let (mut stderr, test) = (std::io::stderr(), std::thread::current());
        writeln!(stderr, "SKIPPED {}: {lack}", test.name().unwrap_or_default()).unwrap();
    }
    found
}

/// Runs a client that must succeed, and returns its standard output.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    stdout
}
