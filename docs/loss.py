#!/usr/bin/env python3
"""Plots the held-out loss of run folders against time: loss.py LABEL=DIR... > loss.svg"""

import json
import sys
from html import escape
from math import log10
from pathlib import Path

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]
SECONDS = [0.1, 0.3, 1, 3, 10, 30, 100, 300]
BITS = [2.5, 3, 3.5, 4]


def x(seconds: float) -> float:
    return 60 + 180 * log10(seconds / SECONDS[0])


def y(bits: float) -> float:
    return 300 - 160 * (bits - BITS[0])


def curve(folder: Path) -> list[tuple[float, float]]:
    steps = map(
        json.loads, (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    )
    scored = (
        step
        for step in steps
        if "valid_bits_per_byte" in step and step["seconds"] >= SECONDS[0]
    )
    return [(x(step["seconds"]), y(step["valid_bits_per_byte"])) for step in scored]


def main() -> None:
    print(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 350" font-family="sans-serif" font-size="13">'
    )
    print(
        '<rect width="760" height="350" fill="white"/><text x="60" y="26">Held-out bits per byte</text>'
    )
    for bits in BITS:
        print(
            f'<path d="M60 {y(bits)}H690" stroke="#ddd"/><text x="28" y="{y(bits) + 4}">{bits:.1f}</text>'
        )
    for seconds in SECONDS:
        print(
            f'<text x="{x(seconds):.0f}" y="322" text-anchor="middle">{seconds} s</text>'
        )
    for index, (run, colour) in enumerate(zip(sys.argv[1:], COLOURS)):
        label, folder = run.split("=", 1)
        points = curve(Path(folder))
        line = " ".join(f"{left:.1f},{top:.1f}" for left, top in points)
        print(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2.5"/>'
        )
        print(
            f'<text x="690" y="{80 + 18 * index}" text-anchor="end" fill="{colour}">{escape(label)}</text>'
        )
    print("</svg>")


if __name__ == "__main__":
    main()
