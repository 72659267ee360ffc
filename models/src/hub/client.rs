//! Asks the hub about files, over HTTP.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Instant;

use ureq::http::{Method, Request, Response};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment::Environment;
use super::id::is_plain_name;
use super::retry::{Backoff, Failure, named_wait};
use crate::error::{Error, Result};

const MAX_REDIRECTS: usize = 10;

pub(super) struct Client {
    environment: Environment,
    /// Made on first use, since reading the system's roots takes time that a cached model need not spend.
    agent: OnceCell<Agent>,
}

/// A file on the hub.
pub(super) struct Remote {
    pub(super) commit: String,
    /// A large file's SHA-256, or a small one's hash in Git.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Client {
    pub(super) fn new(environment: Environment) -> Self {
        Self { environment, agent: OnceCell::new() }
    }

    /// What the hub knows of the file at `path`, unless it has none.
    pub(super) fn look_up(&self, path: &str) -> Result<Option<Remote>> {
        let mut backoff = Backoff::default();
        let mut has_timed_out = false;
        let response = loop {
            let start = Instant::now();
            match self.follow(Method::HEAD, path, 0) {
                Ok(response) if response.status() == 404 => return Ok(None),
                Ok(response) if response.status().as_u16() < 400 => break response,
                Ok(response) => backoff.wait(self.refusal(&response))?,
                // Behind a firewall that drops packets, every try takes the whole timeout.
                Err(error) if has_timed_out => return Err(error),
                Err(error) => {
                    has_timed_out = start.elapsed() >= self.environment.lookup_timeout;
                    backoff.wait(error.into())?;
                }
            }
        };
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let names =
            [header(&response, "x-repo-commit"), etag.map(|tag| tag.trim_start_matches("W/").trim_matches('"'))];
        let [Some(commit), Some(etag)] = names.map(|name| name.filter(|name| is_plain_name(name)).map(String::from))
        else {
            let fix = "check HF_ENDPOINT and any proxy";
            return Err(Error::Download(format!("the reply names no commit or hash, so it is not a hub's; {fix}")));
        };
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        Ok(Some(Remote { commit, etag, size }))
    }

    /// The file's bytes from `start` on, or all of them where the reply's status is 200.
    pub(super) fn get(&self, path: &str, start: u64) -> std::result::Result<Response<Body>, Failure> {
        let response = self.follow(Method::GET, path, start)?;
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(&response)) }
    }

    /// The hub describes a large file in the reply that redirects to its store, so a `HEAD` ends there.
    fn follow(&self, method: Method, path: &str, start: u64) -> Result<Response<Body>> {
        let mut url = format!("{}{path}", self.environment.endpoint);
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&method, &url, start)?;
            let described = method == Method::HEAD && header(&response, "x-linked-etag").is_some();
            url = match header(&response, "location").filter(|_| response.status().is_redirection() && !described) {
                Some(path) if path.starts_with('/') => format!("{}{path}", origin(&url)),
                Some(elsewhere) => elsewhere.into(),
                None => return Ok(response),
            };
        }
        Err(Error::Download(format!("the hub redirects more than {MAX_REDIRECTS} times")))
    }

    /// The token goes to the hub alone, and not to wherever that redirects.
    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Response<Body>> {
        let Environment { endpoint, token, lookup_timeout, download_timeout, .. } = &self.environment;
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) = token.as_ref().filter(|_| origin(url) == origin(endpoint)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let timeout = Some(if method == Method::HEAD { *lookup_timeout } else { *download_timeout });
        let agent = self.agent.get_or_init(agent);
        let response = request.body(()).map_err(ureq::Error::from).and_then(|request| {
            let request = agent.configure_request(request).timeout_resolve(timeout).timeout_connect(timeout);
            agent.run(request.timeout_per_read(timeout).timeout_per_write(timeout).build())
        });
        let host = origin(url).rsplit(['@', '/']).next().unwrap_or_default();
        response.map_err(|cause| Error::Download(format!("it is not cached, and {host} cannot be reached: {cause}")))
    }

    fn refusal(&self, response: &Response<Body>) -> Failure {
        let status = response.status();
        let fix = match self.environment.token {
            Some(_) => "check the name, that HF_TOKEN is valid, and that its account has accepted the model's terms",
            None => "check the name, and for a private or gated model set HF_TOKEN",
        };
        let error = match status.as_u16() {
            401 | 403 => Error::Input(format!("no such path, and the hub refuses it ({status}); {fix}")),
            _ => Error::Download(format!("the hub answers {status}; try again later")),
        };
        // The hub sends its rate limit with every reply, but it is the time to wait only once the limit is reached.
        let rate_limit = header(response, "ratelimit").filter(|_| status == 429);
        Failure { error, retry_after: named_wait(header(response, "retry-after"), rate_limit) }
    }
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(at, _)| &url[..at])
}

#[allow(deprecated, reason = "the fleet's TLS is built on ring too, and a second provider would double the build")]
fn agent() -> Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots)))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder().tls_config(tls.build()).http_status_as_error(false).max_redirects(0);
    config.user_agent(concat!("brood/", env!("CARGO_PKG_VERSION"))).build().into()
}
