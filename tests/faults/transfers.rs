//! Models and corpora larger than a gRPC message, and how a node's workers share text.

use std::fs;

use crate::harness::{Sandbox, prose, wait_until};

#[test]
fn a_large_corpus_is_fetched_once_a_node_and_not_at_all_where_it_can_be_seen() {
    let sandbox = Sandbox::new();
    sandbox.write("large.txt", prose(5 << 20));
    sandbox.write("valid.txt", prose(3000));
    let run = "--data large.txt --valid valid.txt --hidden 32 --layers 1 --population 64 --seq-len 8 --steps 5";
    sandbox.run(&format!("train {run} --out alone --cache-dir elsewhere")).exits(0);

    let mut coordinator = sandbox.start(&format!("coordinator {run} --out run --workers 3"));
    let worker = |cache: &str| sandbox.start(&format!("worker --coordinator run/address --cache-dir {cache}"));
    let beside = worker("unused");
    coordinator.wait_for_log("1 of 3");
    // The coordinator keeps its map of the corpus, but no path leads to it any more.
    fs::remove_dir_all(sandbox.path("cache")).unwrap();
    let workers = [worker("node"), worker("node"), beside];
    coordinator.wait().exits(0);
    let fetches = workers.map(|worker| worker.wait().exits(0).stderr.matches("fetching 5242880 bytes").count());
    assert_eq!([fetches[0] + fetches[1], fetches[2]], [1, 0]);
    assert!(!sandbox.path("unused").exists());
    assert_eq!(sandbox.weights_hash("run"), sandbox.weights_hash("alone"));
}

#[test]
fn a_large_model_travels_both_ways() {
    let sandbox = Sandbox::new();
    sandbox.write("valid.txt", prose(200));
    let run = "--data text.txt --valid valid.txt --hidden 256 --layers 2 --population 4 --seq-len 4 --steps 3";
    sandbox.run(&format!("train {run} --out first")).exits(0);
    assert!(fs::metadata(sandbox.path("first/snapshot-00000003")).unwrap().len() > 6 << 20);
    sandbox.run(&format!("train {run} --init-from first --out alone")).exits(0);

    let coordinator = sandbox.start(&format!("coordinator {run} --init-from first --out run --workers 2 --audit 1"));
    wait_until("the address", || sandbox.path("run/address").exists());
    let _workers = [(); 2].map(|()| sandbox.start("worker --coordinator run/address"));
    coordinator.wait().exits(0);
    assert_eq!(sandbox.weights_hash("run"), sandbox.weights_hash("alone"));
}
