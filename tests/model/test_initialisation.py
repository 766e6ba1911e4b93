"""PiSSA, OLoRA and LoftQ: each layer is decomposed once in a job, and the start is the same on any cluster."""

import io
import json
import shutil
import sys
from itertools import count
from unittest import mock

import pytest
import stock
import torch
from initialisation_ranks import build
from peft import LoraConfig, get_peft_model
from runs import ROOT, command, launcher, sft
from safetensors.torch import load_file, save_file

from shardtune.model.lora import decompositions, layer_progress
from shardtune.model.tuned import Resumed

SCRIPT = ROOT / "tests/support" / "initialisation_ranks.py"
METHODS = ["pissa", "pissa_niter_2", "olora", "loftq"]
# The options of the start, those of the cluster, and the number of layers.
CASES = {
    f"{method}-stage{stage}": ({"init_weights": method}, {"zero_stage": stage, "meet": True}, 14)
    for method in METHODS
    for stage in (0, 3)
} | {
    "odd": ({"init_weights": "pissa_niter_1", "target_modules": r".*(0.*[kq]|1.*up)_proj"}, {"zero_stage": 3}, 3),
    "idle-rank": ({"init_weights": "loftq", "quantization_bit": 8, "target_modules": r".*0.*up_proj"}, {}, 1),
    "conv1d-bf16": ({"init_weights": "pissa", "family": "gpt2", "dtype": "bf16"}, {"zero_stage": 3}, 8),
    "dora-by-node": ({"init_weights": "olora", "use_dora": True}, {"deepspeed": "zero3_node"}, 14),
}


def with_model(saved, settings):
    model = saved(settings.get("family", "llama"))
    return {"model_name_or_path": model} | {name: value for name, value in settings.items() if name != "family"}


def launch(folder, cases, *start, gpus=False):
    (folder / "cases.json").write_text(json.dumps(cases))
    done = command(*start, SCRIPT, folder, timeout=300, gpus=gpus)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


@pytest.fixture(scope="module")
def two_ranks(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("initialisation")
    broken = shutil.copytree(saved("llama"), folder / "broken") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(broken).items()}
    weights["model.layers.0.mlp.up_proj.weight"][3, 3] = torch.inf  # the second rank's first layer
    save_file(weights, broken, metadata={"format": "pt"})
    cases = {"broken": {"model_name_or_path": str(broken.parent), "init_weights": "pissa", "zero_stage": 3}}
    cases |= {name: with_model(saved, start) | cluster for name, (start, cluster, _) in CASES.items()}
    return folder, launch(folder, cases, *launcher("--num_processes", 2))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_decompose_each_layer_once_and_start_like_one_process(name, two_ranks, saved):
    (start, cluster, layers), (folder, results) = CASES[name], two_ranks
    expected, alone = build(**with_model(saved, start))
    first, second = (result[name] for result in results)
    assert len(set(alone["decomposed"])) == layers
    assert sorted(first["decomposed"] + second["decomposed"]) == pytest.approx(sorted(alone["decomposed"]))
    assert len(second["decomposed"]) == layers // 2
    is_loftq = start["init_weights"] == "loftq"
    assert (first["unquantised_copies"], second["unquantised_copies"]) == (is_loftq, 0)
    assert first["is_partitioned"] == (cluster.get("zero_stage") != 0 and not is_loftq)
    ours, theirs = (load_file(folder / f"{name}-{rank}.safetensors") for rank in range(2))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=0)


def test_a_weight_that_is_not_finite_stops_every_rank_with_its_name(two_ranks):
    first, second = (result["broken"]["error"] for result in two_ranks[1])
    assert first == second and "layers.0.mlp.up_proj: its weight is not finite" in first


SVD = torch.linalg.svd


def svd_in_fp64(matrix, **settings):
    """For PEFT's PiSSA. In fp32, its vectors of close singular values are off by 1e-5 on some processors."""
    return [part.float() for part in SVD(matrix.double(), **settings)]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("method", ["pissa", "pissa_niter_0", "pissa_niter_2", "olora"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_start_is_stock_pefts_but_for_the_signs_of_singular_vectors(method, family, saved):
    ours = build(model_name_or_path=saved(family), init_weights=method, lora_rank=4, lora_alpha=6, seed=7)[0]
    model = stock.load(saved(family))
    torch.manual_seed(7)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, target_modules="all-linear"))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
    assert len(layers) == sum("lora_A" in name for name in ours) > 0
    for name, layer in layers.items():
        a, b, rest = (ours[f"{name}.{part}.weight"] for part in ("lora_A.default", "lora_B.default", "base_layer"))
        layer.base_layer.weight.data = layer.base_layer.weight.clone()  # BLAS rounds a mapped file by its alignment
        with torch.no_grad():
            if method == "pissa":
                weight = layer.base_layer.weight.double()
                u, s, v = torch.linalg.svd(weight.T if layer.fan_in_fan_out else weight)
                torch.testing.assert_close(1.5 * b @ a, (u[:, :4] * s[:4] @ v[:4]).float(), atol=1e-7, rtol=0)
            with mock.patch.object(torch.linalg, "svd", svd_in_fp64 if method == "pissa" else SVD):
                layer.olora_init("default") if method == "olora" else layer.pissa_init("default", method)
        signs = (a * layer.lora_A.default.weight).sum(1).sign() if method != "olora" else torch.ones(4)
        theirs = signs[:, None] * layer.lora_A.default.weight, layer.lora_B.default.weight * signs
        exact = {"atol": 0, "rtol": 0} if "niter" in method else {}
        torch.testing.assert_close((a, b), theirs, **exact)
        torch.testing.assert_close(rest, layer.base_layer.weight)


