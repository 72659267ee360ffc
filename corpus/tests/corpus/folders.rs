//! Which files a folder stands for.

use std::os::unix::fs::symlink;

use super::*;

#[test]
fn files_are_joined_in_the_byte_order_of_their_names() {
    let desk = Desk::new();
    for name in ["b.txt", "a/z.txt", "é.txt", "B.txt", "a.txt", "10.txt", "9.txt"] {
        desk.write(&format!("data/{name}"), name);
    }
    desk.write("data/empty.txt", "");
    assert_eq!(desk.text(&["data"]), "10.txt\n\n9.txt\n\nB.txt\n\na/z.txt\n\na.txt\n\nb.txt\n\né.txt");
    assert_eq!(desk.text(&["data/b.txt", "data/a"]), "b.txt\n\na/z.txt");
}

#[test]
fn what_is_not_the_users_text_is_left_out() {
    let desk = Desk::new();
    desk.write("a.txt", "kept");
    for name in [".hidden", ".git/HEAD", "run/run.json", "run/metrics.jsonl", "run/notes.txt", "out/log.txt"] {
        desk.write(name, "left out");
    }
    desk.write("logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR");
    desk.write("old.zip", b"PK\x03\x04");
    desk.sources(&["a.txt"]).prepare(&desk.path("a.corpus")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(desk.path("pipe")).status().unwrap().success());
    desk.cache().store(b"the cache lies in the folder too").unwrap();
    let sources = Sources { leave_out: vec![desk.path("out")], ..desk.sources(&[""]) };
    assert_eq!(desk.cache().build(&sources).unwrap().as_ref(), b"kept");
    assert_eq!(desk.text(&[".hidden", "a.corpus"]), "left out\n\nkept");
}

#[test]
fn links_are_followed_but_not_in_circles() {
    let desk = Desk::new();
    desk.write("data/a/one.txt", "one");
    desk.write("elsewhere/two.txt", "two");
    for (target, link) in [("..", "a/up"), ("../elsewhere", "b"), ("itself", "itself")] {
        symlink(target, desk.path("data").join(link)).unwrap();
    }
    assert_eq!(desk.text(&["data"]), "one\n\ntwo");
    symlink("gone", desk.path("data/c")).unwrap();
    assert!(desk.refusal(&["data"]).starts_with("data/c: cannot follow the link"));
}

#[test]
fn a_pipe_is_read_afresh_each_time() {
    let desk = Desk::new();
    assert!(std::process::Command::new("mkfifo").arg(desk.path("pipe")).status().unwrap().success());
    for text in ["one", "two"] {
        std::thread::scope(|scope| {
            scope.spawn(|| desk.write("pipe", gzip(format!("{{\"text\": \"{text}\"}}"))));
            assert_eq!(desk.text(&["pipe"]), text);
        });
    }
}
