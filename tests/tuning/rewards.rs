//! What a run makes of good and bad rewards. The crate `brood-reward` tests how they are called.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::task::{CALM, STEPS, TASK, lines, sandbox};

#[test]
fn a_broken_reward_is_named_with_its_prompt_before_the_first_step() {
    let sandbox = sandbox();
    for (reward, complaint) in [
        ("not_a_number", "returned nan"),
        ("a_string", "returned the string 'good'"),
        ("too_long", "returned a list of length 2, not 1"),
        ("hangs --reward-timeout 0.2", "did not return in 0.2 s"),
    ] {
        let ended = sandbox.run(&format!("tune {TASK} --out run --reward rewards.py:{reward}"));
        ended.exits(2).says(complaint).says("valid.jsonl").says("Count to");
        assert!(!sandbox.path("run/run.json").exists());
    }
    sandbox.run(&format!("tune {TASK} --out run --reward rewards.py:needs_a_column")).exits(2).says("\"solution\"");
}

#[test]
fn a_run_that_its_reward_has_stopped_resumes_with_a_mended_one_and_records_the_change() {
    let sandbox = sandbox();
    let command = format!("tune {TASK} --reward rewards.py:breaks_at_step_3 --steps {STEPS} --out run");
    sandbox.run(&command).exits(2).says("KeyError: 'no such key'").says("Traceback").says("Count to");
    assert_eq!(sandbox.steps("run"), 3);
    sandbox.write("rewards.py", sandbox.read("rewards.py").replace("global_step == 3", "global_step < 0"));
    sandbox.run(&command).exits(0).says("the reward has changed after step 3");
    assert_eq!(sandbox.weights_hash("run"), *CALM);
    let manifest: Value = serde_json::from_str(&sandbox.read("run/run.json")).unwrap();
    assert_eq!(manifest["earlier_rewards"][0]["until_step"], 3);
    assert!(sandbox.read("run/events.jsonl").contains("the reward has changed"));
}

#[test]
fn answers_that_a_reward_fails_on_can_be_skipped_and_are_counted() {
    let sandbox = sandbox();
    let flags = "--reward rewards.py:picky --on-reward-error skip --json";
    let ended = sandbox.run(&format!("tune {TASK} {flags} --steps 2 --out run"));
    let summary = ended.says("ZeroDivisionError").json();
    let skipped: u64 = sandbox.metrics("run").iter().map(|line| line["skipped"].as_u64().unwrap()).sum();
    assert!((1..64).contains(&skipped) && summary["skipped"] == skipped, "{summary}");
    let scored = sandbox.run(&format!("eval --model run --data valid.jsonl --max-tokens 6 {flags}")).json();
    assert_eq!([&scored["prompts"], &scored["skipped"]], [20, 4]);
    assert_eq!(scored["reward"], summary["valid_reward"]);
}

#[test]
fn a_tiny_negative_reward_teaches_the_same() {
    let sandbox = sandbox();
    sandbox.run(&format!("tune {TASK} --reward rewards.py:tiny_and_negative --steps {STEPS} --out run")).exits(0);
    assert_eq!(sandbox.weights_hash("run"), *CALM);
}

#[test]
fn several_rewards_are_weighted_and_may_print_and_log() {
    let sandbox = sandbox();
    let rewards = "--reward rewards.py:low rewards.py:constant rewards.py:logs --reward-weights 2,-0.5,0";
    let ended = sandbox.run(&format!("tune {TASK} {rewards} --steps 1 --out run --json"));
    ended.says("a reward may print").says("constant 1.000").json();
    let line = &sandbox.metrics("run")[0];
    let [total, low] = ["train_reward", "rewards/low"].map(|key| line[key].as_f64().unwrap());
    assert!((total - (2.0 * low - 0.5)).abs() < 1e-9 && line["metrics/batch"] == 7.0, "{line}");
    assert_eq!(sandbox.json_lines("run/rollouts.jsonl")[0]["extras"], json!({ "role": "assistant" }));
}

#[test]
fn a_function_for_verl_gets_its_columns() {
    let sandbox = sandbox();
    let record = |truth: u32| {
        let reward_model = json!({ "ground_truth": truth });
        json!({ "prompt": "Hi", "data_source": "a", "reward_model": reward_model, "extra_info": { "bonus": 0.25 } })
    };
    sandbox.write("verl.jsonl", lines([1, 2].map(record)));
    let eval = "eval --model base --data verl.jsonl --reward rewards.py:compute_score --max-tokens 2 --json";
    assert_eq!(sandbox.run(eval).json()["reward"], 1.75);
}

#[test]
fn a_run_that_cannot_learn_says_what_to_change_and_leaves_the_base_as_it_is() {
    let sandbox = sandbox();
    let ended = sandbox.run(&format!("tune {TASK} --reward rewards.py:constant --steps 3 --max-tokens 1 --out run"));
    ended.exits(0).says("none of 32 pairs differed").says("--noise-scale").says("raise --max-tokens");
    assert_eq!(sandbox.summary("run")["base_hash"], sandbox.weights_hash("run"));
}

/// Serves `low` on loopback, and returns its port.
fn serve_low() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(|stream| BufReader::new(stream.unwrap())) {
            let head: Vec<String> =
                stream.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap();
            let request: Value = serde_json::from_reader(stream.by_ref().take(length)).unwrap();
            let answers: Vec<Vec<u32>> = serde_json::from_value(request["completion_ids"].clone()).unwrap();
            let low = |ids: &Vec<u32>| ids.iter().filter(|&&id| id < 128).count() as f64 / ids.len() as f64;
            let body = json!(Vec::from_iter(answers.iter().map(low)));
            write!(stream.get_mut(), "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}").unwrap();
        }
    });
    port
}

#[test]
fn a_url_teaches_the_same_without_python_and_its_password_is_kept_nowhere() {
    let sandbox = sandbox();
    let reward = format!("--reward http://ada:plum@127.0.0.1:{}/low --python absent", serve_low());
    let ended = sandbox.run(&format!("tune {TASK} {reward} --steps {STEPS} --out run"));
    assert!(!ended.exits(0).stderr.contains("plum"));
    assert_eq!(sandbox.weights_hash("run"), *CALM);
    for file in ["run.json", "summary.json", "metrics.jsonl", "events.jsonl", "rollouts.jsonl"] {
        assert!(!sandbox.read(&format!("run/{file}")).contains("plum"), "{file}");
    }
}
