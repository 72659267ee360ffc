//! The rewards of a run, loaded and ready for jobs.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::job::{Job, TrainerState};
use crate::lane::Lane;
use crate::python::Python;
use crate::reward::{Identity, Reward, Source};
use crate::url::Endpoint;

/// How often a wait looks up to see whether it was cancelled.
pub(crate) const POLL: Duration = Duration::from_millis(10);

/// How rewards are run.
#[derive(Clone, Debug)]
pub struct Options {
    /// The interpreter. By default it is the `python3` on the `PATH`, which is the active environment's.
    pub python: PathBuf,
    /// How long a reward may take over one answer, and how long a URL may be unreachable.
    pub timeout: Duration,
    /// How long the imports may take. They may download a model.
    pub load_timeout: Duration,
    /// What a reward's failure on an answer does.
    pub on_error: OnError,
    /// The most processes of Python. By default it is the cores that this process may use.
    pub max_processes: NonZeroUsize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            python: "python3".into(),
            // TRL's `accuracy_reward` gives up on an answer after 30 s by itself.
            timeout: Duration::from_secs(60),
            load_timeout: Duration::from_secs(600),
            on_error: OnError::Stop,
            max_processes: std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
        }
    }
}

/// What a reward's failure on an answer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnError {
    /// The job ends with [`Error::Failed`].
    Stop,
    /// That answer alone gets no score.
    Skip,
}

/// What all lanes of a pool go by.
pub(crate) struct Settings {
    pub(crate) rewards: Vec<Reward>,
    pub(crate) columns: Vec<String>,
    pub(crate) options: Options,
}

/// Processes and connections that score answers. Any number of threads may run jobs on it at once.
///
/// It starts with one process, and adds more while answers have to wait. They end when it is dropped, or when this
/// process ends in any way.
pub struct Pool {
    settings: Arc<Settings>,
    /// One for all Python functions, and one for each URL.
    lanes: Vec<Arc<Lane>>,
}

impl Pool {
    /// Returns at once, while Python imports the rewards. `columns` are those of the data that the answers will be to.
    pub fn start(rewards: &[Reward], columns: &[String], options: &Options) -> Result<Self> {
        let settings = Settings { rewards: rewards.to_vec(), columns: columns.to_vec(), options: options.clone() };
        let mut pool = Self { settings: Arc::new(settings), lanes: Vec::new() };
        let mut functions = Vec::new();
        for (index, reward) in rewards.iter().enumerate() {
            match &reward.source {
                Source::File { .. } | Source::Module { .. } => functions.push(index),
                Source::Url(url) => {
                    let endpoint = Endpoint::new(&pool.settings, index, url);
                    pool.lanes.push(Lane::start(&pool.settings, vec![index], Box::new(endpoint))?);
                }
            }
        }
        if !functions.is_empty() {
            let python = Python::new(&pool.settings, &functions)?;
            pool.lanes.push(Lane::start(&pool.settings, functions, Box::new(python))?);
        }
        Ok(pool)
    }

    /// Waits until every function is loaded and has the columns that it needs, and returns what each reward is. It asks
    /// `is_cancelled` every 10 ms.
    pub fn identities(&self, mut is_cancelled: impl FnMut() -> bool) -> Result<Vec<Identity>> {
        let mut hashes = Vec::new();
        for lane in &self.lanes {
            loop {
                lane.check()?;
                if let Some(loaded) = lane.hashes() {
                    hashes.extend(lane.rewards.iter().zip(loaded));
                    break;
                }
                if is_cancelled() {
                    return Err(Error::Cancelled);
                }
                std::thread::sleep(POLL);
            }
        }
        hashes.sort_by_key(|(index, _)| **index);
        let rewards = self.rewards().iter().zip(hashes);
        Ok(rewards.map(|(reward, (_, hash))| Identity { name: reward.name.clone(), hash }).collect())
    }

    /// Begins a round of answers.
    pub fn job(&self, trainer_state: TrainerState) -> Job<'_> {
        Job::new(self, trainer_state)
    }

    /// The rewards, in the order of [`crate::Score::values`].
    pub fn rewards(&self) -> &[Reward] {
        &self.settings.rewards
    }

    /// How many processes and connections there are now.
    pub fn runners(&self) -> usize {
        self.lanes.iter().map(|lane| lane.runners()).sum()
    }

    pub(crate) fn lanes(&self) -> &[Arc<Lane>] {
        &self.lanes
    }

    /// Fails if a reward could not be loaded.
    pub(crate) fn check(&self) -> Result<()> {
        self.lanes.iter().try_for_each(|lane| lane.check())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for lane in &self.lanes {
            lane.close();
        }
    }
}
