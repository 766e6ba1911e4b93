"""LLaMA-Factory's names for options, in one table. Each is translated, has no effect here, or is refused."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardtune.console import say
from shardtune.errors import UserError

_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), "true")
_SWITCH |= dict.fromkeys(("false", "no", "off", "0"), "false")


@dataclass(frozen=True)
class Rule:
    """With `same_as`, the value goes to that option. With `values`, only those are honoured, by the options given."""

    same_as: str | None = None
    values: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    hint: str = ""  # what to use in place of another value
    off: str = "false"  # how a message spells it
    meaning: Callable[[Any], Mapping[str, Any]] | None = None  # for a value that must be worked on
    note: str = ""  # to tell if it is true


def _switch(option: str, on: str, off: str | None = None) -> Rule:
    return Rule(values={"true": {option: on}, "false": {option: off} if off else {}})


def _only(*values: str, hint: str) -> Rule:
    return Rule(values={value: {} for value in values}, hint=hint)


def _checkpointing(value: Any) -> dict[str, Any]:
    if not re.fullmatch(r"""[\s{}"']*(use_reentrant["'\s]*[:=][\s"']*(true|false)[\s}"']*)?""", str(value).lower()):
        raise UserError("gradient_checkpointing_kwargs can hold only use_reentrant. For more, see activation_offload.")
    return {}  # both ways give the same gradients, and only the non-reentrant one works under every ZeRO stage


def _gigabytes(value: Any) -> dict[str, Any]:
    try:
        return {"shard_megabytes": 1000 * float(value)}
    except (TypeError, ValueError):
        raise UserError(f"export_size is {value}, and should be a number of gigabytes.") from None


