//! Prepared files, and the cache that shares them.

use std::os::unix::fs::MetadataExt;

use brood_corpus::{Hash, Incoming, Receive};

use super::*;

fn cached(desk: &Desk, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(desk.path("cache/corpora")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn incoming(desk: &Desk, text: &[u8]) -> Incoming {
    match desk.cache().receive(blake3::hash(text).into(), text.len() as u64).unwrap() {
        Receive::Wanted(incoming) => incoming,
        Receive::Ready(corpus) => panic!("{corpus:?} is there already"),
    }
}

#[test]
fn a_prepared_file_of_version_1_is_mapped_as_it_is() {
    let desk = Desk::new();
    desk.write("a.txt", "abc");
    let path = desk.path("new/a.corpus");
    desk.sources(&["a.txt"]).prepare(&path).unwrap();
    let hash: Hash = "6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85".parse().unwrap();
    let check = [2, 194, 74, 212, 104, 159, 93, 149];
    let stored = [&b"\x89BROODC\n\x01\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0"[..], &hash.0, &check, b"abc"].concat();
    assert_eq!(fs::read(&path).unwrap(), stored);
    let corpus = desk.build(&["new/a.corpus"]);
    assert_eq!((corpus.as_ref(), corpus.hash(), corpus.path()), (&b"abc"[..], hash, &*path.canonicalize().unwrap()));
    assert!(!desk.path("cache").exists());
}

#[test]
fn a_damaged_prepared_file_is_refused() {
    let desk = Desk::new();
    let file = fs::read(desk.cache().store(b"some text").unwrap().path()).unwrap();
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
    let desk = Desk::new();
    let text = desk.write("a.txt", "one");
    assert!(matches!(desk.sources(&["a.txt"]).prepare(&text), Err(Error::Input(_))));
    assert_eq!(fs::read(&text).unwrap(), b"one");
    let first = desk.sources(&[""]).prepare(&desk.path("out")).unwrap();
    desk.write("b.txt", "two");
    assert_eq!(desk.sources(&[""]).prepare(&desk.path("out")).unwrap().as_ref(), b"one\n\ntwo");
    assert_eq!(first.as_ref(), b"one");
}

#[test]
fn unchanged_sources_are_not_read_again() {
    let desk = Desk::new();
    desk.write("a.txt", "one");
    desk.build(&["a.txt"]);
    let other = desk.cache().store(b"only the index leads here").unwrap();
    fs::write(&cached(&desk, "source")[0], other.hash().to_string()).unwrap();
    assert_eq!(desk.build(&["a.txt"]).hash(), other.hash());
}

#[test]
fn a_change_is_noticed_at_the_same_size_and_time() {
    let desk = Desk::new();
    for text in ["one", "two", "six"] {
        let file = fs::File::open(desk.write("data/a.txt", text)).unwrap();
        file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(desk.text(&["data"]), text);
    }
}

#[test]
fn a_damaged_cache_is_built_again() {
    let desk = Desk::new();
    desk.write("a.txt", "one");
    let path = desk.build(&["a.txt"]).path().to_owned();
    fs::write(path, "torn").unwrap();
    assert_eq!(desk.text(&["a.txt"]), "one");
}

#[test]
fn builders_at_once_share_one_file() {
    let desk = Desk::new();
    desk.write("a.txt", "line\r\n".repeat(100_000));
    let inodes: Vec<u64> = std::thread::scope(|scope| {
        let builders = [(); 6].map(|()| scope.spawn(|| desk.build(&["a.txt"]).path().metadata().unwrap().ino()));
        builders.map(|builder| builder.join().unwrap()).into()
    });
    assert_eq!(inodes, [inodes[0]; 6]);
    assert_eq!((cached(&desk, "corpus").len(), cached(&desk, "part").len()), (1, 0));
}

#[test]
fn a_second_receiver_gets_the_first_ones_copy() {
    let desk = Desk::new();
    let mut first = incoming(&desk, b"text");
    std::thread::scope(|scope| {
        let second = scope.spawn(|| desk.cache().receive(blake3::hash(b"text").into(), 4).unwrap());
        first.write(b"te").and_then(|()| first.write(b"xt")).unwrap();
        first.finish().unwrap();
        assert!(matches!(second.join().unwrap(), Receive::Ready(corpus) if corpus.as_ref() == b"text"));
    });
}

#[test]
fn wrong_bytes_are_not_kept() {
    let desk = Desk::new();
    assert!(incoming(&desk, b"text").write(b"longer").is_err());
    for wrong in [&b"tex"[..], b"next"] {
        let mut incoming = incoming(&desk, b"text");
        incoming.write(wrong).unwrap();
        assert!(incoming.finish().unwrap_err().to_string().contains("arrived damaged"));
    }
    assert_eq!((cached(&desk, "corpus").len(), cached(&desk, "part").len()), (0, 0));
}

#[test]
fn the_drafts_of_killed_writers_are_reused_or_removed() {
    let desk = Desk::new();
    let old = fs::File::open(desk.write("cache/corpora/old.part", "abandoned")).unwrap();
    old.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    desk.write(&format!("cache/corpora/{}.part", blake3::hash(b"text")), [7; 500]);
    assert_eq!(desk.cache().store(b"text").unwrap().as_ref(), b"text");
    assert_eq!(cached(&desk, "part").len(), 0);
}

#[test]
fn a_hint_counts_only_with_the_right_hash() {
    let (here, there) = (Desk::new(), Desk::new());
    let [one, two] = [b"one", b"two"].map(|text| there.cache().store(text).unwrap());
    assert_eq!(here.cache().find(one.hash(), Some(one.path())).unwrap().as_ref(), b"one");
    assert!(here.cache().find(one.hash(), Some(two.path())).is_none());
}
