"""Which parts of a vision-language model are trained, where the options could be read in two ways."""

import json
import shutil

import pytest
import vision
from one_step import LORA, ONE_STEP
from runs import run
from safetensors.torch import load_file
from vision import ADAPTED

from shardtune.errors import UserError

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


def test_a_continued_adapter_does_not_train_a_frozen_tower(train):
    first = train("llava", name="first", **LORA, **ADAPTED)
    with pytest.raises(UserError, match="Set freeze_vision_tower to false"):
        train("llava", adapter_name_or_path=first.path, **PROJECTOR)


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