_NO_EFFECT = Rule()
_STAGES = {"sft": "sft", "pt": "pretrain", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_PACKED = (
    "Rows are always packed here, and a step still has global_batch_size rows, not so many packs of cutoff_len tokens. "
    "For as many tokens in a step as in LLaMA-Factory, raise the batch size."
)
_USE_LORA = "To save memory, use LoRA, quantization_bit, zero_stage 3 or optim adamw_8bit."
_EVALUATION = Rule(values={"steps": {}, "epoch": {"eval_steps": "none"}, "false": {"eval_steps": "none"}})
# By a pattern for the names of a feature that shardtune lacks.
WAYS_OUT = {
    r"(use_)?(galore|apollo|badam|adam_mini|muon)\w*": _USE_LORA,
    r"(use_)?oft\w*|module_dropout": "Use LoRA, or use_dora.",
    r"freeze_(trainable|extra)\w+|use_llama_pro": "Name the layers to train in target_modules or modules_to_save.",
    r"(use_)?swanlab\w*": "Use report_to with wandb, mlflow or tensorboard.",
    r"ray_\w+|resources_per_worker|placement_strategy": "For several machines, use `shardtune submit`.",
    r"fsdp\w*": "Use zero_stage 3.",
    r"fp8\w*": "Use dtype bf16.",
    r"rope_scaling": "Set it in the config.json of a copy of the model, so that it also holds when that is served.",
    r"shift_attn": "For long rows, use sequence_parallel_size and activation_offload.",
    r"tokenized_path": "Tokens are cached by themselves, in data_cache_dir.",
    r"tool_format": "The chat template decides how tools are written. Give a Jinja file as template.",
    r"video_\w+|audio_sampling_rate": "Only text and images are trained.",
    r"image_\w+|crop_to_patches": "Give image_max_pixels, or change the processor's files in a copy of the model.",
    r"upcast_\w+": "Trained weights and the loss are always fp32. For all else too, use dtype fp32.",
    r"accelerator_config": "Give Accelerate's settings to `accelerate launch`.",
    r"data_seed": "seed decides the order of the rows too.",
    r"create_new_adapter": "Merge the adapter with `export`, and give the result as the model.",
    r"compute_accuracy": "Use predict_with_generate, which reports the exact match.",
    r"dataloader_drop_last": "A short last step is weighted rightly. Use max_samples to leave its rows out.",
    r"group_by_length": "Rows are packed without padding, so their lengths need not be alike.",
    r"label_smoothing_factor|use_(dft|eaft)_loss|pref_bco_weight|ld_alpha": "Write the loss as a recipe of your own.",
    r"(hf|ms|om)_hub_token": "Set HF_TOKEN, or run `hf auth login`.",
    r"export_quantization_\w+": "Quantise the export afterwards, with llama-quantize or GPT-QModel.",
}


def way_out(name: str) -> str:
    """With a space before it, if there is one."""
    return next((f" {hint}" for pattern, hint in WAYS_OUT.items() if re.fullmatch(pattern, name)), "")


# In the recipes that have no such option.
_OF_PREFERENCES = {
    "pref_loss": _only("sigmoid", hint="The others are for the recipe dpo."),
    **dict.fromkeys(("pref_ftx", "dpo_label_smoothing"), Rule(values={"false": {}, "0.0": {}}, off="0")),
    "ref_model": _only("none", hint="A reference is for the recipes dpo and kto."),
}
RULES = {
    "lora_target": Rule("target_modules"),
    "additional_target": Rule("modules_to_save"),
    "loraplus_lr_ratio": Rule("lorap_lr_ratio"),
    "default_system": Rule("system"),
    "pref_beta": Rule("beta"),
    "new_special_tokens": Rule("add_special_tokens"),
    "pissa_init": _switch("init_weights", "pissa_niter_{pissa_iter}"),
    "bf16": _switch("dtype", "bf16"),
    "pure_bf16": _switch("dtype", "bf16"),
    "fp16": _switch("dtype", "fp16"),
    "disable_shuffling": _switch("shuffle", "false"),
    "disable_gradient_checkpointing": _switch("gradient_checkpointing", "false", "true"),
    "gradient_checkpointing_kwargs": Rule(meaning=_checkpointing),
    "eval_strategy": _EVALUATION,
    "evaluation_strategy": _EVALUATION,
    "save_strategy": Rule(values={"steps": {}, "epoch": {"save_strategy": "epoch"}, "false": {"save_steps": "0"}}),
    "stage": Rule(values={stage: {"recipe": recipe} for stage, recipe in _STAGES.items()}),
    **dict.fromkeys(("packing", "neat_packing"), Rule(values={"true": {}, "false": {}}, note=_PACKED)),
    **_OF_PREFERENCES,
    "do_predict": _only("false", hint="train/predict.py writes predictions."),
    "logging_strategy": _only("steps", hint="Give logging_steps."),
    "quantization_method": _only("bnb", "bitsandbytes", hint="A GPTQ or AWQ model is trained as it is stored."),
    "save_only_model": _only("false", hint="A checkpoint holds what resuming needs. See save_total_limit."),
    **{
        name: _only("false", hint=way_out(name).strip())
        for name in (
            *("create_new_adapter", "shift_attn", "use_llama_pro", "use_galore", "use_apollo", "use_badam"),
            *("use_adam_mini", "use_muon", "use_swanlab", "compute_accuracy", "dataloader_drop_last"),
            *("group_by_length", "use_dft_loss", "use_eaft_loss", "fp8"),
            *("upcast_layernorm", "upcast_lmhead_output"),
        )
    },
    "label_smoothing_factor": Rule(values={"false": {}, "0.0": {}}, off="0", hint=way_out("use_dft_loss").strip()),
    # These change speed, memory or side outputs, and never the result.
    **dict.fromkeys(
        (
            *("pissa_iter", "pissa_convert", "plot_loss", "overwrite_cache", "do_eval", "logging_dir"),
            *("dataloader_num_workers", "dataloader_pin_memory", "preprocessing_batch_size"),
            *("ddp_find_unused_parameters", "resize_vocab", "use_reentrant_gc", "print_param_status"),
            *("flash_attn", "use_unsloth", "use_unsloth_gc"),
            *("enable_liger_kernel", "low_cpu_mem_usage", "use_fast_tokenizer", "include_num_input_tokens_seen"),
            *("include_effective_tokens_per_second", "save_safetensors", "logging_first_step", "tf32"),
            *("eval_on_start", "image_min_pixels", "video_max_pixels", "video_min_pixels"),
        ),
        _NO_EFFECT,
    ),
}
PREFERENCE_RULES = {name: rule for name, rule in RULES.items() if name not in _OF_PREFERENCES}
KTO_RULES = PREFERENCE_RULES | {
    "pref_loss": _only("sigmoid", "kto_pair", hint="The others are for the recipe dpo."),
    "dpo_label_smoothing": RULES["dpo_label_smoothing"],
}
# Of a saved result, its own files tell these.
_NEW_TOKENS = ("add_tokens", "add_special_tokens", "new_special_tokens")
_OF_A_RESULT = dict.fromkeys(("finetuning_type", "stage", "resize_vocab", "flash_attn", *_NEW_TOKENS), _NO_EFFECT)
_OF_A_RESULT["quantization_method"] = RULES["quantization_method"]
CHAT_RULES = _OF_A_RESULT | {
    "infer_dtype": Rule("dtype"),
    "default_system": Rule("system"),
    "infer_backend": _only("huggingface", hint="A run prints the command that serves its result with vLLM."),
}
EXPORT_RULES = _OF_A_RESULT | {
    "export_dir": Rule("output_dir"),
    "infer_dtype": Rule("dtype"),
    "export_size": Rule(meaning=_gigabytes),
    "export_hub_model_id": Rule(meaning=lambda name: {"hub_model_id": name, "push_to_hub": "true"}),
    "export_legacy_format": _only("false", hint="Weights are written as safetensors, which every library loads."),
    **dict.fromkeys(("export_device", "enable_thinking", "default_system"), _NO_EFFECT),
}
# LLaMA-Factory's default, then ours.
OTHER_DEFAULTS = {
    "lora_alpha": ("twice the rank", "32"),
    "learning_rate": ("5e-5", "1e-4"),
    "lr_scheduler_type": ("linear", "cosine"),
    "weight_decay": ("0", "0.01"),
    "num_train_epochs": ("3", "1"),
    "gradient_checkpointing": ("true", "false"),
}


def _spelling(value: Any) -> str:
    text = str(value).strip().lower()
    try:
        return _SWITCH.get(text) or str(float(text))
    except ValueError:
        return text


def translate(
    values: Mapping[str, Any],
    flags: Collection[str],
    tell: Callable[[str], None] = say,
    rules: Mapping[str, Rule] = RULES,
) -> dict[str, Any]:
    """The values under shardtune's names. Of two names for one option, the one that is among `flags` wins."""
    own = {name: value for name, value in values.items() if name not in rules}
    set_by = {name: name for name in own}
    iterations = str(values.get("pissa_iter", 16))
    for name in (name for name in values if name in rules):
        for option, value in _meaning(name, values[name], rules[name]).items():
            if name == "pissa_init":
                value = "pissa" if iterations == "-1" else value.format(pissa_iter=iterations)
            other = set_by.get(option)
            if (
                other
                and (name in flags) == (other in flags)
                and not name.endswith("_strategy")
                and own[option] != value
            ):
                raise UserError(f"{other} and {name} both set {option}. Give only one.")
            if other not in flags or name in flags:
                own[option], set_by[option] = value, name

    adds = [name for name in _NEW_TOKENS if name in values and rules.get(name) is _NO_EFFECT]
    if adds and not own.get("adapter_name_or_path"):
        raise UserError(f"{adds[0]} adds tokens only in training, and the result then has them. Leave it out.")
    if _spelling(values.get("do_eval")) == "true" and "dataset" not in own and "eval_dataset" in own:
        own.setdefault("do_train", "false")
    if str(own.get("max_steps")) == "-1":  # Transformers' way to leave it unset
        del own["max_steps"]
    if "steps" in (values.get("eval_strategy"), values.get("evaluation_strategy")) and "logging_steps" in own:
        own.setdefault("eval_steps", own["logging_steps"])

    if idle := [name for name in values if rules.get(name) is _NO_EFFECT and not name.startswith("pissa")]:
        tell(f"These options of LLaMA-Factory are not needed here, and have no effect: {', '.join(idle)}.")
    for note in {rules[name].note for name in values if name in rules and _spelling(values[name]) == "true"} - {""}:
        tell(note)
    if "stage" in values and rules["stage"] is RULES["stage"]:
        chosen = {
            *own,
            *["num_train_epochs"] * ("max_steps" in own),
            *["lora_alpha"] * (own.get("finetuning_type") == "full"),
        }
        if other_defaults := [
            f"{name} is {ours}, not {theirs}" for name, (theirs, ours) in OTHER_DEFAULTS.items() if name not in chosen
        ]:
            tell(f"Left to defaults that differ from LLaMA-Factory's: {'; '.join(other_defaults)}.")
    return own


def _meaning(name: str, value: Any, rule: Rule) -> Mapping[str, Any]:
    if rule.meaning:
        return rule.meaning(value)
    if rule.same_as:
        return {rule.same_as: value}
    if rule.values and _spelling(value) not in rule.values:
        choices = " or ".join(rule.values).replace("false", "no" if name.endswith("_strategy") else rule.off)
        raise UserError(f"{name} is {value}, which shardtune cannot honour. It can be {choices}. {rule.hint}".strip())
    return rule.values.get(_spelling(value), {})
