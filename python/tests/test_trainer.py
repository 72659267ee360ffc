import asyncio
import datetime
import functools
import inspect
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from brood import ESConfig, ESTrainer, Model

STEPS = 4
ROWS = [{"prompt": [{"role": "user", "content": f"Count to {number}"}], "limit": 80} for number in range(24)]


def low(completions, limit, **kwargs):
    return [sum(ord(c) < most for c in chat[0]["content"]) for chat, most in zip(completions, limit)]


def trainer(base, rewards=low, rows=ROWS, out="run", **settings):
    args = ESConfig(out, **{"max_steps": STEPS, "population": 16, "max_completion_length": 6, **settings})
    return ESTrainer(base, rewards, args, rows[:16], rows[16:])


@pytest.fixture
def calm_hash(base):
    """Of `brood tune` itself, with the reward in processes of its own."""
    for name, rows in {"train": ROWS[:16], "valid": ROWS[16:]}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = f"--data train.jsonl --valid valid.jsonl --steps {STEPS} --population 16 --max-tokens 6 --out calm --json"
    Path("low.py").write_text(inspect.getsource(low))
    command = [os.environ["BROOD_BIN"], "tune", "--model", base, "--reward", "low.py:low", *flags.split()]
    summary = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert summary["valid_reward"] != summary["base_valid_reward"]
    return summary["weights_hash"]


def test_a_closure_gives_the_run_of_the_command(base, calm_hash, capsys):
    threads = set()

    def counted(completions, limit, log_metric):
        threads.add(threading.current_thread())
        log_metric("seven", 7)
        return low(completions, limit)

    tuned = trainer(base, counted)
    before = tuned.evaluate()
    summary = tuned.train()
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert (summary["weights_hash"], threads) == (calm_hash, {threading.main_thread()})
    assert f"{STEPS}/{STEPS}" in capsys.readouterr().err
    assert (before["eval_reward"], before["eval_seven"]) == (summary["base_valid_reward"], 7)
    assert tuned.evaluate()["eval_rewards/counted/mean"] == summary["valid_reward"]
    history = tuned.state.log_history
    assert [row["step"] for row in history] == [1, 2, 3, 4] and tuned.state.global_step == STEPS
    assert history[-1]["eval_reward"] == summary["valid_reward"]
    assert history[0]["reward"] == pytest.approx(history[0]["rewards/counted"])

    for folder in ["tuned", None, "run"]:
        tuned.save_model(folder)
        assert (
            Path(folder or "run", "model.safetensors").read_bytes() == Path("calm/model/model.safetensors").read_bytes()
        )
    assert tuned.train() == summary
    with Model("run") as run, Model("tuned") as saved:
        assert run.generate("a", seed=1, max_tokens=9) == saved.generate("a", seed=1, max_tokens=9)


def test_every_kind_of_reward_works_within_a_running_event_loop(base, calm_hash):
    async def as_in_verl(solution_str, ground_truth):
        await asyncio.sleep(0)
        return {"score": ground_truth}

    async def notebook_cell():
        rewards = [functools.partial(low), "low.py:low", lambda completions: [None] * len(completions), as_in_verl]
        rows = [{**row, "ground_truth": 3} for row in ROWS]
        return trainer(base, rewards, rows, reward_weights=[1, -1, 1, 2]).evaluate()

    metrics = asyncio.run(notebook_cell())
    assert metrics["eval_reward"] == 6 and metrics["eval_rewards/low/mean"] == metrics["eval_rewards/low_2/mean"] > 0
    assert trainer(base, "low.py:low").train()["weights_hash"] == calm_hash


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_or_ctrl_c_saves_and_the_same_script_resumes(base, calm_hash, fault, caplog):
    faults = [fault]

    def fails_once(completions, limit, trainer_state):
        if trainer_state.global_step == 2 and faults:
            if faults.pop() is KeyboardInterrupt:
                signal.raise_signal(signal.SIGINT)
            raise ZeroDivisionError
        return low(completions, limit)

    stopped = trainer(base, fails_once)
    with pytest.raises(fault):
        stopped.train()
    assert 1 <= stopped.state.global_step <= 2
    stopped.save_model()
    assert trainer(base, fails_once).train(resume_from_checkpoint=True)["weights_hash"] == calm_hash
    assert "reward has changed" not in caplog.text


