//! Where a coordinator is: an address, or a file that holds one.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use tonic::codegen::http::uri::Authority;

use crate::error::Error;

/// A coordinator, as a user names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Server {
    /// `HOST:PORT`, given bare or as an `http://` URL.
    Address(String),
    /// The `HOST:PORT` of an `https://` URL, which is never dialled without TLS.
    Secure(String),
    /// A run folder's `address` file, or the folder. It need not exist yet.
    File(PathBuf),
}

fn is_address(text: &str) -> bool {
    let whole = |found: Authority| !found.host().is_empty() && found.port_u16().is_some_and(|port| port != 0);
    !text.contains('@') && text.parse().is_ok_and(whole)
}

impl Server {
    /// The URLs that a banner prints: the dashboard's, and the API's with `/v1`.
    fn of_url(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split_once("://")?;
        let (server, usual_port): (fn(String) -> Self, _) = match &*scheme.to_ascii_lowercase() {
            "http" => (Self::Address, 80),
            "https" => (Self::Secure, 443),
            _ => return None,
        };
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let address = [host.to_owned(), format!("{host}:{usual_port}")].into_iter().find(|form| is_address(form))?;
        matches!(path, "" | "v1" | "v1/").then(|| server(address))
    }

    /// The `HOST:PORT` to dial now.
    pub fn address(&self) -> Result<String, Error> {
        let path = match self {
            Self::Address(address) | Self::Secure(address) => return Ok(address.clone()),
            Self::File(folder) if folder.is_dir() => folder.join("address"),
            Self::File(path) => path.clone(),
        };
        let mut text = String::new();
        File::open(&path)
            .and_then(|file| file.take(1024).read_to_string(&mut text))
            .map_err(|error| Error::Failure(format!("cannot read the address file {}: {error}", path.display())))?;
        let address = text.trim_start_matches('\u{feff}').trim();
        if !is_address(address) {
            return Err(Error::Failure(format!("{} does not hold a HOST:PORT", path.display())));
        }
        Ok(address.to_owned())
    }

    /// The run folder that it is named by, if it is.
    pub fn run_folder(&self) -> Option<&Path> {
        match self {
            Self::File(folder) if folder.is_dir() => Some(folder),
            Self::File(path) if path.ends_with("address") => path.parent(),
            _ => None,
        }
    }

    /// Whether the address file lies in the folder of a finished run, whose coordinator will not come back.
    pub fn has_finished(&self) -> bool {
        self.run_folder().is_some_and(|folder| folder.join("summary.json").exists())
    }
}

impl FromStr for Server {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let path = PathBuf::from(text);
        if is_address(text) {
            Ok(Self::Address(text.to_owned()))
        } else if let Some(server) = Self::of_url(text) {
            Ok(server)
        } else if !text.contains("://") && (text.contains('/') || text == "address" || path.exists()) {
            Ok(Self::File(path))
        } else {
            Err(Error::Usage(format!(
                "{text:?} is neither HOST:PORT, http(s)://HOST:PORT nor the path of an address file (DIR/address)"
            )))
        }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Secure(address) => write!(f, "https://{address}"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_paths_are_told_apart() {
        for address in ["node-3:7447", "127.0.0.1:1", "[::1]:7447"] {
            assert_eq!(address.parse(), Ok(Server::Address(address.into())));
        }
        for path in ["runs/12:30/address", "address", "./coordinator"] {
            assert_eq!(path.parse(), Ok(Server::File(path.into())));
        }
        for neither in ["", "node-3", "node:port", "node:70000", "node:0", ":7447", "me@node:1"] {
            assert!(matches!(neither.parse::<Server>(), Err(Error::Usage(_))), "{neither}");
        }
    }

    #[test]
    fn a_url_names_its_host_and_port() {
        for url in ["http://[::1]:80", "http://[::1]:80/", "HTTP://[::1]:80/v1", "http://[::1]/v1/"] {
            assert_eq!(url.parse(), Ok(Server::Address("[::1]:80".into())));
        }
        assert_eq!("https://node/".parse(), Ok(Server::Secure("node:443".into())));
        for wrong in
            ["http://", "ftp://node:1", "http://node:0", "http://me@node:1", "http://node:1/a", "http://node:1?a"]
        {
            assert!(matches!(wrong.parse::<Server>(), Err(Error::Usage(_))), "{wrong}");
        }
    }

    #[test]
    fn the_file_is_read_anew_each_time() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("address");
        let server = Server::File(path.clone());
        assert!(server.address().is_err());
        for (saved, address) in [("a:1\n", Some("a:1")), ("\u{feff}b:2\r\n", Some("b:2")), ("b:", None)] {
            std::fs::write(&path, saved).unwrap();
            assert_eq!(server.address().ok().as_deref(), address);
        }
    }
}
