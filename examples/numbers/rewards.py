"""Rewards for answers that are numbers, in the form that TRL's GRPOTrainer takes."""

import re
from typing import Any

Chats = list[list[dict[str, str]]]


def order(completions: Chats, answer: list[str], **kwargs: Any) -> list[float]:
    """The share of the first four numbers that are in their right place."""
    found = [re.findall(r"\d+", chat[0]["content"]) for chat in completions]
    return [sum(a == b for a, b in zip(numbers, right.split())) / 4 for numbers, right in zip(found, answer)]


def sums(completions: Chats, answer: list[str], **kwargs: Any) -> list[float]:
    """1 if the last number is the answer."""
    return [float(re.findall(r"\d+", chat[0]["content"])[-1:] == [right]) for chat, right in zip(completions, answer)]


def gsm8k(completions: Chats, answer: list[str], **kwargs: Any) -> list[float]:
    """The same, for numbers that may have a sign, a fraction and commas between their thousands."""
    found = [re.findall(r"-?\d+(?:\.\d+)?", chat[0]["content"].replace(",", "")) for chat in completions]
    return [float(numbers[-1:] == [right]) for numbers, right in zip(found, answer)]
