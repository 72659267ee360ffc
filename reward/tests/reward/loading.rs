//! Naming a reward, finding it, and telling it from another.

use std::os::unix::fs::PermissionsExt;

use super::*;

fn identities(sandbox: &Sandbox, specs: &[String]) -> Result<Vec<Identity>> {
    sandbox.start(specs, &[])?.identities(|| false)
}

#[test]
fn a_reward_that_is_named_wrongly_gets_advice() {
    let refusal = |specs: &[&str], weights: &[f64]| Reward::parse_all(specs, weights).unwrap_err();
    assert_says(refusal(&["rewards.py"], &[]), &["write it as rewards.py:FUNCTION"]);
    assert_says(refusal(&["trl.rewards.accuracy_reward"], &[]), &["write it as trl.rewards:accuracy_reward"]);
    assert_says(refusal(&["localhost:8000/score"], &[]), &["an http(s):// URL"]);
    assert_says(refusal(&["ftp://me:secret@localhost/a"], &[]), &["the reward ftp://localhost/a is not"]);
    assert_says(refusal(&["a.py:f", "a.py:g"], &[1.0]), &["not 1 for 2"]);
    assert_says(refusal(&["a.py:f"], &[f64::NAN]), &["finite"]);
    assert_says(refusal(&["a.py:f"], &[0.0]), &["all 0"]);
    assert_says(refusal(&[], &[]), &["no reward"]);
}

#[test]
fn names_are_unique_and_hold_no_secret() {
    let specs = ["a.py:score", "b/c:d.py::score", "e.f:Judge.score", "https://me:secret@localhost:1/a?key=secret"];
    let names: Vec<_> = Reward::parse_all(&specs, &[]).unwrap().into_iter().map(|reward| reward.name).collect();
    assert_eq!(names, ["score", "score_2", "Judge.score", "https://localhost:1/a"]);
}

#[test]
fn an_identity_is_the_name_and_the_files_hash_wherever_it_lies() {
    let sandbox = Sandbox::new();
    let source = "def reward(answer): return answer\n";
    let url = "http://me:secret@localhost:1/a?b".to_owned();
    let found = identities(&sandbox, &[format!("{}:reward", sandbox.write("one.py", source)), url]).unwrap();
    let expected = [("reward", source), ("http://localhost:1/a", "http://localhost:1/a?b")];
    let expected =
        expected.map(|(name, text)| json!({"name": name, "hash": blake3::hash(text.as_bytes()).to_string()}));
    assert_eq!(json!(found), json!(expected));
}

/// A script that runs Python with the sandbox on its path, as an environment with an installed package would.
fn install(sandbox: &mut Sandbox) {
    let script = format!("#!/bin/sh\nPYTHONPATH='{}' exec python3 -B \"$@\"", sandbox.folder.path().display());
    sandbox.options.python = sandbox.write("python", &script).into();
    fs::set_permissions(&sandbox.options.python, fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn a_modules_function_is_known_by_the_file_that_defines_it() {
    let mut sandbox = Sandbox::new();
    install(&mut sandbox);
    let source =
        "import os\ndef reward(answer, trainer_state): return answer if trainer_state.global_step else os._exit(1)\n";
    sandbox.write("inner.py", source);
    sandbox.write("outer.py", "from inner import reward");
    let pool = sandbox.start(&["outer:reward".into()], &[]).unwrap();
    assert_eq!(pool.identities(|| false).unwrap()[0].hash, blake3::hash(source.as_bytes()).into());
    assert_eq!(totals(sandbox.score(&pool)), ANSWERS);

    sandbox.write("inner.py", "def reward(answer): return answer");
    let mut job = pool.job(TrainerState::default());
    job.submit(sandbox.answers()).unwrap();
    assert_says(job.collect(|| false).unwrap_err(), &["its module has changed since the start"]);
}

#[test]
fn a_file_that_is_edited_during_a_run_does_not_change_the_reward() {
    let mut sandbox = Sandbox::new();
    sandbox.options.on_error = OnError::Skip;
    let pool = sandbox.pool("import os\ndef reward(answer): return os._exit(1) if 0 in answer else answer");
    sandbox.write("rewards.py", "def reward(answer): return [-1 for _ in answer]");
    assert_eq!(totals(sandbox.score(&pool))[1..], ANSWERS[1..]);
}

#[test]
fn a_file_may_import_its_siblings_and_have_the_name_of_a_module() {
    let sandbox = Sandbox::new();
    sandbox.write("helper.py", "def same(value): return value");
    let source = "
        from __future__ import annotations
        import dataclasses, fractions, math, pickle
        from helper import same
        @dataclasses.dataclass
        class Box:
            value: float
        def reward(answer):
            return [pickle.loads(pickle.dumps(Box(math.floor(fractions.Fraction(same(n)))))).value for n in answer]
        if __name__ == '__main__':
            raise SystemExit('run as a script')";
    for name in ["my rewards-2.py", "math.py", "fractions.py"] {
        let pool = sandbox.start(&[format!("{}:reward", sandbox.write(name, source))], &[]).unwrap();
        assert_eq!(totals(sandbox.score(&pool)), ANSWERS, "{name}");
    }
}

#[test]
fn a_function_that_cannot_be_loaded_is_explained() {
    let cases: [(&str, &[&str]); 9] = [
        ("def correct(): pass", &["has no 'reward'; its functions are ['correct']"]),
        ("reward = 7", &["it is 7, not a function"]),
        ("class reward: pass", &["it is a class"]),
        ("def reward(:", &["rewards.py\", line 1", "SyntaxError"]),
        ("import absent_package", &["No module named 'absent_package'", "pass --python"]),
        ("import os\nos._exit(9)", &["ended (exit status: 9)"]),
        ("def reward(completions, solution, **_): pass", &[r#"needs a column "solution""#, r#"(found "answer")"#]),
        ("def reward(prompt, completion): pass", &["f(prompts, completions, **columns)"]),
        ("def reward(solution_str, ground_truth): pass", &[r#"needs a column "reward_model""#]),
    ];
    let sandbox = Sandbox::new();
    for (source, parts) in cases {
        let pool = sandbox.pool(source);
        let error = sandbox.score(&pool).unwrap_err();
        assert!(error.is_usage());
        assert_says(error, parts);
        assert_says(pool.identities(|| false).unwrap_err(), parts);
    }
    assert_says(identities(&sandbox, &["absent.py:f".into()]).unwrap_err(), &["absent.py: No such file"]);
}

#[test]
fn a_python_that_is_missing_or_hangs_is_named() {
    let mut sandbox = Sandbox::new();
    sandbox.options.load_timeout = Duration::from_millis(300);
    assert_says(sandbox.score(&sandbox.pool("import time\ntime.sleep(600)")).unwrap_err(), &["did not end in 0.3 s"]);
    sandbox.options.python = "absent-python".into();
    assert_says(sandbox.score(&sandbox.pool("")).unwrap_err(), &["cannot start absent-python", "--python"]);
}
