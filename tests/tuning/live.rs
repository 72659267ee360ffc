//! The model that is being tuned, served as `live`.

use serde_json::{Value, json};

use crate::harness::{Sandbox, wait_until};
use crate::task::{CALM, STEPS, TASK, sandbox};

/// The reply to a chat, once `live` is served.
fn chat(sandbox: &Sandbox, max_tokens: usize) -> Value {
    let messages = json!([{ "role": "user", "content": "Count to 7" }]);
    let request = json!({
        "model": "live", "messages": messages, "temperature": 0, "max_tokens": max_tokens, "logprobs": true,
    });
    let mut reply = None;
    wait_until("live", || {
        let url = format!("http://{}/v1/chat/completions", sandbox.read("run/address").trim());
        let response = ureq::post(url).content_type("application/json").send(request.to_string());
        reply = response.ok().map(|response| response.into_body().read_to_string().unwrap());
        reply.is_some()
    });
    serde_json::from_str(&reply.unwrap()).unwrap()
}

#[test]
fn an_answer_is_that_of_the_step_that_it_names_and_asking_changes_no_weight() {
    let sandbox = sandbox();
    sandbox.hold_at(2);
    let mut run =
        sandbox.start(&format!("tune {TASK} --reward rewards.py:gated --steps {STEPS} --out run --keep-serving"));
    let mut replies = Vec::new();
    for step in [2, 9] {
        sandbox.advance_to(step);
        wait_until("the update", || sandbox.calls("").contains(&step));
        replies.push((step, chat(&sandbox, 5)));
    }
    sandbox.open_gate();
    wait_until("the result", || run.output().contains("weights"));
    replies.push((STEPS, chat(&sandbox, 5)));
    run.signal("TERM");
    run.wait().exits(0);
    assert_eq!(sandbox.weights_hash("run"), *CALM);

    for (step, reply) in replies {
        assert!(reply["step"] == step && reply["last_step"].is_null(), "{reply}");
        sandbox.export(&format!("--model run --step {step} --out step-{step}"));
        let mut generate =
            sandbox.command(&format!("generate --model step-{step} --temperature 0 --max-tokens 5 --json"));
        let local: Value =
            serde_json::from_slice(&generate.args(["--chat", "Count to 7"]).output().unwrap().stdout).unwrap();
        let choice = &reply["choices"][0];
        assert_eq!(choice["message"]["content"], local["text"]);
        let [served, expected] = [&choice["logprobs"]["content"][0]["logprob"], &local["logprobs"][0]];
        assert!((served.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-4, "{served} against {expected}");
    }
}

#[test]
fn an_answer_that_outlasts_a_step_names_the_steps_that_it_spans() {
    let sandbox = sandbox();
    let flags = "--reward rewards.py:low --steps 1e6 --population 2 --max-tokens 1 --out run";
    let _run = sandbox.start(&format!("tune {TASK} {flags}"));
    wait_until("an answer across steps", || {
        let reply = chat(&sandbox, 200);
        let (Some(first), Some(last)) = (reply["step"].as_u64(), reply["last_step"].as_u64()) else { return false };
        assert!(first < last && reply["system_fingerprint"] == format!("step-{first}-to-{last}"), "{reply}");
        true
    });
}
