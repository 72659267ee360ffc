//! A model's name on the hub.

use std::fmt;
use std::path::Path;

/// `OWNER/NAME`, or `OWNER/NAME@REVISION`.
pub(crate) struct HubId {
    /// With its owner.
    pub(super) name: String,
    pub(super) revision: String,
}

impl HubId {
    /// A path that exists is never an id, and neither is the name of a model's file.
    pub(crate) fn parse(path: &Path) -> Option<Self> {
        let text = path.to_str().filter(|_| path.symlink_metadata().is_err())?;
        let (name, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, model) = name.split_once('/')?;
        let is_file = [".safetensors", ".json", ".model", ".gguf"].iter().any(|extension| model.ends_with(extension));
        let plain = [owner, model].into_iter().chain(revision.split('/')).all(is_plain_name);
        (plain && !is_file).then(|| Self { name: name.into(), revision: revision.into() })
    }
}

impl fmt::Display for HubId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.revision {
            "main" => f.write_str(&self.name),
            revision => write!(f, "{}@{revision}", self.name),
        }
    }
}

/// Whether it can stand as it is for one part of a path or an address.
pub(super) fn is_plain_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=200).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(allowed)
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_and_a_name_that_are_no_path_make_an_id() {
        let parse = |text: &str| HubId::parse(text.as_ref()).map(|id| id.to_string());
        for id in ["Qwen/Qwen3.5-0.8B", "a/b@v1.0", "a/b@refs/pr/1"] {
            assert_eq!(parse(id).as_deref(), Some(id));
        }
        for path in ["src/hub", "run", "./run", "../run", "/run", "a/", "a/b/c", "a/m.safetensors", "a/b@../c", "a/b?c"]
        {
            assert_eq!(parse(path), None, "{path}");
        }
    }
}
