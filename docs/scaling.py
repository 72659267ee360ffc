#!/usr/bin/env python3
"""Simulates 1 to 1,024 GPUs from measured costs, and rewrites scaling.svg and the last section of scaling.md."""

from dataclasses import dataclass
from itertools import pairwise
from math import log2
from pathlib import Path

# A step of the `large` preset on one H100.
FORWARD_SECONDS = {2048: 9.0e-3, 4096: 10.2e-3, 8192: 12.9e-3, 16_896: 21.5e-3, 65_536: 83.8e-3}  # by members
UPDATE_SECONDS = 1.55e-3
MEASURED_PAIRS = 32_768
MEASURED_WINDOW = 100

# `brood bench fleet` at 1,024 workers.
COORDINATOR_SECONDS_PER_PAIR = 6.1e-9
COORDINATOR_SECONDS_PER_WORKER = 48e-6
MACHINE_SHARE = 27.7 / 98

# Assumed, not measured.
LINK_BYTES_PER_SECOND = 100e9 / 8
HOP_SECONDS = 5e-6
ROUND_TRIP_SECONDS = 100e-6
WORKERS_PER_SOCKET_THREAD = 64

# One 64-bit vote for each weight of the 6 × 256 model.
VOTE_BYTES = 8 * 4_856_064
GPUS = [2**power for power in range(11)]


def forward_seconds(members: float) -> float:
    """Interpolates between the measured shares. A smaller one is taken to cost as much as the smallest."""
    members = max(members, min(FORWARD_SECONDS))
    for (low, low_seconds), (high, high_seconds) in pairwise(FORWARD_SECONDS.items()):
        if members <= high:
            return low_seconds + (high_seconds - low_seconds) * (members - low) / (high - low)
    raise ValueError(f"no share of {members} members was measured")


@dataclass
class Case:
    """A run of the 6 × 256 model, with a population that is fixed or that grows with the fleet."""

    name: str
    colour: str
    window: int
    all_reduce: bool
    members_per_gpu: int = 0
    members: int = 0

    def speed(self, gpus: int) -> float:
        """Tokens a second, if no part of a step overlaps another."""
        pairs = (self.members or self.members_per_gpu * gpus) / 2
        forward = forward_seconds(2 * pairs / gpus) * self.window / MEASURED_WINDOW
        copies_of_fitness = 1 if self.all_reduce else gpus
        wire = (
            ROUND_TRIP_SECONDS
            + pairs * (4 + copies_of_fitness / 2) / LINK_BYTES_PER_SECOND
        )
        update = pairs * copies_of_fitness / gpus * UPDATE_SECONDS / MEASURED_PAIRS
        if self.all_reduce:
            # Twice round a ring, each hop with one GPU's part of the votes.
            update += (
                2
                * (gpus - 1)
                * (HOP_SECONDS + VOTE_BYTES / gpus / LINK_BYTES_PER_SECOND)
            )
        coordinator = (
            pairs * COORDINATOR_SECONDS_PER_PAIR + gpus * COORDINATOR_SECONDS_PER_WORKER
        )
        coordinator *= MACHINE_SHARE + (1 - MACHINE_SHARE) / max(
            gpus // WORKERS_PER_SOCKET_THREAD, 1
        )
        return 2 * pairs * self.window / (forward + wire + update + coordinator)

    def efficiency(self, gpus: int) -> float:
        return self.speed(gpus) / (gpus * self.speed(1))


CASES = [
    Case("Long windows, all-reduce", "#0072b2", 1024, True, members_per_gpu=16_384),
    Case(
        "Long windows, default update", "#009e73", 1024, False, members_per_gpu=16_384
    ),
    Case("large on each GPU, all-reduce", "#d55e00", 100, True, members_per_gpu=65_536),
    Case("large shared out, all-reduce", "#cc79a7", 100, True, members=65_536),
]


def table() -> str:
    rows = [["GPUs", *(case.name for case in CASES)], ["---:"] * (len(CASES) + 1)]
    for gpus in (1, 2, 8, 32, 128, 1024):
        cells = (
            f"{case.efficiency(gpus):.0%} ({case.speed(gpus) / 1e9:.2f}G)"
            for case in CASES
        )
        rows.append([f"{gpus:,}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot() -> str:
    def x(gpus: int) -> float:
        return 60 + 46 * log2(gpus)

    def y(share: float) -> float:
        return 300 - 250 * share

    def text(
        left: float, top: float, words: str, anchor: str, colour: str = "#333"
    ) -> str:
        return f'<text x="{left:.0f}" y="{top:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = ['<rect width="760" height="350" fill="white"/>']
    parts.append(
        text(
            60,
            26,
            "Simulated efficiency of the 6 × 256 model, with 100 Gb/s links",
            "start",
        )
    )
    for share in (0, 0.2, 0.4, 0.6, 0.8, 1):
        parts.append(f'<path d="M{x(1)} {y(share)}H{x(GPUS[-1])}" stroke="#ddd"/>')
        parts.append(text(52, y(share) + 4, f"{share:.0%}", "end"))
    parts += [text(x(gpus), 318, f"{gpus:,}", "middle") for gpus in GPUS] + [
        text(x(32), 340, "GPUs", "middle")
    ]
    label_top = 0.0
    for case in sorted(CASES, key=lambda case: -case.efficiency(GPUS[-1])):
        label_top = max(label_top + 16, y(case.efficiency(GPUS[-1])) + 4)
        points = " ".join(
            f"{x(gpus):.0f},{y(case.efficiency(gpus)):.1f}" for gpus in GPUS
        )
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{case.colour}" stroke-width="2.5"/>'
        )
        parts.append(text(x(GPUS[-1]) + 8, label_top, case.name, "start", case.colour))
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 350" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    page, heading = Path(__file__).with_name("scaling.md"), "### Results\n"
    measured = "Each cell is the simulated efficiency, and in brackets the tokens a second."
    before = page.read_text(encoding="utf-8").split(heading)[0]
    picture = "![Simulated efficiency against the number of GPUs](scaling.svg)"
    page.write_text(
        f"{before}{heading}\n{measured}\n\n{table()}\n\n{picture}\n", encoding="utf-8"
    )
    page.with_suffix(".svg").write_text(plot(), encoding="utf-8")


if __name__ == "__main__":
    main()