@pytest.mark.parametrize("shape", [(256, 128), (128, 256)])
def test_rounding_flips_no_sign(shape):
    """A change of the last bit stands for another device. It flips one of LAPACK's signs in some of these matrices."""
    for _ in range(30):
        matrix, sketch = torch.randn(shape), decompositions.draw_sketch(shape, 16)
        starts = [
            (decompositions.principal(each, 16, 2), decompositions.sketched_principal(each, sketch, 4, 2))
            for each in (matrix, matrix * (1 + 1e-7 * torch.randn(shape)))
        ]
        for (a, _), (other, _) in zip(*starts, strict=True):
            assert torch.cosine_similarity(a, other).min() > 0.99


@pytest.mark.parametrize("rank", [0, 2])
def test_a_matrix_of_lower_rank_than_the_adapter_is_taken_whole(rank):
    matrix = torch.randn(12, rank) @ torch.randn(rank, 9)
    a, b = decompositions.principal(matrix, 4, 2)
    torch.testing.assert_close(2 * b @ a, matrix)


@pytest.mark.parametrize(
    ("method", "recipe", "layers"),
    [("pissa", "dpo", 0), ("olora", "sft", 0), ("loftq", "sft", 0), ("loftq", "dpo", 14)],
)
def test_resuming_decomposes_only_for_a_reference_that_no_checkpoint_holds(method, recipe, layers, job):
    output = sft(**job, init_weights=method, max_steps=1)
    settings = {"model_name_or_path": job["model_name_or_path"], "init_weights": method, "recipe": recipe}
    tensors, facts = build(
        **settings, resumed=Resumed((), output.adapter_config, output.adapter.__getitem__, recipe == "dpo")
    )
    assert len(facts["decomposed"]) == layers
    if (method, recipe) != ("loftq", "sft"):
        torch.testing.assert_close(tensors, build(**settings)[0], atol=0, rtol=0)


def test_a_log_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(layer_progress.time, "monotonic", count(0, 20).__next__)
        with layer_progress.layer_progress("Decomposing", 5) as advance:
            for _ in range(5):
                advance()
    assert capsys.readouterr().out == "Decomposing: 2/5 layers after 0:00:40\nDecomposing: 4/5 layers after 0:01:20\n"


@pytest.mark.parametrize("rank", [0, 1])
def test_the_first_ranks_terminal_gets_a_bar(rank, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    monkeypatch.setenv("RANK", str(rank))
    with layer_progress.layer_progress("Decomposing", 2) as advance:
        advance()
        advance()
    assert ("2/2" in screen.getvalue() and "━" in screen.getvalue()) if rank == 0 else not screen.getvalue()


@pytest.mark.gpu
def test_gpus_decompose_and_start_like_the_cpu(saved, tmp_path):
    starts = {method: with_model(saved, {"init_weights": method, "dtype": "fp32"}) for method in METHODS}
    cases = {f"{method}-{stage}": starts[method] | {"zero_stage": stage} for method in METHODS for stage in (0, 3)}
    ranks = min(torch.cuda.device_count(), 2)
    config = ROOT / "launch" / ("multi_gpu.yaml" if ranks > 1 else "single_gpu.yaml")
    results = launch(tmp_path, cases, *launcher("--num_processes", ranks, config=config), gpus=True)
    for name in cases:
        assert [device for result in results for device in result[name]["devices"]] == ["cuda"] * 14
        ours, method = load_file(tmp_path / f"{name}-0.safetensors"), name[:-2]
        if method == "loftq":  # bitsandbytes may choose other levels on a GPU, which leaves another error
            torch.testing.assert_close(ours, load_file(tmp_path / f"loftq-0-{ranks - 1}.safetensors"))
        else:
            torch.testing.assert_close(ours, build(**starts[method])[0], atol=1e-4, rtol=0)
