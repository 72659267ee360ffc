//! The Slurm script, with mocks for `srun`, `squeue` and `scontrol`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::harness::{BROOD, Exited, Process, QUICK, Sandbox, wait_until};
use crate::task::{self, CALM, STEPS, TASK};
use crate::{AWKWARD, tiny};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/slurm/brood.sbatch");
const MOCKS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/deploy/mocks");
const SECRETS: &str = "state/brood/test-7";
/// Tasks as the mock for `srun` takes them: `--gres=gpu:2` with three tasks on one node and one on the other.
const GRES: &str = "0:0:0,1:0,1 0:1:0,1:0,1 0:2:0,1:0,1 1:0:0,1:0,1";
const TWO_CPUS: &str = "0:0:: 1:0::";

/// Job 7, which runs a copy of the script from a spool folder as Slurm does.
fn job(sandbox: &Sandbox, tasks: &str, flags: &str) -> Command {
    sandbox.write("spool/slurm_script", fs::read(SCRIPT).unwrap());
    let mut command = sandbox.command_as(Path::new("bash"), &format!("spool/slurm_script {flags}"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SLURM_")) {
        command.env_remove(name);
    }
    command.env("PATH", format!("{MOCKS}:{}", std::env::var("PATH").unwrap())).env_remove("BROOD_DEVICE");
    command.envs([("SLURM_JOB_ID", "7"), ("SLURM_CLUSTER_NAME", "test"), ("TASKS", tasks)]);
    command.envs([("BROOD_BIN", BROOD), ("BROOD_THREADS", "1")]).env("XDG_STATE_HOME", sandbox.path("state"));
    command
}

#[test]
fn the_program_prints_the_script() {
    assert_eq!(Sandbox::new().run("slurm-script").exits(0).stdout, fs::read_to_string(SCRIPT).unwrap());
}

/// A job that is stopped with SIGTERM when dropped, since killing the script would leave its processes running.
struct Running(Option<Process>);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(Some(Process::start(command)))
    }

    fn signal(mut self, name: &str) -> Exited {
        let mut process = self.0.take().unwrap();
        process.signal(name);
        process.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut process) = self.0.take() {
            process.signal("TERM");
            wait_until("the job to stop", || process.has_ended());
        }
    }
}

/// Runs a job on the recorder, and returns the coordinator's call and then those of its `workers`.
fn record(sandbox: &Sandbox, command: &mut Command, workers: usize) -> Vec<Vec<String>> {
    Process::start(command.env("BROOD_BIN", "recorder").env("CALLS", (1 + workers).to_string())).wait().exits(0);
    let mut files: Vec<_> = fs::read_dir(sandbox.path("calls")).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
        .iter()
        .map(|file| fs::read_to_string(file).unwrap().split_terminator('\0').map(Into::into).collect())
        .collect()
}

/// For each worker, its node and the node's number for the GPU that it was given.
fn gpus(workers: &[Vec<String>]) -> Vec<String> {
    let gpu = |call: &Vec<String>| {
        let [_, _, _, _, device, .., node, seen] = &call[..] else { panic!("{call:?}") };
        let ordinal = device.strip_prefix("cuda:").unwrap().parse().unwrap();
        format!("{node}/{}", seen.split(',').nth(ordinal).unwrap())
    };
    let mut gpus: Vec<_> = workers.iter().map(gpu).collect();
    gpus.sort();
    gpus
}

fn requeues(sandbox: &Sandbox) -> String {
    fs::read_to_string(sandbox.path("scontrol.log")).unwrap_or_default()
}

#[test]
fn each_gpu_gets_one_worker_however_it_was_asked_for() {
    for (tasks, per_task) in [
        (GRES, ""),
        ("0:0:0,1:0,1 1:0:0,1:0,1", ""),
        ("0:0:0:0 0:1:1:1 1:0:0:0 1:1:1:1", "1"),
        // Under cgroups each task numbers its own GPUs from 0.
        ("0:0:0:0 0:1:0:1 1:0:0:0 1:1:0:1", "1"),
        // --ntasks-per-gpu=2 on one node.
        ("0:0:0:0 0:1:0:0 0:2:0:1 0:3:0:1 1:0:0,1:0,1", ""),
    ] {
        let sandbox = Sandbox::new();
        let calls = record(&sandbox, job(&sandbox, tasks, "--out out").env("SLURM_GPUS_PER_TASK", per_task), 4);
        assert_eq!(calls[0], ["coordinator", "--out=out", "4"], "{tasks}");
        assert_eq!(gpus(&calls[1..]), ["n0/0", "n0/1", "n1/0", "n1/1"], "{tasks}");
    }
}

#[test]
fn decode_workers_take_the_last_gpus_and_are_not_waited_for() {
    let sandbox = Sandbox::new();
    let calls = record(&sandbox, job(&sandbox, GRES, "--out out --decode-workers 2 --model=a --model").arg("b=c d"), 4);
    assert_eq!(calls[0], ["coordinator", "--out=out", "2"]);
    let models = |call: &Vec<String>| call.iter().filter(|word| word.starts_with("--model")).cloned().collect();
    let both = vec!["--model=a", "--model=b=c d"];
    assert_eq!(calls[1..].iter().map(models).collect::<Vec<Vec<_>>>(), [vec![], vec![], both.clone(), both]);
    assert_eq!(gpus(&calls[3..]), ["n1/0", "n1/1"]);
}

