"""The real chat templates that TRL ships, each on a tokenizer of bytes."""

import importlib.util
import re
from pathlib import Path

from tiny import make_tokenizer

REAL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# For each family, its EOS token and what ends a turn that is not the last.
ENDINGS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
    "deepseekv3": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "gemma3": ("<eos>", "<end_of_turn>"),
    "glm4moe": ("<|endoftext|>", "<|user|>"),
    "gptoss": ("<|return|>", "<|end|>"),
    "llama3": ("<|end_of_text|>", "<|eot_id|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "llama3_1_v2": ("<|end_of_text|>", "<|eot_id|>"),
    "mistral": ("</s>", "</s>"),
    "phi3": ("<|endoftext|>", "<|end|>"),
    "phi4": ("<|im_end|>", "<|im_end|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "smollm2": ("<|im_end|>", "<|im_end|>"),
}
MARKER = re.compile(
    r"<[|｜][^<>\s'\"]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_(?:turn|utterance)>|</?(?:tool_call|think|assistant)>"
    r"|\[/?[A-Z_]{3,}\]|</s>"
)
SHIPPED = sorted(path.stem for path in REAL.glob("*.jinja") if not path.stem.endswith("_training"))
ONLY_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")  # they render only lists of parts, and no plain text


def real_tokenizer(family):
    source, eos = (REAL / f"{family}.jinja").read_text(), ENDINGS.get(family, ["<eos>"])[0]
    return make_tokenizer(sorted({eos, "<s>", *MARKER.findall(source)}), eos, source)
