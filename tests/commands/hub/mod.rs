//! Hub ids, against a mock hub.

mod mock;

use std::fs;
use std::process::Command;

use serde_json::{Map, Value, json};

use self::mock::{COMMIT, Fault, Hub, etag};
use crate::harness::{Desk, Ended, Process};
use crate::tiny;

const WEIGHTS: &str = "model.safetensors";
const GENERATE: &str = "generate --chat a --temperature 0 --max-tokens 8 --json";

struct Scene {
    desk: Desk,
    hub: Hub,
    /// What the same files give from a folder.
    expected: Value,
}

impl Scene {
    fn new() -> Self {
        let (desk, mut files) = (Desk::new(), tiny::files(&tiny::byte_level()));
        tiny::write(&desk.path("local"), &tiny::byte_level());
        files.extend(["consolidated.safetensors", "pytorch_model.bin", "README.md"].map(|name| (name, vec![1])));
        Self { expected: desk.run(&format!("{GENERATE} --model local")).json(), desk, hub: Hub::start(files) }
    }

    /// Only the variables that a test sets reach the command, so no proxy or token of the developer's does.
    fn command(&self, flags: &str) -> Command {
        let mut command = self.desk.command(&format!("{GENERATE} --device cpu --cache-dir cache {flags}"));
        command.env_clear().env("HF_HOME", self.desk.path("home")).env("HF_ENDPOINT", &self.hub.endpoint);
        command.envs([("HF_HUB_ETAG_TIMEOUT", "100"), ("HF_HUB_DOWNLOAD_TIMEOUT", "100")]);
        command
    }

    fn run(&self, variables: &[(&str, &str)]) -> Ended {
        Process::start(self.command("--model owner/tiny").envs(variables.iter().copied())).wait()
    }

    #[track_caller]
    fn works(&self, variables: &[(&str, &str)]) -> Ended {
        let ended = self.run(variables);
        assert_eq!(ended.json(), self.expected);
        ended
    }

