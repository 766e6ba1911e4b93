"""Averaging in the recipe, in one process. `swa_space weights` is compared with the mean of stock PEFT's merges."""

import json
import shutil

import pytest
import stock
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from runs import LIKE_STOCK, Output, sft
from tiny import EVAL_ROWS
from torch import nn

from shardtune import Trainer, TrainOptions, UserError
from shardtune.averaging.low_rank import LowRank, compress

# At a constant rate, a shorter run ends on a snapshot of a longer one.
STEADY = LIKE_STOCK | {"lr_scheduler_type": "constant", "learning_rate": 5e-3, "lora_rank": 2, "lora_alpha": 6}


def mean_of_runs(job, settings, shares):
    base, runs = job["model_name_or_path"], {}
    for steps in shares:
        output = sft(**job | {"output_dir": f"{job['output_dir']}{steps}"}, **STEADY | settings, max_steps=steps)
        runs[steps] = stock.merged(base, output.path)
    return {
        name: sum(share * runs[steps][name].double() for steps, share in shares.items()).float() for name in runs[steps]
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"use_dora": True, "modules_to_save": "norm"}),
        ("gpt2", {"use_dora": True, "use_rslora": True}),
        ("llama", {"init_weights": "pissa", "use_rslora": True}),
        ("llama", {"init_weights": "olora", "use_dora": True, "lora_alpha": 2}),
        ("qwen2", {"target_modules": "embed_tokens,lm_head", "use_dora": True}),
        ("mixtral", {}),
    ],
)
def test_the_mean_of_the_effective_weights(job, saved, family, settings):
    job["model_name_or_path"] = base = saved(family)
    output = sft(**job, **STEADY | settings, swa_start=2, swa_every=3, swa_space="weights", eval_steps=1)
    expected = mean_of_runs(job, settings, dict.fromkeys((2, 5, 6), 1 / 3))
    torch.testing.assert_close(stock.merged(base, output.path), expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(Output(output.path / "last").adapter, Output(f"{output.path}6").adapter, atol=0, rtol=0)

    summary = output.summary
    assert (summary["swa_snapshots"], summary["swa_rank"], summary["swa_relative_error"]) == (3, 6, 0)
    assert output.adapter_config["r"] == (8 if "init_weights" in settings else 6)
    for key, folder in (("eval_loss", output.path), ("last_eval_loss", output.path / "last")):
        assert summary[key] == pytest.approx(stock.mean_loss(stock.load(base, folder), EVAL_ROWS).item(), rel=1e-5)


def test_the_exponential_mean_and_that_factors_give_another(job):
    settings = STEADY | {"use_dora": True, "swa_start": 2, "swa_every": 2, "swa_decay": 0.75}
    expected = mean_of_runs(job, {"use_dora": True}, {2: 0.75 * 0.75, 4: 0.75 * 0.25, 6: 0.25})
    exact = stock.merged(job["model_name_or_path"], sft(**job, **settings, swa_space="weights").path)
    torch.testing.assert_close(exact, expected, atol=1e-6, rtol=0)

    output = sft(**job, **settings, overwrite_output_dir=True)
    factors = stock.merged(job["model_name_or_path"], output.path)
    assert output.adapter_config["r"] == 2
    assert max((factors[name] - expected[name]).abs().max() for name in expected) > 1e-4


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"init_weights": "pissa"}])
@pytest.mark.parametrize(("start", "max_rank"), [(4, 3), (1, 3)])  # cut once; also cut on the way
def test_recompression_reports_its_error(job, settings, start, max_rank, capsys):
    base = job["model_name_or_path"]
    output = sft(**job, **STEADY | settings, swa_start=start, swa_space="weights", swa_max_rank=max_rank)
    assert "as an adapter of rank 3: recompressed with a relative error" in capsys.readouterr().out
    exact = mean_of_runs(job, settings, dict.fromkeys(range(start, 7), 1 / (7 - start)))
    ours, original = stock.merged(base, output.path), dict(stock.load(base).named_parameters())

    def distance(first, second):
        return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()

    reported, real = output.summary["swa_relative_error"], distance(ours, exact) / distance(exact, original)
    assert real > 1e-4  # far above rounding
    if "use_dora" not in settings:  # DoRA's whole change also has the rescaled base in it
        assert reported == pytest.approx(real, rel=1e-3) if start == 4 else reported < 1.5 * real
    assert real < reported * (1 + 1e-3)
    reloaded = stock.mean_loss(stock.load(base, output.path), EVAL_ROWS).item()
    assert output.summary["eval_loss"] == pytest.approx(reloaded, rel=1e-5)


