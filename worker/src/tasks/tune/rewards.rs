//! The rewards that a process's own command names. A coordinator never sends code, only what they must hash to.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use brood_proto::Error;
use brood_reward::{Identity, Options, Pool, Reward};

use super::settings::RewardPolicy;

/// All workers of a process share one, and with it one pool of Python's processes.
pub struct Rewards {
    specs: Vec<String>,
    python: Option<PathBuf>,
    loaded: Mutex<Option<LoadedRewards>>,
}

/// Rewards that are ready to score.
#[derive(Clone)]
pub struct LoadedRewards {
    #[allow(missing_docs)]
    pub pool: Arc<Pool>,
    /// What each of them is.
    pub identities: Vec<Identity>,
    policy: RewardPolicy,
    columns: Vec<String>,
}

pub(super) fn from_reward(error: brood_reward::Error) -> Error {
    if error.is_usage() { Error::Usage(error.to_string()) } else { Error::Failure(error.to_string()) }
}

fn list(rewards: &[impl ToString]) -> String {
    rewards.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
}

impl Rewards {
    /// Checks the form of each `--reward`, and touches no file.
    pub fn new(specs: &[String], python: Option<PathBuf>) -> Result<Self, Error> {
        Reward::parse_all(specs, &[]).map_err(from_reward)?;
        Ok(Self { specs: specs.into(), python, loaded: Mutex::default() })
    }

    /// Imports them, and checks that data with these `columns` has all that they need.
    pub fn load(&self, policy: &RewardPolicy, columns: &[String]) -> Result<LoadedRewards, Error> {
        self.load_unless(policy, columns, |_| true)
    }

    /// The same, if they are those that a run `wants`. Their files are read again if they were not before, so a worker
    /// that outlives its coordinator takes up a reward that has been mended.
    pub(super) fn load_for(
        &self,
        wants: &[Identity],
        policy: &RewardPolicy,
        columns: &[String],
    ) -> Result<LoadedRewards, Error> {
        let refusal = |own: String| {
            let wanted = list(wants);
            Error::Usage(format!(
                "this worker's reward is {own}, but the run's is {wanted}; give both the same --reward"
            ))
        };
        if self.specs.len() != wants.len() {
            let own = Reward::parse_all(&self.specs, &[]).map_err(from_reward)?;
            return Err(refusal(list(&Vec::from_iter(own.into_iter().map(|reward| reward.name)))));
        }
        let loaded = self.load_unless(policy, columns, |loaded| loaded.identities == wants)?;
        if loaded.identities == wants { Ok(loaded) } else { Err(refusal(list(&loaded.identities))) }
    }

    fn load_unless(
        &self,
        policy: &RewardPolicy,
        columns: &[String],
        is_current: impl Fn(&LoadedRewards) -> bool,
    ) -> Result<LoadedRewards, Error> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kept) = loaded.take().filter(|it| it.policy == *policy && it.columns == columns && is_current(it)) {
            return Ok(loaded.insert(kept).clone());
        }
        let usual = Options::default();
        let options = Options {
            timeout: Duration::try_from_secs_f64(policy.reward_timeout).unwrap_or(usual.timeout),
            on_error: policy.on_reward_error,
            python: self.python.clone().unwrap_or(usual.python),
            ..usual
        };
        let rewards = Reward::parse_all(&self.specs, &policy.reward_weights).map_err(from_reward)?;
        let pool = Pool::start(&rewards, columns, &options).map_err(from_reward)?;
        let identities = pool.identities(|| false).map_err(from_reward)?;
        let new = LoadedRewards { pool: pool.into(), identities, policy: policy.clone(), columns: columns.into() };
        Ok(loaded.insert(new).clone())
    }
}
