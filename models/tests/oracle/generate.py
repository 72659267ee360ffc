#!/usr/bin/env python3
"""Writes expected.json beside itself: what reference.py gives on the trained model and on random ones.

Needs numpy, safetensors and blake3.
"""
import json
from pathlib import Path

import numpy as np
from blake3 import blake3
from reference import Network, Weights, bits_per_byte, initial_weights
from safetensors.numpy import load_file

HERE = Path(__file__).parent
TEXT = "The keeper of the lighthouse counted the ships, and wrote their names — café, naïve — in a book.\n".encode()
REPEATS = 23  # two whole scoring windows and a part of a third
PROMPT = b"It was "


def random_weights(hidden: int, layers: int, limit: int) -> Weights:
    """Within ±limit, from the BLAKE3 stream of each tensor's name, so that the test can make them too."""
    def tensor(name: str, like: np.ndarray) -> np.ndarray:
        stream = np.frombuffer(blake3(name.encode()).digest(like.size), np.uint8).astype(np.int32)
        return (stream % (2 * limit + 1) - limit).astype(np.int8).reshape(like.shape)

    return {name: tensor(name, like) for name, like in initial_weights(hidden, layers, np.random.default_rng(0)).items()}


def logits(weights: Weights, text: bytes) -> np.ndarray:
    return Network(weights).logits(np.frombuffer(text, np.uint8)[None])[0]


def results(weights: Weights) -> dict[str, object]:
    return {
        "weights_hash": blake3(b"".join(weights[name].tobytes() for name in sorted(weights))).hexdigest(),
        "logits_hash": blake3(logits(weights, TEXT).astype(np.int8).tobytes()).hexdigest(),
        "bits_per_byte": bits_per_byte(weights, np.frombuffer(TEXT * REPEATS, np.uint8)),
    }


def greedy(weights: Weights, tokens: int) -> dict[str, object]:
    text, logprobs = PROMPT, []
    for _ in range(tokens):
        nats = logits(weights, text)[-1] * np.log(2) / 16
        text += bytes([nats.argmax()])
        logprobs.append(round(float(nats.max() - np.logaddexp.reduce(nats)), 6))
    return {"prompt": PROMPT.decode(), "text": text[len(PROMPT):].decode(), "logprobs": logprobs}


if __name__ == "__main__":
    trained = load_file(HERE / "books-2x64.safetensors")
    sizes = [{"hidden": 96, "layers": 2, "limit": 127}, {"hidden": 32, "layers": 11, "limit": 20}]
    expected = {
        "text": TEXT.decode(),
        "repeats": REPEATS,
        "trained": results(trained),
        "greedy": greedy(trained, 16),
        "random": [size | results(random_weights(**size)) for size in sizes],
    }
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
