#!/usr/bin/env python3
"""Times `brood bench decode` on the shapes of real models, and prints a table.

decode.py BROOD [--only NAME...] [--configs DIR] [other flags of brood bench decode]
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CONFIGS = Path(__file__).parent.parent / "models/tests/engine/configs"
# A config's name, its format, and its long context.
MODELS = [
    ("OpenELM-270M", "f32", 2048),
    ("Qwen3.5-0.8B", "bf16", 4096),
    ("Gemma-4-E2B", "bf16", 4096),
    ("Mistral-7B-v0.1", "f16", 4096),
    ("Mistral-7B-v0.1", "int8", 4096),
]


@dataclass
class Row:
    name: str
    alone: float
    share: float
    long: float
    batch: float
    prompt: float


def measure(command: list[str], name: str, long_context: int) -> Row:
    def bench(*flags: str) -> dict[str, float]:
        report: dict[str, float] = json.loads(
            subprocess.run(
                [*command, *flags], stdout=subprocess.PIPE, check=True
            ).stdout
        )
        return report

    alone, long = bench(), bench("--prompt-tokens", str(long_context))
    batch, prompt = (
        bench("--batch", "32"),
        bench("--prompt-tokens", "2048", "--max-tokens", "2"),
    )
    one, far, many = (report["tokens_per_second"] for report in (alone, long, batch))
    return Row(
        name,
        one,
        alone["share_of_bandwidth"],
        far,
        many,
        prompt["prompt_tokens_per_second"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("brood")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="parts of the rows' names"
    )
    parser.add_argument("--configs", type=Path, default=CONFIGS)
    options, flags = parser.parse_known_args()
    print(
        "| Model | One sequence | Of the bandwidth | Long context | Batch of 32 | Prompt of 2,048 |"
    )
    print("|---|---:|---:|---:|---:|---:|")
    for config, dtype, long_context in MODELS:
        name = f"{config}, {dtype}"
        if not any(part in name for part in options.only):
            continue
        model = [
            "--model",
            str(options.configs / f"{config}.json"),
            "--dtype",
            dtype,
            "--random-weights",
        ]
        try:
            row = measure(
                [options.brood, "bench", "decode", "--json", *model, *flags],
                name,
                long_context,
            )
        except subprocess.CalledProcessError as failure:
            sys.exit(f"{name}: {failure}")
        cells = f"{row.alone:,.0f} | {row.share:.0%} | {row.long:,.0f} | {row.batch:,.0f} | {row.prompt:,.0f}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
