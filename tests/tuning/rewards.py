"""Rewards for a model that writes random bytes. Files in the working folder make some of them misbehave."""

import math
import os
import random
import time


def share_below(ids, limit):
    return sum(token < limit for token in ids) / len(ids)


def low(completion_ids, limit, **kwargs):
    """The share of an answer's tokens that are below the record's limit."""
    return [share_below(ids, most) for ids, most in zip(completion_ids, limit)]


def gated(completion_ids, limit, trainer_state, **kwargs):
    """The same, but it notes the step of each call, and waits at the step in the file `gate` or `gate-WORKER`.

    The file `pace-WORKER` has the seconds that it takes over each answer.
    """
    worker = os.environ.get("WORKER", "")
    with open(f"calls-{worker}", "a") as calls:
        calls.write(f"{trainer_state.global_step}\n")
    while trainer_state.global_step >= min(number_in(gate, math.inf) for gate in ("gate", f"gate-{worker}")):
        time.sleep(0.01)
    time.sleep(len(completion_ids) * number_in(f"pace-{worker}", 0))
    return low(completion_ids, limit)


def number_in(path, default):
    try:
        with open(path) as file:
            return float(file.read())
    except FileNotFoundError:
        return default


def tiny_and_negative(completion_ids, limit, **kwargs):
    return [(value - 2) / 2**80 for value in low(completion_ids, limit)]


def logs(completions, log_metric, log_extra, **kwargs):
    print("a reward may print")
    log_metric("batch", 7)
    log_extra("role", [chat[0]["role"] for chat in completions])
    return [None if len(chat[0]["content"]) % 2 else 1.0 for chat in completions]


def constant(completions, **kwargs):
    return [1.0] * len(completions)


def noisy(**kwargs):
    return [value + random.SystemRandom().random() for value in gated(**kwargs)]


def breaks_at_step_3(completion_ids, limit, trainer_state, **kwargs):
    if trainer_state.global_step == 3:
        raise KeyError("no such key")
    return low(completion_ids, limit)


def picky(completion_ids, limit, number, **kwargs):
    return [value / (each % 5) for value, each in zip(low(completion_ids, limit), number)]


def not_a_number(completions, **kwargs):
    return [math.nan] * len(completions)


def a_string(completions, **kwargs):
    return ["good"] * len(completions)


def too_long(completions, **kwargs):
    return [0.0] * (len(completions) + 1)


def hangs(completions, **kwargs):
    time.sleep(1000)


def needs_a_column(completions, solution, **kwargs):
    return solution


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": ground_truth + extra_info["bonus"]}


def notes_numbers(number, trainer_state, **kwargs):
    with open(f"numbers-{trainer_state.global_step}", "a") as file:
        file.write("".join(f"{each}\n" for each in number))
    return number
