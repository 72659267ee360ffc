#!/usr/bin/env python3
"""The baseline for pretraining: a float GRU, trained by backpropagation with Adam for a fixed time. It needs torch.

It prints the held-out bits per byte, in windows of 1,024 bytes from a zero state, as brood scores EGG.
"""

import argparse
import math
import time
from pathlib import Path

import torch

WINDOW = 64
SCORE_WINDOW = 1024
RATE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--data", "--valid":
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--batch", type=int, default=32)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    train, valid = (
        torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8).to(device)
        for path in (options.data, options.valid)
    )
    embedding = torch.nn.Embedding(256, options.hidden)
    gru = torch.nn.GRU(options.hidden, options.hidden, batch_first=True)
    head = torch.nn.Linear(options.hidden, 256)
    optimizer = torch.optim.Adam(torch.nn.ModuleList([embedding, gru, head]).to(device).parameters())

    def loss(windows: torch.Tensor) -> torch.Tensor:
        logits = head(gru(embedding(windows[:, :-1].long()))[0])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long())

    every_window = train.unfold(0, WINDOW + 1, 1)
    began = time.monotonic()
    while (progress := (time.monotonic() - began) / options.seconds) < 1:
        optimizer.param_groups[0]["lr"] = RATE * (1 - progress)
        optimizer.zero_grad()
        loss(every_window[torch.randint(len(every_window), [options.batch], device=device)]).backward()
        optimizer.step()
    with torch.no_grad():
        batches = valid.unfold(0, SCORE_WINDOW + 1, SCORE_WINDOW).split(64)
        nats = sum(loss(batch).item() * len(batch) for batch in batches) / sum(map(len, batches))
    print(f"{nats / math.log(2):.3f} bits per byte")


if __name__ == "__main__":
    main()
