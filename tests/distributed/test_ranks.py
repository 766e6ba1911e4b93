"""The real recipe on two real ranks, in every stage. One launch runs all the cases."""

import json
from functools import cache
from pathlib import Path

import pytest
import stock
import torch
from quantised_files import by_bitsandbytes, in_fp8
from reasoning import conversation, save_reasoner
from runs import LIKE_STOCK, Output, launch_cases, sft, thinned
from safetensors.torch import load_file
from tiny import EVAL_ROWS, ROWS, make_model, make_tokenizer, write_jsonl, write_pairs

STAGES = [0, 1, 2, 3]
SGD = {"optim": "sgd", "learning_rate": 0.05}
ADAMW = {"optim": "adamw", "learning_rate": 2e-4}
DORA = {"use_dora": True, "lorap_lr_ratio": 4}
USER_JSON = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": 500,
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_reuse_distance": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "prescale_gradients": True,
    "gradient_predivide_factor": 4,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
# A tiny model is then gathered and released layer by layer, as a large one is under DeepSpeed's own limits.
RELEASING = {"stage3_max_live_parameters": 1, "stage3_max_reuse_distance": 0, "param_persistence_threshold": 0}
IN_TILES = {"tile": 20, "gradient_checkpointing": True, "deepspeed": "releasing.json"}
MADE_HERE = ("user.json", "releasing.json", "earlier", "in-bf16", "reasoner", "turns.jsonl", "nf4/stored", "fp8/stored")

