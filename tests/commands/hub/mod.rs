//! Hub ids, against a mock hub.

mod mock;

use std::fs;
use std::process::Command;

use serde_json::{Map, Value, json};

use self::mock::{COMMIT, Fault, MockHub, etag};
use crate::harness::{Exited, Process, Sandbox};
use crate::tiny;

const WEIGHTS: &str = "model.safetensors";
const GENERATE: &str = "generate --chat a --temperature 0 --max-tokens 8 --json";

struct Fixture {
    sandbox: Sandbox,
    hub: MockHub,
    /// What the same files give from a folder.
    expected: Value,
}

impl Fixture {
    fn new() -> Self {
        let (sandbox, mut files) = (Sandbox::new(), tiny::files(&tiny::byte_level()));
        tiny::write(&sandbox.path("local"), &tiny::byte_level());
        files.extend(["consolidated.safetensors", "pytorch_model.bin", "README.md"].map(|name| (name, vec![1])));
        Self { expected: sandbox.run(&format!("{GENERATE} --model local")).json(), sandbox, hub: MockHub::start(files) }
    }

    /// Only the variables that a test sets reach the command, so no proxy or token of the developer's does.
    fn command(&self, flags: &str) -> Command {
        let mut command = self.sandbox.command(&format!("{GENERATE} --device cpu --cache-dir cache {flags}"));
        command.env_clear().env("HF_HOME", self.sandbox.path("home")).env("HF_ENDPOINT", &self.hub.endpoint);
        command.envs([("HF_HUB_ETAG_TIMEOUT", "100"), ("HF_HUB_DOWNLOAD_TIMEOUT", "100")]);
        command
    }

    fn run(&self, variables: &[(&str, &str)]) -> Exited {
        Process::start(self.command("--model owner/tiny").envs(variables.iter().copied())).wait()
    }

    #[track_caller]
    fn works(&self, variables: &[(&str, &str)]) -> Exited {
        let ended = self.run(variables);
        assert_eq!(ended.json(), self.expected);
        ended
    }

    fn cached(&self, path: &str) -> std::path::PathBuf {
        self.sandbox.path("home/hub/models--owner--tiny").join(path)
    }

    fn sent(&self) -> Vec<String> {
        self.hub.state().sent.iter().map(|(name, _)| name.clone()).collect()
    }

    /// The byte that each sending of the weights began at.
    fn starts(&self) -> Vec<usize> {
        self.hub.state().sent.iter().filter(|(name, _)| name == WEIGHTS).map(|&(_, start)| start).collect()
    }
}

