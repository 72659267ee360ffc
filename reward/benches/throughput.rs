//! What the pool costs for each answer: `cargo bench -p brood-reward`.
//!
//! The reward does nothing, so all of the time is overhead. The answers are those of a small task on a GPU: a chat of
//! one message, one more column, and 24 tokens. A step of 4,096 is submitted 64 at a time and then collected.

use std::error::Error;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use brood_corpus::{Dataset, Purpose};
use brood_reward::{Answer, Options, Pool, Reward, TrainerState};

const ANSWERS_PER_STEP: usize = 4096;
const ANSWERS_PER_PASS: usize = 64;
const STEPS: usize = 25;
const RECORD: &str = r#"{"prompt": [{"role": "user", "content": "Sort from smallest to largest: 41, 17, 88, 23"}],
                         "answer": "17 23 41 88", "reward_model": {"ground_truth": "17 23 41 88"}}"#;
const REWARDS: &str = "def trl(completions, **kwargs): return [1.0] * len(completions)\n\
                       def verl(solution_str, ground_truth, **kwargs): return 1.0\n";

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let data = folder.path().join("data.json");
    let file = folder.path().join("rewards.py");
    std::fs::write(&data, RECORD)?;
    std::fs::write(&file, REWARDS)?;
    let dataset = Dataset::read(&[data], "prompt", Purpose::Training)?;
    let answer = Answer {
        example: dataset.examples()[0].clone(),
        completion: "The numbers from smallest to largest are: 17, 23, 41, 88.".into(),
        token_ids: (30_000..30_024).collect(),
    };
    for function in ["trl", "verl"] {
        let rewards = Reward::parse_all(&[format!("{}:{function}", file.display())], &[])?;
        let options = Options { max_processes: NonZeroUsize::MIN, ..Options::default() };
        let pool = Pool::start(&rewards, dataset.columns(), &options)?;
        pool.identities(|| false)?;
        let mut steps = (0..STEPS).map(|_| step(&pool, &answer)).collect::<Result<Vec<_>, _>>()?;
        steps.sort();
        let (whole, submitting) = steps[STEPS / 2];
        let micros = |time: Duration| time.as_secs_f64() * 1e6 / ANSWERS_PER_STEP as f64;
        println!(
            "{function}, one process, median step: {:.0} answers/s; {:.1} µs each, {:.2} µs of it in the caller's thread",
            ANSWERS_PER_STEP as f64 / whole.as_secs_f64(),
            micros(whole),
            micros(submitting),
        );
    }
    Ok(())
}

/// The time of the whole step, and that of its submissions.
fn step(pool: &Pool, answer: &Answer) -> brood_reward::Result<(Duration, Duration)> {
    let passes = vec![vec![answer.clone(); ANSWERS_PER_PASS]; ANSWERS_PER_STEP / ANSWERS_PER_PASS];
    let start = Instant::now();
    let mut job = pool.job(TrainerState::default());
    for pass in passes {
        job.submit(pass)?;
    }
    let submitting = start.elapsed();
    job.collect(|| false)?;
    Ok((start.elapsed(), submitting))
}
