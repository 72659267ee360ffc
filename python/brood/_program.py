"""Runs the `brood` program, reads its log, and makes sure that it ends."""

from __future__ import annotations

import json
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Json = dict[str, Any]

POLL_SECONDS = 0.05
BAD_INPUT_STATUS = 2
# The kernel closes the guard's pipe however this process ends. The program then saves its run and stops.
GUARD_SCRIPT = 'read line; kill "$1"; rm -rf -- "$2"'

logger = logging.getLogger("brood")


def find_program() -> str:
    """`BROOD_BIN`, else the program that pip installed with this package, else the one on `PATH`."""
    # pip's `bin` lies beside the package under `--target`, and otherwise beside the `lib` that holds it.
    site = Path(__file__).absolute().parent.parent
    installed = [str(prefix / "bin" / "brood") for prefix in (site, site.parent.parent.parent)]
    named = os.environ.get("BROOD_BIN")
    for candidate in [named] if named else [*installed, "brood"]:
        found = shutil.which(candidate)
        if found:
            return found
    raise FileNotFoundError("cannot find the brood program; install the wheel again, or set BROOD_BIN to its path")


def as_flags(settings: Mapping[str, object]) -> list[str]:
    """`None` leaves a flag out, and a list repeats it. With `=`, a value that starts with a dash stays a value."""
    flags = []
    for name, setting in settings.items():
        values = setting if isinstance(setting, list) else [setting]
        flags += [f"--{name}={value}" for value in values if value is not None]
    return flags


class Program:
    """One command of the program. It has a private folder, which `close` removes.

    Its output goes to files, so it never waits for this process, which may be deep in a reward.
    """

    def __init__(self, reword: Callable[[str], str] = str) -> None:
        """`reword` is applied to its warnings and errors."""
        self._reword = reword
        self.folder = Path(tempfile.mkdtemp(prefix="brood-"))
        self._process: subprocess.Popen[bytes] | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self._log_offset = 0
        self._errors: list[str] = []

    def start(self, arguments: list[str], variables: Mapping[str, str] | None = None) -> None:
        """To the program an empty one of the `variables` is not set."""
        environment = {**os.environ, "BROOD_KEEP_SERVING": "", **(variables or {})}
        # In sessions of their own they do not get the terminal's Ctrl-C, and so behave as they do in a notebook.
        with open(self.folder / "result", "wb") as result, open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                [find_program(), *arguments, "--log-format=json"],
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD_SCRIPT, "brood-guard", str(self._process.pid), str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def read_log(self) -> list[Json]:
        """The log's new entries. Warnings go to the `brood` logger instead, and errors are kept for `failure`."""
        if self._process is None:
            return []
        with open(self.folder / "log", "rb") as log:
            log.seek(self._log_offset)
            lines = [line for line in log if line.endswith(b"\n")]
        self._log_offset += sum(map(len, lines))
        entries = []
        for entry in map(parse_entry, lines):
            if entry["level"] == "error":
                self._errors.append(self._reword(entry["message"]))
            elif entry["level"] == "warning":
                logger.warning("%s", self._reword(entry["message"]))
            else:
                entries.append(entry)
        return entries

    def result(self) -> Json:
        """What a command that has ended printed for `--json`."""
        if self._process is None or self._process.returncode != 0:
            raise self.failure()
        result: Json = json.loads((self.folder / "result").read_bytes())
        return result

    def failure(self) -> Exception:
        """Why it has ended."""
        self.read_log()
        status = self._process and self._process.returncode
        message = "\n".join(self._errors).replace(f"{self.folder}/", "") or f"brood ended with the status {status}"
        return ValueError(message) if status == BAD_INPUT_STATUS else RuntimeError(message)

    def stop(self) -> None:
        """Waits while it saves its run. A Ctrl-C meanwhile kills it, which loses no more than the step under way."""
        if self._process is not None:
            try:
                self._process.terminate()
                self._process.wait()
            finally:
                self._process.kill()
                self._process.wait()

    def close(self) -> None:
        try:
            self.stop()
        finally:
            if self._guard is not None:
                self._guard.kill()
                self._guard.communicate()
            shutil.rmtree(self.folder, ignore_errors=True)


def parse_entry(line: bytes) -> Json:
    """What a reward in another process prints lies among the log's objects."""
    text = line.decode(errors="replace").rstrip("\n")
    try:
        entry = json.loads(text)
    except ValueError:
        entry = None
    if isinstance(entry, dict) and entry.keys() >= {"time", "level", "message"}:
        return entry
    return {"level": "info", "message": text, "event": "printed"}
