//! The Helm chart.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{Process, QUICK, Sandbox, wait_until};
use crate::release::{Release, has_helm, template, text};
use crate::{AWKWARD, tiny};

const ROLES: [&str; 3] = ["coordinator", "workers", "decode"];

fn probes_pass(container: &Value, address: &str) {
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
        let get = &container[probe]["httpGet"];
        assert_eq!(get["port"], container["ports"][0]["name"]);
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "GET {} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n", text(&get["path"])).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    }
}

#[test]
fn the_rendered_pods_survive_eviction_and_end_on_the_same_hash() {
    if !has_helm() {
        return;
    }
    const RUN: &str = "brood-run/run";
    let (sandbox, file) = (Sandbox::new(), "it's $(HOME).txt");
    sandbox.write(&format!("books/{file}"), fs::read(sandbox.path("text.txt")).unwrap());
    let data = format!("/data/{file}");
    let run: Vec<_> = QUICK.split(' ').map(|word| if word == "text.txt" { &data } else { word }).collect();
    let workers = json!({"count": 2, "args": ["--device", "cpu", "--threads", 1]});
    let release =
        Release::render("brood", json!({"run": ([run, vec!["--steps", "400"]].concat()), "workers": workers}));

    let start_coordinator =
        |pod, listen| Process::start(&mut release.command(&sandbox, "coordinator", pod, listen, ""));
    let mut coordinator = start_coordinator("first", "127.0.0.1:0");
    wait_until("the address", || coordinator.has_ended() || sandbox.path(RUN).join("address").exists());
    let address = fs::read_to_string(sandbox.path(RUN).join("address")).unwrap().trim().to_owned();
    let start_worker = |pod| Process::start(&mut release.command(&sandbox, "workers", pod, "", &address));
    probes_pass(release.container("coordinator"), &address);
    sandbox.run(&format!("worker --coordinator {address}")).exits(2).says("BROOD_TOKEN");

    let (mut evicted, stays) = (start_worker("a"), start_worker("b"));
    wait_until("a step", || sandbox.steps(RUN) > 0);
    coordinator.signal("TERM");
    let log = coordinator.wait().exits(143).stderr.clone();
    assert!(!log.contains("is not a setting"), "{log}");
    assert_eq!(sandbox.metrics(RUN)[0]["workers"], 2);
    // The Job would take a 0 for the end of the run, and replace no more pods.
    evicted.signal("TERM");
    evicted.wait().exits(143);

    let mut coordinator = start_coordinator("second", &address);
    for worker in [start_worker("c"), stays] {
        worker.wait().exits(0);
    }
    assert_eq!(sandbox.weights_hash(RUN), sandbox.train("calm", "--steps 400"));
    coordinator.signal("TERM");
    coordinator.wait().exits(0);

    // Pods that start after the end: the coordinator stays up, and a worker frees its GPU.
    let _coordinator = start_coordinator("third", &address);
    start_worker("d").wait().exits(0);
    probes_pass(release.container("coordinator"), &address);
    let pod = release.command(&sandbox, "coordinator", "third", "", &address);
    let mut exec = sandbox.command("status --json");
    exec.envs(pod.get_envs().map(|(name, value)| (name, value.unwrap())));
    assert_eq!(Process::start(&mut exec).wait().json()["step"], 400);
}

#[test]
fn a_decode_pod_serves_the_models_on_its_claim_and_drains_within_the_grace() {
    if !has_helm() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("books/text.txt", fs::read(sandbox.path("text.txt")).unwrap());
    tiny::write(&sandbox.path("stored-models/llama"), &tiny::byte_level());
    let args = ["--device", "cpu", "--context", "8"];
    let decode = json!({"count": 1, "claim": "stored-models", "models": ["/models/llama"], "args": args});
    let release = Release::render("brood", json!({"decode": decode, "graceSeconds": 300}));
    assert_eq!(
        ["coordinator", "decode"].map(|role| release.variables(role)["BROOD_DRAIN_TIMEOUT"].clone()),
        ["295"; 2]
    );

    let mut coordinator = Process::start(&mut release.command(&sandbox, "coordinator", "a", "127.0.0.1:0", ""));
    wait_until("the address", || coordinator.has_ended() || sandbox.path("brood-run/run/address").exists());
    let address = fs::read_to_string(sandbox.path("brood-run/run/address")).unwrap();
    let start_pod = |pod| release.command(&sandbox, "decode", pod, "", address.trim());
    let is_ready = || Process::start(&mut release.probe(&sandbox, "decode", "b", address.trim())).wait().status == 0;
    let mut other = Process::start(start_pod("c").arg("--name=another.host"));
    coordinator.wait_for_log("another.host serves ");
    assert!(!is_ready(), "another pod's worker does not count");
    other.signal("TERM");
    other.wait().exits(143);
    let mut pod = Process::start(&mut start_pod("b"));
    wait_until("the pod to be ready", is_ready);
    let mut ask = sandbox.command("generate --server brood-run/run --prompt abc --ignore-eos --json --model");
    ask.arg(sandbox.path("stored-models/llama"))
        .env("BROOD_API_KEY", &release.variables("coordinator")["BROOD_API_KEY"]);
    assert_eq!(Process::start(&mut ask).wait().json()["token_ids"].as_array().unwrap().len(), 5);
    pod.signal("TERM");
    pod.wait().exits(143);
}

