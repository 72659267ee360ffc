//! Who may use which route.
//!
//! Where no secret is needed, any web page in the user's browser could reach the port. Such a page gives itself away
//! by its `Origin`, or, if it has pointed its own name at this machine, by its `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Uri, header};
use axum::middleware::{Next, from_fn};
use brood_proto::{Secret, escape};

use crate::api::refuse;
use crate::error::{ApiError, ErrorKind};

#[derive(Clone, Debug, Default)]
pub(crate) struct AccessPolicy {
    pub token: Option<Secret>,
    pub api_key: Option<Secret>,
    /// Other machines can reach the port.
    pub exposed: bool,
    /// They need no secret that is not set.
    pub insecure: bool,
    /// The hosts that the user gave to listen on and to advertise.
    pub names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Worker,
    Client,
}

impl AccessPolicy {
    /// Lets only those who may act in `role` reach the `routes`.
    pub fn protect(&self, role: Role, routes: Router) -> Router {
        let policy = Arc::new(self.clone());
        routes.layer(from_fn(move |request: Request, next: Next| {
            let checked = policy.check(role, request.headers(), request.uri());
            async move {
                match checked {
                    Ok(()) => next.run(request).await,
                    Err(error) => refuse(request, error).await,
                }
            }
        }))
    }

    /// A worker's token opens the clients' routes too, and is what guards them off loopback where there is no key.
    fn check(&self, role: Role, headers: &HeaderMap, uri: &Uri) -> Result<(), ApiError> {
        let proves = |secret: &Option<Secret>| secret.as_ref().is_some_and(|secret| secret.proved_by(headers));
        let missing = match role {
            _ if proves(&self.token) => return Ok(()),
            Role::Client if proves(&self.api_key) => return Ok(()),
            Role::Worker if self.token.is_some() => {
                "the token is missing or wrong; set BROOD_TOKEN to the same value for the coordinator and its workers"
            }
            Role::Client if self.api_key.is_some() => {
                "the key is missing or wrong; set BROOD_API_KEY to the server's, or send it as a bearer token"
            }
            Role::Client if self.exposed && !self.insecure => {
                "the server was started without BROOD_API_KEY, so clients need its BROOD_TOKEN as their bearer token"
            }
            _ => return self.check_origin(headers, uri),
        };
        Err(ErrorKind::Unauthenticated.with_message(missing))
    }

    fn check_origin(&self, headers: &HeaderMap, uri: &Uri) -> Result<(), ApiError> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let host = text(header::HOST).or(uri.authority().map(|host| host.as_str().into())).unwrap_or_default();
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(&host));
        let problem = match text(header::ORIGIN) {
            Some(origin) if !is_own(&origin) => {
                format!("a page from {} may not use this server", escape::excerpt(&origin))
            }
            // A page cannot send gRPC without an Origin, so other programs may dial any name that leads here.
            None if is_grpc(headers) => return Ok(()),
            _ if self.exposed || host.is_empty() || self.is_known(&host) => return Ok(()),
            _ => format!("this server is on loopback, and does not answer to the name {}", escape::excerpt(&host)),
        };
        let advice = "to serve through a proxy or another name, set BROOD_API_KEY and BROOD_TOKEN";
        Err(ErrorKind::CrossOrigin.with_message(format!("{problem}; {advice}")))
    }

    /// Whether no stranger can have pointed `host` at this machine.
    fn is_known(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.rsplit('.').next() == Some("localhost")
            || self.names.iter().any(|own| own.eq_ignore_ascii_case(&name))
    }
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rejection(policy: &AccessPolicy, role: Role, headers: &[(&'static str, &str)]) -> Option<ErrorKind> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        policy.check(role, &headers, &Uri::default()).err().map(|error| error.kind)
    }

    #[test]
    fn only_the_servers_own_pages_can_use_it_without_a_secret() {
        let policy = AccessPolicy { names: vec!["desk".into()], ..AccessPolicy::default() };
        let cases = [
            ("127.0.0.1:7447", None, true),
            ("[::1]:7447", Some("http://[::1]:7447"), true),
            ("LOCALHOST:80", Some("http://localhost:80"), true),
            ("run.localhost:7447", None, true),
            ("desk:7447", Some("https://desk:7447"), true),
            ("localhost:7447", Some("http://localhost:8000"), false),
            ("127.0.0.1:7447", Some("https://other.test"), false),
            ("127.0.0.1:7447", Some("null"), false),
            ("rebound.test:7447", Some("http://rebound.test:7447"), false),
            ("localhost.rebound.test:7447", None, false),
        ];
        for ((host, origin, allowed), role) in
            cases.iter().flat_map(|&case| [(case, Role::Client), (case, Role::Worker)])
        {
            let headers: Vec<_> = [("host", host)].into_iter().chain(origin.map(|origin| ("origin", origin))).collect();
            assert_eq!(
                rejection(&policy, role, &headers),
                (!allowed).then_some(ErrorKind::CrossOrigin),
                "{host} {origin:?}"
            );
        }
        let grpc = [("host", "tunnel:1"), ("content-type", "application/grpc"), ("origin", "http://tunnel:1")];
        assert_eq!(rejection(&policy, Role::Worker, &grpc[..2]), None);
        assert_eq!(rejection(&policy, Role::Worker, &grpc), Some(ErrorKind::CrossOrigin));
    }

    #[test]
    fn off_loopback_a_client_needs_a_secret_and_a_key_admits_no_worker() {
        let secret = |text: &str| Secret::new(text.into()).ok();
        let keyless = AccessPolicy { token: secret("token"), exposed: true, ..AccessPolicy::default() };
        let keyed = AccessPolicy { api_key: secret("key"), ..keyless.clone() };
        let insecure = AccessPolicy { insecure: true, ..keyless.clone() };
        let cases = [
            (&keyless, "none", false, false),
            (&keyless, "token", true, true),
            (&keyed, "none", false, false),
            (&keyed, "key", true, false),
            (&insecure, "none", true, false),
        ];
        for (policy, given, client, worker) in cases {
            let headers = [("host", "node-3:7447"), ("authorization", &*format!("Bearer {given}"))];
            let admits = |role| rejection(policy, role, &headers).is_none();
            assert_eq!((admits(Role::Client), admits(Role::Worker)), (client, worker), "{policy:?} {given}");
        }
    }
}