# Each is compared with a plain PEFT loop.
LIKE_PEFT = {
    f"{adapter}-{optimizer['optim']}-stage{stage}": {"zero_stage": stage, **optimizer, **settings}
    for adapter, settings in (("lora", {"lorap_lr_ratio": 4}), ("dora", DORA))
    for optimizer in (SGD, ADAMW)
    for stage in STAGES
}
LIKE_PEFT |= {name: {"deepspeed": name, **SGD, **DORA} for name in ("zero1", "zero2_offload", "zero3_offload")}
LIKE_PEFT |= {"offload-adamw": {"deepspeed": "zero3_offload", **ADAMW, **DORA}}
LIKE_PEFT |= {f"user-json-stage{s}": {"deepspeed": "user.json", "zero_stage": s, **SGD, **DORA} for s in (1, 2, 3)}
LIKE_PEFT |= {f"full-stage{stage}": {"zero_stage": stage, "finetuning_type": "full", **SGD} for stage in STAGES}
LIKE_PEFT |= {
    f"checkpointing-stage{s}": {"zero_stage": s, "gradient_checkpointing": True, **SGD, **DORA} for s in (0, 2, 3)
}
LIKE_PEFT |= {
    f"{name}-stage3": {"zero_stage": 3, **SGD, **settings}
    for name, settings in {
        "unclipped": {"max_grad_norm": 0, "learning_rate": 0.005},
        "tiles": {**IN_TILES, **DORA},
        "full-tiles": {**IN_TILES, "finetuning_type": "full"},
        "split-rows": {"sequence_parallel_size": 2, "deepspeed": "releasing.json", "family": "mistral", **DORA},
        "plain-path": {"fast_path": False, **DORA},
        "saved-head": {"modules_to_save": "lm_head,embed_tokens,norm"},
        "adapted-head": {"target_modules": "q_proj,lm_head,embed_tokens", **DORA},
        "gpt2": {"family": "gpt2", **DORA},
        "biases": {"family": "qwen2", **DORA},
        "experts": {"family": "mixtral"},
        "experts-released": {"family": "mixtral", "deepspeed": "releasing.json"},
        "experts-alone": {"family": "mixtral", "target_modules": "w1,w2,w3"},
        "frozen-experts": {"family": "mixtral", "deepspeed": "releasing.json", "target_modules": "q_proj,v_proj"},
        "full-experts": {"family": "qwen3_moe", "deepspeed": "releasing.json", "finetuning_type": "full"},
    }.items()
}
LIKE_PEFT = thinned(
    LIKE_PEFT,
    *(f"{pair}-stage{stage}" for pair in ("lora-adamw", "dora-sgd") for stage in STAGES),
    *("user-json-stage1", "full-stage0", "full-stage1", "checkpointing-stage2", "experts-stage3"),
)
# Each is compared with the same options in one process, and reloaded.
LIKE_ONE_PROCESS = {
    f"{name}-stage{stage}": {"zero_stage": stage, **SGD, **DORA, **settings}
    for name, settings, stages in [
        ("pissa", {"init_weights": "pissa_niter_4"}, [2, 3]),
        ("olora", {"init_weights": "olora", "family": "gpt2"}, [3]),
        ("loftq", {"init_weights": "loftq"}, [0, 3]),
        ("nf4", {"quantization_bit": 4}, [2, 3]),
        ("int8", {"quantization_bit": 8, "family": "qwen2", "gradient_checkpointing": True}, [2, 3]),
        ("nf4-experts", {"quantization_bit": 4, "family": "mixtral", "use_dora": False}, [3]),
        ("vision-tower", {"family": "gemma3"}, [0, 3]),
        ("stored-nf4", {"model_name_or_path": "nf4/stored"}, [3]),
        ("stored-fp8", {"model_name_or_path": "fp8/stored"}, [3]),
        ("continued", {"adapter_name_or_path": "earlier"}, [3]),
        ("dropout", {"lora_dropout": 0.3, "use_dora": False, "system": "Answer briefly. " * 5}, [2, 3]),
        ("dora-dropout", {"lora_dropout": 0.3, "gradient_checkpointing": True, "family": "qwen2"}, [3]),
    ]
    for stage in stages
}
LIKE_ONE_PROCESS = thinned(
    LIKE_ONE_PROCESS,
    "pissa-stage2",
    "loftq-stage0",
    "nf4-stage2",
    "int8-stage2",
    "vision-tower-stage0",
    "dropout-stage2",
)
LOADED_IN_PARTS = [f"{name}-stage3" for name in ("nf4", "int8", "nf4-experts", "stored-nf4", "stored-fp8")]
# A row has a forward pass to itself, so that it is rounded the same way on any rank.
HALF = {
    f"{name}-stage{stage}": {"zero_stage": stage, "micro_batch_tokens": 1, **SGD, **DORA, **settings}
    for name, settings, stages in [
        ("bf16", {"dtype": "bf16"}, STAGES),
        ("fp16", {"dtype": "fp16"}, STAGES),
        ("fp16-lora", {"dtype": "fp16", "use_dora": False, "lorap_lr_ratio": 1}, [0, 3]),
        ("bf16-nf4", {"dtype": "bf16", "quantization_bit": 4}, [3]),
        ("bf16-head", {"dtype": "bf16", "modules_to_save": "lm_head,norm"}, [3]),
        ("bf16-offload", {"dtype": "bf16", "deepspeed": "zero3_offload"}, [3]),
    ]
    for stage in stages
}
HALF = thinned(HALF, "bf16-stage1", "fp16-stage0", "fp16-stage1", "fp16-lora-stage3")
SHARING = {
    f"prefix-stage{stage}": {"zero_stage": stage, "system": "Answer briefly. " * 5, **SGD, **DORA, **settings}
    for stage, settings in [(2, {"quantization_bit": 4}), (3, {"gradient_checkpointing": True})]
}
SHARING = {name: settings | {"global_batch_size": 6, "micro_batch_tokens": 220} for name, settings in SHARING.items()}
# One conversation is a step, so its turns go to different ranks.
TURNS = {"model_name_or_path": "reasoner", "dataset": "turns.jsonl", "train_per_turn": True, "global_batch_size": 1}
SHARING |= {"turns-stage3": {"zero_stage": 3, "lora_dropout": 0.3, **SGD, **TURNS}}
RECIPES = LIKE_PEFT | LIKE_ONE_PROCESS | HALF | SHARING
RECIPES |= {"full-renamed": {"zero_stage": 3, "family": "gemma3", "finetuning_type": "full", "max_steps": 1}}
FAINT = {"finetuning_type": "full", "dtype": "bf16", "learning_rate": 1e-6, "max_steps": 1}
RECIPES |= {"full-faint": {"zero_stage": 3, "model_name_or_path": "in-bf16", **FAINT}}
RECIPES |= {f"8bit-adam-stage{stage}": {"zero_stage": stage, **ADAMW, "optim": "adamw_8bit"} for stage in (2, 3)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def options_of(folder, inputs, saved):
    (folder / "user.json").write_text(json.dumps(USER_JSON))
    (folder / "releasing.json").write_text(json.dumps({"zero_optimization": RELEASING}))
    make_model("llama").bfloat16().save_pretrained(folder / "in-bf16")
    make_tokenizer().save_pretrained(folder / "in-bf16")
    by_bitsandbytes(saved("llama"), folder / "nf4", load_in_4bit=True, bnb_4bit_quant_type="nf4")
    in_fp8(saved("llama"), folder / "fp8")
    save_reasoner(folder / "reasoner")
    write_jsonl(folder / "turns.jsonl", [{"messages": conversation(4, start=start)} for start in (1, 20)])
    sft(**inputs, **SGD, use_dora=True, lora_rank=3, modules_to_save="lm_head", output_dir=folder / "earlier")

    def options_of(name, settings):
        settings = {key: str(folder / v) if v in MADE_HERE else v for key, v in settings.items()}
        model = saved(settings.pop("family", "llama"))
        return {**inputs, **LIKE_STOCK, "model_name_or_path": model, "output_dir": str(folder / name), **settings}

    return options_of


@pytest.fixture(scope="module")
def results(folder, options_of):
    broken = make_model("qwen2")
    broken.model.embed_tokens.weight.data[make_tokenizer().encode("~")] = torch.nan
    broken.save_pretrained(folder / "broken")
    make_tokenizer().save_pretrained(folder / "broken")
    poisoned = write_pairs(folder / "poisoned.jsonl", [*ROWS[:4], ("Why~", "So."), *ROWS[5:]])

    cases = {name: ("recipe", options_of(name, settings)) for name, settings in RECIPES.items()}
    for stage in STAGES:
        nan = {"zero_stage": stage, "model_name_or_path": str(folder / "broken"), "dataset": poisoned}
        cases[f"nan{stage}"] = "recipe", options_of(f"nan{stage}", nan | {"micro_batch_tokens": 1000})
        cases[f"held{stage}"] = "held", options_of(f"held{stage}", {"zero_stage": stage, "max_steps": 1})
        cases[f"by-hand{stage}"] = "by_hand", {"zero_stage": stage}
        cases[f"by-hand-fp16{stage}"] = "by_hand", {"zero_stage": stage, "dtype": "fp16"}
    (folder / "sharded.json").write_text('{"zero_optimization": {"stage": 3, "param_persistence_threshold": 0}}')
    cases["held3"][1]["deepspeed"] = str(folder / "sharded.json")
    for name in LOADED_IN_PARTS:
        cases[name] = "held_while_loading", cases[name][1]
    return launch_cases(folder, cases)


@pytest.fixture
def output(name, results, folder):
    assert results[name] == [None, None] or name in LOADED_IN_PARTS
    output = Output(folder / name)
    assert output.summary["world_size"] == 2
    return output


@cache
def plain_loop(model, settings):
    settings = dict(settings)
    lora = {"use_dora": settings.get("use_dora", False)}
    lora |= {key: settings[key].split(",") for key in ("target_modules", "modules_to_save") if key in settings}
    return stock.train(
        model,
        optim=settings["optim"],
        rate=settings["learning_rate"],
        lora=None if "finetuning_type" in settings else lora,
        b_ratio=settings.get("lorap_lr_ratio", 1),
        max_norm=settings.get("max_grad_norm", 1) or torch.inf,
    )


@pytest.mark.parametrize("name", LIKE_PEFT)
def test_same_as_a_plain_peft_loop(name, output, options_of):
    model = options_of(name, LIKE_PEFT[name])["model_name_or_path"]
    settings = [item for item in LIKE_PEFT[name].items() if item[0] not in ("zero_stage", "deepspeed")]
    weights, losses, norms = plain_loop(model, tuple(settings))

    is_full = "finetuning_type" in LIKE_PEFT[name]
    reloaded = stock.load(output.path) if is_full else stock.load(model, output.path)
    torch.testing.assert_close(
        dict(reloaded.named_parameters()) if is_full else output.adapter, weights, atol=1e-5, rtol=0
    )
    assert [line["loss"] for line in output.steps] == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in output.steps] == pytest.approx(norms, rel=1e-4)
    first, *_, last = output.evaluations
    assert last["eval_loss"] == pytest.approx(stock.mean_loss(reloaded, EVAL_ROWS).item(), rel=1e-5)
    assert last["eval_loss"] < first["eval_loss"] - 0.01
    assert last["eval_rows"] == 3
    assert output.summary["zero_stage"] == int(
        LIKE_PEFT[name].get("zero_stage", LIKE_PEFT[name].get("deepspeed", "zero0")[4])
    )


