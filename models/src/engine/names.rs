//! Sees through the prefixes that wrappers put before the names of a text model's tensors.
//!
//! One tensor is `model.norm.weight` in a causal model, `norm.weight` in one that was saved without its head,
//! `language_model.model.norm.weight` or `model.language_model.norm.weight` in a multimodal one, and
//! `base_model.model.model.norm.weight` in an adapter.

/// The head's name within any model.
pub(crate) const HEAD: &str = "lm_head.weight";

/// The modules that only hold the text model: those of `transformers`, PEFT, TRL, `torch.compile` and DDP.
const WRAPPERS: [&str; 7] =
    ["model.", "language_model.", "transformer.", "base_model.", "pretrained_model.", "_orig_mod.", "module."];

/// The wrappers' prefix, and the name within the text model. A vision tower's name keeps what marks it as such.
pub(crate) fn split_prefix(name: &str) -> (&str, &str) {
    let mut inner = name;
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| inner.strip_prefix(wrapper)) {
        inner = rest;
    }
    name.split_at(name.len() - inner.len())
}
