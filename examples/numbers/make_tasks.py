#!/usr/bin/env python3
"""Writes TASK-train.jsonl and TASK-valid.jsonl for the tasks `order` and `sums`: make_tasks.py FOLDER"""

import json
import random
import sys
from pathlib import Path

NAMES = [
    "Ada", "Ben", "Carla", "Dev", "Elena", "Farid", "Grace", "Hugo", "Iris", "Jon", "Kira", "Liam", "Maya",
    "Noor", "Omar", "Pia", "Quinn", "Rosa", "Sam", "Tara", "Uma", "Victor", "Wen", "Yara", "Zoe",
]
THINGS = ["apples", "books", "coins", "stamps", "marbles", "pencils", "cards", "shells"]
HELD_OUT = 512
TRAINING = 8192


def order(draw: random.Random) -> tuple[str, str]:
    numbers = draw.sample(range(10, 100), 4)
    return f"Sort from smallest to largest: {', '.join(map(str, numbers))}", " ".join(map(str, sorted(numbers)))


def sums(draw: random.Random) -> tuple[str, str]:
    name, things = draw.choice(NAMES), draw.choice(THINGS)
    a, b = draw.randint(11, 89), draw.randint(11, 89)
    story, answer = draw.choice(
        [
            (f"{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?", a + b),
            (f"{name} had {a + b} {things} and gave away {b}. How many {things} are left?", a),
            (f"One box holds {a} {things} and another holds {b}. How many {things} are there in all?", a + b),
            (f"{name} needs {a + b} {things} and has {a}. How many more are needed?", b),
        ]
    )
    return f"{story} End your answer with the number.", str(answer)


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for task in order, sums:
        draw = random.Random(1)
        answers: dict[str, str] = {}
        while len(answers) < HELD_OUT + TRAINING:
            answers.setdefault(*task(draw))
        lines = [
            json.dumps({"prompt": [{"role": "user", "content": text}], "answer": answer}) + "\n"
            for text, answer in answers.items()
        ]
        (folder / f"{task.__name__}-valid.jsonl").write_text("".join(lines[:HELD_OUT]))
        (folder / f"{task.__name__}-train.jsonl").write_text("".join(lines[HELD_OUT:]))


if __name__ == "__main__":
    main()
