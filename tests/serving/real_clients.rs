//! The clients that users have.

use std::process::Command;

use serde_json::{Value, json};

use crate::clients::{has_program, has_python_package, output_of};
use crate::fleet::{listen, question, sandbox, serve};

#[test]
fn the_official_python_client_works() {
    if has_python_package("openai") {
        let sandbox = sandbox();
        let (mut server, api) =
            listen(sandbox.command("serve --model egg llama --drain-timeout 0.05").env("BROOD_API_KEY", "plum"));
        server.wait_for_log("serves egg");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/serving/openai_client.py");
        output_of(Command::new("python3").args([script, &api.address, "plum", &server.id().to_string()]));
        server.wait().exits(143);
    }
}

#[test]
fn grpcurl_finds_the_services_and_streams() {
    if has_program("grpcurl") {
        let (_server, api) = serve(&sandbox(), "--model egg");
        let grpcurl = |data: Value, method: &str| {
            let mut command = Command::new("grpcurl");
            command.args(["-plaintext", "-connect-timeout", "120", "-d", &data.to_string(), &api.address, method]);
            output_of(command.env("NO_PROXY", "127.0.0.1"))
        };
        assert!(grpcurl(json!({}), "list").contains("brood.v1.Generator"));
        assert!(
            grpcurl(json!({ "service": "brood.v1.Generator" }), "grpc.health.v1.Health/Check").contains("\"SERVING\"")
        );
        assert!(grpcurl(json!({}), "brood.v1.Generator/ListModels").contains("\"egg\""));
        let tokenized = grpcurl(json!({ "prompt": { "text": "It" } }), "brood.v1.Generator/Tokenize");
        assert_eq!(serde_json::from_str::<Value>(&tokenized).unwrap(), json!({ "ids": [73, 116] }));
        assert!(grpcurl(json!({ "ids": [73, 116] }), "brood.v1.Generator/Detokenize").contains("\"It\""));
        let request = json!({ "model": "egg", "prompts": [{ "text": "It was" }], "seed": 1, "max_tokens": 12 });
        let printed = grpcurl(request, "brood.v1.Generator/Generate");
        let responses: Vec<Value> =
            serde_json::Deserializer::from_str(&printed).into_iter().map(Result::unwrap).collect();
        let text: String = responses.iter().filter_map(|response| response["token"]["text"].as_str()).collect();
        assert_eq!(text, api.complete(&question(json!({}))).text());
        assert_eq!(responses.last().unwrap()["finishReason"], "FINISH_REASON_LENGTH");
    }
}
