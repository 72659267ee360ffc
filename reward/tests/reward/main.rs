//! Rewards as people write them, run through the crate's public API with the `python3` on the `PATH`.

mod conventions;
mod failures;
mod loading;
mod processes;
mod url;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use brood_corpus::{Dataset, Purpose};
use brood_reward::*;
use serde_json::json;

/// A scratch folder with `data.jsonl`, whose line `n + 1` has the prompt `qn` and the answer `n`.
struct Sandbox {
    folder: tempfile::TempDir,
    dataset: Dataset,
    options: Options,
}

impl Sandbox {
    fn new() -> Self {
        Self::with_data((0..6).map(|number| json!({"prompt": format!("q{number}"), "answer": number})))
    }

    fn with_data(records: impl IntoIterator<Item = serde_json::Value>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("data.jsonl");
        fs::write(&path, records.into_iter().map(|record| format!("{record}\n")).collect::<String>()).unwrap();
        let dataset = Dataset::read(&[path], "prompt", Purpose::Training).unwrap();
        // With one process, the answers of one submission are one batch.
        Self { folder, dataset, options: Options { max_processes: NonZeroUsize::MIN, ..Options::default() } }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file, without the indentation of its first line of text.
    fn write(&self, name: &str, text: &str) -> String {
        let lines = text.trim_start_matches('\n');
        let indent = lines.len() - lines.trim_start().len();
        let lines: String = lines.lines().map(|line| format!("{}\n", line.get(indent..).unwrap_or_default())).collect();
        fs::write(self.path(name), lines).unwrap();
        self.path(name).display().to_string()
    }

    fn start(&self, specs: &[String], weights: &[f64]) -> Result<Pool> {
        Pool::start(&Reward::parse_all(specs, weights)?, self.dataset.columns(), &self.options)
    }

    /// A pool of the function `reward` in `source`.
    fn pool(&self, source: &str) -> Pool {
        self.start(&[format!("{}:reward", self.write("rewards.py", source))], &[]).unwrap()
    }

    /// The answer `an` to each prompt `qn`, with the tokens `[n, 7]`.
    fn answers(&self) -> Vec<Answer> {
        let examples = self.dataset.examples().iter().cloned().zip(0..);
        examples.map(|(example, n)| Answer { example, completion: format!("a{n}"), token_ids: vec![n, 7] }).collect()
    }

    fn score(&self, pool: &Pool) -> Result<Scores> {
        let mut job = pool.job(TrainerState { global_step: 3, max_steps: 12, epoch: 0.5 });
        job.submit(self.answers())?;
        job.collect(|| false)
    }

    #[track_caller]
    fn totals(&self, source: &str) -> Vec<Option<f64>> {
        totals(self.score(&self.pool(source)))
    }
}

#[track_caller]
fn totals(scores: Result<Scores>) -> Vec<Option<f64>> {
    scores.unwrap_or_else(|error| panic!("{error}")).answers.iter().map(|score| score.total).collect()
}

/// The totals of a reward that returns the `answer` column.
const ANSWERS: [Option<f64>; 6] = [Some(0.0), Some(1.0), Some(2.0), Some(3.0), Some(4.0), Some(5.0)];

#[track_caller]
fn failure(scores: Result<Scores>) -> std::sync::Arc<Failure> {
    match scores {
        Err(Error::Failed(failure)) => failure,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in:\n{message}");
    }
}

/// The limit only keeps a failure from hanging.
#[track_caller]
fn wait_until(mut is_so: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came about");
        std::thread::sleep(Duration::from_millis(10));
    }
}
