//! Tests of model files, scores and generation. `tests/oracle` holds the numpy model that they are checked against.

#[path = "../tiny/mod.rs"]
mod tiny;

mod files;
mod generation;
mod oracle;
mod stepping;
mod tokens;

const TRAINED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oracle/books-2x64.safetensors");

fn trained() -> brood_egg::Model {
    brood_models::internal::open(TRAINED.as_ref()).unwrap()
}
