"""Which parts of a vision-language model are trained, where the options could be read in two ways."""

import json
import shutil
from pathlib import Path

import pytest
import stock
import vision
from one_step import LORA, ONE_STEP
from runs import run
from safetensors.torch import load_file
from vision import ADAPTED

from shardtune.errors import UserError
from shardtune.run import dry_run

TOWER, PROJECTOR = {"freeze_vision_tower": False}, {"freeze_multi_modal_projector": False}


@pytest.fixture
def train(saved, image_rows, tmp_path):
    def train(family, recipe="sft", name="out", **options):
        job = {"model_name_or_path": saved(f"{family} with images"), "dataset": image_rows} | options
        return run(recipe, **ONE_STEP | job, output_dir=tmp_path / name)

    return train


@pytest.mark.parametrize("named", [{}, {"modules_to_save": "merger"}])
def test_all_of_qwens_mergers_are_trained_whole(train, saved, named):
    out = train("qwen3_vl", **PROJECTOR, **named, target_modules="q_proj,v_proj")
    base = load_file(f"{saved('qwen3_vl with images')}/model.safetensors")
    trained = {key.split("visual.")[-1]: t for key, t in load_file(out.path / "adapter_model.safetensors").items()}
    mergers = {key.split("visual.")[-1]: tensor for key, tensor in base.items() if "merger" in key}
    assert any("deepstack" in key for key in mergers)
    assert [key for key, tensor in mergers.items() if trained[key].equal(tensor)] == []


def test_a_continued_adapter_needs_just_its_own_parts_unfrozen(train, saved, image_rows):
    both, one = train("llava", name="both", **LORA, **ADAPTED), train("llava", name="one", **LORA, **PROJECTOR)
    with pytest.raises(UserError, match="Give --freeze_vision_tower false --freeze_multi_modal_projector false, or"):
        train("llava", adapter_name_or_path=both.path)
    with pytest.raises(UserError, match="Give --freeze_vision_tower false, or"):
        train("llava", adapter_name_or_path=both.path, **PROJECTOR)
    with pytest.raises(UserError, match=r"freeze_vision_tower is false, but .* has no layer there"):
        train("llava", adapter_name_or_path=one.path, **ADAPTED)
    with pytest.raises(UserError, match=r"freeze_vision_tower is false, but .* has no layer there"):
        train("llava", adapter_name_or_path=one.path, **ADAPTED, do_train=False, eval_dataset=image_rows)
    measured = train("llava", adapter_name_or_path=both.path, do_train=False, eval_dataset=image_rows)
    base = saved("llava with images")
    expected = vision.mean_loss(stock.load(base, both.path), vision.stock_processor(base), Path(image_rows).parent)
    assert json.loads((measured.path / "eval_results.json").read_text())["eval_loss"] == pytest.approx(
        expected.item(), rel=1e-5
    )


def test_an_adapter_with_vision_layers_goes_on_with_text_and_a_warning(train, inputs, image_rows, capsys):
    first = train("gemma3", name="first", **LORA, **TOWER)
    second = train("gemma3", adapter_name_or_path=first.path, dataset=inputs["dataset"], eval_dataset=image_rows)
    assert "Text gives them no gradient, but weight_decay shrinks them" in capsys.readouterr().err
    assert {"vision" in name for name, one in first.adapter.items() if not second.adapter[name].equal(one)} == {False}


def test_the_tower_stays_whole_beside_a_continued_projector(train, saved, image_rows, plan):
    first, base = train("llava", **LORA, **PROJECTOR), saved("llava with images")
    _, work = plan(
        model_name_or_path=base, dataset=image_rows, adapter_name_or_path=first.path, dtype="fp32", **PROJECTOR
    )
    assert work.unsharded_bytes == 4 * stock.load(base).model.vision_tower.num_parameters()


def test_the_plan_counts_a_frozen_language_model_in_fp32_and_on_the_host(saved, image_rows, plan, monkeypatch):
    found, loading_of = [], dry_run.loading_of
    monkeypatch.setattr(dry_run, "loading_of", lambda *given: found.append(loading_of(*given)) or found[-1])
    job = PROJECTOR | {"model_name_or_path": saved("llava with images"), "dataset": image_rows, "dtype": "bf16"}
    _, work = plan(**job, finetuning_type="full", freeze_language_model=True)
    model = stock.load(job["model_name_or_path"])
    frozen = model.num_parameters() - sum(p.numel() for p in model.model.multi_modal_projector.parameters())
    assert work.frozen_bytes == found[0].kept == 4 * frozen


def test_new_weights_are_not_left_untrained_by_a_frozen_language_model(train, tmp_path):
    frozen = ADAPTED | {"finetuning_type": "full", "freeze_language_model": True}
    with pytest.raises(UserError, match="would leave the added tokens untrained"):
        train("llava", **frozen, add_tokens="Noise")
    with pytest.raises(UserError, match="would leave the model's head untrained"):
        train("gemma3", "reward", "reward", **frozen, dataset=vision.write_pairs(tmp_path))


@pytest.mark.parametrize(("name", "frozen"), [("patch_embedding", False), ("nonsense", True)])
def test_a_target_that_gets_no_adapter_is_refused(train, name, frozen):
    with pytest.raises(UserError, match=f"'{name}' is no linear layer"):
        train("llava", **TOWER, freeze_language_model=frozen, target_modules=f"q_proj,{name}")


def test_a_trained_towers_dropout_is_announced(train, saved, tmp_path, capfd):
    base = shutil.copytree(saved("llava with images"), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config["vision_config"]["attention_dropout"] = 0.3
    (base / "config.json").write_text(json.dumps(config))
    train("llava", **TOWER, model_name_or_path=base)
    assert "dropout (vision_config.attention_dropout" in "".join(capfd.readouterr())
