"""Tiny random vision-language models with their real templates and processors, and rows with images.

The losses and the answers here come from stock Transformers alone.
"""

import importlib
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from one_step import assert_one_step
from PIL import Image
from tiny import (
    _DELTA_RULE,
    _EXPERTS,
    _SHARED_EXPERT,
    _SIZES,
    CURRENT,
    FAMILIES,
    _with_biases,
    make_tokenizer,
    write_jsonl,
)
from tokenizers import processors

if not find_spec("torchvision"):  # of which there is no build for every torch. Pixtral's processor only imports it.
    _PIXTRAL = "transformers.models.pixtral"
    sys.modules[f"{_PIXTRAL}.image_processing_pixtral"] = importlib.import_module(
        f"{_PIXTRAL}.image_processing_pil_pixtral"
    )
    _kind = importlib.import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor
    for _module in (transformers, sys.modules["transformers"], sys.modules[_PIXTRAL]):
        _module.PixtralProcessor = _kind

KIND = transformers.AutoModelForImageTextToText
ADAPTED = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_TOWER |= {"initializer_range": 0.1}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.1}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_GRID = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_QWEN = {
    "special": (
        "<|im_start|>",
        "<|im_end|>",
        "<s>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ),
    "ids": {"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262},
    "pictures": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}}),
    "processor": ("Qwen3VL", {}),
    "template": "qwen3_vl",
}
_QWEN2 = _QWEN | {"processor": ("Qwen2VL", {}), "template": "qwen2_5_vl", "text": {"rope_parameters": _GRID}}
_QWEN3 = _QWEN | {"tower": _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}}
_QWEN35 = _QWEN | {"tower": _QWEN3_TOWER, "template": "qwen3_5_nothink"}
# With the usual epsilon, the gated norm turns a nudge of 1e-7 to the weights into one of 5e-5 in stock gradients.
_HYBRID = _DELTA_RULE | {"rms_norm_eps": 1e-3, "rope_parameters": _GRID | {"partial_rotary_factor": 1.0}}
_SMOL = {
    "special": (
        *("<|im_start|>", "<end_of_utterance>", "<s>", "<image>", "<fake_token_around_image>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    ),
    "ids": {"image_token_id": 259, "scale_factor": 2, "pad_token_id": 258},
    "text": {"model_type": "llama"},
    "tower": _TOWER | {"image_size": 16},
    "pictures": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    "processor": ("Idefics3", {"image_seq_len": 4}),
    "template": "idefics3",
}
_LLAVA = {
    "special": ("<unk>", "</s>", "<s>", "<image>"),
    "adds_bos": True,
    "ids": {"image_token_index": 259},
    "text": {"model_type": "llama"},
    "tower": _TOWER | {"model_type": "clip_vision_model", "image_size": 12},
    "pictures": ("CLIP", {"size": {"shortest_edge": 12}, "crop_size": {"height": 12, "width": 12}}),
    "processor": (
        "Llava",
        {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
    "template": "llava_next",
}
VISION = {
    "qwen2_vl": _QWEN2 | {"tower": _QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32}},
    "qwen2_5_vl": _QWEN2 | {"tower": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}},
    "qwen3_vl": _QWEN3 | {"text": {"head_dim": 8, "rope_parameters": _GRID}},
    "qwen3_vl_moe": _QWEN3 | {"text": {"head_dim": 8, "rope_parameters": _GRID, **_EXPERTS}},
    "qwen3_5": _QWEN35 | {"text": _HYBRID},
    "qwen3_5_moe": _QWEN35 | {"text": _HYBRID | _SHARED_EXPERT},
    "gemma3": {
        "special": (
            "<start_of_turn>",
            "<end_of_turn>",
            "<s>",
            "<start_of_image>",
            "<end_of_image>",
            "<image_soft_token>",
        ),
        "named": {"boi_token": 3, "eoi_token": 4, "image_token": 5},
        "ids": {"boi_token_index": 259, "eoi_token_index": 260, "image_token_index": 261, "mm_tokens_per_image": 9},
        "text": FAMILIES["gemma3_text"],
        "tower": _TOWER | {"image_size": 24, "vision_use_head": False},
        "pictures": ("Gemma3", {"size": {"height": 24, "width": 24}}),
        "processor": ("Gemma3", {"image_seq_length": 9}),
        "template": "gemma3",
    },
    "gemma4": {
        "special": ("<|turn>", "<turn|>", "<s>", "<|image>", "<image|>", "<|image|>", "<|video|>", "<a>", "<b>", "<c>"),
        "named": {"boi_token": 3, "eoi_token": 4, "image_token": 5, "audio_token": 7, "boa_token": 8, "eoa_token": 9},
        "ids": {"boi_token_id": 259, "eoi_token_id": 260, "image_token_id": 261, "video_token_id": 262},
        "text": CURRENT["gemma4"]
        | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 271, "pad_token_id": 270},
        "tower": _TOWER
        | {
            "num_key_value_heads": 2,
            "head_dim": 8,
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "position_embedding_size": 64,
        },
        "pictures": ("Gemma4", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        "processor": ("Gemma4", {}),
        "template": "gemma4",
    },
    "mistral3": {
        "special": ("[INST]", "</s>", "<s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "[/INST]"),
        "ids": {"image_token_index": 259},
        "text": CURRENT["mistral3"],
        "tower": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 48},
        "pictures": ("Pixtral", {"patch_size": 4, "size": {"longest_edge": 48}}),
        "processor": ("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
        "template": "mistral_medium_3_5",
    },
    "llava": _LLAVA,
    "idefics3": _SMOL,
    "smolvlm": _SMOL
    | {
        "pictures": ("SmolVLM", _SMOL["pictures"][1]),
        "processor": ("SmolVLM", {"image_seq_len": 4}),
        "template": "smolvlm",
    },
    # It is not among the families that are packed.
    "llava_next": _LLAVA
    | {
        "ids": {"image_token_index": 259, "image_grid_pinpoints": [[12, 24], [24, 12]]},
        "pictures": ("LlavaNext", _LLAVA["pictures"][1] | {"image_grid_pinpoints": [[12, 24], [24, 12]]}),
        "processor": ("LlavaNext", _LLAVA["processor"][1]),
    },
}
# It takes one image to a row.
_ONE_VISION = _LLAVA | {
    "ids": VISION["llava_next"]["ids"] | {"video_token_index": 260},
    "tower": _TOWER | {"model_type": "siglip_vision_model", "image_size": 12, "vision_use_head": False},
    "pictures": ("LlavaOnevision", {"size": {"height": 12, "width": 12}, "image_grid_pinpoints": [[12, 24], [24, 12]]}),
    "processor": ("LlavaOnevision", {"num_image_tokens": 9, "vision_feature_select_strategy": "full"}),
}


def save_vision_model(folder, family):
    own, folder = (VISION | {"llava_onevision": _ONE_VISION})[family], Path(folder)
    template = (_TEMPLATES / f"{own['template']}.jinja").read_text()
    template = re.sub(
        "(set default_system_message =).*?%}", r"\1 'Hi.' %}", template, count=1
    )  # Mistral's has 2,000 bytes
    tokenizer = make_tokenizer(own["special"], own["special"][1], template)
    if own.get("adds_bos"):
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 258)]
        )
    tokenizer.save_pretrained(folder)
    named = {name: own["special"][number] for name, number in own.get("named", {}).items()}
    transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named).save_pretrained(folder)
    text = _SIZES | {"vocab_size": 271} | own["text"]
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(own["tower"]), **own["ids"])
    torch.manual_seed(0)
    model = _with_biases(KIND.from_config(config, attn_implementation="eager"))
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma 3's projector, which would hide the image
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    getattr(transformers, f"{own['pictures'][0]}ImageProcessorPil")(**own["pictures"][1]).save_pretrained(folder)
    settings = {"processor_class": f"{own['processor'][0]}Processor", **own["processor"][1]}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    if family == "gemma4":
        stored = json.loads((folder / "preprocessor_config.json").read_text())
        parts = {
            "image_processor": stored,
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        }
        (folder / "processor_config.json").write_text(json.dumps(settings | parts))
        (folder / "preprocessor_config.json").unlink()
    return str(folder)


