use brood_egg::{Preset, Request};
use brood_es::Q16;

use super::*;
use crate::options::{Bench, Train};

/// Parses `brood train` with more flags, variables and a settings file.
fn train(flags: &str, variables: &[(&str, &str)], file: impl AsRef<[u8]>) -> Result<Train> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.toml");
    std::fs::write(&path, file).unwrap();
    let mut environment: Environment = variables.iter().map(|(name, value)| (name.into(), value.into())).collect();
    environment.insert("BROOD_CONFIG".into(), path.into());
    match parse(format!("brood train {flags}").split_whitespace().map(Into::into).collect(), &environment)? {
        Command::Train(train) => Ok(train),
        other => panic!("{other:?}"),
    }
}

fn request(flags: &str, variables: &[(&str, &str)], file: impl AsRef<[u8]>) -> Request {
    train(&format!("--data a --out b {flags}"), variables, file).unwrap().run.request()
}

#[track_caller]
fn assert_refused(variables: &[(&str, &str)], file: &str, message: &str) {
    match train("--data a --out b", variables, file) {
        Err(Failure::Usage(found)) => assert!(found.contains(message), "{found}"),
        other => panic!("{other:?}"),
    }
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let variables = [("BROOD_HIDDEN", "64"), ("BROOD_LAYERS", "2"), ("BROOD_SEQ_LEN", "")];
    let found = request("--hidden 32", &variables, "hidden = 96\nlayers = 3\nseq_len = 0x10\npreset = 'tiny'");
    let (hidden, layers, seq_len, preset) = (Some(32), Some(2), Some(16), Some(Preset::Tiny));
    assert_eq!(found, Request { hidden, layers, seq_len, preset, ..Request::default() });
}

#[test]
fn a_higher_layer_beats_the_flags_that_it_excludes() {
    let file = "steps = 5\npopulation-per-worker = 1_024";
    let found = request("--minutes 1 --population 8", &[("BROOD_TOKENS", "1e9")], file);
    assert_eq!(found, Request { minutes: Some(Q16::ONE), population: Some(8), ..Request::default() });
    let found = request("", &[("BROOD_TOKENS", "1e9")], file);
    assert_eq!(found, Request { tokens: Some(1_000_000_000), population_per_worker: Some(1024), ..Request::default() });
}

#[test]
fn required_flags_lists_and_switches_come_from_any_layer() {
    let file = "data = ['x', '-y']\nout = 'run'\njson = true\ncoordinator = 'a-setting:1'\ntls-key = 'key'";
    let found = train("--tls-cert cert", &[], file).unwrap();
    assert_eq!((found.run.text.data, found.coordinator.output.json), (vec!["x".into(), "-y".into()], true));
    let found = train("--tls-cert cert", &[("BROOD_DATA", "p:q"), ("BROOD_JSON", "0")], file).unwrap();
    assert_eq!((found.run.text.data, found.coordinator.output.json), (vec!["p".into(), "q".into()], false));
    assert!(matches!(train("--data a", &[], ""), Err(Failure::Flags(_))));
}

#[test]
fn a_file_from_windows_reads_the_same() {
    let text = "\u{feff}tokens = 1e9\r\nrate = 0.5\r\n";
    let expected = Request { tokens: Some(1_000_000_000), rate: Some(Q16(1 << 15)), ..Request::default() };
    assert_eq!(request("", &[], text), expected);
    assert_eq!(request("", &[], text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), expected);
}

#[test]
fn a_bad_setting_is_refused_with_its_place() {
    assert_refused(
        &[],
        "seed = 1\npopulaton = 8",
        "run.toml:2: unknown setting \"populaton\"; did you mean population?",
    );
    assert_refused(&[], "[train]\nseed = 1", "run.toml:1: unknown setting \"train\"; settings go at the top");
    assert_refused(&[], "token = 'x'", "secrets stay out of this file: set BROOD_TOKEN");
    assert_refused(&[], "\nsteps = 1.5", "run.toml:2: invalid steps \"1.5\": expected a whole number");
    assert_refused(&[], "steps = [1, 2]", "run.toml:1: steps takes one value");
    assert_refused(&[], "steps = 1\ntokens = 2", "run.toml:2: give tokens or steps, not both");
    assert_refused(&[], "seq-len = 1\nseq_len = 2", "run.toml:2: seq-len is set twice");
    assert_refused(&[], "seed = 1\npreset = tiny", "run.toml:2: bad TOML");
    assert_refused(&[("BROOD_PRESET", "huge")], "", "BROOD_PRESET: invalid preset \"huge\": unknown preset");
}

#[test]
fn a_runs_steps_are_not_the_length_of_a_benchmark() {
    let environment = Environment::from([("BROOD_STEPS".into(), "1e6".into())]);
    let found = parse(["brood", "bench", "train"].map(Into::into).into(), &environment).unwrap();
    assert!(matches!(found, Command::Bench(Bench::Train(bench)) if bench.steps.is_none()));
}

/// For a Service named `brood` or `brood-*`, Kubernetes sets variables with these words in their names.
#[test]
fn no_flag_shares_a_name_with_a_variable_of_kubernetes() {
    let names = flag_names(&tree(), |_| true);
    assert!(names.contains("coordinator"));
    assert_eq!(names.iter().find(|name| name.split('-').any(|word| word == "port" || word == "service")), None);
}