@pytest.mark.parametrize("rank", [2, 7])
def test_compression_is_the_truncated_svd(rank):
    torch.manual_seed(0)
    term = LowRank(torch.randn(2, 5, 9), torch.randn(2, 9, 11), torch.ones(5))
    u, values, vh = torch.linalg.svd(term.left @ term.right, full_matrices=False)
    kept = compress(term, rank)
    assert kept.rank == rank
    torch.testing.assert_close(kept.left @ kept.right, u[..., :rank] * values[:, None, :rank] @ vh[:, :rank])
    assert kept.error == pytest.approx(values[:, rank:].norm().item(), rel=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
def test_over_a_quantised_base(job, bits):
    settings = STEADY | {"quantization_bit": bits, "use_dora": bits == 4}
    output = sft(**job, **settings, swa_start=4, swa_space="weights")
    reloaded = stock.mean_loss(stock.load(job["model_name_or_path"], output.path), EVAL_ROWS).item()
    assert output.summary["eval_loss"] == pytest.approx(reloaded, rel=1e-5)
    assert output.summary["last_eval_loss"] != output.summary["eval_loss"]


def test_what_an_averaging_run_leaves(job, tmp_path, capsys):
    settings = {"finetuning_type": "full", "num_train_epochs": 3, "swa_epoch_start": "1.0", "swa_lrs": "1e-4,2e-4"}
    output = sft(**job, **settings, swa_anneal=0, report_to="tensorboard")
    assert "step 3/3  eval_loss" in (printed := capsys.readouterr().out) and "  eval_swa_loss" in printed
    assert output.steps[-1]["lr"] == {"decay": 1e-4, "no_decay": 2e-4}
    assert stock.load(output.path / "last").config.model_type == "llama"
    again = sft(config=output.path / "run.yaml", output_dir=tmp_path / "again")
    assert again.summary["swa_snapshots"] == 1 and again.summary["eval_loss"] == output.summary["eval_loss"]

    sft(**job, overwrite_output_dir=True)
    assert not (output.path / "last").exists()
    assert "last/model.safetensors" not in json.loads((output.path / "files.json").read_text())["files"]


def test_a_start_beyond_the_run_is_refused_before_the_model_loads(job, tmp_path):
    no_weights = shutil.ignore_patterns("*.safetensors")
    job["model_name_or_path"] = shutil.copytree(job["model_name_or_path"], tmp_path / "base", ignore=no_weights)
    with pytest.raises(UserError, match="ends with step 1"):
        sft(**job, swa_start=2)


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_users_own_peft_model_ends_as_the_larger_adapter(use_dora, tmp_path):
    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv1d(2, 6, 3), nn.Flatten(), nn.Linear(18, 9))

    config = LoraConfig(r=2, rank_pattern={"2": 3}, target_modules=["0", "2"], use_dora=use_dora, use_rslora=True)
    model, batches, snapshots = get_peft_model(base(), config), list(torch.randn(3, 4, 2, 5)), []

    def merged(_=None):
        model.save_pretrained(tmp_path)
        snapshots.append(PeftModel.from_pretrained(base(), tmp_path).merge_and_unload().state_dict())

    options = TrainOptions(learning_rate=0.01, swa_start=1, swa_space="weights")
    Trainer(model, lambda model, batch: model(batch).square().mean(), batches, options).fit(on_step=merged)
    merged()
    *steps, result = snapshots
    expected = {name: sum(step[name] for step in steps) / 3 for name in result}
    torch.testing.assert_close(result, expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(model.merge_and_unload().state_dict(), expected, atol=1e-6, rtol=0)
