//! Takes the coordinator's port, and decides who may use it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brood_proto::{Credentials, Error, Secret, Server};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::auth::AccessPolicy;

const DEFAULT_PORT: u16 = 7447;

/// The PEM files of a TLS server.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The certificate, followed by any intermediate ones.
    pub cert: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

/// The choices of [`Listener::bind`].
#[derive(Clone, Debug, Default)]
pub struct ListenOptions {
    /// `HOST:PORT`; by default `127.0.0.1` and the default port. Port 0 picks a free one.
    pub listen: Option<String>,
    /// The default port, if not 7447.
    pub default_port: Option<u16>,
    /// Pick a free port if the default one is taken.
    pub fall_back: bool,
    /// What workers should dial, as `HOST:PORT`, or `HOST` for the port that was taken.
    pub advertise: Option<String>,
    /// What workers must prove.
    pub token: Option<Secret>,
    /// What clients must prove.
    pub api_key: Option<Secret>,
    /// Turns TLS on.
    pub tls: Option<TlsFiles>,
    /// Allows an address off loopback without a token, and clients there without a key.
    pub insecure: bool,
    /// This process has workers of its own, so a key alone will do: then no other worker can join.
    pub has_workers: bool,
    /// There is no run, so off loopback a token alone will not do.
    pub only_serves: bool,
}

impl ListenOptions {
    /// What workers must prove. They read the clients' prompts, so a key is worth little without it.
    fn workers_token(&self, listen: &str, exposed: bool) -> Result<Option<Secret>, Error> {
        match (&self.token, &self.api_key) {
            _ if exposed && !self.insecure => self.exposed_token(listen).map(Some),
            (None, Some(_)) if self.has_workers && !self.insecure => Secret::random().map(Some),
            (None, Some(_)) => {
                tracing::warn!(
                    "clients need a key, but anyone who reaches the port can join as a worker and read their prompts; \
                     set BROOD_TOKEN here and on the workers"
                );
                Ok(None)
            }
            (token, _) => Ok(token.clone()),
        }
    }

    /// The workers' token, where other machines can reach `listen`.
    fn exposed_token(&self, listen: &str) -> Result<Secret, Error> {
        let missing = match (&self.token, &self.api_key) {
            (None, None) if self.only_serves && !self.has_workers => {
                "BROOD_API_KEY for clients, and set BROOD_TOKEN for workers"
            }
            (_, None) if self.only_serves => "BROOD_API_KEY here and for the clients",
            (Some(token), _) => return Ok(token.clone()),
            (None, Some(_)) if self.has_workers => return Secret::random(),
            (None, _) => "BROOD_TOKEN here and on the workers",
        };
        Err(Error::Usage(format!("other machines can reach {listen}; set {missing}, or pass --insecure")))
    }
}

/// A bound port.
pub struct Listener {
    /// Each with its TLS, if any.
    pub(crate) sockets: Vec<(TcpListener, Option<TlsAcceptor>)>,
    pub(crate) policy: AccessPolicy,
    address: String,
    local: SocketAddr,
}

impl Listener {
    /// Checks the options and takes the port.
    pub fn bind(options: ListenOptions) -> Result<Self, Error> {
        let default = format!("127.0.0.1:{}", options.default_port.unwrap_or(DEFAULT_PORT));
        let listen = options.listen.as_deref().unwrap_or(&default);
        let unusable = |error| Error::Usage(format!("cannot listen on {listen:?}: {error}; give a HOST:PORT"));
        let candidates: Vec<SocketAddr> = listen.to_socket_addrs().map_err(unusable)?.collect();
        let exposed = candidates.iter().any(|address| !address.ip().to_canonical().is_loopback());
        let token = options.workers_token(listen, exposed)?;
        let tls = options.tls.as_ref().map(acceptor).transpose()?;
        let refused =
            |error: io::Error| Error::Failure(format!("cannot listen on {listen}: {error}; choose another --listen"));
        let socket = match TcpListener::bind(&*candidates) {
            Err(_) if options.fall_back && options.listen.is_none() => free_port(),
            bound => bound,
        };
        let socket = socket.map_err(refused)?;
        let bound = socket.local_addr().map_err(refused)?;
        let address = advertised(options.advertise.as_deref(), listen, bound)?;
        // This process's own workers could not check the certificate's name, so they get a plain port on loopback.
        let plain = tls.is_some().then(free_port).transpose().map_err(refused)?;
        let local = plain.as_ref().map_or(Ok(dialable(bound)), TcpListener::local_addr).map_err(refused)?;
        let sockets = [(socket, tls)].into_iter().chain(plain.map(|plain| (plain, None))).collect();
        let names =
            [listen, &address].map(|address| address.rsplit_once(':').map_or(address, |(host, _)| host).to_owned());
        let policy =
            AccessPolicy { token, api_key: options.api_key, exposed, insecure: options.insecure, names: names.into() };
        Ok(Self { sockets, policy, address, local })
    }

