//! How a fleet is run. None of this reaches the weights, so it may change at a resume.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use brood_es::Profile;
use brood_proto::Error;
use serde::Serialize;

/// Who sums which votes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UpdateMode {
    /// Every worker gets all the fitness and sums all the votes.
    #[default]
    Broadcast,
    /// Each worker sums a part, and an all-reduce adds the parts.
    AllReduce,
}

impl FromStr for UpdateMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = [Self::Broadcast, Self::AllReduce].into_iter().find(|mode| mode.to_string() == name);
        found.ok_or_else(|| Error::Usage(format!("unknown update {name:?}; use broadcast or allreduce")))
    }
}

impl fmt::Display for UpdateMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Broadcast => "broadcast",
            Self::AllReduce => "allreduce",
        })
    }
}

/// The choices of [`coordinate`](crate::coordinate).
#[derive(Clone, Debug)]
pub struct FleetOptions {
    /// Who sums which votes.
    pub update: UpdateMode,
    /// The share of shards, from 0 to 1, that a second worker computes too.
    pub audit: f64,
    /// After this long a new run starts with the workers that came.
    pub start_timeout: Option<Duration>,
    /// A worker that is silent for this long is dropped.
    pub worker_timeout: Duration,
    /// The time between snapshots, unless they would then take over 2% of the run.
    pub snapshot_every: Duration,
    /// The time between samples.
    pub sample_every: Option<Duration>,
    /// Stay up after the run ends, until stopped.
    pub keep_serving: bool,
    /// At the end, the time that open requests for text have to finish.
    pub drain_timeout: Duration,
}

impl Default for FleetOptions {
    fn default() -> Self {
        Self {
            update: UpdateMode::default(),
            audit: 0.0,
            start_timeout: None,
            worker_timeout: Duration::from_secs(6),
            snapshot_every: Duration::from_secs(10),
            sample_every: None,
            keep_serving: false,
            drain_timeout: Duration::from_secs(25),
        }
    }
}

impl FleetOptions {
    pub(crate) fn check(&self) -> Result<(), Error> {
        if !(0.0..=1.0).contains(&self.audit) {
            return Err(Error::Usage(format!("audit is {}, but must be a share from 0 to 1", self.audit)));
        }
        if self.worker_timeout < Duration::from_millis(100) {
            return Err(Error::Usage("worker-timeout must be at least 0.1 seconds".into()));
        }
        Ok(())
    }

    pub(crate) fn check_for(&self, profile: &Profile) -> Result<(), Error> {
        if self.update == UpdateMode::AllReduce && !profile.has_all_reduce {
            return Err(Error::Usage(format!("the task {} has no all-reduce; use --update broadcast", profile.task)));
        }
        Ok(())
    }
}
