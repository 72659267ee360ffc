//! A token or a key, kept out of logs and compared in constant time.

use std::fmt;

use tonic::codegen::http::HeaderMap;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};

use crate::error::Error;

const HEADER: &str = "authorization";
const SCHEME: &str = "Bearer ";

/// What a worker or a client proves, as a bearer token.
#[derive(Clone)]
pub struct Secret(AsciiMetadataValue);

impl Secret {
    /// Takes up to 1,024 visible ASCII characters. Space around them, such as a file's last newline, is left out.
    pub fn new(text: String) -> Result<Self, Error> {
        let text = text.trim();
        let fits = (1..=1024).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
        let Some(mut value) = AsciiMetadataValue::try_from(format!("{SCHEME}{text}")).ok().filter(|_| fits) else {
            return Err(Error::Usage("a token or key must be 1 to 1,024 visible ASCII characters".into()));
        };
        value.set_sensitive(true);
        Ok(Self(value))
    }

    /// Whether a request's headers hold this secret.
    pub fn proved_by(&self, headers: &HeaderMap) -> bool {
        let given = headers.get(HEADER).and_then(|given| given.as_bytes().split_at_checked(SCHEME.len()));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(SCHEME.as_bytes()));
        // BLAKE3 hashes compare in constant time, and comparing hashes hides the length too.
        given.is_some_and(|(_, given)| blake3::hash(given) == blake3::hash(&self.header()[SCHEME.len()..]))
    }

    /// The value of the `Authorization` header that proves it.
    pub fn header(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// One that nobody else knows.
    pub fn random() -> Result<Self, Error> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes)
            .map_err(|error| Error::Failure(format!("cannot make a token: {error}; set BROOD_TOKEN")))?;
        Self::new(blake3::Hash::from(bytes).to_string())
    }

    pub(crate) fn add_to(&self, metadata: &mut MetadataMap) {
        metadata.insert(HEADER, self.0.clone());
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proves(given: &str, wanted: &str) -> bool {
        let mut metadata = MetadataMap::new();
        Secret::new(given.into()).unwrap().add_to(&mut metadata);
        Secret::new(wanted.into()).unwrap().proved_by(metadata.as_ref())
    }

    #[test]
    fn only_the_same_secret_is_proof() {
        assert!(proves("plum\n", "plum"));
        assert!(!proves("plums", "plum") && !proves("plu", "plum"));
        assert!(!Secret::new("plum".into()).unwrap().proved_by(&HeaderMap::new()));
    }

    #[test]
    fn a_secret_is_never_shown() {
        assert!(!format!("{:?}", Secret::new("plum".into())).contains("plum"));
        for bad in ["", "plum tree", "plum\r\nx: y", "plumé"] {
            assert!(!Secret::new(bad.into()).unwrap_err().to_string().contains("plum"));
        }
    }
}
