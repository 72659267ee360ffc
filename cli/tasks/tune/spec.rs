//! Makes a new tuning run for the coordinator, or checks what was asked for against a stored one.

use std::path::Path;

use brood_coordinator::{Calibration, Manifest, Measured, NewRun, Run, RunFolder, RunOptions, RunSpec};
use brood_corpus::{Corpus, Hash};
use brood_dashboard::RunDescription;
use brood_es::JsonObject;
use brood_models::tune::Base;
use brood_proto::Error;
use brood_reward::Identity;
use brood_worker::tune::{Facts, Settings, Setup, TASK};
use serde::{Deserialize, Serialize};

use super::banner::describe_rewards;
use super::request::{DataSizes, Request};
use crate::screen::log;
use crate::tasks::{id_of, usage};

/// A tuning run's part of `run.json`.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredRun {
    /// With the reward that is now in use.
    pub settings: Settings,
    pub(super) request: Request,
    pub data_hash: Hash,
    pub valid_hash: Option<Hash>,
    /// Those that were in use before, oldest first.
    pub earlier_rewards: Vec<EarlierReward>,
    pub base: Base,
    /// See [`Self::checksum`]. A run may have none.
    checksum: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct EarlierReward {
    /// The last step that it scored.
    pub until_step: u64,
    rewards: Vec<Identity>,
    reward_weights: Vec<f64>,
}

impl StoredRun {
    /// The run in `dir`, if that holds one.
    pub fn in_folder(dir: &Path) -> Result<Option<Self>, Error> {
        Manifest::read(dir)?.as_ref().map(Self::read).transpose()
    }

    pub fn read(manifest: &Manifest) -> Result<Self, Error> {
        if manifest.task != TASK {
            let path = manifest.path().display();
            return Err(usage(format!("{path}: this is a run of the task {:?}, and not a tuning run", manifest.task)));
        }
        let stored: Self = manifest.details()?;
        stored.settings.check().map_err(|error| usage(format!("{}: {error}", manifest.path().display())))?;
        if stored.checksum.is_some() && stored.checksum != Some(stored.checksum()?) {
            let problem = "has been edited or damaged, so the journal would give other weights";
            return Err(usage(format!("{} {problem}; restore it", manifest.path().display())));
        }
        Ok(stored)
    }

    /// Of all that turns the journal into weights. Without it, a resume would take a changed file for a faulty worker,
    /// and take the steps anew. Stored runs depend on the form of this list.
    fn checksum(&self) -> Result<u64, Error> {
        let Settings { population, steps, seed, recipe, .. } = &self.settings;
        let Base { hash, scales, directions, .. } = &self.base;
        let rule = [recipe.noise, recipe.learning_rate, recipe.weight_decay].map(f64::to_bits);
        let scales = Vec::from_iter(scales.iter().map(|scale| scale.to_bits()));
        id_of(&(population, steps, seed, recipe.version, rule, hash, scales, directions))
    }

    pub fn describe(&self) -> RunDescription {
        let mut profile = self.settings.profile();
        profile.shown_settings.push(("data", format!("{:.8}", self.data_hash)));
        profile.shown_settings.extend(self.valid_hash.map(|hash| ("valid", format!("{hash:.8}"))));
        // A reward means the same only on the same prompts, from the same functions, for answers of the same length.
        let Setup { generation, rewards, policy, .. } = &self.settings.setup;
        let prompts = (self.valid_hash.unwrap_or(self.data_hash), self.settings.held_out);
        let scored_on = id_of(&(prompts, rewards, &policy.reward_weights, generation.max_tokens));
        RunDescription { profile, scored_on: scored_on.ok().map(|id| id.to_string()) }
    }

    fn manifest(&self, id: u64) -> Manifest {
        Manifest::new(id, TASK, None, self)
    }
}

/// All that a run is resolved from, but what its workers find.
pub struct Inputs {
    pub request: Request,
    pub setup: Setup,
    pub options: RunOptions,
    pub sizes: DataSizes,
    /// Of the records' content.
    pub data_hash: Hash,
    pub valid_hash: Option<Hash>,
    /// The data and then any held-out data, as workers fetch them.
    pub datasets: Vec<Corpus>,
}

impl Inputs {
    /// A new run in `folder`. It is settled once its first workers have opened the model.
    pub fn create(self, folder: RunFolder) -> Result<Run, Error> {
        let throwaway = RunSpec {
            manifest: Manifest::new(id_of(&(&self.setup, self.data_hash))?, TASK, None, &self.setup),
            profile: self.setup.profile(),
            datasets: self.datasets.clone(),
            held_out_items: 1,
            first_state: None,
            summary_facts: JsonObject::new(),
            facts: String::new(),
        };
        let options = self.options;
        let resolve = move |measured| Ok(NewRun { spec: self.settle(&measured)?, calibration: None });
        let calibration = Some(Calibration { minutes: None, resolve: Box::new(resolve) });
        Run::create(folder, NewRun { spec: throwaway, calibration }, options)
    }

