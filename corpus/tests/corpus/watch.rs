//! Prepared files that change while they are in use.

use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use brood_corpus::Watch;

use super::*;

/// An offset that opening a corpus does not read.
const UNCHECKED: u64 = 100_000;

/// A prepared file of 2 MiB that was last written long ago, so that any write moves its time.
fn prepared(sandbox: &Sandbox) -> fs::File {
    sandbox.write("a.txt", (0..2u32 << 20).map(|at| b'a' + (at % 23) as u8).collect::<Vec<_>>());
    sandbox.sources(&["a.txt"]).prepare(&sandbox.path("a.corpus")).unwrap();
    let file = fs::File::options().write(true).open(sandbox.path("a.corpus")).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    file
}

#[track_caller]
fn assert_stops<T>(sandbox: &Sandbox, result: brood_corpus::Result<T>, cause: &str) {
    let message = sandbox.message(result.err().unwrap());
    assert!(message.contains(&format!("a.corpus: the prepared corpus {cause}")), "{message}");
}

#[test]
fn a_changed_byte_is_found_during_use_and_at_the_next_opening() {
    let sandbox = Sandbox::new();
    let file = prepared(&sandbox);
    let corpus = sandbox.build(&["a.corpus"]);
    let mut watch = Watch::default().with(&corpus);
    assert_eq!(watch.read(|| corpus.as_ref()[0]), Ok(b'a'));
    assert_stops(&sandbox, watch.read(|| file.write_all_at(b"!", UNCHECKED).unwrap()), "was overwritten while");
    assert_stops(&sandbox, watch.read(|| ()), "was overwritten while");

    assert!(Corpus::open(sandbox.path("a.corpus")).is_ok());
    assert!(sandbox.refusal(&["a.corpus"]).contains("no longer has the text that it was made with"));
    assert!(sandbox.refusal(&["a.txt", "a.corpus"]).contains("no longer has the text"));
    assert!(sandbox.cache().find(corpus.hash(), Some(corpus.path())).is_none());
}

#[test]
fn reading_a_file_that_was_cut_short_is_an_error_and_no_crash() {
    let sandbox = Sandbox::new();
    let file = prepared(&sandbox);
    let whole = fs::read(sandbox.path("a.corpus")).unwrap();
    let corpus = sandbox.build(&["a.corpus"]);
    let split = corpus.split().unwrap();
    let mut watch = Watch::default().with_split(&split);
    file.set_len(1000).unwrap();
    assert_stops(&sandbox, watch.read(|| blake3::hash(split.train.as_ref())), "was cut short while");
    assert!(corpus.split().is_err());
    file.write_all_at(&whole, 0).unwrap();
    assert_stops(&sandbox, watch.read(|| ()), "was cut short, or its disk failed");
}

#[test]
fn copying_the_same_bytes_over_a_split_corpus_never_leaks_its_held_out_text() {
    let sandbox = Sandbox::new();
    prepared(&sandbox);
    let split = sandbox.build(&["a.corpus"]).split().unwrap();
    let train = split.train.as_ref().to_vec();
    sandbox.write("a.corpus", fs::read(sandbox.path("a.corpus")).unwrap());
    // Whether the private pages outlive the truncation is up to the system.
    match Watch::default().with_split(&split).read(|| split.train.as_ref() == train) {
        Ok(is_same) => assert!(is_same),
        stopped => assert_stops(&sandbox, stopped, "was overwritten"),
    }
}

#[test]
fn work_is_done_again_if_the_file_was_wrong_for_a_while() {
    let sandbox = Sandbox::new();
    let file = prepared(&sandbox);
    let corpus = sandbox.build(&["a.corpus"]);
    let mut wrong_bytes = vec![b"!"];
    let first_byte = Watch::default().with(&corpus).read(|| {
        let Some(wrong) = wrong_bytes.pop() else { return corpus.as_ref()[0] };
        file.write_all_at(wrong, 64).unwrap();
        let seen = corpus.as_ref()[0];
        file.write_all_at(b"a", 64).unwrap();
        seen
    });
    assert_eq!(first_byte, Ok(b'a'));
}

#[test]
fn a_file_may_be_touched_moved_replaced_and_deleted() {
    let sandbox = Sandbox::new();
    let file = prepared(&sandbox);
    let split = sandbox.build(&["a.corpus"]).split().unwrap();
    let mut watch = Watch::default().with_split(&split);
    let mut hash = || watch.read(|| blake3::hash(split.train.as_ref())).unwrap();
    let expected = hash();
    file.set_modified(SystemTime::now()).unwrap();
    assert_eq!(hash(), expected);
    fs::rename(sandbox.path("a.corpus"), sandbox.path("b.corpus")).unwrap();
    assert_eq!(hash(), expected);
    sandbox.write("a.txt", "other text");
    sandbox.sources(&["a.txt"]).prepare(&sandbox.path("b.corpus")).unwrap();
    assert_eq!(hash(), expected);
}

#[test]
fn a_large_corpus_is_hashed_again_once_it_has_changed() {
    let sandbox = Sandbox::new();
    let path = sandbox.cache().store(&vec![b'a'; 65 << 20]).unwrap().path().to_owned();
    let notes = fs::read_dir(path.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(notes.filter(|path| path.extension().is_some_and(|found| found == "verified")).count(), 1);
    let file = fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"!", UNCHECKED).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert!(sandbox.cache().build(&Sources::new([path])).is_err());
}
