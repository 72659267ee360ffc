"""Loads the user's reward functions, and calls them for brood on this process's main thread.

Standard input is a socket that carries a line of JSON each way for each request: first the functions to load, and then
one call after another. `mod.rs` has the types of these messages. Standard output starts as a file for stack dumps.
It runs on Python 3.9 and later, with the standard library alone. The `brood` package imports it too, to serve the
functions of its own process.
"""

# Whatever a reward raises is reported, `sys.exit` and math-verify's timeouts too, which are not `Exception`s.
# ruff: noqa: BLE001

from __future__ import annotations

import asyncio
import faulthandler
import functools
import gc
import importlib
import importlib.util
import inspect
import json
import linecache
import math
import os
import reprlib
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, TextIO

Json = dict[str, Any]
ErrorTypes = tuple[type[BaseException], ...]

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
# The arguments of verl's functions for one answer, and those of its functions for a batch.
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
# The other fields of `transformers.TrainerState` that mean something here.
TRAINER_STATE = {"is_local_process_zero": True, "is_world_process_zero": True, "best_metric": None, "log_history": ()}
MAX_TRACEBACK_CHARS = 8000


class LoadError(Exception):
    """A function cannot be used, for a reason that needs no traceback."""


class MissingColumn(Exception):
    """Its arguments are the column, and advice."""


class BadValue(Exception):
    """Its arguments are the name of a `Fault`, and what was returned."""


class Reply:
    """What one call made of its answers."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.values: list[float | None] = []
        self.faults: list[tuple[int, Json]] = []
        self.metrics: dict[str, list[float]] = {}
        self.extras: dict[str, dict[int, Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        logged = self.extras.setdefault(str(column), {})
        logged.update(enumerate(values, len(logged)))

    def add_fault(self, name: str, detail: str) -> None:
        self.faults.append((len(self.values), {name: detail}))
        self.values.append(None)

    def add_value(self, value: Any) -> None:
        try:
            self.values.append(to_number(value))
        except BadValue as bad:
            self.add_fault(*bad.args)

    def add_verl_value(self, value: Any) -> None:
        if isinstance(value, Mapping) and "score" in value:
            for key in value:
                if key != "score":
                    self.extras.setdefault(str(key), {})[len(self.values)] = value[key]
            value = value["score"]
        self.add_value(value)

    def to_json(self) -> Json:
        metrics = {name: sum(value / len(values) for value in values) for name, values in self.metrics.items()}
        extras = [(at, name, to_scalar(value)) for name, column in self.extras.items() for at, value in column.items()]
        return {"values": self.values, "faults": self.faults, "metrics": metrics, "extras": extras}


def to_number(value: Any) -> float | None:
    """Takes whatever `float` does, such as the scalars of numpy and torch, but a string."""
    if value is None:
        return None
    if isinstance(value, (str, bytes, bytearray)):
        raise BadValue("not_a_number", f"the string {reprlib.repr(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    except (TypeError, ValueError, RuntimeError):
        raise BadValue("not_a_number", reprlib.repr(value)) from None
    if not math.isfinite(number):
        raise BadValue("not_finite", str(number))
    return number


def to_list(returned: Any) -> list[Any]:
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if isinstance(returned, (str, bytes, Mapping, set)) or not isinstance(returned, Iterable):
        raise BadValue("not_a_list", reprlib.repr(returned))
    return list(returned)


def to_scalar(value: Any) -> str | float | None:
    """A logged value, as something that JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str) or (isinstance(value, (int, float)) and abs(value) < 1e300):
        return value
    return str(value)


def describe(error: BaseException) -> str:
    """The traceback, without the frames of this script, of importlib and of asyncio that lead to the user's code."""
    frames = error.__traceback__
    while frames is not None:
        module = frames.tb_frame.f_globals.get("__name__", "")
        if frames.tb_frame.f_globals is not globals() and module.partition(".")[0] not in ("importlib", "asyncio"):
            break
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-MAX_TRACEBACK_CHARS:].rstrip()


class EventLoop:
    """One loop for all calls, so that a function may keep a client or a semaphore from one to the next."""

    def __init__(self, timeout: float, stack_dump: TextIO) -> None:
        self.timeout = timeout
        self.stack_dump = stack_dump
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)

    def resolve(self, returned: Any) -> Any:
        if not inspect.isawaitable(returned):
            return returned
        asyncio.set_event_loop(self.loop)
        # At the timeout the thread's stack shows only the loop, and not what its tasks wait for.
        timer = self.loop.call_later(0.8 * self.timeout, self.dump_tasks)
        try:
            return self.loop.run_until_complete(returned)
        finally:
            timer.cancel()

    def resolve_each(self, returned: list[Any]) -> list[Any]:
        """Awaits all that can be awaited at once. An exception takes the place of its result."""
        waiting = {index: value for index, value in enumerate(returned) if inspect.isawaitable(value)}
        if waiting:
            for index, value in zip(waiting, self.resolve(gather(waiting.values()))):
                returned[index] = value
        return returned

    def dump_tasks(self) -> None:
        for task in list(asyncio.all_tasks(self.loop))[:3]:
            task.print_stack(file=self.stack_dump)
        self.stack_dump.flush()


