#!/usr/bin/env python3
"""Write expected.json: random tokenizer folders, with the ids and text that transformers 5.17 gives for each."""
import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import transformers

TEXTS = ["a <s>b</s> <t>  12\n\n3", " <|endoftext|>e\u0301's <u> a<mask><n>b <v>", "ab"]
TEMPLATE = "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ own_token }} {{ messages[0].content }}"
ADDED = ["<s>", "</s>", "<t>", "<|endoftext|>"]
CLASSES = {
    "sentence_piece": ["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer", "PreTrainedTokenizerFast"],
    "byte_level": ["GPT2Tokenizer", "Qwen2TokenizerFast", "Qwen3_5Tokenizer", "TokenizersBackend"],
}
MODEL_TYPES = {"sentence_piece": ["llama", "mistral", "gemma3_text"], "byte_level": ["llama", "qwen2", "qwen3", "mistral"]}


def base(pieces: str, merges: list[str], byte_fallback: bool, **steps: Any) -> dict[str, Any]:
    tokens = ["<unk>", *ADDED[:2], *dict.fromkeys(pieces), *(merge.replace(" ", "") for merge in merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {"model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": byte_fallback}} | steps


def replace(text: str, replacement: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": text}, "content": replacement}


LETTERS = "".join(sorted(set("".join(TEXTS)) - set(" \n\u0301")))
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
BASES = {
    "sentence_piece": base(
        LETTERS + "▁\n", ["▁ a", "▁ ▁", "a b"], True,
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        decoder={"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]},
    ),
    "byte_level": base(
        LETTERS + "ĠĊÌģÃ©", ["Ġ a", "Ġ Ġ", "Ċ Ċ", "1 2", "' s"], False,
        pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]},
        decoder=BYTE_LEVEL,
    ),
}


def random_folder(rng: random.Random, kind: str) -> dict[str, Any]:
    """The files by name. The one under `tokenizer.json` holds only what is to be added to the base."""
    vocabulary = BASES[kind]["model"]["vocab"]

    def some(**settings: Any) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if rng.random() < 0.35}

    def flags(content: str) -> dict[str, Any]:
        chances = {"lstrip": 0.2, "rstrip": 0.2, "single_word": 0.1, "normalized": 0.3, "special": 0.7}
        return {"content": content} | {flag: rng.random() < chance for flag, chance in chances.items()}

    def numbered(tokens: list[str]) -> dict[int, str]:
        new = iter(range(len(vocabulary), 999))
        return {vocabulary[token] if token in vocabulary else next(new): token for token in tokens}

    config = some(
        bos_token="<s>", eos_token=rng.choice(["</s>", "<t>", None]), pad_token=flags("<n>") | {"__type": "AddedToken"},
        own_token="<v>", additional_special_tokens=["<u>"], extra_special_tokens=rng.choice([{}, ["<v>"], {"x_token": "<u>"}]),
        legacy=rng.random() < 0.5, add_prefix_space=rng.random() < 0.5, add_bos_token=True, add_eos_token=True,
        split_special_tokens=rng.random() < 0.3,
    )
    if rng.random() < 0.85:
        config["tokenizer_class"] = rng.choice(CLASSES[kind])
    if rng.random() < 0.5:
        config["added_tokens_decoder"] = {id: flags(token) for id, token in numbered(ADDED[: rng.randint(2, 4)]).items()}
    files = {
        "config.json": {"model_type": rng.choice(MODEL_TYPES[kind])},
        "tokenizer_config.json": config | {"chat_template": TEMPLATE},
        "tokenizer.json": {"added_tokens": [{"id": id} | flags(token) for id, token in numbered(ADDED[: rng.randint(1, 3)]).items()]},
    }
    if rng.random() < 0.4:
        files["added_tokens.json"] = {token: id for id, token in numbered(ADDED[2:] + ["<u>"]).items()}
    if rng.random() < 0.4:
        files["special_tokens_map.json"] = some(bos_token=flags("<t>"), eos_token="<u>", additional_special_tokens=["<n>"])
    if kind == "byte_level" and "tokenizer_class" in config and files["config.json"]["model_type"] == "qwen2":
        del files["tokenizer.json"]  # vocab.json and merges.txt take its place.
    return files


def expected(kind: str, files: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(BASES[kind] | content if name == "tokenizer.json" else content))
        if "tokenizer.json" not in files:
            Path(folder, "vocab.json").write_text(json.dumps(BASES[kind]["model"]["vocab"]))
            Path(folder, "merges.txt").write_text("\n".join(["#version: 0.2", *BASES[kind]["model"]["merges"]]))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(text)["input_ids"] for text in TEXTS]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": TEXTS[2]}], return_dict=False)
    tokenizer.backend_tokenizer.normalizer = None  # Or `decode` fails to skip a special token that is normalized.
    skipped = [id for id in tokenizer.added_tokens_decoder if not tokenizer.decode([id], skip_special_tokens=True)]
    return {"base": kind, "files": files, "ids": ids, "chat": chat, "skipped": skipped, "size": len(tokenizer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=60)
    rng = random.Random(0)
    kinds = rng.choices(list(BASES), k=parser.parse_args().cases)
    cases = ",\n".join(json.dumps(expected(kind, random_folder(rng, kind)), separators=(",", ":")) for kind in kinds)
    text = f'{{"texts": {json.dumps(TEXTS)},\n"bases": {json.dumps(BASES)},\n"cases": [\n{cases}\n]}}\n'
    Path(__file__).with_name("expected.json").write_text(text)


if __name__ == "__main__":
    main()
