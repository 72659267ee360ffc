#!/usr/bin/env python3
"""Writes train.jsonl and valid.jsonl beside this file: sentences about made-up people, each with the facts to extract."""

import json
import random
from pathlib import Path

NAMES = [
    "Ada", "Ben", "Carla", "Dev", "Elena", "Farid", "Grace", "Hugo", "Iris", "Jon", "Kira", "Liam", "Maya",
    "Noor", "Omar", "Pia", "Quinn", "Rosa", "Sam", "Tara", "Uma", "Victor", "Wen", "Yara", "Zoe",
]
CITIES = [
    "Paris", "Lagos", "Lima", "Oslo", "Cairo", "Delhi", "Tokyo", "Berlin", "Dublin", "Quito", "Perth",
    "Boston", "Madrid", "Seoul", "Nairobi", "Vienna", "Denver", "Porto",
]
JOBS = [
    "nurse", "baker", "pilot", "teacher", "lawyer", "farmer", "dentist", "painter", "driver", "chemist",
    "plumber", "singer",
]
HELD_OUT = 128
TRAINING = 1000


def question(draw: random.Random) -> tuple[str, str]:
    """A prompt and its answer. Most have a second name, city or number, so copying the first one seen is not enough."""
    name, other = draw.sample(NAMES, 2)
    city, former = draw.sample(CITIES, 2)
    age, years, job = draw.randint(21, 79), draw.randint(2, 19), draw.choice(JOBS)
    text = draw.choice(
        [
            f"{name}, a {job} aged {age}, left {former} for {city} {years} years ago.",
            f"After {years} years in {former}, {name} now lives in {city} and is {age}.",
            f"{name} is a {age}-year-old {job} in {city}, whose friend {other} lives in {former}.",
            f"Born in {former} {age} years ago, {name} has lived in {city} for {years} years.",
        ]
    )
    return f"{text} Give the name, age and current city as JSON.", json.dumps({"name": name, "age": age, "city": city})


def main() -> None:
    draw = random.Random(1)
    answers: dict[str, str] = {}
    while len(answers) < HELD_OUT + TRAINING:
        answers.setdefault(*question(draw))
    records = [{"prompt": [{"role": "user", "content": text}], "answer": answer} for text, answer in answers.items()]
    lines = [json.dumps(record) + "\n" for record in records]
    folder = Path(__file__).parent
    (folder / "valid.jsonl").write_text("".join(lines[:HELD_OUT]))
    (folder / "train.jsonl").write_text("".join(lines[HELD_OUT:]))


if __name__ == "__main__":
    main()
