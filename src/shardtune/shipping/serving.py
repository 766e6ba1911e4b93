"""The command that serves a result. vLLM's flags and limits are those of its version 0.35."""

import json
import math
import os
import re
import shlex
from dataclasses import dataclass
from typing import Any

from safetensors import safe_open

from shardtune.model.inherited import QUANTISED_EXPERTS
from shardtune.options.templates import template_settings
from shardtune.output.history import read_object
from shardtune.shipping.result import GGUF, MODELFILE, Result

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes
_HALF = {"bf16": "bfloat16", "fp16": "float16"}  # its LoRA kernels have no fp32
_OF_VISION = re.compile(r"\.(visual|vision_\w+|embed_vision|multi_modal_projector|connector)\.")


@dataclass(frozen=True)
class Advice:
    text: str
    commands: list[list[str]]

    def lines(self) -> list[str]:
        return [*map(shlex.join, self.commands)]

    def __str__(self) -> str:
        return "\n  ".join([self.text, *self.lines()])


def how_to_serve(result: Result, place: str, base: str, revision: str | None) -> Advice | None:
    """`place` and `base` are how the reader finds the result's folder and its base. None for a masked model."""
    name = re.sub(r"[^a-z0-9]+", "-", result.name.lower()).strip("-")[:64] or "tuned"
    settings = json.dumps(found) if (found := template_settings(result.run)) else ""
    if result.is_gguf:
        llama_cpp = ["llama-server", "--model", os.path.join(place, GGUF), "--jinja"]
        llama_cpp += ["--chat-template-kwargs", settings] * bool(settings)
        ollama = ["ollama", "create", name, "--file", os.path.join(place, MODELFILE)]
        return Advice("Serve it with llama.cpp, or add it to Ollama:", [llama_cpp, ollama])
    if result.task == "fill-mask":
        return None
    trust = ["--trust-remote-code"] * result.trust_remote_code
    own = trust + ["--default-chat-template-kwargs", settings] * bool(settings)
    system = " Requests should send the system message of the training." * bool(result.run.get("system"))
    if not result.adapter:
        words = ["vllm", "serve", place, "--served-model-name", name]
        words += ["--runner", "pooling"] * (result.task == "text-classification")
        words += ["--dtype", "float32"] * (result.config.get("dtype") == "float32")  # auto would round it
        return Advice(f"Serve it with vLLM, as the model {name}.{system}", [words + own])
    if obstacle := _obstacle(result):
        merged = "merged" if place == "." else f"{place}-merged"
        words = ["shardtune", "export", "--adapter_name_or_path", place, "--output_dir", merged]
        words += ["--model_name_or_path", base] * (base != result.base)
        words += ["--trust_remote_code", "true"] * result.trust_remote_code + ["--text_only", "true"] * result.text_only
        return Advice(f"To serve it with vLLM, merge it first, since {obstacle}:", [words])
    words = ["vllm", "serve", base, *(["--revision", revision] if revision else []), *own]
    return Advice(f"Serve it with vLLM, as the model {name}.{system}", [words + _adapter_flags(result, place, name)])


def local_advice(result: Result, place: os.PathLike[str]) -> Advice | None:
    return how_to_serve(result, os.path.abspath(place), str(result.base), result.revision)


def _adapter_flags(result: Result, place: str, name: str) -> list[str]:
    adapter, module = result.adapter, f"{name}={place}"
    words = ["--enable-lora", "--max-lora-rank", str(next(rank for rank in _RANKS if rank >= _rank(adapter)))]
    if has_experts := bool(adapter.get("target_parameters")):
        words.append("--enable-mixed-moe-lora-format")
    if has_experts or {"=", ","} & {*place}:
        module = json.dumps({"name": name, "path": place} | ({"is_3d_lora_weight": True} if has_experts else {}))
    words += ["--lora-modules", module]
    if dtype := _HALF.get(result.summary.get("dtype") or result.run.get("dtype", "")):
        words += ["--dtype", dtype]
    if _rounding(result):
        words += ["--quantization", "bitsandbytes"]
    # Without these two, it would take the base's template, and stop only at the base's end tokens.
    if (result.folder / "chat_template.jinja").exists():
        words += ["--chat-template", os.path.join(place, "chat_template.jinja")]
    if (result.folder / "generation_config.json").exists():
        words += ["--generation-config", place]
    return words


def _rank(adapter: dict[str, Any]) -> int:
    """As saved: PiSSA, OLoRA and an exact average have raised it, and stacked experts may have twice as much."""
    return int(max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()]))


def _rounding(result: Result) -> dict[str, Any]:
    """How the training quantised a base that is not stored so."""
    is_stored = getattr(result.base_config, "quantization_config", None)
    return {} if is_stored else read_object(result.folder / "quantization_config.json")


def _scales_alike(adapter: dict[str, Any]) -> bool:
    """vLLM reads only `r` and `lora_alpha`, for every layer."""
    ranks, alphas = adapter.get("rank_pattern") or {}, adapter.get("alpha_pattern") or {}

    def scale(layer: str | None) -> float:
        rank = ranks.get(layer, adapter["r"])
        return float(alphas.get(layer, adapter["lora_alpha"]) / rank ** (0.5 if adapter.get("use_rslora") else 1))

    return all(math.isclose(scale(layer), scale(None)) for layer in ranks | alphas)


def _obstacle(result: Result) -> str | None:
    """Why vLLM would refuse the adapter, or give other answers with it."""
    adapter, rounding = result.adapter, _rounding(result)
    with safe_open(result.folder / "adapter_model.safetensors", "numpy") as file:
        tensors = file.keys()
    obstacles = {
        "the base lacks the classifier's head and labels": result.task == "text-classification",
        "vLLM adapts only the language model": any(_OF_VISION.search(name) for name in tensors),
        "vLLM would size images as the base does, not by image_max_pixels": any(
            '"image_max_pixels"' in path.read_text("utf-8") for path in result.folder.glob("*processor_config.json")
        ),
        "vLLM does not load DoRA": adapter.get("use_dora"),
        "vLLM does not load modules_to_save": adapter.get("modules_to_save"),
        "vLLM does not load the rows of added tokens": adapter.get("trainable_token_indices"),
        "vLLM reorders Llama 4's attention weights, and not an adapter's": "llama4" in result.base_config.model_type,
        f"its rank, {_rank(adapter)}, is above vLLM's limit of {_RANKS[-1]}": _rank(adapter) > _RANKS[-1],
        "it holds whole weights, which vLLM does not load": any(".lora_" not in name for name in tensors),
        "vLLM adapts the embeddings and the head of only some models": any(
            ".lora_embedding_" in name or ".lm_head." in name for name in tensors
        ),
        "it adapts parameters other than stacked experts": any(
            not name.endswith("_proj") for name in adapter.get("target_parameters") or ()
        ),
        "its layers have different scales, and vLLM gives all the same one": not _scales_alike(adapter),
        "it is for the text model alone, and vLLM loads the whole multimodal one": result.text_only
        and result.base_config.sub_configs,
        "vLLM cannot round the base to 8 bits as the training did": rounding.get("load_in_8bit"),
        "vLLM rounds the base to NF4, and the training did to FP4": rounding.get("load_in_4bit")
        and rounding.get("bnb_4bit_quant_type") == "fp4",
        "it was trained on quantised experts": rounding.get(QUANTISED_EXPERTS),
    }
    return next((text for text, holds in obstacles.items() if holds), None)
