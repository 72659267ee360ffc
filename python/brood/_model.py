"""`Model`, which keeps a `brood serve` of its own."""

from __future__ import annotations

import http.client
import json
import os
import re
import secrets
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http import HTTPStatus
from socket import SHUT_RDWR
from typing import Any, Union

from ._data import StrPath
from ._program import POLL_SECONDS, Json, Program, as_flags
from ._progress import Progress

Prompt = Union[str, Sequence[Mapping[str, Any]]]

SERVED_NAME = "model"
# The sequences that are decoded together.
BATCH = 64
# These are meant for a server that the user starts.
UNSET_VARIABLES = ("BROOD_ADVERTISE", "BROOD_API_KEY_FILE", "BROOD_CONFIG", "BROOD_TLS_CERT", "BROOD_TLS_KEY")


class Model:
    """A model that generates text. It stays loaded until it is closed, as a `with` block does, or garbage-collected.

    Args:
        model: A hub id, a folder in the Hugging Face layout, a run folder of either kind, or an EGG file.
        device: "auto", "cpu", "cuda" or "cuda:N".
        dtype: Convert a pretrained model to "f32", "f16", "bf16" or "int8".
    """

    def __init__(self, model: StrPath, *, device: str | None = None, dtype: str | None = None) -> None:
        self._program = Program()
        self._close = weakref.finalize(self, close_if_owner, self._program, os.getpid())
        # Other users of the machine can reach the port.
        self._key = secrets.token_hex(24)
        flags = {"model": f"{SERVED_NAME}={os.fspath(model)}", "device": device, "dtype": dtype, "batch": BATCH}
        try:
            self._program.start(
                ["serve", "--listen=127.0.0.1:0", "--workers=1", *as_flags(flags)],
                {
                    **dict.fromkeys(UNSET_VARIABLES, ""),
                    "BROOD_API_KEY": self._key,
                    "BROOD_TOKEN": secrets.token_hex(24),
                },
            )
            self._port = self._await_port()
            while self._exchange(self._connect(), "/health")[0] != HTTPStatus.OK:
                time.sleep(POLL_SECONDS)
        except BaseException:
            self.close()
            raise

    def generate(self, prompt: Prompt, *, max_tokens: int = 256, **sampling: Any) -> str:
        """Continues a text, or answers a list of messages.

        `sampling` takes the server's parameters, such as `temperature` (1 by default, and 0 for greedy), `top_p`,
        `seed`, `stop`, `response_format` and `chat_template_kwargs`.
        """
        return self.generate_batch([prompt], max_tokens=max_tokens, **sampling)[0]

    def generate_batch(self, prompts: Sequence[Prompt], *, max_tokens: int = 256, **sampling: Any) -> list[str]:
        """As `generate`, for many prompts that are decoded together."""
        if not self._close.alive:
            raise ValueError("the model is closed")
        if isinstance(prompts, str):
            raise TypeError("prompts is one string; give a list, or call generate")
        for name in sampling.keys() & {"model", "messages", "n", "stream"}:
            raise TypeError(f"generate takes no {name!r}; it returns one text for each prompt")
        parameters = {"model": SERVED_NAME, "max_tokens": max_tokens, **sampling}
        connections: list[http.client.HTTPConnection] = []

        def complete(prompt: Prompt) -> str:
            connection = self._connect()
            connections.append(connection)
            return self._complete(connection, prompt, parameters)

        threads = ThreadPoolExecutor(BATCH)
        try:
            return list(threads.map(complete, prompts))
        finally:
            # After an error or Ctrl-C, the server drops the requests whose connections are gone.
            threads.shutdown(wait=False, cancel_futures=True)
            for sock in [connection.sock for connection in connections]:
                with suppress(OSError):
                    if sock is not None:
                        sock.shutdown(SHUT_RDWR)

    def close(self) -> None:
        """Frees the model's memory."""
        self._close()

    def __enter__(self) -> Model:  # noqa: PYI034 (`Self` needs Python 3.11)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _await_port(self) -> int:
        """Until then the log tells of downloads."""
        progress = Progress(is_quiet=False)
        while self._program.is_running():
            for entry in self._program.read_log():
                listening = re.fullmatch(r"server: listening at .*:(\d+)", entry["message"])
                if listening:
                    return int(listening[1])
                progress.show([entry])
            time.sleep(POLL_SECONDS)
        raise self._program.failure()

    def _connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self._port)

    def _complete(self, connection: http.client.HTTPConnection, prompt: Prompt, parameters: Json) -> str:
        if isinstance(prompt, str):
            status, body = self._exchange(connection, "/v1/completions", {**parameters, "prompt": prompt})
        else:
            status, body = self._exchange(connection, "/v1/chat/completions", {**parameters, "messages": prompt})
        answer = json.loads(body)
        if status != HTTPStatus.OK:
            is_bad_input = status in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            raise (ValueError if is_bad_input else RuntimeError)(answer["error"]["message"])
        [choice] = answer["choices"]
        if "token_ids" in choice and not parameters.get("return_token_ids"):
            raise ValueError("the model has no tokenizer, so its tokens have no text")
        return str(choice["text"] if isinstance(prompt, str) else choice["message"]["content"])

    def _exchange(
        self, connection: http.client.HTTPConnection, path: str, body: Json | None = None
    ) -> tuple[int, bytes]:
        encoded = None if body is None else json.dumps(body).encode()
        try:
            with closing(connection):
                connection.request(
                    "GET" if body is None else "POST", path, encoded, {"Authorization": f"Bearer {self._key}"}
                )
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            if self._program.is_running():
                raise RuntimeError(f"lost the connection to brood: {error}") from error
            raise self._program.failure() from None


def close_if_owner(program: Program, owner: int) -> None:
    """A forked copy of this process must leave the server to its parent."""
    if os.getpid() == owner:
        program.close()
