//! Rewards that go wrong on an answer.

use super::*;

/// A reward that runs `statement` for the answer 4, on its line 5.
fn failing(statement: &str) -> String {
    format!(
        "import os, re, signal, sys
def reward(answer, **kwargs):
    values = list(answer)
    if 4 in answer:
        at = answer.index(4); {statement}
    return values"
    )
}

#[track_caller]
fn assert_only_answer_4_fails(sandbox: &mut Sandbox, statement: &str, parts: &[&str]) {
    sandbox.options.on_error = OnError::Stop;
    let stopped = failure(sandbox.score(&sandbox.pool(&failing(statement))));
    assert_says(&stopped, &["the reward reward ", "data.jsonl:5\n  prompt: \"q4\"\n  answer: \"a4\""]);
    assert_says(&stopped, parts);
    assert!(!stopped.to_string().contains("<brood>"), "{stopped}");

    sandbox.options.on_error = OnError::Skip;
    let scores = sandbox.score(&sandbox.pool(&failing(statement)));
    assert_eq!(totals(scores.clone()), [Some(0.0), Some(1.0), Some(2.0), Some(3.0), None, Some(5.0)], "{statement}");
    let skipped: Vec<_> = scores.as_ref().unwrap().skipped().map(|failure| failure.fault.to_string()).collect();
    assert_eq!(skipped, [stopped.fault.to_string()]);
}

#[test]
fn an_exception_comes_with_its_traceback() {
    let sandbox = &mut Sandbox::new();
    assert_only_answer_4_fails(sandbox, "1 / 0", &["rewards.py\", line 5, in reward", "1 / 0", "ZeroDivisionError"]);
    assert_only_answer_4_fails(sandbox, "sys.exit('\\ud83d')", &["SystemExit"]);
    assert_only_answer_4_fails(sandbox, "kwargs['level']", &["If 'level' is meant to be a column", "['answer']"]);
}

#[test]
fn a_bad_value_is_shown() {
    let sandbox = &mut Sandbox::new();
    assert_only_answer_4_fails(sandbox, "values[at] = float('nan')", &["returned nan"]);
    assert_only_answer_4_fails(sandbox, "values[at] = -10**400", &["must be finite"]);
    assert_only_answer_4_fails(sandbox, "values[at] = '1.0'", &["returned the string '1.0'"]);
    assert_only_answer_4_fails(sandbox, "values[at] = [1]", &["returned [1]"]);
    assert_only_answer_4_fails(sandbox, "values.pop()", &["returned a list of length 0, not 1"]);
    assert_only_answer_4_fails(sandbox, "values = 1.0", &["returned 1.0 (it must return a list"]);
}

#[test]
fn a_death_is_told_with_its_status() {
    let sandbox = &mut Sandbox::new();
    assert_only_answer_4_fails(sandbox, "os._exit(3)", &["ended its process (exit status: 3)"]);
    assert_only_answer_4_fails(sandbox, "os.kill(os.getpid(), signal.SIGKILL)", &["SIGKILL"]);
    let crash = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()";
    assert_only_answer_4_fails(sandbox, crash, &["SIGABRT", "rewards.py\", line 5 in reward"]);
}

#[test]
fn a_hang_is_ended_and_its_line_is_shown() {
    let mut sandbox = Sandbox::new();
    sandbox.options.timeout = Duration::from_secs(1);
    let parts = ["did not return in 1 s", "rewards.py\", line 5 in reward"];
    assert_only_answer_4_fails(&mut sandbox, "re.match('(a+)+b', 'a' * 99)", &parts);
}

#[test]
fn a_hang_in_an_async_function_shows_what_it_awaits() {
    let mut sandbox = Sandbox::with_data([json!({"prompt": "q"})]);
    sandbox.options.timeout = Duration::from_secs(2);
    let pool = sandbox.pool("import asyncio\nasync def reward(completions): await asyncio.sleep(600)");
    assert_says(failure(sandbox.score(&pool)), &["did not return", "await asyncio.sleep(600)"]);
}

#[test]
fn a_batch_that_is_too_slow_is_not_the_rewards_fault() {
    let mut sandbox = Sandbox::new();
    sandbox.options.timeout = Duration::from_secs(1);
    assert_eq!(
        sandbox.totals("import time\ndef reward(answer): time.sleep(600 * (len(answer) > 1)); return answer"),
        ANSWERS
    );
}

#[test]
fn a_failure_on_batches_alone_still_stops_the_job() {
    let sandbox = Sandbox::new();
    let failure = failure(sandbox.score(&sandbox.pool("def reward(completions): return [1.0]")));
    assert_eq!((&failure.fault, failure.batch_len), (&Fault::WrongLength { expected: 6, returned: 1 }, 6));
    assert_says(failure, &["6 answers together, but on none alone"]);
}

#[test]
fn a_sum_that_would_overflow_is_a_failure() {
    let sandbox = Sandbox::new();
    let file = sandbox.write("rewards.py", "def reward(answer): return [1e308 * (n == 2) for n in answer]");
    let pool = sandbox.start(&[format!("{file}:reward")], &[10.0]).unwrap();
    assert_says(failure(sandbox.score(&pool)), &["overflows the weighted sum", "data.jsonl:3"]);
}

#[test]
fn a_failed_job_refuses_more_answers_and_the_pool_goes_on() {
    let sandbox = Sandbox::new();
    let pool =
        sandbox.pool("def reward(answer, trainer_state): return [n * 3 / trainer_state.global_step for n in answer]");
    let mut job = pool.job(TrainerState::default());
    job.submit(sandbox.answers()).unwrap();
    wait_until(|| job.is_finished());
    assert!(matches!(job.submit(sandbox.answers()), Err(Error::Failed(_))));
    assert_eq!(totals(sandbox.score(&pool)), ANSWERS);
}
