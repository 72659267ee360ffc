#!/usr/bin/env python3
"""Continue a prompt through brood's C API: once by streaming, and once by choosing each token from the logits.

Usage: generate.py LIBRARY MODEL PROMPT
"""

import ctypes
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_size_t, c_uint32, c_void_p

TOKENS = 20

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]
OnToken = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_uint32, ctypes.c_double, c_void_p, c_size_t)


class Feed(ctypes.Structure):
    _fields_ = (("slot", c_size_t), ("ids", POINTER(c_uint32)), ("count", c_size_t), ("logits", POINTER(c_float)))


def load_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.brood_last_error.restype = c_char_p
    library.brood_open.argtypes = [c_char_p, c_char_p, POINTER(c_void_p)]
    library.brood_close.argtypes, library.brood_close.restype = [c_void_p], None
    library.brood_vocabulary_size.argtypes, library.brood_vocabulary_size.restype = [c_void_p], c_size_t
    library.brood_encode.argtypes = [c_void_p, c_char_p, POINTER(c_uint32), c_size_t, POINTER(c_size_t)]
    library.brood_decode.argtypes = [c_void_p, POINTER(c_uint32), c_size_t, c_char_p, c_size_t, POINTER(c_size_t)]
    library.brood_generate.argtypes = [c_void_p, c_char_p, c_char_p, OnToken, c_void_p, POINTER(c_char_p)]
    library.brood_step.argtypes = [c_void_p, POINTER(Feed), c_size_t]
    library.brood_clear.argtypes = [c_void_p, c_size_t]
    return library


def as_json(value: object) -> bytes:
    return json.dumps(value).encode()


class Model:
    def __init__(self, library: ctypes.CDLL, name: str, **options: object) -> None:
        self.library, self.handle = library, c_void_p()
        self.check(library.brood_open(name.encode(), as_json(options), byref(self.handle)))

    def check(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(self.library.brood_last_error().decode())

    def close(self) -> None:
        self.library.brood_close(self.handle)
        self.handle = c_void_p()

    def encode(self, prompt: Prompt) -> list[int]:
        size = c_size_t()
        self.check(self.library.brood_encode(self.handle, as_json(prompt), None, 0, byref(size)))
        ids = (c_uint32 * size.value)()
        self.check(self.library.brood_encode(self.handle, as_json(prompt), ids, len(ids), byref(size)))
        return list(ids)

    def decode(self, ids: Sequence[int]) -> str:
        array, size = (c_uint32 * len(ids))(*ids), c_size_t()
        self.check(self.library.brood_decode(self.handle, array, len(ids), None, 0, byref(size)))
        text = ctypes.create_string_buffer(size.value)
        self.check(self.library.brood_decode(self.handle, array, len(ids), text, len(text), byref(size)))
        return text.raw.decode()

    def generate(self, prompt: Prompt, show: Callable[[str], object], **sampling: object) -> str:
        """Call `show` with each piece of text, and return the finish reason."""
        failures: list[BaseException] = []

        def on_token(_user: object, _id: int, _logprob: float, text: int, size: int) -> int:
            try:
                show(ctypes.string_at(text, size).decode())
            except BaseException as failure:  # noqa: BLE001 (ctypes would print it and go on)
                failures.append(failure)
            return len(failures)

        reason, callback = c_char_p(), OnToken(on_token)
        arguments = (as_json(prompt), as_json(sampling), callback, None, byref(reason))
        self.check(self.library.brood_generate(self.handle, *arguments))
        if failures:
            raise failures[0]
        return (reason.value or b"").decode()

    def step(self, feeds: Mapping[int, Sequence[int]], logits: bool = True) -> list[list[float]]:
        """Feed each slot its ids as one batch, and return each one's next logits."""
        size = self.library.brood_vocabulary_size(self.handle)
        rows = [(c_float * size)() if logits else None for _ in feeds]
        batch = [
            Feed(slot, (c_uint32 * len(ids))(*ids), len(ids), row) for (slot, ids), row in zip(feeds.items(), rows)
        ]
        self.check(self.library.brood_step(self.handle, (Feed * len(batch))(*batch), len(batch)))
        return [list(row or ()) for row in rows]

    def clear(self, slot: int) -> None:
        self.check(self.library.brood_clear(self.handle, slot))


def greedy_by_steps(model: Model, prompt: Prompt) -> str:
    ids = model.encode(prompt)
    if len(ids) > 1:
        model.step({0: ids[:-1]}, logits=False)
    for _ in range(TOKENS):
        [logits] = model.step({0: ids[-1:]})
        ids.append(logits.index(max(logits)))
    model.clear(0)
    return model.decode(ids[-TOKENS:])


def main(library: str, name: str, prompt: str) -> None:
    model = Model(load_library(library), name, slots=1)
    try:
        reason = model.generate(prompt, sys.stdout.write, max_tokens=TOKENS, temperature=0, ignore_eos=True)
        print(f" [{reason}]")
        print(greedy_by_steps(model, prompt))
    finally:
        model.close()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
