//! Bad requests, too many of them, and clients that leave or do not read.

use std::net::TcpStream;

use serde_json::json;

use crate::fleet::{Answer, coordinator, endless, question, sandbox, serve};
use crate::harness::wait_until;

#[test]
fn a_bad_request_is_told_what_is_wrong() {
    let (_server, api) = serve(&sandbox(), "--model egg llama bare");
    let cases = [
        (json!({ "model": "other" }), 404, "bare, egg, llama", json!("model")),
        (json!({ "presence_penalty": 3 }), 400, "from -2 to 2", json!("presence_penalty")),
        (json!({ "n": 0 }), 400, "from 1 to 1024", json!("n")),
        (json!({ "n": 1025 }), 400, "from 1 to 1024", json!("n")),
        (json!({ "temperature": -1 }), 400, "0 or more", json!("temperature")),
        (json!({ "prompt": [] }), 400, "is missing", json!("prompt")),
        (json!({ "prompt": "a".repeat((1 << 20) + 1) }), 400, "1048576 bytes", json!("prompt")),
        (json!({ "prompt": "a".repeat((1 << 18) + 1) }), 400, "may have 262144", json!(null)),
        (json!({ "prompt": "a".repeat(3 << 20) }), 413, "2097152 bytes", json!(null)),
        (json!({ "prompt": [256] }), 400, "outside the model's vocabulary", json!(null)),
        (json!({ "stop": [""] }), 400, "a stop string has 0 bytes", json!(null)),
        (json!({ "model": "bare" }), 400, "tokenizer", json!(null)),
        (json!({ "model": "llama", "prompt": "b".repeat(300), "stream": true }), 400, "context holds 256", json!(null)),
    ];
    for (more, status, words, parameter) in cases {
        assert_eq!(api.complete(&question(more)).refuses(status, words), parameter);
    }
    api.call("POST", "/v1/completions", "{".into()).refuses(400, "not JSON");
    api.get("/v1/completions").refuses(405, "GET");
    api.get("/v1/embeddings").refuses(404, "/v1/embeddings");
    api.get("/v1/models/%ff").refuses(400, "UTF-8");
    api.get("/v1/models/other").refuses(404, "egg");
    assert_eq!(api.complete(&question(json!({ "max_tokens": 0 }))).text(), "");
}

#[test]
fn a_full_queue_says_when_to_retry_and_clients_that_leave_free_their_places() {
    brood_gateway::allow_many_connections();
    let sandbox = sandbox();
    let (_coordinator, api) = coordinator(&sandbox, "");
    let _worker = api.worker(&sandbox, "a", "--batch 1");
    let running = api.follow(&endless("egg"));
    let long = question(json!({ "max_tokens": 1 << 18 }));
    let mut waiting: Vec<_> = (0..1025).map(|_| api.send(&long)).collect();
    waiting.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let answered = |waiting: &[TcpStream]| waiting.iter().position(|socket| socket.peek(&mut [0]).is_ok());
    wait_until("a refusal", || answered(&waiting).is_some());
    let refused = waiting.swap_remove(answered(&waiting).unwrap());
    refused.set_nonblocking(false).unwrap();
    let refusal = Answer::read(refused);
    refusal.refuses(429, "the queue is full");
    assert_eq!((refusal.headers["retry-after"].to_str().unwrap(), answered(&waiting)), ("1", None));

    // These would take the one slot for hours.
    drop(waiting);
    running.leave();
    api.wait_for("a", |worker| worker.sequences == 0);
    api.complete(&question(json!({}))).json();
}

#[test]
fn a_client_that_does_not_read_holds_up_no_other_and_gets_an_error() {
    let sandbox = sandbox();
    let (_coordinator, api) = coordinator(&sandbox, "");
    let _worker = api.worker(&sandbox, "a", "--batch 1");
    let mut body = endless("egg");
    (body["logprobs"], body["temperature"]) = (json!(20), json!(0));
    let stalled = api.send(&body);
    stalled.peek(&mut [0]).unwrap();
    api.complete(&question(json!({}))).json();
    let body = Answer::read(stalled).body;
    assert!(body.trim_end().lines().last().unwrap().contains("tokens behind") && !body.contains("[DONE]"));
}
