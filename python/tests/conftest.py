"""The tests run the program that BROOD_BIN names, or else the one that `cargo build` made."""

import json
import os
import shutil
import signal
import string
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
os.environ.setdefault("BROOD_BIN", str(ROOT / "target/debug/brood"))
# A shell starts its background jobs with SIGINT ignored, and Python then leaves it so.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A Llama of random weights, with a token for each ASCII character, and none that ends a text."""
    folder = tmp_path_factory.mktemp("base")
    fixture = ROOT / "models/tests/fixtures/llama_odd"
    shutil.copy(fixture / "model.safetensors", folder)
    config = {**json.loads((fixture / "config.json").read_text()), "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    tokens = [*(f"<{number}>" for number in range(31)), *string.printable]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": []},
        "decoder": {"type": "Fuse"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}{{ end or '>' }}")
    return folder


@pytest.fixture(autouse=True)
def leaves_nothing_behind(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, and must leave no process and no temporary file."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"DEVICE": "cpu", "THREADS": "1", "LISTEN": "127.0.0.1:0", "CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(f"BROOD_{name}", str(value))
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setenv("TMPDIR", scratch)
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        yield
        assert os.listdir(scratch) == []
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
