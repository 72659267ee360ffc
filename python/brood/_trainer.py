"""`ESTrainer`, which runs `brood tune`, `brood eval` and `brood export`."""

from __future__ import annotations

import filecmp
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ._config import ESConfig, device_flags, scoring_flags, tuning_flags, warn_ignored, with_python_names
from ._data import Dataset, Rows, StrPath
from ._program import Json, Program, as_flags
from ._progress import Progress
from ._rewards import Reward, RewardServer, check_reward

# TRL's names for the keys of `metrics.jsonl`.
TRL_METRICS = {"train_reward": "reward", "valid_reward": "eval_reward"}


class Saveable(Protocol):
    """A model or a tokenizer of `transformers`."""

    @property
    def save_pretrained(self) -> Any: ...


@dataclass(frozen=True)
class TrainerState:
    """How far the run in the run folder is."""

    global_step: int
    # A line of `metrics.jsonl` for each step, with `reward` and `eval_reward` as TRL has them.
    log_history: list[dict[str, Any]]


class ESTrainer:
    """Tunes a model on rewards with evolution strategies. It takes the arguments of TRL's `GRPOTrainer`.

    Args:
        model: A hub id, a folder, or a model of `transformers`, which is copied and stays unchanged.
        reward_funcs: Functions as TRL or verl takes them, which run on the calling thread. `"FILE.py:FUNCTION"`,
            `"MODULE:FUNCTION"` and URLs work too; if all are of those kinds, they run in parallel processes.
        args: The settings.
        train_dataset: A `datasets.Dataset`, a list of dicts, or a path. Each row has a `prompt`, as text or as
            messages, and rewards get its other columns.
        eval_dataset: The prompts to score on. By default some of `train_dataset` are held out.
        processing_class: A tokenizer to use in place of the model's own.
    """

    def __init__(
        self,
        model: StrPath | Saveable,
        reward_funcs: Reward | Sequence[Reward],
        args: ESConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: Saveable | None = None,
        **ignored: Any,
    ) -> None:
        self.args = ESConfig() if args is None else args
        if not isinstance(self.args, ESConfig):
            raise TypeError(f"args is a {type(args).__name__}, but must be an ESConfig")
        self._rewards = [reward_funcs] if isinstance(reward_funcs, str) or callable(reward_funcs) else [*reward_funcs]
        if not self._rewards:
            raise ValueError("reward_funcs is empty")
        for reward in self._rewards:
            check_reward(reward)
        self._model = model
        self._tokenizer = processing_class
        self._train_rows = None if train_dataset is None else Rows("train_dataset", train_dataset)
        self._eval_rows = None if eval_dataset is None else Rows("eval_dataset", eval_dataset)
        self._has_trained = False
        known = ["model", "reward_funcs", "args", "train_dataset", "eval_dataset", "processing_class"]
        warn_ignored("ESTrainer", [name for name, value in ignored.items() if value is not None], known)
        if not isinstance(model, (str, os.PathLike)):
            if not hasattr(model, "save_pretrained"):
                raise TypeError(f"model is a {type(model).__name__}; give a hub id, a folder or a transformers model")
            warnings.warn(
                "ESTrainer tunes a copy of this model; load the result from save_model's folder", stacklevel=2
            )

    @property
    def state(self) -> TrainerState:
        """`global_step` and `log_history`, as the run folder has them now."""
        path = Path(self.args.output_dir, "metrics.jsonl")
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        history = [json.loads(line) for line in lines if line.endswith(b"\n")]
        for row in history:
            row.update({trl: row[own] for own, trl in TRL_METRICS.items() if row.get(own) is not None})
        return TrainerState(history[-1]["step"] if history else 0, history)

    def train(self, resume_from_checkpoint: StrPath | bool | None = None) -> dict[str, Any]:
        """Tunes to the end, and returns the keys of `summary.json`.

        A run in `output_dir` is always resumed. Ctrl-C and a reward's exception save the run, and are then raised here.
        """
        checkpoint = resume_from_checkpoint
        if (
            isinstance(checkpoint, (str, os.PathLike))
            and Path(checkpoint).resolve() != Path(self.args.output_dir).resolve()
        ):
            raise ValueError("a run resumes only from its output_dir; to go on from another, give that as the model")
        if self._train_rows is None:
            raise ValueError("train() needs a train_dataset")
        data = {"data": self._train_rows, "valid": self._eval_rows}
        flags = {**tuning_flags(self.args), **self._base_flags(), **data}
        self._has_trained = True
        return self._run("tune", flags)

    def evaluate(self, eval_dataset: Dataset | None = None, *, metric_key_prefix: str = "eval") -> dict[str, float]:
        """The mean reward of greedy answers, as `eval_reward`: of the base before `train()`, and then of the run."""
        rows = self._eval_rows if eval_dataset is None else Rows("eval_dataset", eval_dataset)
        if rows is None:
            raise ValueError("evaluate() needs an eval_dataset")
        model = {"model": self.args.output_dir} if self._has_trained and self._has_run() else self._base_flags()
        result = self._run("eval", {**scoring_flags(self.args), **model, "data": rows})
        metrics = {
            "reward": result["reward"],
            **{f"rewards/{name}/mean": mean for name, mean in result["rewards"].items()},
            "completions/mean_length": result["completion_tokens"],
            "completions/clipped_ratio": result["truncated"],
            **result["metrics"],
        }
        return {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}

    def save_model(self, output_dir: StrPath | None = None) -> None:
        """Writes the run's latest model, with its tokenizer, for `from_pretrained`; by default into the run folder."""
        run = Path(self.args.output_dir)
        if not self._has_run():
            raise ValueError(f"{run} holds no run; call train() first")
        flags = {**device_flags(self.args), "model": run}
        if output_dir is not None and Path(output_dir).resolve() != run.resolve():
            self._run("export", {**flags, "out": output_dir})
            return
        with tempfile.TemporaryDirectory(dir=run) as exported:
            self._run("export", {**flags, "out": exported})
            for file in Path(exported).iterdir():
                file.replace(run / file.name)

    def _has_run(self) -> bool:
        return Path(self.args.output_dir, "run.json").exists()

    def _base_flags(self) -> dict[str, object]:
        model = self._model
        tokenizer = None if self._tokenizer is None else self._keep("processing_class", self._tokenizer)
        if isinstance(model, (str, os.PathLike)):
            return {"model": os.fspath(model), "tokenizer": tokenizer}
        return {
            "model": self._keep("model", model),
            "tokenizer": tokenizer or getattr(model, "name_or_path", "") or None,
        }

    def _keep(self, name: str, saveable: Saveable) -> Path:
        """Saves an object into the run folder, which needs it for as long as the run is to be resumed or exported."""
        kept = Path(self.args.output_dir, "inputs", name).absolute()
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
            saved = Path(scratch, name)
            saveable.save_pretrained(str(saved))
            if not (kept.exists() and self._has_run()):
                shutil.rmtree(kept, ignore_errors=True)
                saved.replace(kept)
            elif not is_same_model(saved, kept):
                raise ValueError(f"{self.args.output_dir} holds a run of another {name}; choose a new output_dir")
        return kept

    def _run(self, command: str, flags: Mapping[str, object]) -> Json:
        """Runs a command to its end, and meanwhile its rewards. A flag's value may be `Rows`."""
        with ExitStack() as resources:
            program = resources.enter_context(closing(Program(with_python_names)))
            progress = resources.enter_context(closing(Progress(self.args.disable_tqdm)))
            rewards = [] if command == "export" else self._rewards
            server = RewardServer(rewards, program.folder, self.args.on_reward_error == "skip")
            resources.enter_context(closing(server))
            flags = {
                name: value.path_in(program.folder) if isinstance(value, Rows) else value
                for name, value in flags.items()
            }
            words = ["--overwrite"] if command == "export" else as_flags(server.flags())
            try:
                program.start([command, "--json", *words, *as_flags(flags)])
                while program.is_running():
                    server.serve()
                    progress.show(program.read_log())
            finally:
                # The server outlasts it, or it would take the closed socket for a failure of the reward.
                program.stop()
                progress.show(program.read_log())
            return program.result()


def is_same_model(new: Path, old: Path) -> bool:
    """Compares what decides the answers. The other files may differ with the version of `transformers`."""
    names = [
        file.name
        for file in new.iterdir()
        if file.suffix in (".safetensors", ".jinja") or file.name == "tokenizer.json"
    ]
    return filecmp.cmpfiles(new, old, names, shallow=False)[0] == names