#[test]
fn it_fetches_only_what_it_needs_into_the_usual_cache_and_then_needs_no_hub() {
    let fixture = Fixture::new();
    fixture.run(&[("HF_HUB_OFFLINE", "1")]).exits(2).says("owner/tiny").says("HF_HUB_OFFLINE");
    assert_eq!(fixture.hub.state().requests, 0);
    fixture.works(&[]).says("downloading model.safetensors");
    assert_eq!(fixture.sent(), ["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS]);
    assert_eq!(fs::read_to_string(fixture.cached("refs/main")).unwrap(), COMMIT);
    let blob = format!("../../blobs/{}", etag(WEIGHTS, &fixture.hub.state().files[WEIGHTS]));
    assert_eq!(fs::read_link(fixture.cached(&format!("snapshots/{COMMIT}/{WEIGHTS}"))).unwrap().to_str(), Some(&*blob));

    fixture.hub.state().requests = 0;
    assert_eq!(fixture.works(&[]).stderr, "");
    fixture.works(&[("HF_HOME", "elsewhere"), ("HF_HUB_CACHE", "home/hub")]);
    let mut pinned = fixture.command(&format!("--model owner/tiny@{COMMIT}"));
    assert_eq!(Process::start(&mut pinned).wait().json(), fixture.expected);
    assert_eq!(fixture.hub.state().requests, 0);

    // Python's `snapshot_download` notes no absent files.
    fs::remove_dir_all(fixture.cached(".no_exist")).unwrap();
    fixture.hub.state().down = true;
    fixture.works(&[]).says("going on with the cached files");
    assert_eq!(fixture.works(&[("HF_HUB_OFFLINE", "true")]).stderr, "");
}

#[test]
fn it_fetches_the_shards_that_the_index_names() {
    let (fixture, tensors) = (Fixture::new(), tiny::tensors());
    let shards = [("a.safetensors", &tensors[..5]), ("b.safetensors", &tensors[5..])];
    let places =
        shards.iter().flat_map(|(shard, tensors)| tensors.iter().map(move |(name, _)| (name.clone(), json!(shard))));
    let index = json!({ "weight_map": places.collect::<Map<_, _>>() });
    fixture.hub.state().files.remove(WEIGHTS);
    fixture.run(&[]).exits(2).says("only safetensors");
    fs::remove_dir_all(fixture.sandbox.path("home")).unwrap();
    fixture.hub.state().files.insert("model.safetensors.index.json".into(), index.to_string().into());
    for (name, tensors) in shards {
        fixture.run(&[]).exits(2).says(&format!("the hub has no {name}"));
        fixture.hub.state().files.insert(name.into(), tiny::weights(tensors));
    }
    fixture.works(&[]);
    assert!(fixture.sent().ends_with(&["a.safetensors".into(), "b.safetensors".into()]));

    fs::write(
        fixture.cached(&format!("snapshots/{COMMIT}/model.safetensors.index.json")),
        r#"{"weight_map": {"a": "../a"}}"#,
    )
    .unwrap();
    fixture.run(&[]).exits(2).says("not a plain file name");
}

#[test]
fn a_tokenizer_or_an_unknown_family_costs_no_weights() {
    let fixture = Fixture::new();
    let mut borrowing = fixture.command("--model local --tokenizer owner/tiny");
    assert_eq!(Process::start(&mut borrowing).wait().json(), fixture.expected);
    assert_eq!(fixture.sent(), ["tokenizer.json", "tokenizer_config.json"]);
    fixture.hub.state().files.insert("config.json".into(), br#"{"model_type": "mamba"}"#.into());
    fixture.run(&[]).exits(2).says("mamba");
    assert!(fixture.starts().is_empty());
}

#[test]
fn an_adapter_on_the_hub_names_its_base() {
    let fixture = Fixture::new();
    let factor = |name: &str, shape: Vec<usize>| {
        (format!("base_model.model.model.layers.0.self_attn.v_proj.lora_{name}.weight"), shape)
    };
    let weights = tiny::weights(&[factor("A", vec![2, 32]), factor("B", vec![32, 2])]);
    let config = |base: &str| json!({ "peft_type": "LORA", "r": 2, "base_model_name_or_path": base }).to_string();
    fs::create_dir(fixture.sandbox.path("adapter")).unwrap();
    fixture.sandbox.write("adapter/adapter_config.json", config("owner/tiny"));
    fixture.sandbox.write("adapter/adapter_model.safetensors", &weights);
    let adapted = Process::start(&mut fixture.command("--model adapter")).wait().json();
    assert_ne!(adapted["logprobs"], fixture.expected["logprobs"]);

    fixture.hub.state().files =
        [("adapter_config.json".into(), config("local").into()), ("adapter_model.safetensors".into(), weights)].into();
    for offline in ["0", "1"] {
        assert_eq!(fixture.run(&[("HF_HOME", "other"), ("HF_HUB_OFFLINE", offline)]).json(), adapted);
    }
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let fixture = Fixture::new();
    fixture.hub.state().token = Some("right");
    fixture.run(&[]).exits(2).says("set HF_TOKEN");
    assert!(!fixture.run(&[("HF_TOKEN", "hf_wrong")]).exits(2).says("is valid").stderr.contains("hf_wrong"));
    fixture.sandbox.write("home/token", "right\n");
    fixture.works(&[]);
    assert!(!fixture.hub.state().store_saw_token);
}

#[test]
fn a_broken_download_is_taken_up_where_it_stopped() {
    let fixture = Fixture::new();
    let half = fixture.hub.state().files[WEIGHTS].len() / 2;
    fixture.hub.state().faults = [[Fault::Cut].as_slice(), &[Fault::Status(503); 3]].concat();
    fixture.run(&[]).exits(1).says("model.safetensors").says("503");
    fixture.hub.state().faults = vec![Fault::Cut, Fault::IgnoreRange];
    fixture.works(&[]);
    assert_eq!(fixture.starts(), [0, half, 0]);
}

#[test]
fn a_stalled_download_times_out_and_goes_on() {
    let fixture = Fixture::new();
    fixture.hub.state().faults = vec![Fault::Stall];
    fixture.works(&[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]);
    assert!(fixture.starts().last() > Some(&0));
}

#[test]
fn a_damaged_download_is_never_kept() {
    let fixture = Fixture::new();
    fixture.hub.state().faults = vec![Fault::FlipBit];
    fixture.run(&[]).exits(1).says("hash");
    fixture.works(&[]);
    assert_eq!(fixture.starts(), [0, 0]);
}

#[test]
fn processes_that_start_together_download_once() {
    let fixture = Fixture::new();
    for process in [(); 3].map(|()| Process::start(&mut fixture.command("--model owner/tiny"))) {
        assert_eq!(process.wait().json(), fixture.expected);
    }
    assert_eq!(fixture.starts(), [0]);
}

/// A file in place of the folder of locks makes every lock fail, which is as good as locks that exclude nobody.
#[test]
fn processes_that_start_together_need_no_locks() {
    let fixture = Fixture::new();
    fs::create_dir_all(fixture.sandbox.path("home/hub")).unwrap();
    fixture.sandbox.write("home/hub/.locks", "");
    fixture.hub.state().faults = vec![Fault::Cut; 3];
    for process in [(); 6].map(|()| Process::start(&mut fixture.command("--model owner/tiny"))) {
        assert_eq!(process.wait().json(), fixture.expected);
    }
    assert_eq!(fixture.cached("blobs").read_dir().unwrap().count(), 4);
}

#[test]
fn a_damaged_leftover_is_downloaded_again() {
    let fixture = Fixture::new();
    let etag = etag(WEIGHTS, &fixture.hub.state().files[WEIGHTS]);
    fs::create_dir_all(fixture.cached("blobs")).unwrap();
    let leftover = fs::File::create(fixture.cached(&format!("blobs/{etag}.incomplete"))).unwrap();
    leftover.set_len(100).and_then(|()| leftover.set_modified(std::time::UNIX_EPOCH)).unwrap();
    fixture.works(&[]);
    assert_eq!(fixture.starts(), [100, 0]);
}

#[test]
fn it_waits_as_long_as_the_hub_asks_and_outlasts_dropped_lookups() {
    let fixture = Fixture::new();
    fixture.hub.state().busy_for = Some(1);
    fixture.hub.state().drops = 2;
    fixture.hub.state().faults = vec![Fault::RetryAfter(86_400)];
    fixture.run(&[]).exits(1).says("a wait of 1 s").says("429").says("in 86400 s");
    assert_eq!(fixture.hub.state().refused, 1);
    fixture.hub.state().faults = vec![Fault::RetryAfter(0); 4];
    fixture.works(&[]);
}

#[test]
fn other_failures_name_their_cause() {
    let fixture = Fixture::new();
    for name in ["owner/absent", "owner/tiny@v9"] {
        Process::start(&mut fixture.command(&format!("--model {name}")))
            .wait()
            .exits(2)
            .says(name)
            .says("no such model");
    }
    fixture.run(&[("HF_HOME", "text.txt")]).exits(1).says("set HF_HOME");
    fixture.hub.state().portal = true;
    fixture.run(&[]).exits(1).says("HF_ENDPOINT");
    fixture.hub.state().down = true;
    fixture.run(&[]).exits(1).says("cannot be reached");
}
