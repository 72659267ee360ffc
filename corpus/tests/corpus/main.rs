//! Files as people have them, read through the crate's public API.

mod cache;
mod dataset;
mod folders;
mod records;
mod split;
mod text;
mod warnings;
mod watch;

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use brood_corpus::{Cache, Corpus, Error, Sources};

/// A scratch folder with a cache in it.
struct Sandbox(tempfile::TempDir);

impl Sandbox {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    fn cache(&self) -> Cache {
        Cache::new(self.path("cache"))
    }

    fn sources(&self, names: &[&str]) -> Sources {
        Sources::new(names.iter().map(|name| self.path(name)))
    }

    fn build(&self, names: &[&str]) -> Corpus {
        self.cache().build(&self.sources(names)).unwrap()
    }

    fn text(&self, names: &[&str]) -> String {
        String::from_utf8(self.build(names).as_ref().to_vec()).unwrap()
    }

    /// The message that refuses these files as bad input, with paths from the sandbox.
    fn refusal(&self, names: &[&str]) -> String {
        self.message(self.cache().build(&self.sources(names)).unwrap_err())
    }

    #[track_caller]
    fn message(&self, error: Error) -> String {
        match error {
            Error::Input(message) => message.replace(&format!("{}/", self.0.path().display()), ""),
            other => panic!("{other:?} is not bad input"),
        }
    }
}

/// A file that `fixtures/make.py` wrote.
fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/fixtures", name].iter().collect()
}

fn read(name: &str, bytes: impl AsRef<[u8]>) -> String {
    let sandbox = Sandbox::new();
    sandbox.write(name, bytes);
    sandbox.text(&[name])
}

#[track_caller]
fn assert_refused(name: &str, bytes: impl AsRef<[u8]>, start: &str) {
    let sandbox = Sandbox::new();
    sandbox.write(name, bytes);
    let message = sandbox.refusal(&[name]);
    assert!(message.starts_with(start), "{message}");
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

fn xz(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    liblzma::encode_all(bytes.as_ref(), 0).unwrap()
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}
