"""Hands a data set to the program, as a file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any, Union

from ._program import logger

StrPath = Union[str, "os.PathLike[str]"]
Dataset = Union[StrPath, Iterable[Mapping[str, Any]]]


class Rows:
    """A data set, under the name of the argument that it came as."""

    def __init__(self, name: str, dataset: Dataset) -> None:
        if isinstance(dataset, Mapping):
            raise TypeError(f"{name} is a mapping of {list(dataset)[:5]}; give one split, or a list of dicts")
        if not isinstance(dataset, (os.PathLike, Sized)):
            raise TypeError(f"{name} has no length, and so may have no end; give a datasets.Dataset or a list of dicts")
        self._name = name
        self._dataset = dataset
        self._stringified_types: set[str] = set()

    def path_in(self, folder: Path) -> str:
        """A path stays as it is. Rows are written into `folder`, so an error's line is its row's number from 1."""
        if isinstance(self._dataset, (str, os.PathLike)):
            return os.fspath(self._dataset)
        path = folder / f"{self._name}.jsonl"
        with open(path, "w", encoding="ascii") as file:
            file.writelines(self._line(index, row) for index, row in enumerate(self._dataset))
        for name in sorted(self._stringified_types):
            logger.warning("%s has values of the type %s, which rewards get as strings", self._name, name)
        return str(path)

    def _line(self, index: int, row: object) -> str:
        if not isinstance(row, Mapping):
            raise TypeError(f'{self._name}[{index}] is a {type(row).__name__}, but must be a dict with a "prompt"')
        try:
            return json.dumps(row, default=self._to_json) + "\n"
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self._name}[{index}]: {error}; convert or remove that column") from None

    def _to_json(self, value: object) -> object:
        """The result must be the same in every process, or the run would not resume: so no address, and no set's order."""
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, (set, frozenset)):
            return sorted(value, key=repr)
        if isinstance(value, (bytes, bytearray)) or " at 0x" in str(value):
            raise TypeError(f"a value of the type {type(value).__name__} has no form in JSON")
        self._stringified_types.add(type(value).__name__)
        return str(value)
