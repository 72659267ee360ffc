#!/usr/bin/env python3
"""Write expected.json: what transformers, in float32, makes of some prompts with SmolLM2.

Needs `pip install torch transformers==5.17.0`.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
LONG_TOKENS = 2000
WINDOW = 128

TEXTS = [
    "The capital of France is",
    "Où est la bibliothèque ? Señor Müller répond :",
    "My favourite emoji are 🐣🥚👩‍👩‍👧 and 🐣🥚",
    "中国的首都是北京。日本的首都是",
    "def add(a, b):\r\n\t  return",
]
CHATS = [
    [{"role": "user", "content": "Hello"}],
    [{"role": "user", "content": "Repeat this: café naïve 🐣 你好世界"}],
    [
        {"role": "system", "content": "Answer in one word."},
        {"role": "user", "content": "What lays eggs?"},
        {"role": "assistant", "content": "Hens."},
        {"role": "user", "content": "And what barks?"},
    ],
]


def long_text(tokenizer: Any) -> str:
    """A text whose next word can only be known from its very start."""
    start = "The secret word is marmalade.\n"
    end = "\nAs the first line says, the secret word is"
    filler = "".join(f"Nest {n} holds {n * n % 7} eggs. " for n in range(400))
    room = LONG_TOKENS - len(tokenizer.encode(start + end))
    return start + str(tokenizer.decode(tokenizer.encode(filler)[:room])) + end


def greedy(model: Any, tokenizer: Any, prompt: str | list[dict[str, str]]) -> dict[str, object]:
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt)
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    made = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids)),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    new = made.sequences[0, len(ids) :].tolist()
    return {
        "prompt": prompt,
        "prompt_ids": ids,
        "token_ids": new,
        "logprobs": [round(logits[0].log_softmax(-1)[token].item(), 5) for logits, token in zip(made.logits, new)],
        "text": tokenizer.decode(new, skip_special_tokens=True),
    }


def bits_per_byte(model: Any, tokenizer: Any, text: str) -> float:
    ids = [tokenizer.bos_token_id, *tokenizer.encode(text)]
    nats = 0.0
    for start in range(0, len(ids) - 1, WINDOW):
        window = torch.tensor(ids[start : start + WINDOW + 1])
        nats += torch.nn.functional.cross_entropy(
            model(window[None, :-1]).logits[0], window[1:], reduction="sum"
        ).item()
    return nats / math.log(2) / len(text.encode())


@torch.no_grad()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    long = long_text(tokenizer)
    cases = [greedy(model, tokenizer, prompt) for prompt in [*TEXTS, *CHATS, long]]
    text = " ".join(TEXTS[:4]) + " " + long[:400]
    scored = {"text": text, "window": WINDOW, "bits_per_byte": bits_per_byte(model, tokenizer, text)}
    lines = [json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in [scored, *cases]]
    expected = f'{{"eval":{lines[0]},\n"cases":[\n' + ",\n".join(lines[1:]) + "\n]}\n"
    Path(__file__).with_name("expected.json").write_text(expected, encoding="utf-8")


if __name__ == "__main__":
    main()
