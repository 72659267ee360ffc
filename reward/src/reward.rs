//! A reward as the user names it, and what tells it from any other.

use std::fmt::{self, Display};
use std::path::PathBuf;

use brood_corpus::Hash;
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use crate::error::{Error, Result};

const FORMS: &str = "FILE.py:FUNCTION, MODULE:FUNCTION or an http(s):// URL";

/// One `--reward`, with its weight.
#[derive(Clone, Debug, PartialEq)]
pub struct Reward {
    /// For messages and metrics: the function's name, or the URL without its password and query. Of two rewards with
    /// one name, the second gets `_2`.
    pub name: String,
    /// What its values are multiplied by in the total.
    pub weight: f64,
    pub(crate) source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    File { path: PathBuf, function: String },
    Module { module: String, function: String },
    Url(Uri),
}

/// What workers compare, and a run stores. It does not depend on where a file lies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The [`Reward::name`].
    pub name: String,
    /// The BLAKE3 of the function's file, or of the URL without its user and password.
    pub hash: Hash,
}

impl Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:.12})", self.name, self.hash)
    }
}

impl Reward {
    /// Parses each `--reward`, and touches no file. `weights` has one for each, or is empty for weights of 1.
    pub fn parse_all(specs: &[impl AsRef<str>], weights: &[f64]) -> Result<Vec<Self>> {
        if specs.is_empty() {
            return Err(Error::Usage(format!("no reward; pass --reward with {FORMS}")));
        }
        if !weights.is_empty() && weights.len() != specs.len() {
            let counts = format!("{} for {}", weights.len(), specs.len());
            return Err(Error::Usage(format!("--reward-weights needs one number for each --reward, not {counts}")));
        }
        if !weights.iter().all(|weight| weight.is_finite()) {
            return Err(Error::Usage("--reward-weights must be finite".into()));
        }
        if !weights.is_empty() && weights.iter().all(|&weight| weight == 0.0) {
            return Err(Error::Usage("--reward-weights are all 0, so every answer would score the same".into()));
        }
        let mut rewards: Vec<Self> = Vec::new();
        for (index, spec) in specs.iter().enumerate() {
            let source = Source::parse(spec.as_ref()).map_err(Error::Usage)?;
            let mut name = source.name();
            let mut number = 1;
            while rewards.iter().any(|earlier| earlier.name == name) {
                number += 1;
                name = format!("{}_{number}", source.name());
            }
            rewards.push(Self { name, weight: weights.get(index).copied().unwrap_or(1.0), source });
        }
        Ok(rewards)
    }
}

impl Source {
    fn parse(spec: &str) -> std::result::Result<Self, String> {
        if spec.contains("://") {
            return parse_url(spec).map(Self::Url);
        }
        let is_file = |text: &str| text.ends_with(".py") || text.contains('/');
        let Some((place, function)) = spec.rsplit_once(':').filter(|(_, function)| !function.is_empty()) else {
            let spec = spec.trim_end_matches(':');
            let example = match spec.rsplit_once('.') {
                Some((module, function)) if !is_file(spec) => format!("{module}:{function}"),
                _ => format!("{spec}:FUNCTION"),
            };
            return Err(format!("the reward {spec:?} names no function; write it as {example}"));
        };
        // pytest's way to name a function has two colons.
        let place = place.trim_end_matches(':');
        if !is_dotted_name(function) || !(is_file(place) || is_dotted_name(place)) {
            return Err(format!("the reward {spec:?} is not {FORMS}"));
        }
        let function = function.to_owned();
        Ok(if is_file(place) {
            Self::File { path: place.into(), function }
        } else {
            Self::Module { module: place.into(), function }
        })
    }

    fn name(&self) -> String {
        match self {
            Self::File { function, .. } | Self::Module { function, .. } => function.clone(),
            Self::Url(url) => public_part(url),
        }
    }
}

/// A URL may hold a password, so no message repeats it whole.
fn parse_url(spec: &str) -> std::result::Result<Uri, String> {
    let url: Uri = spec.parse().map_err(|cause| format!("a reward's URL does not parse: {cause}"))?;
    if !matches!(url.scheme_str(), Some("http" | "https")) || url.host().is_none_or(str::is_empty) {
        return Err(format!("the reward {} is not {FORMS}", public_part(&url)));
    }
    Ok(url)
}

/// The URL without what may be secret: its user, password and query.
fn public_part(url: &Uri) -> String {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let host = authority.rsplit_once('@').map_or(authority, |(_, host)| host);
    format!("{}://{host}{}", url.scheme_str().unwrap_or_default(), url.path())
}

/// A new password does not make another reward, but a query may choose one.
pub(crate) fn url_hash(url: &Uri) -> Hash {
    blake3::hash(format!("{}?{}", public_part(url), url.query().unwrap_or_default()).as_bytes()).into()
}

fn is_dotted_name(text: &str) -> bool {
    let is_letter = |c: char| c.is_alphabetic() || c == '_';
    text.split('.').all(|name| name.starts_with(is_letter) && name.chars().all(|c| is_letter(c) || c.is_numeric()))
}
