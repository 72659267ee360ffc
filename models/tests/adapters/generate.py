#!/usr/bin/env python3
"""Write a LoRA adapter for each case, and beside it the log-probabilities that PEFT gives with it in float32.

Needs torch, transformers 5.17 and peft 0.22. An adapter names its base by its path from the `models` folder.
"""
import json
import os
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

IDS = [9, 8, 70, 11, 40, 41, 100, 9, 33]
# A base from the fixtures, and the adapter's settings. The head of qwen2_odd and gemma3_odd is tied.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "patterns": (
        "qwen3_odd",
        {
            "target_modules": "all-linear", "use_rslora": True, "bias": "all", "modules_to_save": ["norm"],
            "rank_pattern": {"k_proj": 3}, "alpha_pattern": {r"layers\.1\..*_proj": 1.5},
        },
    ),
    "embeddings": ("gemma3_odd", {"target_modules": ["embed_tokens", "q_proj"]}),
    "head": ("qwen2_odd", {"target_modules": ["lm_head"]}),
    "copied_head": ("gemma3_odd", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
}


@torch.no_grad()
def write(folder: Path, base: str, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    path = f"tests/fixtures/{base}"
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_embedding_layers="embed_tokens" in settings["target_modules"])
    (folder / "README.md").unlink()
    logprobs = model.eval()(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1)
    expected = {"ids": IDS, "logprobs": [round(logprobs[i, id].item(), 6) for i, id in enumerate(IDS[1:])]}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.chdir(Path(__file__).parents[2])
    for name, (base, settings) in CASES.items():
        write(Path("tests/adapters", name), base, settings)
