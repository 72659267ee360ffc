//! What can be done with the folder of a run that has finished.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::harness::{BROOD, Process, QUICK, Sandbox, wait_until};

#[test]
fn status_answers_from_the_folder_even_if_another_run_has_its_address() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--steps 3");
    let _other = sandbox.start(&format!("coordinator {QUICK} --out other --steps 9"));
    wait_until("its address", || sandbox.path("other/address").exists());
    for server in ["run/address", "run"] {
        let status = sandbox.run(&format!("status --server {server} --json")).json();
        assert_eq!((&status["phase"], &status["step"]), (&"finished".into(), &3.into()));
        assert_eq!(status["valid_bits_per_byte"], sandbox.summary("run")["valid_bits_per_byte"]);
        fs::copy(sandbox.path("other/address"), sandbox.path("run/address")).unwrap();
    }
}

#[test]
fn the_summary_is_printed_from_a_folder_that_can_only_be_read() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--steps 3");
    let set_mode = |name: &str, mode| fs::set_permissions(sandbox.path(name), PermissionsExt::from_mode(mode)).unwrap();
    set_mode("run/lock", 0o444);
    set_mode("run", 0o555);
    let train = |flags: &str| {
        let arguments = format!("train {QUICK} --out run --steps 3 {flags}");
        // Permissions bind root only once it has given up the right to override them.
        if fs::metadata(sandbox.path("run")).unwrap().uid() != 0 {
            return sandbox.run(&arguments);
        }
        let mut setpriv = sandbox.command_as("setpriv".as_ref(), "--bounding-set=-dac_override --inh-caps=-all");
        Process::start(setpriv.arg(BROOD).args(arguments.split_whitespace())).wait()
    };
    assert_eq!(train("--json").json(), sandbox.summary("run"));
    train("--keep-serving").exits(2).says("cannot use run as a run folder: Permission denied");
    set_mode("run", 0o755);
}

#[test]
fn it_is_scored_on_its_own_held_out_text() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--steps 3");
    let score = sandbox.run("eval --model run --data text.txt --held-out --json").json();
    assert_eq!(score["bits_per_byte"], sandbox.summary("run")["valid_bits_per_byte"]);
    assert_eq!(score["bytes"], sandbox.metrics("run")[2]["valid_bytes"]);

    sandbox.write("other.txt", "some other text");
    sandbox.train("given", "--steps 1 --valid other.txt");
    for (flags, cause) in [
        ("--model run --data other.txt", "was trained on other data"),
        ("--model given --data text.txt", "was scored on its --valid"),
        ("--model run/model.safetensors --data text.txt", "is not a run folder"),
    ] {
        sandbox.run(&format!("eval {flags} --held-out")).exits(2).says(cause);
    }
}

#[test]
fn a_damaged_model_is_reported_and_rebuilt() {
    let sandbox = Sandbox::new();
    let hash = sandbox.train("run", "--steps 3");
    sandbox.train("other", "--steps 3 --seed 7");
    let path = sandbox.path("run/model.safetensors");
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let others = fs::read(sandbox.path("other/model.safetensors")).unwrap();
    let eval = || sandbox.run("eval --model run --data text.txt --held-out --json");
    for (damaged, cause) in [(&flipped[..], "is damaged"), (&others, "or replaced"), (&whole[..9000], "truncated")] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(eval().says(cause).json()["weights_hash"], hash);
        sandbox.run(&format!("train {QUICK} --out run --steps 3")).exits(0).says(cause).says("rebuilding it");
        assert!(fs::read(&path).unwrap() == whole);
    }
    assert_eq!((sandbox.weights_hash("run"), sandbox.steps("run")), (hash, 3));

    fs::write(&path, flipped).unwrap();
    fs::remove_file(sandbox.path("run/snapshot-00000003")).unwrap();
    fs::remove_file(sandbox.path("run/journal-00000000")).unwrap();
    eval().exits(2).says("no snapshot gives the run's model");
}