def test_errors_may_be_skipped(base):
    def picky(prompts, completions):
        return [1 / ("20" not in chat[0]["content"]) for chat in prompts]

    assert trainer(base, picky, on_reward_error="skip").evaluate()["eval_reward"] == 1


def test_the_program_saves_and_ends_when_python_is_killed(base):
    script = f"""
import os, brood
def die(completions, trainer_state):
    if trainer_state.global_step == 2:
        os.kill(os.getpid(), 9)
    return [len(text) for text in completions]
args = brood.ESConfig("run", population=4, max_completion_length=2)
brood.ESTrainer({str(base)!r}, die, args, [{{"prompt": "a"}}, {{"prompt": "b"}}]).train()
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment, check=False).returncode == -9

    def is_left(process):
        try:
            return Path(os.readlink(process / "cwd")) == Path.cwd() and process.name != str(os.getpid())
        except OSError:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_left, Path("/proc").glob("[0-9]*"))):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert 1 <= trainer(base).state.global_step <= 2


def test_a_model_object_is_kept_with_its_run(base):
    class Loaded:
        name_or_path = str(base)

        def __init__(self, last_byte):
            self.last_byte = last_byte

        def save_pretrained(self, folder):
            os.makedirs(folder)
            Path(folder, "config.json").write_bytes((base / "config.json").read_bytes())
            Path(folder, "model.safetensors").write_bytes(
                (base / "model.safetensors").read_bytes()[:-1] + self.last_byte
            )

    with pytest.warns(UserWarning, match="a copy"):
        first, same, other = (trainer(Loaded(byte), max_steps=1) for byte in [b"\0", b"\0", b"\1"])
    assert first.train() == same.train()
    with pytest.raises(ValueError, match="a run of another model"):
        other.train()


def test_settings_of_grpo_are_named_and_slips_refused(base):
    with pytest.warns(UserWarning) as caught:
        args = ESConfig(output_dir="run", learning_rate=1e-6, bf16=True, max_steps=-1)
    with pytest.warns(UserWarning) as more:
        ESTrainer(model=base, reward_funcs=low, args=args, peft_config={}, callbacks=None)
    assert [str(warning.message).split("`")[1] for warning in [*caught, *more]] == [
        "learning_rate",
        "bf16",
        "peft_config",
    ]
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match="max_steps"):
        ESConfig(max_step=3)


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"population": 3}, ValueError, "population"),
        ({"max_completion_length": -1}, ValueError, "max_completion_length"),
        ({"rewards": lambda completions, answer: []}, ValueError, "answer"),
        ({"rewards": lambda completions: "high"}, (ValueError, RuntimeError), "lambda"),
        ({"rewards": "owner/reward-model"}, TypeError, "not a function"),
        ({"rows": [*ROWS, {"question": "?"}]}, ValueError, r"^eval_dataset.jsonl\D+9"),
        ({"rows": [*ROWS, "text"]}, TypeError, r"eval_dataset\[8\]"),
        ({"rows": [{"prompt": "a", "image": object()}, *ROWS]}, TypeError, r"train_dataset\[0\]"),
    ],
)
def test_bad_input_is_named(base, changes, error, words):
    with pytest.raises(error, match=words):
        trainer(base, **changes).train()


def test_columns_reach_rewards_as_json_has_them(base, caplog):
    seen = []

    def look(completions, column):
        seen.extend(column)
        return [0] * len(completions)

    column = [2**70, float("inf"), "é\n😀", {"b", "a"}, datetime.date(2000, 1, 2), None]
    trainer(base, look).evaluate([{"prompt": "a", "column": column}])
    assert seen == [[2**70, None, "é\n😀", ["a", "b"], "2000-01-02", None]]
    assert "type date" in caplog.text
