//! How many processes there are, and how they end.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::*;

/// Starts a child, writes both ids to `pids`, prints, and then never returns to Python.
const STUCK: &str = "
    import os, pathlib, re, subprocess
    def reward(completions):
        child = subprocess.Popen(['sleep', '600'])
        print('printed by the reward')
        pathlib.Path(__file__).with_name('pids').write_text(f'{os.getpid()},{child.pid}\\n')
        re.match('(a+)+b', 'a' * 99)";

fn await_pids(sandbox: &Sandbox) -> String {
    let read = || fs::read_to_string(sandbox.path("pids")).unwrap_or_default();
    wait_until(|| read().ends_with('\n'));
    read().trim().to_owned()
}

fn is_any_alive(pids: &str) -> bool {
    pids.split(',').any(|pid| {
        // Where nothing reaps orphans, a process that has ended still answers to a signal.
        let is_zombie = fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z "));
        !is_zombie && rustix::process::test_kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap()).is_ok()
    })
}

#[test]
fn processes_are_added_while_answers_wait_up_to_the_limit() {
    let mut sandbox = Sandbox::new();
    sandbox.options.max_processes = NonZeroUsize::new(3).unwrap();
    // No call returns until three processes are in one.
    let source = "
        import os, pathlib, time
        def reward(answer):
            pathlib.Path(__file__).with_name(f'{os.getpid()}.pid').touch()
            while len(list(pathlib.Path(__file__).parent.glob('*.pid'))) < 3:
                time.sleep(0.01)
            return answer";
    let pool = sandbox.pool(source);
    pool.identities(|| false).unwrap();
    assert_eq!(pool.runners(), 1);
    assert_eq!(totals(sandbox.score(&pool)), ANSWERS);
    assert_eq!(pool.runners(), 3);
}

#[test]
fn a_second_process_that_cannot_load_does_no_harm() {
    let mut sandbox = Sandbox::new();
    sandbox.options.max_processes = NonZeroUsize::new(2).unwrap();
    let source = "
        import pathlib, time
        first, second = (pathlib.Path(__file__).with_name(name) for name in 'ab')
        if first.exists():
            second.touch()
            raise MemoryError
        first.touch()
        def reward(answer):
            while not second.exists():
                time.sleep(0.01)
            return answer";
    let pool = sandbox.pool(source);
    assert_eq!(totals(sandbox.score(&pool)), ANSWERS);
    wait_until(|| pool.runners() == 1);
    assert_eq!(totals(sandbox.score(&pool)), ANSWERS);
}

#[test]
fn a_cancelled_job_ends_without_its_reward_and_frees_its_process() {
    let mut sandbox = Sandbox::new();
    sandbox.options.timeout = Duration::from_secs(600);
    let pool = sandbox.pool(STUCK);
    let mut job = pool.job(TrainerState::default());
    job.submit(sandbox.answers()).unwrap();
    let pids = await_pids(&sandbox);
    assert!(is_any_alive(&pids));
    assert!(matches!(job.collect(|| true), Err(Error::Cancelled)));
    wait_until(|| !is_any_alive(&pids));
}

#[test]
fn a_pool_can_be_dropped_while_it_loads() {
    let sandbox = Sandbox::new();
    let pool = sandbox.pool(&format!("{STUCK}\n    reward([])"));
    let pids = await_pids(&sandbox);
    assert!(matches!(pool.identities(|| true), Err(Error::Cancelled)));
    drop(pool);
    wait_until(|| !is_any_alive(&pids));
}

#[test]
fn a_reward_gets_to_flush_its_files() {
    let sandbox = Sandbox::new();
    let source = "
        import atexit, pathlib
        atexit.register(pathlib.Path(__file__).with_name('log').write_text, 'flushed')
        def reward(answer): return answer";
    assert_eq!(sandbox.totals(source), ANSWERS);
    assert_eq!(fs::read_to_string(sandbox.path("log")).unwrap(), "flushed");
}

/// It runs itself again as the parent, with `STUCK_REWARD` set.
#[test]
fn processes_die_quietly_with_their_parent() {
    if let Ok(file) = std::env::var("STUCK_REWARD") {
        let sandbox = Sandbox::new();
        fs::remove_dir_all(sandbox.folder.path()).unwrap();
        panic!("{:?}", sandbox.score(&sandbox.start(&[format!("{file}:reward")], &[]).unwrap()));
    }
    for signal in [Signal::KILL, Signal::INT] {
        let sandbox = Sandbox::new();
        // A shell starts its background jobs with SIGINT ignored.
        let parent = Command::new("env")
            .arg("--default-signal=INT")
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "processes::processes_die_quietly_with_their_parent"])
            .env("STUCK_REWARD", sandbox.write("rewards.py", STUCK))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let pids = await_pids(&sandbox);
        // A terminal sends Ctrl-C to the whole group too.
        kill_process_group(Pid::from_child(&parent), signal).unwrap();
        wait_until(|| !is_any_alive(&pids));
        let output = parent.wait_with_output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "printed by the reward\n");
        assert!(!String::from_utf8_lossy(&output.stdout).contains("printed"));
    }
}
