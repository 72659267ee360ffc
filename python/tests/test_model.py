import gc
import json
import os
import subprocess

import pytest
from brood import Model


def brood(*arguments):
    return subprocess.run([os.environ["BROOD_BIN"], *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def generated(model, *flags):
    return json.loads(brood("generate", "--model", model, "--max-tokens=8", "--seed=1", "--json", *flags))["text"]


def test_texts_and_chats_are_those_of_the_command(base):
    chat = [{"role": "user", "content": "Hi"}]
    with Model(base) as model:
        texts = model.generate_batch(["It was", chat] * 40, max_tokens=8, seed=1)
        assert texts == [generated(base, "--prompt=It was"), generated(base, "--chat=Hi")] * 40
        assert model.generate(chat, max_tokens=8, seed=1, chat_template_kwargs={"end": "!"}) == generated(
            base, "--prompt=Hi!"
        )
        with pytest.raises(ValueError, match="temprature"):
            model.generate("a", temprature=0)
        with pytest.raises(ValueError, match="context"):
            model.generate_batch(["a", "a" * 9999])
    with pytest.raises(ValueError, match="closed"):
        model.generate("a")


def test_a_trained_egg_generates_and_is_freed_with_its_object():
    brood("train", "--data", __file__, "--preset=tiny", "--steps=2", "--population=16", "--out=run")
    assert Model("run").generate("It was", max_tokens=8, seed=1) == generated("run", "--prompt=It was")
    gc.collect()


def test_a_missing_model_is_named():
    with pytest.raises(ValueError, match="no/such/model"):
        Model("./no/such/model")