def stock_processor(folder):
    """Without its part for video, which needs torchvision."""
    kind = getattr(transformers, json.loads(Path(folder, "processor_config.json").read_text())["processor_class"])
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        parts = {"video_processor": {}} if "video_processor" in kind.get_attributes() else {}
        return transformers.AutoProcessor.from_pretrained(folder, **parts, backend="pil")


def draw(path, width, height, seed):
    Image.fromarray(np.random.RandomState(seed).randint(256, size=(height, width, 3), dtype=np.uint8)).save(path)
    return path


PICTURES = {"wide.png": (40, 16), "tall.png": (16, 32), "twin.png": (40, 16), "small.png": (16, 16)}
# Rows share an image at their start, and after other text. One has the same tokens as another, and other pixels.
ROWS = [
    (["wide.png", "What is it?"], "Noise."),
    (["Add 2 and 3."], "5"),
    (["tall.png", " or ", "small.png", "Which?"], "The first one"),
    (["wide.png", "And its colour?"], "All of them"),
    (["twin.png", "What is it?"], "More noise."),
    (["Look at this one here:", "wide.png"], "Again."),
    (["Hi"], "Hello there."),
]


def record(parts, answer):
    """As LLaMA-Factory has it."""
    question = "".join("<image>" if part in PICTURES else part for part in parts)
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "images": [part for part in parts if part in PICTURES]}


