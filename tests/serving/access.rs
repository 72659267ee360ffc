//! Keys, and pages of other origins. The rules for addresses off loopback have unit tests beside the guard.

use serde_json::json;

use crate::fleet::{listen, question, sandbox, serve};
use crate::harness::{Process, QUICK, wait_until};

#[test]
fn a_key_admits_clients_and_no_worker() {
    let sandbox = sandbox();
    let (_server, api) =
        listen(sandbox.command("serve --model egg").envs([("BROOD_API_KEY", "plum"), ("BROOD_TOKEN", "pear")]));
    for stranger in [&api, &api.with("authorization", "Bearer plums")] {
        stranger.get("/v1/models").refuses(401, "BROOD_API_KEY");
        stranger.complete(&question(json!({}))).refuses(401, "BROOD_API_KEY");
    }
    api.with("authorization", "bearer plum").with("host", "proxy.test").complete(&question(json!({}))).json();

    let run = |arguments: &str, name: &str, secret: &str| {
        Process::start(sandbox.command(&format!("{arguments} {} --model egg", api.address)).env(name, secret)).wait()
    };
    run("generate --prompt a --server", "BROOD_API_KEY", "plum").exits(0);
    run("generate --prompt a --server", "BROOD_API_KEY", "wrong").exits(2).says("BROOD_API_KEY");
    run("worker --coordinator", "BROOD_TOKEN", "plum").exits(2).says("set BROOD_TOKEN");
}

#[test]
fn a_key_without_a_token_admits_only_local_workers_or_gets_a_warning() {
    let sandbox = sandbox();
    let keyed = |command: &str| listen(sandbox.command(command).env("BROOD_API_KEY", "plum"));
    let train = format!("train {QUICK} --out run --steps 1 --keep-serving");
    for (command, model) in [("serve --model egg", "egg"), (&train, "live")] {
        let (_server, api) = keyed(command);
        sandbox.run(&format!("worker --coordinator {} --model egg", api.address)).exits(2).says("set BROOD_TOKEN");
        let client = api.with("authorization", "Bearer plum");
        wait_until("an answer", || client.complete(&question(json!({ "model": model }))).status == 200);
    }
    keyed("coordinator").0.wait_for_log("can join as a worker and read their prompts; set BROOD_TOKEN");
}

#[test]
fn serving_off_loopback_needs_a_key() {
    let sandbox = sandbox();
    for command in ["serve --model egg", "coordinator"] {
        let mut command = sandbox.command(&format!("{command} --listen 0.0.0.0:0"));
        Process::start(command.env("BROOD_TOKEN", "pear")).wait().exits(2).says("set BROOD_API_KEY").says("--insecure");
    }
}

#[test]
fn a_page_of_another_origin_cannot_use_a_loopback_server() {
    let (_server, api) = serve(&sandbox(), "--model egg");
    api.with("origin", &format!("http://{}", api.address)).complete(&question(json!({}))).json();
    let foreign = api.with("origin", "https://other.test");
    let rebound = api.with("host", "rebound.test").with("origin", "http://rebound.test");
    for page in [&foreign, &rebound] {
        for path in [
            "/v1/completions",
            "/brood.v1.Generator/Generate",
            "/brood.v1.Decoding/Join",
            "/brood.v1.Coordinator/Fetch",
        ] {
            page.call("POST", path, question(json!({})).to_string()).refuses(403, ".test");
        }
    }
    api.with("host", "rebound.test").get("/v1/models").refuses(403, "rebound.test");
    assert!(
        !foreign.call("OPTIONS", "/v1/completions", String::new()).headers.contains_key("access-control-allow-origin")
    );
}