#[test]
fn words_stay_text_and_numbers_keep_their_digits() {
    if !has_helm() {
        return;
    }
    let words = [AWKWARD.map(Value::from).to_vec(), vec![json!(1_000_000_000), json!(0.25)]].concat();
    let role = json!({"count": 1, "args": words, "env": {"NOTE": AWKWARD.concat()}});
    let mut values = json!({"run": words, "workers": role, "decode": role});
    values["decode"]["models"] = json!([AWKWARD[2]]);
    let release = Release::render("brood", values);
    let expected: Vec<String> = AWKWARD.iter().chain(&["1000000000", "0.25"]).map(|&word| word.into()).collect();
    for role in ROLES {
        assert!(release.words(role).ends_with(&expected), "{:?}", release.words(role));
    }
    assert_eq!(release.variables("workers")["NOTE"], AWKWARD.concat());
    assert!(release.words("decode").contains(&format!("--model={}", AWKWARD[2])));
}

#[test]
fn a_pod_has_a_worker_for_each_of_its_gpus() {
    if !has_helm() {
        return;
    }
    for (limits, workers, flag) in
        [("{}", "3", None), ("{nvidia.com/gpu: 8}", "24", Some("--gpus=8")), ("{nvidia.com/gpu: null}", "3", None)]
    {
        let release = Release::render("brood", format!("workers: {{count: 3, resources: {{limits: {limits}}}}}"));
        assert_eq!(release.variables("coordinator")["BROOD_WORKERS"], workers);
        assert_eq!(release.words("workers").into_iter().find(|word| word.starts_with("--gpus")).as_deref(), flag);
        assert_eq!(release.role("workers").unwrap()["spec"]["parallelism"], 3);
    }
}

#[test]
fn an_upgrade_replaces_only_what_it_must() {
    if !has_helm() {
        return;
    }
    let [first, scaled, new_image, new_run] =
        ["", "workers: {count: 9}", "image: {tag: next}", "run: [--data, /data, --out, second]"]
            .map(|values| Release::render("brood", values));
    let job = |release: &Release| release.role("workers").unwrap()["metadata"]["name"].clone();
    assert_eq!(scaled.role("coordinator"), first.role("coordinator"));
    assert_eq!((job(&scaled), scaled.pod("workers")), (job(&first), first.pod("workers")));
    assert_eq!(scaled.role("workers").unwrap()["spec"]["parallelism"], 9);
    assert!(job(&new_image) != job(&first) && job(&new_run) != job(&first));
    assert_eq!(first.role("coordinator").unwrap()["spec"]["strategy"]["type"], "Recreate");

    let routes = |from: &Release, to: &Release, role| {
        let labels = &to.role(role).unwrap()["spec"]["template"]["metadata"]["labels"];
        let selector = from.of_kind("Service").unwrap()["spec"]["selector"].as_object().unwrap();
        selector.iter().all(|(name, value)| labels[name] == *value)
    };
    assert!(routes(&first, &first, "coordinator") && routes(&new_run, &new_run, "coordinator"));
    assert!(!routes(&new_run, &first, "coordinator") && !routes(&first, &first, "workers"));
}

#[test]
fn by_default_secrets_are_made_the_volume_is_kept_and_nothing_decodes() {
    if !has_helm() {
        return;
    }
    let [one, other] = [(); 2].map(|()| Release::render("brood", ""));
    let [own, others] = [&one, &other].map(|release| release.variables("coordinator"));
    assert!(own["BROOD_TOKEN"] != others["BROOD_TOKEN"] && own["BROOD_TOKEN"] != own["BROOD_API_KEY"]);
    assert!(!one.variables("workers").contains_key("BROOD_API_KEY"));
    let claim = one.of_kind("PersistentVolumeClaim").unwrap();
    assert_eq!(claim["metadata"]["annotations"]["helm.sh/resource-policy"], "keep");
    assert_eq!(one.role("decode"), None);
    assert_eq!(one.role("workers").unwrap()["spec"].get("completions"), None);
}

#[test]
fn each_role_takes_its_own_placement_and_names_fit() {
    if !has_helm() {
        return;
    }
    let release = Release::render(&format!("9.{}", "x".repeat(51)), include_str!("every-option.yaml"));
    for (role, pool) in ROLES.into_iter().zip(["steady", "spot", "small"]) {
        assert_eq!(release.pod(role)["nodeSelector"], json!({"pool": pool}));
        assert_eq!(release.pod(role)["tolerations"], json!([{"key": pool, "operator": "Exists"}]));
        assert_eq!(release.container(role)["image"], "team/brood:20250101");
        let cache = json!({"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}});
        assert!(release.pod(role)["volumes"].as_array().unwrap().contains(&cache));
    }
    assert_eq!(release.of_kind("Secret"), None);
    for name in release.0.iter().map(|object| text(&object["metadata"]["name"])) {
        assert!(name.len() <= 63 && name.starts_with("brood") && !name.contains('.'), "{name}");
    }
}

#[test]
fn bad_values_are_refused_by_name() {
    if !has_helm() {
        return;
    }
    for (values, message) in [
        ("corpus: {claim: ''}", "set corpus.claim"),
        ("decode: {count: 1}", "set decode.models"),
        ("workers: {replicas: 2}", "replicas"),
        ("run: --data /data", "run"),
        ("run: [--seed, 9007199254740993]", "run"),
    ] {
        template("brood", values).exits(1).says(message);
    }
}
