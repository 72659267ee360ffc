//! The flags that say how a coordinator, its workers and its clients find and trust each other.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brood_coordinator::{FleetOptions, UpdateMode};
use brood_gateway::{ListenOptions, TlsFiles};
use brood_proto::{Credentials, Secret};
use clap::Args;

use super::serving::DrainFlag;
use super::values;
use crate::failure::{Failure, Result};

#[derive(Args, Debug)]
#[command(next_help_heading = "Fleet")]
pub struct FleetFlags {
    /// How votes are summed: broadcast (each worker sums all) or allreduce (each sums its own, and NCCL adds them)
    #[arg(long, value_name = "MODE", default_value_t = FleetOptions::default().update)]
    update: UpdateMode,
    /// The share of shards that a second worker computes again, to catch a faulty one
    #[arg(long, value_name = "SHARE", value_parser = values::share, default_value_t = FleetOptions::default().audit)]
    audit: f64,
    /// Start a new run after this long with the workers that came [default: wait for all]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    start_timeout: Option<Duration>,
    /// Drop a worker that is silent for this long [default: 6]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    worker_timeout: Option<Duration>,
    /// The time between snapshots [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    snapshot_every: Option<Duration>,
    /// The time between samples of the model's text [default: 3 on a terminal, else 15]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    pub sample_every: Option<Duration>,
    /// Stay up when the run has ended, and serve its model, until a signal comes
    #[arg(long)]
    keep_serving: bool,
    #[command(flatten)]
    drain: DrainFlag,
}

impl FleetFlags {
    pub fn options(&self) -> FleetOptions {
        let &Self { update, audit, start_timeout, keep_serving, .. } = self;
        let usual = FleetOptions::default();
        let worker_timeout = self.worker_timeout.unwrap_or(usual.worker_timeout);
        let snapshot_every = self.snapshot_every.unwrap_or(usual.snapshot_every);
        let drain_timeout = self.drain.timeout();
        FleetOptions {
            update,
            audit,
            start_timeout,
            keep_serving,
            worker_timeout,
            snapshot_every,
            drain_timeout,
            ..usual
        }
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Network")]
pub struct ListenFlags {
    /// Where to listen; port 0 picks a free one. Beyond loopback, workers and clients need secrets [default: 127.0.0.1:7447]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The address that workers can dial, to write to DIR/address
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Serve TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Beyond loopback, admit workers if BROOD_TOKEN is not set, and clients if BROOD_API_KEY is not
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    token: TokenFlag,
    #[command(flatten)]
    api_key: ApiKeyFlag,
}

impl ListenFlags {
    /// With `fall_back`, a free port stands in for the default one if that is taken.
    pub fn options(&self, fall_back: bool) -> Result<ListenOptions> {
        Ok(ListenOptions {
            listen: self.listen.clone(),
            fall_back,
            advertise: self.advertise.clone(),
            token: self.token.secret()?,
            api_key: self.api_key.secret()?,
            tls: self.tls_cert.clone().zip(self.tls_key.clone()).map(|(cert, key)| TlsFiles { cert, key }),
            insecure: self.insecure,
            ..ListenOptions::default()
        })
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Network")]
pub struct DialFlags {
    /// Connect by TLS, and trust the PEM certificates in this file
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    #[command(flatten)]
    token: TokenFlag,
}

impl DialFlags {
    /// Proves `preferred` if there is one, and else the workers' token.
    pub fn credentials(&self, preferred: Option<Secret>) -> Result<Credentials> {
        let secret = if preferred.is_some() { preferred } else { self.token.secret()? };
        Ok(Credentials { secret, tls_ca: self.tls_ca.clone() })
    }
}

#[derive(Args, Debug)]
struct TokenFlag {
    /// Read the workers' secret from this file, instead of from BROOD_TOKEN
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    token_file: Option<PathBuf>,
}

impl TokenFlag {
    fn secret(&self) -> Result<Option<Secret>> {
        read_secret(self.token_file.as_deref(), "BROOD_TOKEN")
    }
}

#[derive(Args, Debug)]
pub struct ApiKeyFlag {
    /// Read the clients' secret from this file, instead of from BROOD_API_KEY
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    api_key_file: Option<PathBuf>,
}

impl ApiKeyFlag {
    pub fn secret(&self) -> Result<Option<Secret>> {
        read_secret(self.api_key_file.as_deref(), "BROOD_API_KEY")
    }
}

/// Secrets are never flags, since any user of a machine can read a process's arguments.
fn read_secret(file: Option<&Path>, variable: &str) -> Result<Option<Secret>> {
    let (source, text) = match (file, std::env::var_os(variable)) {
        (Some(path), _) => (path.display().to_string(), read_small_file(path)?),
        (None, Some(value)) if !value.is_empty() => (variable.to_owned(), value.to_string_lossy().into_owned()),
        (None, _) => return Ok(None),
    };
    Secret::new(text.trim().to_owned()).map(Some).map_err(|cause| Failure::Usage(format!("{source}: {cause}")))
}

/// The text of a settings file or a secret, however an editor saved it.
pub(super) fn read_small_file(path: &Path) -> Result<String> {
    const MAX_BYTES: usize = 1 << 20;
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Failure::file(path, cause))? > MAX_BYTES {
        return Err(Failure::file(path, "is larger than 1 MiB, so it is hardly the file that was meant"));
    }
    brood_corpus::clean_text(bytes).map_err(|cause| Failure::file(path, cause))
}
