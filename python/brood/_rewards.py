"""Runs reward functions in this process, so that they may be closures or live in a notebook.

The program's `--python` is then a socket, at which this process plays the part of the interpreter that the program
would have started. The conventions for calling a reward are thus those of the command line, from the same file.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import json
import re
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Union

from . import _reward_host as host
from ._program import POLL_SECONDS, Json

Reward = Union[str, Callable[..., Any]]

# The MODULE of `MODULE:FUNCTION` that stands for this process.
CALLER = "__caller__"
# Linux allows a socket's path 108 bytes.
MAX_SOCKET_PATH = 100


def check_reward(reward: object) -> None:
    is_model = hasattr(reward, "save_pretrained") or (isinstance(reward, str) and ":" not in reward)
    if is_model:
        shown = reward if isinstance(reward, str) else type(reward).__name__
        raise TypeError(
            f"the reward {shown!r} is not a function; call a reward model from one. "
            "A string must be FILE.py:FUNCTION, MODULE:FUNCTION or a URL"
        )
    if not isinstance(reward, str) and (not callable(reward) or inspect.isclass(reward)):
        raise TypeError(f"the reward {reward!r} is not a function")


def definition_of(function: Callable[..., Any]) -> Any:
    """The function or the class whose code runs."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function)


def name_of(function: Callable[..., Any]) -> str:
    """As in TRL's metrics, but always an identifier."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", getattr(function, "__name__", definition_of(function).__name__).strip("<>"))
    return name if name.isidentifier() else f"reward_{name}"


def source_of(function: Callable[..., Any]) -> str:
    """What a resumed run compares, to notice that its reward was edited."""
    try:
        return inspect.getsource(definition_of(function))
    except (OSError, TypeError):
        return name_of(function)


class BackgroundLoop(host.EventLoop):
    """Runs `async` rewards on another thread, since a notebook's own loop is running on this one."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="brood-rewards", daemon=True)
        self._thread.start()

    def resolve(self, returned: Any) -> Any:
        if not inspect.isawaitable(returned):
            return returned
        future = asyncio.run_coroutine_threadsafe(host.gather([returned]), self.loop)
        try:
            [result] = future.result()
        finally:
            future.cancel()
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        # A coroutine that blocks cannot be stopped, and is left to end by itself.
        self._thread.join(timeout=1)
        if not self._thread.is_alive():
            self.loop.close()


class RewardServer:
    """Serves `rewards` to one command. If they are all strings, the program runs them in processes of its own."""

    def __init__(self, rewards: Sequence[Reward], folder: Path, skips_errors: bool) -> None:
        self._rewards = rewards
        self._folder = folder
        self._propagated = (KeyboardInterrupt,) if skips_errors else (BaseException,)
        self._resources = contextlib.ExitStack()
        self._functions: list[host.Function] = []
        self._connection: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._python = sys.executable
        if any(map(callable, rewards)):
            self._listen()

    def _listen(self) -> None:
        self._python = str(self._folder / "socket")
        if len(self._python.encode()) > MAX_SOCKET_PATH:
            raise ValueError(f"{self._folder.parent} is too long a path for a socket; set TMPDIR to a shorter one")
        self._listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(self._python)
        self._listener.listen()
        self._loop = self._resources.enter_context(contextlib.closing(BackgroundLoop()))

    def flags(self) -> dict[str, object]:
        specs = [each if isinstance(each, str) else f"{CALLER}:{name_of(each)}" for each in self._rewards]
        return {"reward": specs, "python": self._python}

    def serve(self) -> None:
        """Answers a request if one comes soon. A reward's exception is raised from here, with the request unanswered."""
        if self._listener is None:
            time.sleep(POLL_SECONDS)
        elif select.select([self._connection or self._listener], [], [], POLL_SECONDS)[0]:
            if self._connection is None:
                self._connection = self._resources.enter_context(self._listener.accept()[0])
            elif not self._answer(self._connection):
                self._connection = None

    def _answer(self, connection: socket.socket) -> bool:
        """Tells whether the program is still there. It sends nothing more until it has the answer."""
        line = b""
        with contextlib.suppress(ConnectionError), connection.makefile("rb") as requests:
            line = requests.readline()
        if not line.endswith(b"\n"):
            return False
        request = json.loads(line)
        if "functions" in request:
            reply = self._load(request)
        else:
            reply = self._functions[request["index"]].call(request["arguments"], self._propagated)
        with contextlib.suppress(ConnectionError):
            connection.sendall(host.encode(reply))
        return True

    def _load(self, request: Json) -> Json:
        own = enumerate(reward for reward in self._rewards if not isinstance(reward, str))

        def find(spec: Json) -> tuple[Callable[..., Any], str | None]:
            if spec.get("module") != CALLER:
                return host.find_function(spec)
            index, function = next(own)
            source = self._folder / f"reward_{index}.py"
            source.write_bytes(source_of(function).encode(errors="replace"))
            return function, str(source)

        self._functions, reply = host.load(request, self._loop, find)
        return reply

    def close(self) -> None:
        self._resources.close()
