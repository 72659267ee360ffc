"""Shows the program's log as lines and a progress bar, on a terminal or in a notebook."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import NoReturn

from tqdm.auto import tqdm

from ._program import Json

SHOWN_METRICS = ("train_reward", "valid_reward")


class Progress:
    """The bar appears when a run starts its steps. A quiet one shows only what rewards print."""

    def __init__(self, is_quiet: bool) -> None:
        self._is_quiet = is_quiet
        self._bar: tqdm[NoReturn] | None = None
        self._metrics: dict[str, float] = {}

    def show(self, entries: Iterable[Json]) -> None:
        for entry in entries:
            event = entry.get("event")
            if self._is_quiet and event != "printed":
                continue
            if event == "started":
                self._bar = tqdm(total=entry["steps"], initial=entry["step"], unit="step", dynamic_ncols=True)
            elif event == "step" and self._bar is not None:
                self._metrics.update({key: entry[key] for key in SHOWN_METRICS if entry.get(key) is not None})
                self._bar.total = entry["steps"]
                self._bar.set_postfix(self._metrics, refresh=False)
                self._bar.update(entry["step"] - self._bar.n)
            elif event == "progress" and self._bar is not None:
                self._bar.set_postfix({**self._metrics, "answers": f"{entry['finished']}/{entry['rollouts']}"})
            elif event != "finished":
                tqdm.write(entry["message"], file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
