"""A reward in the form that TRL's GRPOTrainer takes. It needs nothing but Python."""

import json
from typing import Any


def facts(completions: list[list[dict[str, str]]], answer: list[str], **kwargs: Any) -> list[float]:
    """From 0 to 1 for each completion. `answer` is the column of that name in the data."""
    return [score(chat[0]["content"], json.loads(right)) for chat, right in zip(completions, answer)]


def score(text: str, right: dict[str, Any]) -> float:
    """Half for the right keys and values appearing at all, and half for a reply that is only the right JSON."""
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    placed = sum(given.get(key) == value for key, value in right.items()) if isinstance(given, dict) else 0
    seen = sum(str(value) in text for value in right.values()) + sum(f'"{key}"' in text for key in right)
    return (placed / 3 + seen / 6) / 2
