"""The settings of a tuning run."""

from __future__ import annotations

import difflib
import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ._data import StrPath

# What takes the place of those of GRPO's settings that a user would most miss.
ADVICE = {
    "learning_rate": "ES has its own `rate`, whose default suits the run",
    "weight_decay": "ES has its own `decay_to_base`",
    "beta": "`decay_to_base` keeps the model near its base",
    "num_generations": "set `population`",
    "per_device_train_batch_size": "set `population`",
    "num_train_epochs": "set `max_steps` or `minutes`",
    "model_init_kwargs": "set `dtype`",
    "peft_config": "ES tunes the layers themselves, in the memory that inference needs",
}
# The names here of the flags that the program's messages speak of, where they differ by more than dashes.
NAMES_OF_FLAGS = {
    "--out": "output_dir",
    "--steps": "max_steps",
    "--max-tokens": "max_completion_length",
    "--weight-decay": "decay_to_base",
    "--eval-every": "eval_steps",
    "--data": "train_dataset",
    "--valid": "eval_dataset",
    "--reward": "reward_funcs",
    "--tokenizer": "processing_class",
}


def warn_ignored(owner: str, names: Iterable[str], known: Iterable[str]) -> None:
    """TRL gains settings with each version, so any name is taken for one of them unless it is a near miss of ours."""
    for name in names:
        for meant in difflib.get_close_matches(name, list(known), n=1, cutoff=0.85):
            raise TypeError(f"{owner} has no argument {name!r}; did you mean {meant!r}?")
        advice = f": {ADVICE[name]}" if name in ADVICE else ""
        warnings.warn(f"{owner} ignores `{name}`, which has no meaning here{advice}", stacklevel=3)


class ESConfig:
    """The settings of `ESTrainer`. A name that `GRPOConfig` has too means the same, and `None` is brood's default.

    Any other setting of `GRPOConfig` is ignored, with a warning that names it.

    Args:
        output_dir: The run folder. A run that is in it is resumed.
        max_steps: The steps to tune for; 100 by default.
        minutes: Instead of `max_steps`, tune until the steps have taken this long.
        population: The members in a step. Two form a pair, which answers one prompt.
        max_completion_length: The most new tokens in an answer.
        temperature: Divides the members' logits. By default they are greedy, as held-out answers always are.
        stop: Texts before which an answer ends.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
        reward_weights: What each reward is multiplied by.
        on_reward_error: Whether a reward's failure stops the run, or skips that answer.
        rate: The first step's learning rate, which falls to 0.
        noise_scale: The size of perturbations, relative to the recipe's.
        decay_to_base: Times the rate, the share of its distance from the base that a weight loses in a step.
        seed: Decides the noise, and each pair's prompt.
        eval_steps: Score the held-out prompts every so many steps, or below 1 at that share of `max_steps`.
        dtype: Run the members in "f32", "f16", "bf16" or "int8". The tuned model keeps the base's format.
        device: "auto", "cpu", "cuda" or "cuda:N".
        use_cpu: The same as `device="cpu"`.
        disable_tqdm: Show neither the progress bar nor the log's lines.
    """

    def __init__(
        self,
        output_dir: StrPath = "trainer_output",
        *,
        max_steps: int | None = None,
        minutes: float | None = None,
        population: int | None = None,
        max_completion_length: int | None = None,
        temperature: float | None = None,
        stop: str | Sequence[str] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reward_weights: Sequence[float] | None = None,
        on_reward_error: Literal["stop", "skip"] = "stop",
        rate: float | None = None,
        noise_scale: float | None = None,
        decay_to_base: float | None = None,
        seed: int | None = None,
        eval_steps: float | None = None,
        dtype: str | None = None,
        device: str | None = None,
        use_cpu: bool = False,
        disable_tqdm: bool = False,
        **ignored: Any,
    ) -> None:
        self.output_dir = os.fspath(output_dir)
        self.max_steps = max_steps
        self.minutes = minutes
        self.population = population
        self.max_completion_length = max_completion_length
        self.temperature = temperature
        self.stop = stop
        self.chat_template_kwargs = chat_template_kwargs
        self.reward_weights = reward_weights
        self.on_reward_error = on_reward_error
        self.rate = rate
        self.noise_scale = noise_scale
        self.decay_to_base = decay_to_base
        self.seed = seed
        self.eval_steps = eval_steps
        self.dtype = dtype
        self.device = device
        self.use_cpu = use_cpu
        self.disable_tqdm = disable_tqdm
        warn_ignored("ESConfig", ignored, vars(self))

    def __repr__(self) -> str:
        return f"ESConfig({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def device_flags(config: ESConfig) -> dict[str, object]:
    return {"device": "cpu" if config.use_cpu else config.device}


def scoring_flags(config: ESConfig) -> dict[str, object]:
    """Those that `brood tune` and `brood eval` share."""
    weights, kwargs = config.reward_weights, config.chat_template_kwargs
    return {
        **device_flags(config),
        "dtype": config.dtype,
        "max-tokens": config.max_completion_length,
        "stop": [config.stop] if isinstance(config.stop, str) else list(config.stop or ()),
        "chat-template-kwargs": json.dumps(dict(kwargs)) if kwargs else None,
        "reward-weights": None if weights is None else ",".join(str(float(weight)) for weight in weights),
        "on-reward-error": config.on_reward_error,
    }


def tuning_flags(config: ESConfig) -> dict[str, object]:
    # TRL writes -1 for no number of steps.
    steps = None if config.max_steps == -1 else config.max_steps
    eval_every = config.eval_steps
    if eval_every is not None and 0 < eval_every < 1:
        if steps is None:
            raise ValueError("eval_steps is below 1, and so a share of max_steps, which is not set")
        eval_every = math.ceil(eval_every * steps)
    return {
        **scoring_flags(config),
        "out": config.output_dir,
        "steps": steps,
        "minutes": config.minutes,
        "population": config.population,
        "temperature": config.temperature,
        "rate": config.rate,
        "noise-scale": config.noise_scale,
        "weight-decay": config.decay_to_base,
        "seed": config.seed,
        "eval-every": eval_every,
    }


def with_python_names(message: str) -> str:
    """Rewrites the flags in a message of the program, so that its advice can be followed."""
    same_names = {"model", *vars(ESConfig())}

    def rename(match: re.Match[str]) -> str:
        name = match[1].replace("-", "_")
        return NAMES_OF_FLAGS.get(f"--{match[1]}", name if name in same_names else match[0])

    return re.sub(r"--([a-z][a-z-]*)(?: <[A-Z,.]+>)?", rename, message.split("\n\nFor more information")[0])
