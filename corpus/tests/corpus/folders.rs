//! Which files a folder stands for.

use std::os::unix::fs::symlink;

use super::*;

#[test]
fn files_are_joined_in_the_byte_order_of_their_names() {
    let sandbox = Sandbox::new();
    for name in ["b.txt", "a/z.txt", "é.txt", "B.txt", "a.txt", "10.txt", "9.txt"] {
        sandbox.write(&format!("data/{name}"), name);
    }
    sandbox.write("data/empty.txt", "");
    assert_eq!(sandbox.text(&["data"]), "10.txt\n\n9.txt\n\nB.txt\n\na/z.txt\n\na.txt\n\nb.txt\n\né.txt");
    assert_eq!(sandbox.text(&["data/b.txt", "data/a"]), "b.txt\n\na/z.txt");
}

#[test]
fn what_is_not_the_users_text_is_left_out() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "kept");
    for name in [".hidden", ".git/HEAD", "run/run.json", "run/metrics.jsonl", "run/notes.txt", "out/log.txt"] {
        sandbox.write(name, "left out");
    }
    sandbox.write("logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR");
    sandbox.write("old.zip", b"PK\x03\x04");
    sandbox.sources(&["a.txt"]).prepare(&sandbox.path("a.corpus")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(sandbox.path("pipe")).status().unwrap().success());
    sandbox.cache().store(b"the cache lies in the folder too").unwrap();
    let sources = Sources { leave_out: vec![sandbox.path("out")], ..sandbox.sources(&[""]) };
    assert_eq!(sandbox.cache().build(&sources).unwrap().as_ref(), b"kept");
    assert_eq!(sandbox.text(&[".hidden", "a.corpus"]), "left out\n\nkept");
}

#[test]
fn links_are_followed_but_not_in_circles() {
    let sandbox = Sandbox::new();
    sandbox.write("data/a/one.txt", "one");
    sandbox.write("elsewhere/two.txt", "two");
    for (target, link) in [("..", "a/up"), ("../elsewhere", "b"), ("itself", "itself")] {
        symlink(target, sandbox.path("data").join(link)).unwrap();
    }
    assert_eq!(sandbox.text(&["data"]), "one\n\ntwo");
    symlink("gone", sandbox.path("data/c")).unwrap();
    assert!(sandbox.refusal(&["data"]).starts_with("data/c: cannot follow the link"));
}

#[test]
fn a_pipe_is_read_afresh_each_time() {
    let sandbox = Sandbox::new();
    assert!(std::process::Command::new("mkfifo").arg(sandbox.path("pipe")).status().unwrap().success());
    for text in ["one", "two"] {
        std::thread::scope(|scope| {
            scope.spawn(|| sandbox.write("pipe", gzip(format!("{{\"text\": \"{text}\"}}"))));
            assert_eq!(sandbox.text(&["pipe"]), text);
        });
    }
}