    /// The `HOST:PORT` that workers dial.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Where clients find the HTTP routes.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.sockets[0].1.is_some() { "https" } else { "http" }, self.address)
    }

    /// How a worker in this process connects.
    pub fn local(&self) -> (Server, Credentials) {
        (Server::Address(self.local.to_string()), Credentials { secret: self.policy.token.clone(), tls_ca: None })
    }
}

fn free_port() -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
}

fn dialable(bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, bound.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, bound.port()).into(),
        _ => bound,
    }
}

/// The host as it was typed, which a certificate may name, or this machine's name in place of a wildcard.
fn advertised(advertise: Option<&str>, listen: &str, bound: SocketAddr) -> Result<String, Error> {
    let host = match (advertise, listen.rsplit_once(':')) {
        (Some(given), _) => given.to_owned(),
        (None, Some((host, _))) if !bound.ip().is_unspecified() => host.to_owned(),
        (None, _) => rustix::system::uname().nodename().to_string_lossy().into_owned(),
    };
    let forms = [format!("{host}:{}", bound.port()), host.clone()];
    let address = forms.into_iter().find(|form| matches!(form.parse(), Ok(Server::Address(bare)) if bare == *form));
    address.ok_or_else(|| Error::Usage(format!("workers cannot dial {host:?}; pass --advertise HOST:PORT")))
}

fn acceptor(files: &TlsFiles) -> Result<TlsAcceptor, Error> {
    let unusable = |path: &Path, what: &str, cause: &dyn std::error::Error| {
        Error::Usage(format!("cannot use {} as a TLS {what} in PEM: {cause}", path.display()))
    };
    let chain = CertificateDer::pem_file_iter(&files.cert).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.map_err(|error| unusable(&files.cert, "certificate", &error))?;
    let key = PrivateKeyDer::from_pem_file(&files.key).map_err(|error| unusable(&files.key, "key", &error))?;
    // rustls deprecates ring for lacking post-quantum key exchange. It is what tonic dials with here, and builds
    // anywhere.
    #[allow(deprecated)]
    let mut config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .map_err(|error| unusable(&files.cert, "certificate for that key", &error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_default_port_that_is_taken_gives_way_to_a_free_one() {
        let held = free_port().unwrap();
        let taken = held.local_addr().unwrap();
        let bind = |listen, fall_back| {
            let default_port = Some(taken.port());
            Listener::bind(ListenOptions { listen, default_port, fall_back, ..ListenOptions::default() })
        };
        assert_ne!(bind(None, true).unwrap().address(), taken.to_string());
        for refused in [bind(None, false), bind(Some(taken.to_string()), true)] {
            assert!(refused.err().unwrap().to_string().contains(&format!("cannot listen on {taken}")));
        }
    }

    #[test]
    fn the_advertised_address_can_be_dialled() {
        let bound = "127.0.0.1:5000".parse().unwrap();
        let address = |advertise, listen| advertised(advertise, listen, bound).ok();
        assert_eq!(address(None, "localhost:0").unwrap(), "localhost:5000");
        assert_eq!(address(Some("node-3"), "localhost:0").unwrap(), "node-3:5000");
        assert_eq!(address(Some("node-3:80"), "localhost:0").unwrap(), "node-3:80");
        assert_eq!(address(Some("[::1]"), "localhost:0").unwrap(), "[::1]:5000");
        assert_eq!(address(Some("http://node-3"), "localhost:0"), None);
        assert!(!advertised(None, "0.0.0.0:0", "0.0.0.0:5000".parse().unwrap()).unwrap().contains("0.0.0.0"));
    }
}
