//! Prepared files, and the cache that shares them.

use std::os::unix::fs::MetadataExt;

use brood_corpus::{Hash, Incoming, Receive};

use super::*;

fn cached(sandbox: &Sandbox, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(sandbox.path("cache/corpora")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn incoming(sandbox: &Sandbox, text: &[u8]) -> Incoming {
    match sandbox.cache().receive(blake3::hash(text).into(), text.len() as u64).unwrap() {
        Receive::Wanted(incoming) => incoming,
        Receive::Ready(corpus) => panic!("{corpus:?} is there already"),
    }
}

#[test]
fn a_prepared_file_of_version_1_is_mapped_as_it_is() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "abc");
    let path = sandbox.path("new/a.corpus");
    sandbox.sources(&["a.txt"]).prepare(&path).unwrap();
    let hash: Hash = "6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85".parse().unwrap();
    let check = [2, 194, 74, 212, 104, 159, 93, 149];
    let stored = [&b"\x89BROODC\n\x01\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0"[..], &hash.0, &check, b"abc"].concat();
    assert_eq!(fs::read(&path).unwrap(), stored);
    let corpus = sandbox.build(&["new/a.corpus"]);
    assert_eq!((corpus.as_ref(), corpus.hash(), corpus.path()), (&b"abc"[..], hash, &*path.canonicalize().unwrap()));
    assert!(!sandbox.path("cache").exists());
}

#[test]
fn a_damaged_prepared_file_is_refused() {
    let sandbox = Sandbox::new();
    let file = fs::read(sandbox.cache().store(b"some text").unwrap().path()).unwrap();
    for at in 9..file.len() {
        let mut damaged = file.clone();
        damaged[at] ^= 1;
        assert_refused("a", damaged, "a: ");
        assert_refused("a", &file[..at], "a: ");
    }
    assert_refused("a", [&file[..8], &[2], &file[9..]].concat(), "a: a prepared corpus of version 2");
}

#[test]
fn prepare_replaces_only_a_prepared_file() {
    let sandbox = Sandbox::new();
    let text = sandbox.write("a.txt", "one");
    assert!(matches!(sandbox.sources(&["a.txt"]).prepare(&text), Err(Error::Input(_))));
    assert_eq!(fs::read(&text).unwrap(), b"one");
    let first = sandbox.sources(&[""]).prepare(&sandbox.path("out")).unwrap();
    sandbox.write("b.txt", "two");
    assert_eq!(sandbox.sources(&[""]).prepare(&sandbox.path("out")).unwrap().as_ref(), b"one\n\ntwo");
    assert_eq!(first.as_ref(), b"one");
}

#[test]
fn unchanged_sources_are_not_read_again() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "one");
    sandbox.build(&["a.txt"]);
    let other = sandbox.cache().store(b"only the index leads here").unwrap();
    fs::write(&cached(&sandbox, "source")[0], serde_json::json!({"hash": other.hash(), "warnings": []}).to_string())
        .unwrap();
    assert_eq!(sandbox.build(&["a.txt"]).hash(), other.hash());
}

#[test]
fn a_change_is_noticed_at_the_same_size_and_time() {
    let sandbox = Sandbox::new();
    for text in ["one", "two", "six"] {
        let file = fs::File::open(sandbox.write("data/a.txt", text)).unwrap();
        file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(sandbox.text(&["data"]), text);
    }
}

#[test]
fn a_damaged_cache_is_built_again() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "one");
    let path = sandbox.build(&["a.txt"]).path().to_owned();
    fs::write(path, "torn").unwrap();
    assert_eq!(sandbox.text(&["a.txt"]), "one");
}

#[test]
fn builders_at_once_share_one_file() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "line\r\n".repeat(100_000));
    let inodes: Vec<u64> = std::thread::scope(|scope| {
        let builders = [(); 6].map(|()| scope.spawn(|| sandbox.build(&["a.txt"]).path().metadata().unwrap().ino()));
        builders.map(|builder| builder.join().unwrap()).into()
    });
    assert_eq!(inodes, [inodes[0]; 6]);
    assert_eq!((cached(&sandbox, "corpus").len(), cached(&sandbox, "part").len()), (1, 0));
}

#[test]
fn a_second_receiver_gets_the_first_ones_copy() {
    let sandbox = Sandbox::new();
    let mut first = incoming(&sandbox, b"text");
    std::thread::scope(|scope| {
        let second = scope.spawn(|| sandbox.cache().receive(blake3::hash(b"text").into(), 4).unwrap());
        first.write(b"te").and_then(|()| first.write(b"xt")).unwrap();
        first.finish().unwrap();
        assert!(matches!(second.join().unwrap(), Receive::Ready(corpus) if corpus.as_ref() == b"text"));
    });
}

#[test]
fn writers_that_no_lock_keeps_apart_share_no_file() {
    let sandbox = Sandbox::new();
    let mut first = incoming(&sandbox, b"text");
    // A new file in the marker's place is as free as the old one is to a node that the lock does not reach.
    fs::remove_file(sandbox.path(&format!("cache/corpora/{}.part", blake3::hash(b"text")))).unwrap();
    let second = incoming(&sandbox, b"text");
    first.write(b"text").unwrap();
    assert_eq!(first.finish().unwrap().as_ref(), b"text");
    drop(second);
    assert_eq!((cached(&sandbox, "corpus").len(), cached(&sandbox, "part").len()), (1, 0));
}

#[test]
fn wrong_bytes_are_not_kept() {
    let sandbox = Sandbox::new();
    assert!(incoming(&sandbox, b"text").write(b"longer").is_err());
    for wrong in [&b"tex"[..], b"next"] {
        let mut incoming = incoming(&sandbox, b"text");
        incoming.write(wrong).unwrap();
        assert!(incoming.finish().unwrap_err().to_string().contains("arrived damaged"));
    }
    assert_eq!((cached(&sandbox, "corpus").len(), cached(&sandbox, "part").len()), (0, 0));
}

#[test]
fn the_drafts_of_killed_writers_are_reused_or_removed() {
    let sandbox = Sandbox::new();
    let old = fs::File::open(sandbox.write("cache/corpora/old.part", "abandoned")).unwrap();
    old.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    sandbox.write(&format!("cache/corpora/{}.part", blake3::hash(b"text")), [7; 500]);
    assert_eq!(sandbox.cache().store(b"text").unwrap().as_ref(), b"text");
    assert_eq!(cached(&sandbox, "part").len(), 0);
}

#[test]
fn a_hint_counts_only_with_the_right_hash() {
    let (here, there) = (Sandbox::new(), Sandbox::new());
    let [one, two] = [b"one", b"two"].map(|text| there.cache().store(text).unwrap());
    assert_eq!(here.cache().find(one.hash(), Some(one.path())).unwrap().as_ref(), b"one");
    assert!(here.cache().find(one.hash(), Some(two.path())).is_none());
}
