//! What a banner prints can be pasted into another command.

use crate::harness::Sandbox;
use crate::server::Server;

#[test]
fn a_servers_url_names_it_to_every_command() {
    let sandbox = Sandbox::new();
    sandbox.train("egg", "--steps 2");
    let mut server = Server::start(&mut sandbox.command("coordinator --worker-timeout 600"));
    let address = server.address.clone();
    let _worker = sandbox.start(&format!("worker --coordinator http://{address}/ --model egg --threads 1"));
    server.process.wait_for_log("serves egg");
    sandbox.run(&format!("generate --server http://{address}/v1 --model egg --prompt a --max-tokens 2")).exits(0);
    let bench = "bench serve --rounds 1 --prompt-tokens 2 --max-tokens 2 --json";
    assert_eq!(sandbox.run(&format!("{bench} --server http://{address}")).json()["whole"], 1);
    for command in ["status --server", "worker --threads 1 --coordinator", "bench serve --server"] {
        sandbox.run(&format!("{command} https://{address}")).exits(2).says("--tls-ca");
    }
}