#[test]
fn with_a_reward_the_model_is_the_base_and_only_training_workers_get_the_reward() {
    let sandbox = Sandbox::new();
    let flags = "--model base --dtype int8 --reward a.py:f b.py:g --out out --python=py --serve-model chat --batch 2";
    let calls = record(&sandbox, &mut job(&sandbox, TWO_CPUS, flags), 2);
    let rewards = "--reward=a.py:f --reward=b.py:g --python=py";
    let expected = [
        format!("coordinator --model=base --dtype=int8 --out=out {rewards} 1"),
        "export --model=out --out=out/model --device=cpu".into(),
        format!("worker --name n0-0 --device cpu --coordinator=127.0.0.1:1 {rewards} n0 "),
        "worker --name n1-0 --device cpu --coordinator=127.0.0.1:1 --model=chat --batch=2 n1 ".into(),
    ];
    assert_eq!(calls.iter().map(|call| call.join(" ")).collect::<Vec<_>>(), expected);
}

#[test]
fn a_tuning_job_is_requeued_and_ends_with_the_exported_model_of_the_same_hash() {
    let sandbox = task::sandbox();
    let flags = format!("{TASK} --reward rewards.py:gated --steps {STEPS} --out run");
    sandbox.hold_at(4);
    let first = Running::start(&mut job(&sandbox, TWO_CPUS, &flags));
    sandbox.advance_to(4);
    first.signal("USR1").exits(143);
    assert_eq!(requeues(&sandbox), "requeue 7\n");
    sandbox.open_gate();
    let finish = || {
        Process::start(&mut job(&sandbox, TWO_CPUS, &flags)).wait().exits(0).says("exporting the model");
        assert_eq!(sandbox.hash_of("run/model"), *CALM);
    };
    finish();
    // As after a job whose time ran out during the export.
    fs::remove_dir_all(sandbox.path("run/model")).unwrap();
    finish();
}

#[test]
fn words_stay_text_and_an_old_address_is_not_dialled() {
    let sandbox = Sandbox::new();
    sandbox.write("out/address", "127.0.0.1:2\n");
    let cache = format!("--cache-dir={}", AWKWARD.concat());
    let calls = record(&sandbox, job(&sandbox, "0:0::", "--threads 3 --out out --data").args(AWKWARD).arg(&cache), 1);
    assert_eq!(calls[0], [&["coordinator", "--out=out", "--data"][..], &AWKWARD, &[&cache, "1"]].concat());
    let flags = ["--name", "n0-0", "--device", "cpu", "--coordinator=127.0.0.1:1", "--threads=3", &cache];
    assert_eq!(calls[1][1..8], flags);
}