    fn cached(&self, path: &str) -> std::path::PathBuf {
        self.desk.path("home/hub/models--owner--tiny").join(path)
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
    let scene = Scene::new();
    scene.run(&[("HF_HUB_OFFLINE", "1")]).exits(2).says("owner/tiny").says("HF_HUB_OFFLINE");
    assert_eq!(scene.hub.state().requests, 0);
    scene.works(&[]).says("downloading model.safetensors");
    assert_eq!(scene.sent(), ["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS]);
    assert_eq!(fs::read_to_string(scene.cached("refs/main")).unwrap(), COMMIT);
    let blob = format!("../../blobs/{}", etag(WEIGHTS, &scene.hub.state().files[WEIGHTS]));
    assert_eq!(fs::read_link(scene.cached(&format!("snapshots/{COMMIT}/{WEIGHTS}"))).unwrap().to_str(), Some(&*blob));

    scene.hub.state().requests = 0;
    assert_eq!(scene.works(&[]).stderr, "");
    scene.works(&[("HF_HOME", "elsewhere"), ("HF_HUB_CACHE", "home/hub")]);
    let mut pinned = scene.command(&format!("--model owner/tiny@{COMMIT}"));
    assert_eq!(Process::start(&mut pinned).wait().json(), scene.expected);
    assert_eq!(scene.hub.state().requests, 0);

    // Python's `snapshot_download` notes no absent files.
    fs::remove_dir_all(scene.cached(".no_exist")).unwrap();
    scene.hub.state().down = true;
    scene.works(&[]).says("going on with the cached files");
    assert_eq!(scene.works(&[("HF_HUB_OFFLINE", "true")]).stderr, "");
}

#[test]
fn it_fetches_the_shards_that_the_index_names() {
    let (scene, tensors) = (Scene::new(), tiny::tensors());
    let shards = [("a.safetensors", &tensors[..5]), ("b.safetensors", &tensors[5..])];
    let places =
        shards.iter().flat_map(|(shard, tensors)| tensors.iter().map(move |(name, _)| (name.clone(), json!(shard))));
    let index = json!({ "weight_map": places.collect::<Map<_, _>>() });
    scene.hub.state().files.remove(WEIGHTS);
    scene.run(&[]).exits(2).says("only safetensors");
    fs::remove_dir_all(scene.desk.path("home")).unwrap();
    scene.hub.state().files.insert("model.safetensors.index.json".into(), index.to_string().into());
    for (name, tensors) in shards {
        scene.run(&[]).exits(2).says(&format!("the hub has no {name}"));
        scene.hub.state().files.insert(name.into(), tiny::weights(tensors));
    }
    scene.works(&[]);
    assert!(scene.sent().ends_with(&["a.safetensors".into(), "b.safetensors".into()]));

    fs::write(
        scene.cached(&format!("snapshots/{COMMIT}/model.safetensors.index.json")),
        r#"{"weight_map": {"a": "../a"}}"#,
    )
    .unwrap();
    scene.run(&[]).exits(2).says("not a plain file name");
}

#[test]
fn a_tokenizer_or_an_unknown_family_costs_no_weights() {
    let scene = Scene::new();
    let mut borrowing = scene.command("--model local --tokenizer owner/tiny");
    assert_eq!(Process::start(&mut borrowing).wait().json(), scene.expected);
    assert_eq!(scene.sent(), ["tokenizer.json", "tokenizer_config.json"]);
    scene.hub.state().files.insert("config.json".into(), br#"{"model_type": "mamba"}"#.into());
    scene.run(&[]).exits(2).says("mamba");
    assert!(scene.starts().is_empty());
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let scene = Scene::new();
    scene.hub.state().token = Some("right");
    scene.run(&[]).exits(2).says("set HF_TOKEN");
    assert!(!scene.run(&[("HF_TOKEN", "hf_wrong")]).exits(2).says("is valid").stderr.contains("hf_wrong"));
    scene.desk.write("home/token", "right\n");
    scene.works(&[]);
    assert!(!scene.hub.state().store_saw_token);
}

#[test]
fn a_broken_download_is_taken_up_where_it_stopped() {
    let scene = Scene::new();
    let half = scene.hub.state().files[WEIGHTS].len() / 2;
    scene.hub.state().faults = [[Fault::Cut].as_slice(), &[Fault::Status(503); 3]].concat();
    scene.run(&[]).exits(1).says("model.safetensors").says("503");
    scene.hub.state().faults = vec![Fault::Cut, Fault::IgnoreRange];
    scene.works(&[]);
    assert_eq!(scene.starts(), [0, half, 0]);
}

#[test]
fn a_stalled_download_times_out_and_goes_on() {
    let scene = Scene::new();
    scene.hub.state().faults = vec![Fault::Stall];
    scene.works(&[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]);
    assert!(scene.starts().last() > Some(&0));
}

#[test]
fn a_damaged_download_is_never_kept() {
    let scene = Scene::new();
    scene.hub.state().faults = vec![Fault::FlipBit];
    scene.run(&[]).exits(1).says("hash");
    scene.works(&[]);
    assert_eq!(scene.starts(), [0, 0]);
}

#[test]
fn processes_that_start_together_download_once() {
    let scene = Scene::new();
    for process in [(); 3].map(|()| Process::start(&mut scene.command("--model owner/tiny"))) {
        assert_eq!(process.wait().json(), scene.expected);
    }
    assert_eq!(scene.starts(), [0]);
}

#[test]
fn other_failures_name_their_cause() {
    let scene = Scene::new();
    for name in ["owner/absent", "owner/tiny@v9"] {
        Process::start(&mut scene.command(&format!("--model {name}"))).wait().exits(2).says(name).says("no such model");
    }
    scene.run(&[("HF_HOME", "text.txt")]).exits(1).says("set HF_HOME");
    scene.hub.state().portal = true;
    scene.run(&[]).exits(1).says("HF_ENDPOINT");
    scene.hub.state().down = true;
    scene.run(&[]).exits(1).says("cannot be reached");
}
