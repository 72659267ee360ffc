//! A reward behind a URL, which is sent TRL's arguments and answers with a list of numbers or nulls.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brood_corpus::Hash;
use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Timeout};

use crate::call::{Arguments, Backend, CallError, CallResult, Caller, Returned, Wait};
use crate::error::{Error, Fault, excerpt};
use crate::pool::{POLL, Settings};
use crate::reward::url_hash;

const MAX_CONNECTIONS: usize = 16;
/// A list of a few hundred numbers is far shorter.
const MAX_RESPONSE_BYTES: u64 = 1 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A server error may pass, or be the answer's doing and come every time.
const TRIES_AFTER_SERVER_ERROR: u32 = 3;

pub(crate) struct Endpoint {
    name: String,
    url: Uri,
    timeout: Duration,
    agent: Agent,
}

/// Why a request gave no values.
enum Setback {
    /// The server is down or busy. It may say for how long.
    Unreachable { cause: String, retry_after: Option<Duration> },
    /// It failed on this request, and may not on the next try.
    Flaky(Fault),
    /// Another try would end the same way.
    Final(CallError),
}

impl Endpoint {
    #[allow(deprecated, reason = "brood's TLS is built on ring, and a second provider would double the build")]
    pub(crate) fn new(settings: &Settings, index: usize, url: &Uri) -> Self {
        let timeout = settings.options.timeout;
        let system_roots = rustls_native_certs::load_native_certs().certs;
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::from(system_roots.iter().map(|root| Certificate::from_der(root).to_owned())))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // A redirect would turn the request into a GET, or send the data where the user did not say.
            .max_redirects(0)
            .max_idle_connections(MAX_CONNECTIONS)
            .max_idle_connections_per_host(MAX_CONNECTIONS)
            .timeout_resolve(Some(timeout / 2))
            .timeout_connect(Some(timeout / 2))
            .timeout_global(Some(timeout));
        Self { name: settings.rewards[index].name.clone(), url: url.clone(), timeout, agent: config.build().into() }
    }

    fn post(&self, request: &[u8]) -> Result<Returned, Setback> {
        let sent = self.agent.post(&self.url).content_type("application/json").send(request);
        let mut response = sent.map_err(|error| self.transport_setback(error))?;
        let body = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_vec();
        let body = body.map_err(|error| self.transport_setback(error))?;
        let body = String::from_utf8_lossy(&body);
        let status = response.status().as_u16();
        let cause = || format!("HTTP {status} {:?}", excerpt(body.trim()));
        let fault = || Fault::Server { status: Some(status), detail: excerpt(body.trim()) };
        match status {
            200..300 => parse_values(&body).map_err(|fault| Setback::Final(CallError::Fault(fault))),
            408 | 425 | 429 | 502..=504 => {
                Err(Setback::Unreachable { cause: cause(), retry_after: retry_after(&response) })
            }
            400 | 413 | 422 => Err(Setback::Final(CallError::Fault(fault()))),
            500 => Err(Setback::Flaky(fault())),
            300..400 => {
                Err(Setback::Final(self.unavailable(format!("HTTP {status}; pass the URL that it redirects to"))))
            }
            _ => Err(Setback::Final(self.unavailable(format!("{}; it must take a POST of JSON", cause())))),
        }
    }

    fn transport_setback(&self, error: ureq::Error) -> Setback {
        let cause = error.to_string();
        match error {
            ureq::Error::Timeout(Timeout::Resolve | Timeout::Connect) => {
                Setback::Unreachable { cause, retry_after: None }
            }
            ureq::Error::Timeout(_) => {
                Setback::Final(CallError::Fault(Fault::TimedOut { after: self.timeout, traceback: String::new() }))
            }
            ureq::Error::Io(error) => match error.kind() {
                // Python's own server does this when its handler raises.
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    Setback::Flaky(Fault::Server { status: None, detail: cause })
                }
                // Such as a certificate that is not trusted.
                ErrorKind::InvalidData => Setback::Final(self.unavailable(cause)),
                _ => Setback::Unreachable { cause, retry_after: None },
            },
            ureq::Error::HostNotFound | ureq::Error::ConnectionFailed => {
                Setback::Unreachable { cause, retry_after: None }
            }
            _ => Setback::Final(self.unavailable(cause)),
        }
    }

    fn unavailable(&self, cause: String) -> CallError {
        CallError::Fatal(Error::Unavailable { reward: self.name.clone(), cause })
    }
}

impl Backend for Endpoint {
    fn max_callers(&self) -> usize {
        MAX_CONNECTIONS
    }

    /// A request cannot be interrupted, so it is left to end by itself.
    fn needs_cleanup(&self) -> bool {
        false
    }

    fn connect(&self, _: &mut dyn FnMut() -> Wait) -> Result<(Box<dyn Caller + '_>, Vec<Hash>), CallError> {
        Ok((Box::new(self), vec![url_hash(&self.url)]))
    }
}

impl Caller for &Endpoint {
    fn call(&mut self, _: usize, arguments: &Arguments<'_>, wait: &mut dyn FnMut() -> Wait) -> CallResult {
        let request = serde_json::to_vec(arguments).map_err(Error::system)?;
        let start = Instant::now();
        let mut pause = FIRST_PAUSE;
        let mut server_errors = 0;
        loop {
            match self.post(&request) {
                Ok(returned) => return Ok(returned),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Flaky(fault)) => {
                    server_errors += 1;
                    if server_errors == TRIES_AFTER_SERVER_ERROR {
                        return Err(CallError::Fault(fault));
                    }
                    sleep(pause, wait)?;
                }
                Err(Setback::Unreachable { cause, retry_after }) => {
                    let left = self.timeout.saturating_sub(start.elapsed());
                    if left.is_zero() {
                        let tried = format!("tried for the --reward-timeout of {} s", self.timeout.as_secs_f64());
                        return Err(self.unavailable(format!("{cause} ({tried})")));
                    }
                    sleep(retry_after.unwrap_or_default().max(pause).min(left), wait)?;
                }
            }
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }
}

fn sleep(pause: Duration, wait: &mut dyn FnMut() -> Wait) -> Result<(), CallError> {
    let start = Instant::now();
    while start.elapsed() < pause {
        if wait() == Wait::GiveUp {
            return Err(CallError::GaveUp);
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    response.headers().get("retry-after")?.to_str().ok()?.parse().ok().map(Duration::from_secs)
}

fn parse_values(body: &str) -> Result<Returned, Fault> {
    let Ok(items) = serde_json::from_str::<Vec<Value>>(body) else {
        let shown = format!("{:?}", excerpt(body.trim()));
        // Python writes these words, which JSON lacks.
        let is_not_finite = body.trim_start().starts_with('[') && (body.contains("NaN") || body.contains("Infinity"));
        return Err(if is_not_finite { Fault::NotFinite(shown) } else { Fault::NotAList(shown) });
    };
    let mut returned = Returned::default();
    for (index, item) in items.iter().enumerate() {
        let value = item.as_f64().or(item.as_bool().map(f64::from));
        if value.is_none() && !item.is_null() {
            returned.faults.push((index, Fault::NotANumber(excerpt(&item.to_string()))));
        }
        returned.values.push(value);
    }
    Ok(returned)
}
