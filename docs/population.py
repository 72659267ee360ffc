#!/usr/bin/env python3
"""Trains populations of 2^12 to 2^20 at equal steps and at equal tokens, and plots their held-out loss.

population.py BROOD CHART.svg --data TRAIN --valid VALID [other flags of brood train]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

POWERS = range(12, 21)
# A series' label, its budget and its colour.
SERIES = [
    ("256 steps", "--steps=256", "#0072b2"),
    ("2.1 billion tokens", f"--tokens={2**31}", "#d55e00"),
]
BITS = [2.8, 3.0, 3.2, 3.4, 3.6]


def train(command: list[str], power: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--json", f"--population={2**power}", f"--out={folder}/run"]
        done = subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit(f"the run with a population of {2**power} failed")
    return float(json.loads(done.stdout)["valid_bits_per_byte"])


def x(power: int) -> float:
    return 90 + 75 * (power - POWERS[0])


def y(bits: float) -> float:
    return 310 - 300 * (min(bits, BITS[-1]) - BITS[0])


def chart(losses: list[list[float]]) -> str:
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 370" font-family="sans-serif" font-size="13">',
        '<rect width="760" height="370" fill="white"/><text x="60" y="26">Held-out bits per byte</text>',
        '<text x="390" y="356" text-anchor="middle">Population</text>',
    ]
    for bits in BITS:
        parts.append(
            f'<path d="M60 {y(bits):.0f}H720" stroke="#ddd"/><text x="28" y="{y(bits) + 4:.0f}">{bits}</text>'
        )
    parts += [
        f'<text x="{x(power)}" y="332" text-anchor="middle">{2**power:,}</text>'
        for power in POWERS
    ]
    for index, ((label, _, colour), own) in enumerate(zip(SERIES, losses)):
        points = list(zip(POWERS, own))
        line = " ".join(
            f"{x(power)},{y(bits):.1f}" for power, bits in points if bits <= BITS[-1]
        )
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2.5"/>'
        )
        parts.append(
            f'<g fill="{colour}" text-anchor="middle"><text x="{400 + 170 * index}" y="26">{label} each</text>'
        )
        for power, bits in points:
            if bits <= BITS[-1]:
                parts.append(f'<circle cx="{x(power)}" cy="{y(bits):.1f}" r="3.5"/>')
            else:
                parts.append(
                    f'<text x="{x(power)}" y="{y(bits) - 8:.0f}">↑ {bits:.2f}</text>'
                )
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    brood, path, *flags = sys.argv[1:]
    losses = [
        [train([brood, "train", budget, *flags], power) for power in POWERS]
        for _, budget, _ in SERIES
    ]
    Path(path).write_text(chart(losses), encoding="utf-8")


if __name__ == "__main__":
    main()
