//! The `HF_*` variables.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};

pub(super) struct Environment {
    pub(super) cache: PathBuf,
    /// Without a slash at its end.
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    /// How long the hub may be silent when asked about a file, and when sending one.
    pub(super) lookup_timeout: Duration,
    pub(super) download_timeout: Duration,
}

impl Environment {
    pub(super) fn read() -> Result<Self> {
        let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub"));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = || text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let token = if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") { None } else { token() };
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::Input("the hub token has characters that no token has; check HF_TOKEN".into()));
        }
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        if !["https://", "http://"].iter().any(|scheme| endpoint.starts_with(scheme)) {
            return Err(Error::Input("HF_ENDPOINT must start with https:// or http://".into()));
        }
        Ok(Self {
            cache: cache
                .ok_or_else(|| Error::Input("there is no home folder to keep models in; set HF_HOME".into()))?,
            endpoint: endpoint.trim_end_matches('/').into(),
            token,
            offline: is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE"),
            lookup_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(name).filter(|value| !value.is_empty())?);
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.or(Some(path))
}

/// At most a day, so that no deadline overflows.
fn timeout(name: &str) -> Result<Duration> {
    let seconds = text(name).map_or(Some(10.0), |value| value.parse::<f64>().ok().filter(|&seconds| seconds > 0.0));
    let seconds = seconds.ok_or_else(|| Error::Input(format!("{name} must be a number of seconds above 0")))?;
    Ok(Duration::from_secs_f64(seconds.clamp(0.001, 86_400.0)))
}