    fn settle(&self, measured: &Measured) -> Result<RunSpec, Error> {
        let fleet: Result<Vec<Facts>, _> = measured.facts.iter().map(|json| serde_json::from_str(json)).collect();
        let mut fleet = fleet.map_err(|error| Error::Failure(format!("a worker's report is malformed: {error}")))?;
        // If workers have different copies, the base is that of the most, and of those the first to join.
        let holders = |hash: &str| fleet.iter().filter(|facts| facts.base.hash == hash).count();
        let hash = fleet.iter().rev().map(|facts| &facts.base.hash).max_by_key(|hash| holders(hash)).cloned();
        fleet.retain(|facts| Some(&facts.base.hash) == hash.as_ref());
        let settings = self.request.resolve(self.setup.clone(), self.sizes, self.options.workers, &fleet);
        let mut stored = StoredRun {
            settings: settings.map_err(usage)?,
            request: self.request.clone(),
            data_hash: self.data_hash,
            valid_hash: self.valid_hash,
            earlier_rewards: Vec::new(),
            base: fleet.swap_remove(0).base,
            checksum: None,
        };
        stored.checksum = Some(stored.checksum()?);
        Ok(self.spec(stored.manifest(id_of(&stored)?), &stored))
    }

    fn spec(&self, manifest: Manifest, stored: &StoredRun) -> RunSpec {
        RunSpec {
            manifest,
            profile: stored.settings.profile(),
            datasets: self.datasets.clone(),
            held_out_items: stored.settings.held_out,
            first_state: None,
            summary_facts: JsonObject::from([
                ("base_hash".into(), stored.base.hash.clone().into()),
                ("base_commit".into(), stored.base.commit.clone().into()),
                ("data_hash".into(), stored.data_hash.to_string().into()),
            ]),
            facts: serde_json::to_string(&stored.base).expect("a base is text and numbers"),
        }
    }

    /// Refuses a stored run in `dir` that is not the one asked for. Its reward may have changed, and its base may have
    /// moved: workers check that by its hash, which they cannot once it `has_finished`.
    pub fn check_against(&self, stored: &StoredRun, dir: &Path, has_finished: bool) -> Result<(), Error> {
        let changes = self.request.changes(&self.setup, &stored.request, &stored.settings);
        let mut changes: Vec<String> = changes.iter().map(ToString::to_string).collect();
        if has_finished && self.request.model != stored.request.model && self.setup.model != stored.settings.setup.model
        {
            let [was, now] = [&stored.request, &self.request].map(|request| request.model.display());
            changes.push(format!("model was {was} and is now {now}"));
        }
        if stored.data_hash != self.data_hash {
            let [was, now] = [stored.data_hash, self.data_hash];
            changes.push(format!("the data has changed (its hash was {was:.12} and is now {now:.12})"));
        }
        if stored.valid_hash != self.valid_hash {
            changes.push("the held-out data has changed".into());
        }
        if changes.is_empty() {
            return Ok(());
        }
        let (dir, changes) = (dir.display(), changes.join(", "));
        Err(usage(format!(
            "{dir} holds a different run: {changes}. Choose a new --out, with --model {dir} to go on from this run's weights"
        )))
    }

    /// The run in `folder`, if it is the one that was asked for.
    pub fn resume(self, folder: RunFolder, manifest: Manifest) -> Result<Run, Error> {
        let stored = StoredRun::read(&manifest)?;
        self.check_against(&stored, folder.dir(), super::saved::has_finished(folder.dir()))?;
        let mut amended = stored.clone();
        amended.settings.setup = self.setup.clone();
        amended.request.model = self.request.model.clone();
        let id = manifest.id;
        // The exported model is rebuilt from the journal, with no worker.
        let mut run = Run::resume(folder, self.spec(manifest, &amended), self.options, |_| true)?;
        let earlier = &stored.settings.setup;
        let [was, now] = [earlier, &self.setup].map(describe_rewards);
        let step = run.step();
        if run.summary().is_some() {
            if was != now {
                log::warning(&format!("this run was tuned on {was}; to tune on {now}, choose a new --out"));
            }
        } else if was != now {
            let (rewards, reward_weights) = (earlier.rewards.clone(), earlier.policy.reward_weights.clone());
            amended.earlier_rewards.push(EarlierReward { until_step: step, rewards, reward_weights });
            let change = format!("the reward has changed after step {step}: it was {was} and is now {now}");
            run.amend(amended.manifest(id), Some(change));
        } else if *earlier != self.setup {
            run.amend(amended.manifest(id), None);
        }
        Ok(run)
    }
}
