//! Decoding with floating-point models.

mod dtype;
mod request;

pub use dtype::Dtype;
pub use request::{Draw, Feed, Output, Want};
