//! Functions for TRL and for verl.

use super::*;

#[test]
fn a_function_gets_the_arguments_of_trl_on_the_main_thread() {
    let source = "
        import signal, sys
        def reward(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            assert sys.stdin.read() == ''
            assert list(columns) == ['answer']
            assert (prompts[1], completions[1], completion_ids[1]) == ('q1', 'a1', [1, 7])
            assert (trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch) == (3, 12, 0.5)
            log_metric('share', 0.25)
            log_extra('upper', [completion.upper() for completion in completions])
            return columns['answer']";
    let sandbox = Sandbox::new();
    let scores = sandbox.score(&sandbox.pool(source));
    assert_eq!(totals(scores.clone()), ANSWERS);
    let scores = scores.unwrap();
    assert_eq!(scores.metrics, [("share".into(), 0.25)].into());
    assert_eq!(scores.answers[2].extras, [("upper".into(), json!("A2"))]);
}

#[test]
fn a_chat_gets_a_message_back_and_columns_come_whole() {
    let chat = json!([{"role": "user", "content": "é", "name": "x"}]);
    let sandbox =
        Sandbox::with_data([json!({"prompt": chat, "id": u64::MAX, "completion": "b"}), json!({"prompt": "p"})]);
    let source = "
        def reward(prompts, completions, id, **others):
            assert prompts == [[{'role': 'user', 'content': 'é', 'name': 'x'}], 'p']
            assert completions == [[{'role': 'assistant', 'content': 'a0'}], 'a1']
            assert id == [2**64 - 1, None] and 'completion' not in others
            return [1, 2]";
    assert_eq!(sandbox.totals(source), [Some(1.0), Some(2.0)]);
}

#[test]
fn none_is_left_out_of_the_weighted_sum() {
    let sandbox = Sandbox::new();
    let source = "
        def even(answer):
            return [None if n % 2 else -1e200 * n for n in answer]
        def small(answer, **_):
            return [1e-200 if n < 2 else None for n in answer]";
    let file = sandbox.write("rewards.py", source);
    let scores =
        sandbox.score(&sandbox.start(&[format!("{file}:even"), format!("{file}:small")], &[0.5, -2.0]).unwrap());
    assert_eq!(totals(scores.clone()), [Some(-2e-200), Some(-2e-200), Some(-1e200), None, Some(-2e200), None]);
    let scores = scores.unwrap();
    assert_eq!(scores.answers[1].values, [None, Some(1e-200)]);
    assert_eq!(scores.skipped().count(), 0);
}

#[test]
fn any_callable_may_return_any_sequence_of_numbers() {
    let sources = [
        "reward = lambda answer: (n for n in answer)",
        "import array\nreward = lambda answer: array.array('f', answer)",
        "import decimal\nreward = lambda answer: (False, True, *map(decimal.Decimal, answer[2:]))",
        "import functools\nreward = functools.partial(lambda answer, scale: [n * scale for n in answer], scale=1)",
        "class Reward:\n    async def __call__(self, answer): return answer\nreward = Reward()",
        "def reward(*args, **kwargs): return kwargs['answer']",
        "import asyncio\nasync def get(value): return value\ndef reward(answer): return asyncio.run(get(answer))",
    ];
    let sandbox = Sandbox::new();
    for source in sources {
        assert_eq!(sandbox.totals(source), ANSWERS, "{source}");
    }
}

#[test]
fn an_async_function_keeps_its_event_loop() {
    let source = "
        import asyncio
        loops = set()
        async def reward(answer, **_):
            loops.add(asyncio.get_running_loop())
            assert len(loops) == 1
            return await asyncio.gather(*(asyncio.sleep(0, n) for n in answer))";
    let sandbox = Sandbox::new();
    let pool = sandbox.pool(source);
    for _ in 0..2 {
        assert_eq!(totals(sandbox.score(&pool)), ANSWERS);
    }
}

fn verl_sandbox() -> Sandbox {
    Sandbox::with_data((0..6).map(|n| {
        json!({
            "prompt": [{"role": "user", "content": "q"}],
            "data_source": "sums",
            "reward_model": {"ground_truth": n.to_string()},
            "extra_info": {"index": n},
        })
    }))
}

#[test]
fn a_function_gets_the_arguments_of_verl() {
    let source = "
        def reward(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
            assert (data_source, solution_str, kwargs) == ('sums', 'a' + ground_truth, {})
            assert extra_info == {'index': int(ground_truth), 'num_turns': None, 'rollout_reward_scores': {}}
            return {'score': extra_info['index'], 'pred': solution_str}";
    let sandbox = verl_sandbox();
    let scores = sandbox.score(&sandbox.pool(source));
    assert_eq!(totals(scores.clone()), ANSWERS);
    assert_eq!(scores.unwrap().answers[4].extras, [("pred".into(), json!("a4"))]);
    let others = [
        "def reward(solution_str, ground_truth, method='strict'): return int(ground_truth)",
        "async def reward(data_source, solution_str, ground_truth, extra_info): return int(ground_truth)",
        "def reward(data_sources, solution_strs, ground_truths, extra_infos): return [int(n) for n in ground_truths]",
    ];
    for source in others {
        assert_eq!(sandbox.totals(source), ANSWERS, "{source}");
    }
}

#[test]
fn a_function_for_verl_fails_on_its_answer_alone() {
    let mut sandbox = verl_sandbox();
    sandbox.options.on_error = OnError::Skip;
    for prefix in ["", "async "] {
        let totals = sandbox
            .totals(&format!("{prefix}def reward(solution_str, ground_truth): return 6 / (int(ground_truth) - 3)"));
        assert_eq!(totals, [Some(-2.0), Some(-3.0), Some(-6.0), None, Some(6.0), Some(3.0)]);
    }
}

#[test]
fn jobs_at_once_get_their_own_scores_in_order() {
    let mut sandbox = Sandbox::new();
    sandbox.options.max_processes = NonZeroUsize::new(3).unwrap();
    let pool = sandbox.pool("def reward(completion_ids, trainer_state): return [ids[0] + trainer_state.global_step for ids in completion_ids]");
    let answer = sandbox.answers().remove(0);
    let mut jobs =
        [0, 1_000_000].map(|global_step| (global_step, pool.job(TrainerState { global_step, ..Default::default() })));
    for first in (0..3000).step_by(100) {
        for (_, job) in &mut jobs {
            job.submit((first..first + 100).map(|id| Answer { token_ids: vec![id], ..answer.clone() })).unwrap();
        }
    }
    for (step, job) in jobs {
        assert!(totals(job.collect(|| false)).into_iter().eq((step..step + 3000).map(|total| Some(total as f64))));
    }
    assert!(pool.job(TrainerState::default()).collect(|| false).unwrap().answers.is_empty());
}

#[test]
fn a_long_answer_arrives_whole() {
    let sandbox = Sandbox::new();
    let pool = sandbox.pool("def reward(completions): return [len(text) for text in completions]");
    let mut job = pool.job(TrainerState::default());
    job.submit([Answer { completion: "é\n\"\0".repeat(500_000), ..sandbox.answers().remove(0) }]).unwrap();
    assert_eq!(totals(job.collect(|| false)), [Some(2e6)]);
}
