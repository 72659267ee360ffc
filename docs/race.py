#!/usr/bin/env python3
"""Plots held-out reward against time, with a panel for each task: race.py TASK=PATH... > race.svg

A PATH is a run folder of `brood tune`, or a file with the output of grpo.py.
"""

import json
import sys
from collections import defaultdict
from html import escape
from pathlib import Path

SECONDS = 30
PANEL_WIDTH = 380
BROOD, GRPO = "#0072b2", "#d55e00"


def curve(path: Path) -> list[tuple[float, float]]:
    if not path.is_dir():
        report = json.loads(path.read_text(encoding="utf-8"))
        return [(report["seconds"] * quarter / 4, reward) for quarter, reward in enumerate(report["rewards"])]
    base = json.loads((path / "summary.json").read_text(encoding="utf-8"))["base_valid_reward"]
    steps = map(json.loads, (path / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [(0, base), *((step["seconds"], step["valid_reward"]) for step in steps if "valid_reward" in step)]


def panel(task: str, paths: list[Path]) -> list[str]:
    def x(seconds: float) -> float:
        return 45 + 300 * seconds / SECONDS

    def y(reward: float) -> float:
        return 280 - 240 * reward

    parts = [f'<text x="{x(0)}" y="24">Held-out reward on {escape(task)}</text>']
    for reward in 0, 0.25, 0.5, 0.75, 1:
        parts.append(f'<path d="M{x(0)} {y(reward)}H{x(SECONDS)}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(0) - 6}" y="{y(reward) + 4}" text-anchor="end">{reward}</text>')
    for seconds in range(0, SECONDS + 1, 10):
        parts.append(f'<text x="{x(seconds)}" y="300" text-anchor="middle">{seconds} s</text>')
    for path in paths:
        points = " ".join(f"{x(seconds):.1f},{y(reward):.1f}" for seconds, reward in curve(path))
        colour = BROOD if path.is_dir() else GRPO
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
    for top, label, colour in (250, "brood", BROOD), (268, "GRPO", GRPO):
        parts.append(f'<text x="{x(SECONDS)}" y="{top}" text-anchor="end" fill="{colour}">{label}</text>')
    return parts


def main() -> None:
    tasks: dict[str, list[Path]] = defaultdict(list)
    for argument in sys.argv[1:]:
        task, path = argument.split("=", 1)
        tasks[task].append(Path(path))
    width = PANEL_WIDTH * len(tasks)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 315" font-family="sans-serif" font-size="13">')
    print(f'<rect width="{width}" height="315" fill="white"/>')
    for index, (task, paths) in enumerate(tasks.items()):
        print(f'<g transform="translate({PANEL_WIDTH * index})">', *panel(task, paths), "</g>", sep="\n")
    print("</svg>")


if __name__ == "__main__":
    main()
