//! The shared library, called from C through its header, and from Python by the example.

#[path = "../../models/tests/tiny/mod.rs"]
mod tiny;

use std::env::consts::DLL_SUFFIX;
use std::path::PathBuf;
use std::process::Command;

use brood_models::{Model, Prompt, Sampling};

const EGG: &str = "../models/tests/oracle/books-2x64.safetensors";

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(format!("libbrood{DLL_SUFFIX}"))
}

fn output(command: &mut Command) -> String {
    let ended = command.env("PYTHONUTF8", "1").output().unwrap();
    assert!(ended.status.success(), "{command:?}: {}", String::from_utf8_lossy(&ended.stderr));
    String::from_utf8(ended.stdout).unwrap()
}

#[test]
fn a_c_program_gets_what_the_header_promises() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("contract");
    let flags = "-std=c99 -Wall -Wextra -Werror -Iinclude tests/contract.c -o".split(' ');
    output(Command::new("cc").args(flags).arg(&program).arg(library()));
    output(Command::new(program).arg(EGG));
}

#[test]
fn the_python_example_streams_and_steps_to_the_text_that_rust_gets() {
    let folder = tempfile::tempdir().unwrap();
    tiny::write(folder.path(), &tiny::byte_level());
    let mut sampling = Sampling::default();
    (sampling.max_tokens, sampling.temperature, sampling.ignore_eos) = (20, 0.0, true);
    for name in [EGG.as_ref(), folder.path()] {
        let mut model = Model::open(name).unwrap();
        let text = model.generate(&Prompt::Text("Café".into()), &sampling).unwrap().complete().unwrap().text;
        let printed = output(Command::new("python3").arg("examples/generate.py").arg(library()).arg(name).arg("Café"));
        assert_eq!(printed, format!("{text} [length]\n{text}\n"));
    }
}