/// bash 5.2 drops the time limit's warning if it comes during the parsing of `$(command)` or `<(command)`.
#[test]
fn the_script_has_no_substitution_that_can_lose_a_signal() {
    let script = fs::read_to_string(SCRIPT).unwrap().replace("\\$(", "").replace("$((", "");
    let unsafe_lines = script.lines().filter(|line| ["$(", "<(", ">("].iter().any(|form| line.contains(form)));
    assert_eq!(unsafe_lines.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_job_that_meets_its_time_limit_is_requeued_and_ends_on_the_same_hash() {
    let sandbox = Sandbox::new();
    let flags = format!("{QUICK} --steps 1000 --out run");
    let first = Running::start(&mut job(&sandbox, TWO_CPUS, &flags));
    // The warning comes before the first step, as it can for a short job.
    wait_until("the secrets", || sandbox.path(SECRETS).join("api-key").exists());
    let ended = first.signal("USR1");
    ended.exits(143).says("export BROOD_API_KEY=$(cat ");
    assert_eq!(requeues(&sandbox), "requeue 7\n");
    assert!((1..1000).contains(&sandbox.steps("run")));

    let token = sandbox.path(SECRETS).join("token");
    assert_eq!(token.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!ended.stderr.contains(fs::read_to_string(&token).unwrap().trim()));

    Process::start(&mut job(&sandbox, GRES, &format!("{flags} --device cpu"))).wait().exits(0);
    assert_eq!(sandbox.weights_hash("run"), sandbox.train("calm", "--steps 1000"));
    assert!(!sandbox.path(SECRETS).exists());
    let again = Process::start(&mut job(&sandbox, TWO_CPUS, &flags)).wait();
    assert!(again.exits(0).stdout.contains(&sandbox.weights_hash("run")));
    assert_eq!(requeues(&sandbox), "requeue 7\n");
}

#[test]
fn a_running_job_keeps_its_secrets_and_its_folder_and_a_cancelled_one_stays_cancelled() {
    let sandbox = Sandbox::new();
    let flags = format!("{QUICK} --steps 1000000 --out run");
    sandbox.write(&format!("{SECRETS}/api-key"), "from-the-first-start\n");
    let running = Running::start(job(&sandbox, TWO_CPUS, &flags).env("JOB_STATE", "COMPLETING"));
    wait_until("a step", || sandbox.steps("run") > 0);

    let rival = Process::start(job(&sandbox, TWO_CPUS, &flags).env("SLURM_JOB_ID", "8")).wait();
    assert!(!rival.exits(2).says("another coordinator").stderr.contains("starting"));
    sandbox.run("status --server run/address").exits(2);
    let status = sandbox.run(&format!("status --server run/address --json --api-key-file {SECRETS}/api-key")).json();
    assert_eq!(status["workers"].as_array().unwrap().len(), 2);
    assert_eq!(fs::read_to_string(sandbox.path(SECRETS).join("api-key")).unwrap(), "from-the-first-start\n");

    running.signal("TERM").exits(143).says("the run is saved");
    assert_eq!(requeues(&sandbox), "");
}

#[test]
fn a_job_serves_its_run_and_its_decode_workers_model() {
    let sandbox = Sandbox::new();
    tiny::write(&sandbox.path("llama"), &tiny::byte_level());
    let flags = format!("{QUICK} --steps 1000000 --out run --worker-timeout 1000 --model chat=llama --context 8");
    let running = Running::start(job(&sandbox, TWO_CPUS, &flags).env("BROOD_API_KEY", "pear"));
    let ask = |command: &str| Process::start(sandbox.command(command).env("BROOD_API_KEY", "pear")).wait();
    wait_until("a step", || sandbox.steps("run") > 0);
    wait_until("both models", || ask("status --server run --json").json()["models"] == json!(["chat", "live"]));
    let answer = ask("generate --server run --model chat --prompt abc --ignore-eos --json").json();
    assert_eq!(answer["token_ids"].as_array().unwrap().len(), 5);
    running.signal("TERM").exits(143);
}

#[test]
fn a_task_of_an_array_requeues_only_itself_and_given_secrets_are_used() {
    let sandbox = Sandbox::new();
    let mut command = job(&sandbox, "0:0::", &format!("{QUICK} --steps 1000000 --out run"));
    command.envs([("SLURM_ARRAY_JOB_ID", "7"), ("SLURM_ARRAY_TASK_ID", "3")]);
    let running = Running::start(command.envs([("BROOD_TOKEN", "plum"), ("BROOD_API_KEY", "pear")]));
    wait_until("a step", || sandbox.steps("run") > 0);
    Process::start(sandbox.command("status --server run/address").env("BROOD_API_KEY", "pear")).wait().exits(0);
    running.signal("TERM").exits(143);
    assert_eq!(requeues(&sandbox), "requeue 7_3\n");
    assert!(!sandbox.path("state").exists());
}

#[test]
fn a_job_that_made_no_new_step_is_not_requeued() {
    let sandbox = Sandbox::new();
    sandbox.write("out/metrics.jsonl", "{}\n{}\n");
    let running = Running::start(job(&sandbox, "0:0::", "--out out").envs([("BROOD_BIN", "recorder"), ("CALLS", "9")]));
    wait_until("the worker", || sandbox.path("calls/n0-0").exists());
    running.signal("TERM").exits(143).says("before any new step");
    assert_eq!(requeues(&sandbox), "");
}

#[test]
fn a_failure_ends_the_job_without_a_requeue() {
    let sandbox = Sandbox::new();
    for (flags, status, message) in [
        ("--data text.txt", 2, "give --out"),
        ("--out --data text.txt", 2, "--out needs a value"),
        ("--out run --device cuda:1", 2, "its own GPU"),
        ("--out run --device cuda", 2, "the job has no GPU"),
        ("--out run --decode-workers 1", 2, "need a --model"),
        ("--out run --reward a.py:f --model m --decode-workers 1", 2, "need a --serve-model"),
        ("--out run --dtype f16", 2, "--dtype is for decode workers"),
        ("--out run --model m --decode-workers x", 2, "whole number"),
        ("--out run --model m --decode-workers 2", 2, "leaves none"),
        ("--out run --data absent.txt", 2, "absent.txt"),
        ("--out run --data text.txt --threads many", 1, "every worker has ended"),
    ] {
        Process::start(&mut job(&sandbox, TWO_CPUS, flags)).wait().exits(status).says(message);
    }
    Process::start(job(&sandbox, TWO_CPUS, "--out run").env("BROOD_BIN", "absent")).wait().exits(2).says("BROOD_BIN");
    assert_eq!(requeues(&sandbox), "");
}

#[test]
fn the_program_is_found_in_a_checkout() {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("target/release")).unwrap();
    symlink(BROOD, sandbox.path("target/release/brood")).unwrap();
    let mut command = job(&sandbox, "0:0::", &format!("{QUICK} --steps 2 --out run"));
    Process::start(command.env_remove("BROOD_BIN").env("PATH", format!("{MOCKS}:/usr/bin:/bin"))).wait().exits(0);
    assert_eq!(sandbox.steps("run"), 2);
}
