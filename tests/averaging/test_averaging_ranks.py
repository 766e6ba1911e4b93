"""Averaging on two real ranks, in every stage. One launch runs all the cases."""

import mlp
import pytest
import stock
import torch
from runs import LIKE_STOCK, Output, launch_cases, sft, thinned
from safetensors.torch import load_file
from tiny import EVAL_ROWS
from torch.optim import swa_utils

STAGES = [0, 1, 2, 3]
SWA = {"swa_start": 2, "swa_every": 3, "learning_rate": 5e-3, "lorap_lr_ratio": 2, "lora_rank": 3}
SNAPSHOTS = (2, 5, 6)
FACTORS = {
    f"{adapter}-{dtype}-stage{stage}": {"zero_stage": stage, "use_dora": adapter == "dora", "dtype": dtype}
    for adapter in ("lora", "dora")
    for dtype in ("fp32", "bf16")
    for stage in STAGES
}
FACTORS |= {name: {"deepspeed": name, "use_dora": True} for name in ("zero2_offload", "zero3_offload")}
FACTORS |= {"full-stage3": {"zero_stage": 3, "finetuning_type": "full", "lorap_lr_ratio": "none", "lora_rank": 8}}
FACTORS = thinned(
    FACTORS,
    *(f"lora-fp32-stage{stage}" for stage in (0, 2, 3)),
    *(f"lora-bf16-stage{stage}" for stage in (0, 1, 2)),
    *(f"dora-bf16-stage{stage}" for stage in (0, 1, 3)),
    "dora-fp32-stage1",
)
EXACT = {
    f"exact-{name}-stage{stage}": {"zero_stage": stage, "swa_space": "weights", "optim": "sgd", **settings}
    for name, settings, stages in [
        ("dora", {"use_dora": True, "modules_to_save": "norm"}, STAGES),
        ("cut", {"use_dora": True, "swa_every": 1, "swa_max_rank": 4}, [2, 3]),
        ("pissa", {"init_weights": "pissa", "use_rslora": True}, [3]),
        ("offload", {"use_dora": True, "deepspeed": "zero3_offload"}, [3]),
        ("nf4", {"use_dora": True, "quantization_bit": 4}, [3]),
        ("experts", {"family": "mixtral"}, [3]),
    ]
    for stage in stages
}
EXACT = thinned(EXACT, "exact-dora-stage1", "exact-cut-stage2")
# Each is run again with an evaluation after every step.
TRIED = {f"dora-fp32-stage{stage}" for stage in STAGES} | {f"exact-dora-stage{stage}" for stage in STAGES}
TRIED |= {"dora-bf16-stage2", "zero2_offload", "zero3_offload", "exact-cut-stage3", "exact-offload-stage3"}
TRIED = thinned(sorted(TRIED & {*FACTORS, *EXACT}), "exact-dora-stage0", "dora-fp32-stage2", "exact-offload-stage3")
OWN = {"interval": "step", "iterable": True, "start": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("averaging")


@pytest.fixture(scope="module")
def options_of(folder, inputs, saved):
    def options_of(name, suffix="", **extra):
        settings = (FACTORS | EXACT)[name] | extra
        model = saved(settings.pop("family", "llama"))
        paths = {"model_name_or_path": model, "output_dir": str(folder / f"{name}{suffix}")}
        return inputs | LIKE_STOCK | SWA | {"eval_steps": 100} | paths | settings

    return options_of


@pytest.fixture(scope="module")
def results(folder, options_of):
    cases = {name: ("averaged" if name in FACTORS else "recipe", options_of(name)) for name in FACTORS | EXACT}
    cases |= {f"{name}-tried": ("recipe", options_of(name, "-tried", eval_steps=1)) for name in TRIED}
    for stage in STAGES:
        cases[f"own{stage}"] = "own_mlp", OWN | {"global_batch_size": 2, "zero_stage": stage, "evaluate": True}
        cases[f"statistics{stage}"] = "own_statistics", {"zero_stage": stage}
    for name in ("dora-fp32-stage2", "dora-fp32-stage3", "exact-dora-stage3"):
        cases[f"{name}-quiet"] = "collectives_of_a_snapshot", options_of(name, "-quiet")
    cases |= {fault: ("own_mlp_gone_wrong", {"fault": fault}) for fault in ("sampler", "optimizer", "drift")}
    cases["plateau"] = "own_plateau", {}
    return launch_cases(folder, cases)


@pytest.fixture
def output(name, results, folder):
    assert results[name] == [None, None]
    return Output(folder / name)


@pytest.mark.parametrize("name", FACTORS)
def test_the_mean_of_the_snapshots_on_both_ranks(name, output, inputs):
    first, second = (load_file(output.path / f"rank{rank}.safetensors") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    names = [key.removeprefix("end/") for key in first if key.startswith("end/")]
    mean = {key: (sum(first[f"{step}/{key}"].double() for step in SNAPSHOTS) / 3).float() for key in names}
    assert max((mean[key] - first[f"6/{key}"]).abs().max() for key in names) > 1e-3
    torch.testing.assert_close({key: first[f"end/{key}"] for key in names}, mean, atol=1e-6, rtol=0)

    def stored(folder):
        model = stock.load(folder) if "full" in name else stock.load(inputs["model_name_or_path"], folder)
        return model, {key: model.get_parameter(key) for key in names}

    torch.testing.assert_close(
        stored(output.path / "last")[1], {key: first[f"6/{key}"] for key in names}, atol=0, rtol=0
    )
    model, weights = stored(output.path)
    torch.testing.assert_close(weights, mean, atol=1e-6, rtol=0)
    reloaded = stock.mean_loss(model, EVAL_ROWS).item()
    assert output.summary["eval_loss"] == pytest.approx(reloaded, rel=2**-8 if "bf16" in name else 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXACT)
def test_the_exact_average_is_that_of_one_process(name, output, options_of):
    options = options_of(name, "-alone", zero_stage=0, deepspeed="none")
    alone, base = sft(**options), options["model_name_or_path"]
    if "cut" in name:  # an SVD's factors are not unique
        torch.testing.assert_close(stock.merged(base, output.path), stock.merged(base, alone.path), atol=1e-6, rtol=0)
    else:
        torch.testing.assert_close(output.adapter, alone.adapter, atol=1e-6, rtol=1e-6)
    assert output.summary["swa_relative_error"] == pytest.approx(alone.summary["swa_relative_error"], rel=1e-3)
    reloaded = stock.mean_loss(stock.load(base, output.path), EVAL_ROWS).item()
    assert output.summary["eval_loss"] == pytest.approx(reloaded, rel=1e-5)


@pytest.mark.parametrize("name", TRIED)
def test_evaluating_the_average_changes_nothing(name, output, folder):
    tried = Output(folder / f"{name}-tried")
    assert [line["loss"] for line in tried.steps] == [line["loss"] for line in output.steps]
    for part in ("", "last"):
        torch.testing.assert_close(
            Output(tried.path / part).adapter, Output(output.path / part).adapter, atol=0, rtol=0
        )
    live, average = ([line.get(key) for line in tried.evaluations] for key in ("eval_loss", "eval_swa_loss"))
    assert average[:2] == [None, None] and average[2] == pytest.approx(live[2], rel=1e-6)
    assert average[4] != pytest.approx(live[4], rel=1e-5)
    assert "cut" in name or average[4] == average[2]  # no snapshot has been added


@pytest.mark.parametrize("name", ["dora-fp32-stage2", "dora-fp32-stage3", "exact-dora-stage3"])
def test_a_snapshot_needs_no_other_rank(name, results):
    assert results[f"{name}-quiet"] == [[[], [], []]] * 2


@pytest.mark.parametrize("stage", STAGES)
def test_own_model_optimizer_and_scheduler(stage, results):
    first, second = results[f"own{stage}"]
    mlp.assert_same(first, mlp.by_torch(interval="step", start=3))
    assert (second["rates"], second["eval_swa_loss"]) == (first["rates"], first["eval_swa_loss"])


@pytest.mark.parametrize("stage", STAGES)
def test_batch_norm_statistics_are_pooled(stage, results):
    model = mlp.build(batch_norm=True)[0]
    swa_utils.update_bn(mlp.loader(), model)
    expected = {name: buffer.tolist() for name, buffer in model.named_buffers()} | {"momentum": 0.3}
    first, second = results[f"statistics{stage}"]
    assert first == second
    torch.testing.assert_close(first, expected, atol=1e-6, rtol=1e-6)


def test_every_rank_makes_the_same_plateau_decision(results):
    assert results["plateau"] == [[0.1, 0.1, 0.1, 0.05, 0.025]] * 2  # on the means 6, 2.5, 6.5, 6.5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("sampler", "DistributedSampler"),
        ("optimizer", "Adafactor is not known"),
        ("drift", "different values of 3.bias"),
    ],
)
def test_what_would_be_silently_wrong_is_an_error(fault, cause, results):
    assert all(cause in rank["error"] for rank in results[fault])
