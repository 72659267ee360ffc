//! `brood prepare`.

use crate::failure::Result;
use crate::options::Prepare;
use crate::screen::output;
use crate::screen::units::grouped;

pub fn run(flags: &Prepare) -> Result<()> {
    let corpus = flags.text.sources(&flags.text.data, [flags.cache.dir()]).prepare(&flags.out)?;
    let path = flags.out.to_string_lossy();
    let bytes = corpus.as_ref().len() as u64;
    let hash = corpus.hash();
    let text = output::fields([("file", path.to_string()), ("bytes", grouped(bytes)), ("hash", hash.to_string())]);
    output::result(&flags.output, &serde_json::json!({ "path": path, "bytes": bytes, "corpus_hash": hash }), &text)
}