@pytest.mark.parametrize("name", [f"dora-adamw-stage{stage}" for stage in STAGES])
def test_rate_ratios_hold_at_every_step(output):
    for number, line in enumerate(output.steps):
        rate = 2e-4 * (6 - number) / 6
        assert line["lr"] == pytest.approx({"decay": rate, "no_decay": rate, "lora_B/decay": 4 * rate})


def in_one_process(name, options_of):
    settings = {key: value for key, value in RECIPES[name].items() if key not in ("zero_stage", "deepspeed")}
    return sft(**options_of(f"{name}-alone", settings))


@pytest.mark.parametrize("name", SHARING)
def test_shared_prefixes_give_the_plain_paths_result(name, output, options_of):
    plain = sft(**options_of(f"{name}-plain", RECIPES[name] | {"zero_stage": 0, "fast_path": False}))
    torch.testing.assert_close(output.adapter, plain.adapter, atol=1e-5, rtol=0)
    assert output.summary["eval_loss"] == pytest.approx(plain.summary["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_same_as_one_process(name, output, options_of):
    alone = in_one_process(name, options_of)
    torch.testing.assert_close(output.adapter, alone.adapter, atol=1e-5, rtol=0)
    if "pissa" in name:  # the second half of each A is the start, which no cluster may shape
        assert all(a[8:].equal(alone.adapter[key][8:]) for key, a in output.adapter.items() if "lora_A" in key)
    base = options_of(name, RECIPES[name])["model_name_or_path"]
    reloaded = stock.load(base.replace("fp8/stored", "fp8/twin"), output.path)
    if "int8" not in name and "experts" not in name:  # stock cannot run DoRA over int8 on a CPU, or round experts
        expected = stock.mean_loss(reloaded, EVAL_ROWS, system=RECIPES[name].get("system"))
        assert output.summary["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["full-renamed", "full-experts-stage3"])
def test_a_full_model_keeps_its_tensor_names(name, output, options_of):
    source = Path(options_of(name, RECIPES[name])["model_name_or_path"])
    assert load_file(output.path / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()


@pytest.mark.parametrize("name", HALF)
def test_half_precision(name, output, options_of):
    alone = in_one_process(name, options_of)
    assert [line.get("skipped") for line in output.steps] == [line.get("skipped") for line in alone.steps]
    # Up to the first update the rounding is the same. After it, a last bit of fp32 can tip a half-precision one.
    first = next(number for number, line in enumerate(alone.steps) if line["grad_norm"])
    for key in ("loss", "grad_norm"):
        assert output.steps[first][key] == pytest.approx(alone.steps[first][key], rel=1e-5)
    assert output.summary["eval_loss"] == pytest.approx(alone.summary["eval_loss"], rel=2**-8)
    assert output.summary["eval_loss"] < output.summary["initial_eval_loss"] - 0.01


@pytest.mark.parametrize("name", ["8bit-adam-stage2", "8bit-adam-stage3"])
def test_8bit_adam_stays_near_adam(output, inputs):
    weights = plain_loop(inputs["model_name_or_path"], tuple(ADAMW.items()))[0]
    names = [name for name in weights if "lora_B" in name]  # these start at zero, so they are the whole update
    ours, exact = (torch.cat([tensors[name].flatten() for name in names]) for tensors in (output.adapter, weights))
    assert (ours - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("stage", STAGES)
def test_each_rank_holds_only_its_shard(stage, results, folder):
    base = sum(parameter.numel() for parameter in make_model("llama").parameters())
    adapter = Output(folder / f"held{stage}").summary["trainable_parameters"]
    for held in results[f"held{stage}"]:
        assert held == {
            "moments": adapter // 2 if stage >= 1 else adapter,
            "whole_gradients": 0 if stage >= 1 else adapter,
            "adapter": adapter // 2 if stage == 3 else adapter,
            "base": base // 2 if stage == 3 else base,
            "base_as_loaded": base // 2 if stage == 3 else base,
        }


@pytest.mark.parametrize("stage", STAGES)
def test_non_finite_loss_names_the_step_and_the_row(stage, results, folder):
    message = f"The loss is nan at step 2, from these rows:\n  {folder / 'poisoned.jsonl'}, line 5"
    first, second = results[f"nan{stage}"]
    assert first == second and first["error"].startswith(f"{message}\nMend those rows")
    assert Output(folder / f"nan{stage}").checkpoints == [1]
    assert not (folder / f"nan{stage}" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("case", ["by-hand", "by-hand-fp16"])
def test_by_hand(case, stage, results):
    for rank in results[f"{case}{stage}"]:
        assert rank["outputs"] == [[15, 42]]
        assert [line["loss"] for line in rank["lines"]] == [171] * 4
    # Ranks are averaged afterwards, so each starts backward from twice its share; but never in fp16.
    first_step = sum(rank["reached_backward"][0] for rank in results[f"{case}{stage}"])
    assert first_step == (171 * 2**16 if "fp16" in case else 171 * 2)
    assert results[f"{case}{stage}"][0]["weights"] == [[[4, 3, 5], [10, 11, 13]]]


@pytest.mark.parametrize("name", ["full-faint"])
def test_sharded_training_that_bf16_would_lose_is_saved_in_fp32(output, name):
    assert {tensor.dtype for tensor in load_file(output.path / "model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize("name", LOADED_IN_PARTS)
def test_a_quantised_base_is_partitioned_a_weight_at_a_time(results, name):
    largest = 46 * 32 // (2 if "nf4" in name else 1)  # two weights share a byte
    largest = 4 * 96 * 32 if "experts" in name else largest  # one stack, as it was read
    assert results[name] == [[largest, 0]] * 2