def write_rows(folder, rows=ROWS, make=record, name="rows.jsonl"):
    for seed, (picture, size) in enumerate(PICTURES.items()):
        if not (folder / picture).exists():
            draw(folder / picture, *size, seed)
    return write_jsonl(folder / name, [make(*row) for row in rows])


def stock_inputs(processor, folder, parts, answer=None):
    """Of a whole row, or without an answer, of its prompt."""
    content = [{"type": "image"} if part in PICTURES else {"type": "text", "text": part} for part in parts]
    messages = [{"role": "user", "content": content}]
    messages += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=not answer)
    images = [Image.open(folder / part) for part in parts if part in PICTURES]
    return dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))


def answer_losses(model, processor, folder, parts, answer):
    """Of each token after the prompt, through the one that ends the turn."""
    inputs, start = (
        stock_inputs(processor, folder, parts, answer),
        stock_inputs(processor, folder, parts)["input_ids"].shape[1],
    )
    ids = inputs["input_ids"][0]
    end = start + ids[start:].tolist().index(processor.tokenizer.eos_token_id) + 1
    logits = model(**inputs, use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits[start - 1 : end - 1], ids[start:end], reduction="none")


def stock_answers(model, processor, folder, rows, limit):
    """Greedily, each alone."""
    found = []
    for parts, _ in rows:
        inputs = stock_inputs(processor, folder, parts)
        tokens = model.eval().generate(**inputs, max_new_tokens=limit, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        found.append(processor.tokenizer.decode(tokens, skip_special_tokens=True))
    return found


def one_step(base, dataset, tmp_path, stepped=None, rows=ROWS, **options):
    """Compares a step's loss and every gradient with those of a plain loop over the rows."""

    def loss_of(model):
        return mean_loss(model, stock_processor(tmp_path / "start"), Path(dataset).parent, rows)

    job = {"model_name_or_path": base, "dataset": dataset, "micro_batch_tokens": 900} | options
    return assert_one_step(KIND, loss_of, tmp_path, stepped, **job)


def mean_loss(model, processor, folder, rows=ROWS):
    return torch.cat([answer_losses(model, processor, folder, *row) for row in rows]).mean()


def rejected(answer):
    return f"Not {answer[::-1]}"


def write_pairs(folder, rows=ROWS):
    def pair(parts, answer):
        own = record(parts, answer)
        return {"prompt": own["messages"][:1], "chosen": answer, "rejected": rejected(answer), "images": own["images"]}

    return write_rows(folder, rows, pair, "pairs.jsonl")
