#!/usr/bin/env python3
"""The baseline for tuning: TRL's GRPOTrainer, without vLLM, for a fixed time. It needs `pip install trl`.

It prints the held-out reward at the start and after each quarter of the time, and the bits per byte of a text before and
after. Scoring and the first step are off the clock. With --seconds 0 it only scores MODEL, such as one that brood tuned.
"""

import argparse
import json
import math
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

MAX_TOKENS = 24
TEXT_BYTES = 20_000
WINDOW_TOKENS = 256


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def mean_reward(model: Any, tokenizer: Any, rows: list[dict[str, Any]], reward: Callable[..., list[float]]) -> float:
    prompts = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(**inputs.to(model.device), max_new_tokens=MAX_TOKENS, do_sample=False, use_cache=True)
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    return sum(reward(completions=chats, answer=[row["answer"] for row in rows])) / len(rows)


def bits_per_byte(model: Any, tokenizer: Any, path: Path) -> float:
    ids = tokenizer(path.read_bytes()[:TEXT_BYTES].decode(errors="ignore"))["input_ids"]
    windows = torch.tensor(ids[: len(ids) - len(ids) % WINDOW_TOKENS], device=model.device).view(-1, WINDOW_TOKENS)
    predicted = windows[:, 1:].flatten()
    with torch.no_grad():
        bits: float = model(windows, labels=windows).loss.item() * len(predicted) / math.log(2)
    return bits / len(tokenizer.decode(predicted).encode())


class Clock(TrainerCallback):
    """Counts the steps' time, scores at each quarter of the budget, and ends the run."""

    def __init__(self, budget: float, score: Callable[[], float]) -> None:
        self.budget = budget
        self.score = score
        self.seconds = 0.0
        self.step_began = 0.0
        self.rewards = [score()]

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.step_began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step > 1:
            self.seconds += time.monotonic() - self.step_began
        if self.seconds >= self.budget * len(self.rewards) / 4:
            self.rewards.append(self.score())
        control.should_training_stop = self.seconds >= self.budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in "--data", "--valid", "--text":
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--reward", required=True, metavar="FILE.py:FUNCTION")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to("cuda" if has_gpu else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    file, function = options.reward.rsplit(":", 1)
    reward = runpy.run_path(file)[function]
    valid = read(options.valid)
    clock = Clock(options.seconds, lambda: mean_reward(model, tokenizer, valid, reward))
    losses = [bits_per_byte(model, tokenizer, options.text)]
    rollouts = 0
    if options.seconds > 0:
        with tempfile.TemporaryDirectory() as folder:
            config = GRPOConfig(
                folder,
                learning_rate=options.rate,
                lr_scheduler_type="constant",
                per_device_train_batch_size=options.batch,
                num_generations=8,
                max_completion_length=MAX_TOKENS,
                max_steps=10**5,
                bf16=has_gpu,
                use_cpu=not has_gpu,
                gradient_checkpointing=False,
                save_strategy="no",
                logging_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            data = Dataset.from_list(read(options.data))
            trainer = GRPOTrainer(model, reward, config, data, processing_class=tokenizer, callbacks=[clock])
            trainer.remove_callback(PrinterCallback)
            rollouts = trainer.train().global_step * options.batch
        losses.append(bits_per_byte(model, tokenizer, options.text))
    print(json.dumps({"rewards": clock.rewards, "seconds": clock.seconds, "rollouts": rollouts, "bits_per_byte": losses}))


if __name__ == "__main__":
    main()