async def gather(awaitables: Iterable[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*awaitables, return_exceptions=True)


class Function:
    """A reward function, and the convention that the names of its parameters show."""

    def __init__(self, function: Callable[..., Any], columns: list[str], loop: EventLoop) -> None:
        self.function = function
        self.columns = columns
        self.loop = loop
        # A torch module is called through a `__call__` that takes anything.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.names = {each.name for each in named}
        self.verl_names: tuple[str, ...] = ()
        if "solution_str" in self.names and "completions" not in self.names:
            self.verl_names = VERL_ARGUMENTS
        elif "solution_strs" in self.names:
            self.verl_names = VERL_BATCH_ARGUMENTS
        for each in named:
            if each.default is each.empty:
                self.check_available(each.name)

    def check_available(self, name: str) -> None:
        if name in self.verl_names:
            column = VERL_ARGUMENTS[self.verl_names.index(name)]
            if column == "ground_truth" and not {"reward_model", "ground_truth"} & set(self.columns):
                raise MissingColumn("reward_model", 'give each record {"reward_model": {"ground_truth": ...}}')
            if column == "data_source" and column not in self.columns:
                raise MissingColumn(column, "add it, or give that parameter a default")
        elif self.verl_names or (name not in TRL_ARGUMENTS and name not in self.columns):
            advice = "add or rename a column, or give that parameter a default"
            if self.verl_names:
                raise LoadError(f"verl's form has no argument {name!r}; give that parameter a default")
            if not self.takes_any or name in ("prompt", "completion"):
                advice += ". A reward is f(prompts, completions, **columns) as in TRL, or has verl's solution_str"
            raise MissingColumn(name, advice)

    def invoke(self, arguments: Json) -> Any:
        """TRL and verl pass everything. Leaving out what a function does not take spares it a `**kwargs`."""
        if not self.takes_any:
            arguments = {name: value for name, value in arguments.items() if name in self.names}
        return self.function(**arguments)

    def call(self, arguments: Json, propagated: ErrorTypes = ()) -> Json:
        """Exceptions of the `propagated` types are raised, and all others become faults in the reply."""
        reply = Reply(len(arguments["completions"]))
        try:
            if self.verl_names == VERL_ARGUMENTS:
                self.call_verl(arguments, reply, propagated)
            elif self.verl_names == VERL_BATCH_ARGUMENTS:
                self.call_verl_batch(arguments, reply)
            else:
                self.call_trl(arguments, reply)
            return {"returned": reply.to_json()}
        except BadValue as bad:
            return {"fault": {bad.args[0]: bad.args[1]}}
        except propagated:
            raise
        except BaseException as error:
            return {"fault": {"raised": self.describe(error)}}

    def describe(self, error: BaseException) -> str:
        if isinstance(error, KeyError) and self.takes_any and not self.verl_names and str(error)[1:-1] not in self.columns:
            return f"{describe(error)}\nIf {error} is meant to be a column, the data lacks it. It has {self.columns}."
        return describe(error)

    def call_trl(self, arguments: Json, reply: Reply) -> None:
        arguments["trainer_state"] = SimpleNamespace(**arguments["trainer_state"], **TRAINER_STATE)
        arguments["log_metric"] = reply.log_metric
        arguments["log_extra"] = reply.log_extra
        for value in to_list(self.loop.resolve(self.invoke(arguments))):
            reply.add_value(value)

    def call_verl(self, arguments: Json, reply: Reply, propagated: ErrorTypes) -> None:
        returned: list[Any] = []
        for index in range(reply.count):
            try:
                returned.append(self.invoke(verl_arguments(arguments, index)))
            except propagated:
                raise
            except BaseException as error:
                returned.append(error)
        for value in self.loop.resolve_each(returned):
            if isinstance(value, propagated):
                raise value
            if isinstance(value, BaseException):
                reply.add_fault("raised", describe(value))
            else:
                reply.add_verl_value(value)

    def call_verl_batch(self, arguments: Json, reply: Reply) -> None:
        rows = [verl_arguments(arguments, index) for index in range(reply.count)]
        names = zip(VERL_ARGUMENTS, VERL_BATCH_ARGUMENTS)
        batch = {plural: [row[name] for row in rows] for name, plural in names if name in rows[0]}
        for value in to_list(self.loop.resolve(self.invoke(batch))):
            reply.add_verl_value(value)


def verl_arguments(arguments: Json, index: int) -> Json:
    """What verl passes for one answer, from TRL's arguments for a batch."""
    completion = arguments["completions"][index]
    row = {"solution_str": completion if isinstance(completion, str) else completion[0]["content"]}
    if "data_source" in arguments:
        row["data_source"] = arguments["data_source"][index]
    if "reward_model" in arguments:
        reward_model = arguments["reward_model"][index]
        if not isinstance(reward_model, dict) or "ground_truth" not in reward_model:
            raise ValueError(f'the column "reward_model" holds {reprlib.repr(reward_model)}, with no "ground_truth"')
        row["ground_truth"] = reward_model["ground_truth"]
    elif "ground_truth" in arguments:
        row["ground_truth"] = arguments["ground_truth"][index]
    extra_info = arguments["extra_info"][index] if "extra_info" in arguments else None
    if extra_info is None or isinstance(extra_info, dict):
        extra_info = {"num_turns": None, "rollout_reward_scores": {}, **(extra_info or {})}
    row["extra_info"] = extra_info
    return row


@functools.cache
def import_file(path: str, source: bytes) -> ModuleType:
    """Runs `source` as the module at `path`, with its siblings importable as they are for a script."""
    folder = os.path.dirname(os.path.realpath(path))
    name = os.path.splitext(os.path.basename(path))[0].replace(".", "_")
    taken = None if name in sys.modules else importlib.util.find_spec(name)
    if name in sys.modules or (taken is not None and taken.origin != path):
        # A file may have the name of a package that it imports, as verl's `math_verify.py` has.
        name = f"brood_reward_{len(sys.modules)}"
        sys.path.append(folder)
    else:
        sys.path.insert(0, folder)
    code = compile(source, path, "exec", dont_inherit=True)
    # Tracebacks show the lines that ran, whatever the file holds by then.
    linecache.cache[path] = (len(source), None, importlib.util.decode_source(source).splitlines(True), path)
    module = ModuleType(name)
    module.__file__ = path
    sys.modules[name] = module
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    exec(code, vars(module))  # noqa: S102
    return module


def find_function(spec: Json) -> tuple[Callable[..., Any], str | None]:
    """The function, and the file that defines it."""
    if "module" in spec:
        sys.path.insert(0, os.getcwd())
        module = importlib.import_module(spec["module"])
    else:
        module = import_file(spec["path"], spec["source"].encode("latin-1"))
    found: Any = module
    for name in spec["name"].split("."):
        if not hasattr(found, name):
            members = getattr(found, "__dict__", {}).items()
            others = [key for key, value in members if inspect.isfunction(value) and not key.startswith("_")]
            others = others or getattr(found, "__all__", [])
            raise LoadError(f"{spec.get('path', module.__name__)} has no {name!r}; its functions are {others[:20]}")
        found = getattr(found, name)
    if inspect.isclass(found):
        raise LoadError(f"it is a class; make one in the file, as in `reward = {found.__name__}()`, and name that")
    if not callable(found):
        raise LoadError(f"it is {reprlib.repr(found)}, not a function")
    code = getattr(inspect.unwrap(found), "__code__", None)
    return found, code.co_filename if code is not None else getattr(module, "__file__", None)


def load(
    request: Json, loop: EventLoop, find: Callable[[Json], tuple[Callable[..., Any], str | None]]
) -> tuple[list[Function], Json]:
    functions = []
    files = []
    for index, spec in enumerate(request["functions"]):
        try:
            function, file = find(spec)
            functions.append(Function(function, request["columns"], loop))
            files.append(file)
        except MissingColumn as missing:
            return [], {"missing_column": {"index": index, "column": missing.args[0], "advice": missing.args[1]}}
        except LoadError as error:
            return [], {"failed": {"index": index, "cause": str(error)}}
        except BaseException as error:
            cause = f"its import failed\n{describe(error)}"
            if isinstance(error, ModuleNotFoundError):
                cause += f"\nInstall it for {sys.executable}, or pass --python with an interpreter that has it."
            return [], {"failed": {"index": index, "cause": cause}}
    return functions, {"files": files}


def encode(message: Json) -> bytes:
    return json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"


def take_streams() -> tuple[socket.socket, TextIO]:
    """Moves brood's two streams out of the rewards' reach. They read nothing, and print to standard error."""
    channel = socket.socket(fileno=os.dup(0))
    stack_dump = os.fdopen(os.dup(1), "w", errors="replace")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = os.fdopen(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
    return channel, stack_dump


def main() -> None:
    # brood decides when rewards stop. And a group in the background may be stopped for printing, unless it says this.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    channel, stack_dump = take_streams()
    faulthandler.enable(stack_dump, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack_dump, all_threads=False, chain=True)
    # A line without its end means that brood is gone.
    requests = (json.loads(line) for line in channel.makefile("rb") if line.endswith(b"\n"))
    for first in requests:
        functions, loaded = load(first, EventLoop(first["timeout"], stack_dump), find_function)
        # Each batch makes thousands of objects, and the collector would walk all of torch's for them again and again.
        gc.freeze()
        channel.sendall(encode(loaded))
        for request in requests:
            channel.sendall(encode(functions[request["index"]].call(request["arguments"])))


if __name__ == "__main__":
    try:
        main()
    except ConnectionError:
        pass  # brood is gone.
