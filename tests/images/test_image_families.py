"""Each family of vision-language models against its stock processor and a plain PEFT loop."""

import shutil
from pathlib import Path

import pytest
import stock
import torch
from one_step import DORA, FULL, LORA, ONE_STEP, trained_weights
from runs import run, stored_weights
from torch.nn.modules.module import register_module_forward_pre_hook
from vision import ADAPTED, KIND, ROWS, VISION, one_step, stock_inputs, stock_processor, write_rows

from shardtune.errors import UserError
from shardtune.model.fast import proof
from shardtune.model.fast.image_families import IMAGE_FAMILIES, ImageFamily

PACKED = {"packing", "packed_images", "shared_prefixes"}
PROJECTOR = {"freeze_multi_modal_projector": False}


def test_every_family_that_is_packed_is_compared():
    assert IMAGE_FAMILIES.keys() == VISION.keys() - {"llava_next"}


@pytest.mark.parametrize("tower", [{}, ADAPTED], ids=["frozen", "adapted"])
@pytest.mark.parametrize("family", VISION)
def test_the_loss_and_every_gradient_are_stock(saved, image_rows, tmp_path, family, tower):
    out, model = one_step(saved(f"{family} with images"), image_rows, tmp_path, **LORA, **tower)
    of_the_tower = {*model.get_base_model().get_encoder("image").parameters()} & {*trained_weights(model).values()}
    assert any(weight.grad is not None and weight.grad.any() for weight in of_the_tower) == bool(tower)
    assert PACKED & {*out.summary["fast_path"]} == (PACKED if family in IMAGE_FAMILIES else set())


SETTINGS = {
    "the plain path": ("qwen3_vl", LORA | ADAPTED | {"fast_path": False}),
    "dora with checkpointing": ("gemma3", DORA | ADAPTED | {"gradient_checkpointing": True}),
    "small micro-batches": ("qwen3_vl", LORA | {"micro_batch_tokens": 70, "gradient_checkpointing": True}),
    "named layers": ("gemma4", LORA | ADAPTED | {"target_modules": "q_proj,v_proj"}),
    "a name that only the tower has": ("qwen2_5_vl", LORA | ADAPTED | {"target_modules": "q_proj,qkv"}),
    "a pattern": ("llava", LORA | ADAPTED | {"target_modules": ".*(v_proj|linear_1)"}),
    "the tower without its merger": ("qwen3_vl", LORA | {"freeze_vision_tower": False}),
    "a whole projector": ("idefics3", LORA | PROJECTOR | {"modules_to_save": "connector"}),
    "fewer pixels in qwen": ("qwen2_vl", LORA | {"image_max_pixels": 256}),
    "fewer pixels in mistral": ("mistral3", LORA | {"image_max_pixels": 256}),
    "fewer pixels in smolvlm": ("idefics3", LORA | {"image_max_pixels": 300}),
    "per turn": ("llava", LORA | {"train_per_turn": True}),
    "a stream": ("gemma3", LORA | {"streaming": True}),
    "all of it whole": ("mistral3", FULL | ADAPTED),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_other_settings_are_stock_too(saved, image_rows, tmp_path, name):
    """The stock processor is the result's, so `image_max_pixels` has reached its files."""
    family, options = SETTINGS[name]
    out, _ = one_step(base := saved(f"{family} with images"), image_rows, tmp_path, **options)
    own, usual = (stock_inputs(stock_processor(one), Path(image_rows).parent, *ROWS[0]) for one in (out.path, base))
    assert (own["input_ids"].numel() < usual["input_ids"].numel()) == ("image_max_pixels" in options)


@pytest.mark.parametrize(
    ("family", "options", "trained"),
    (
        [
            ("qwen3_vl", FULL | PROJECTOR | {"freeze_language_model": True}, "merger"),
            ("qwen3_vl", LORA | PROJECTOR | {"freeze_language_model": True}, "merger"),
            ("llava", LORA | {"freeze_vision_tower": False, "freeze_language_model": True}, "vision_tower"),
            ("idefics3", FULL, "text_model|lm_head"),
        ]
    ),
)
def test_only_the_parts_that_are_not_frozen_change(saved, image_rows, tmp_path, family, options, trained):
    job = ONE_STEP | options | {"model_name_or_path": saved(f"{family} with images"), "dataset": image_rows}
    out, before = run(**job, output_dir=tmp_path), stock.load(job["model_name_or_path"]).state_dict()
    if "finetuning_type" in options:
        after = KIND.from_pretrained(out.path).state_dict()
    else:
        after = stock.merged(job["model_name_or_path"], out.path)
    changed = [name for name in after if not torch.equal(after[name], before[name])]
    assert changed and all(any(word in name for word in trained.split("|")) for name in changed)


def test_a_first_step_of_text_is_no_fault_with_the_language_model_frozen(saved, tmp_path):
    job = ADAPTED | {"model_name_or_path": saved("llava with images"), "dataset": write_rows(tmp_path, ROWS[1:3])}
    out = run(**job, freeze_language_model=True, global_batch_size=1, shuffle=False, output_dir=tmp_path / "out")
    assert [line["grad_norm"] > 0 for line in out.steps] == [False, True]


def test_each_part_has_its_learning_rate_and_its_line_in_the_table(saved, image_rows, tmp_path, capsys):
    job = ONE_STEP | LORA | ADAPTED | {"model_name_or_path": saved("qwen3_vl with images"), "dataset": image_rows}
    start, usual, own = (
        run(**job | rates, output_dir=tmp_path / str(number))
        for number, rates in enumerate(
            [{"learning_rate": 0}, {}, {"vision_tower_lr": 0.25, "multi_modal_projector_lr": 2}]
        )
    )
    assert own.steps[0]["lr"] == {"decay": 1, "vision_tower/decay": 0.25, "multi_modal_projector/decay": 2}
    assert "multi_modal_projector/decay" in capsys.readouterr().out
    for name, weight in start.adapter.items():
        factor = 2 if "merger" in name else 0.25 if "visual" in name else 1
        torch.testing.assert_close(
            own.adapter[name] - weight, factor * (usual.adapter[name] - weight), atol=1e-6, rtol=0
        )


@pytest.mark.parametrize("budget", [70, 900])
def test_an_image_that_rows_share_goes_through_the_tower_once(saved, image_rows, tmp_path, budget):
    """Three rows have one image, and a fourth has another of its size."""
    seen = []

    def count(module, inputs):
        if type(module).__name__ == "CLIPVisionEmbeddings":
            seen.append(len(inputs[0]))

    job = ONE_STEP | {"model_name_or_path": saved("llava with images"), "dataset": image_rows}
    with register_module_forward_pre_hook(count):
        summary = run(**job | {"micro_batch_tokens": budget}, output_dir=tmp_path).summary
    assert sum(seen) == 4
    assert budget == 70 or summary["tokens"] - summary["computed_tokens"] >= 9 + 6 * len("[INST] ")


@pytest.mark.parametrize(
    ("family", "wrong"), [("gemma3", ImageFamily(takes_one_tensor=True)), ("qwen3_vl", ImageFamily())]
)
def test_the_proof_refuses_causal_attention_in_an_image_and_plain_positions(
    saved, image_rows, tmp_path, monkeypatch, capsys, family, wrong
):
    monkeypatch.setattr(proof, "_verdicts", {})
    monkeypatch.setattr("shardtune.model.fast.image_inputs.IMAGE_FAMILIES", {family: wrong})
    out, _ = one_step(saved(f"{family} with images"), image_rows, tmp_path, **LORA)
    assert (
        PACKED.isdisjoint(out.summary["fast_path"]) and "with images its result would differ" in capsys.readouterr().out
    )


def test_a_continued_adapter_goes_on_with_its_tower(saved, image_rows, tmp_path):
    job = ONE_STEP | {"model_name_or_path": saved("gemma3 with images"), "dataset": image_rows, "learning_rate": 0.1}
    first = run(**job | ADAPTED | {"max_steps": 2, "save_steps": 1}, output_dir=tmp_path / "first")
    second = run(**job | ADAPTED, adapter_name_or_path=first.path / "checkpoint-1", output_dir=tmp_path / "second")
    torch.testing.assert_close(stored_weights(second.path), stored_weights(first.path), atol=1e-6, rtol=0)


def test_what_cannot_be_honoured_is_refused(saved, inputs, image_rows, tmp_path):
    job = {"model_name_or_path": saved("qwen3_5 with images"), "dataset": image_rows, "output_dir": tmp_path / "out"}
    bare = shutil.copytree(job["model_name_or_path"], tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    refusals = {
        "line 1: it has images, and the model takes only text": {"model_name_or_path": saved("llama")},
        "has no preprocessor_config.json": {"model_name_or_path": bare},
        "no training row has an image": ADAPTED | {"dataset": inputs["dataset"]},
        "leaves nothing to train": {"freeze_language_model": True},
        "vision_tower_lr has no effect without freeze_vision_tower false": {"vision_tower_lr": 0.1},
        "text_only loads the model without its vision tower": {"text_only": True},
        "has no place for images": {"template": "default"},
        "names none of its layers: qkv": {"freeze_vision_tower": False, "target_modules": "q_proj"},
        "merger is frozen. Give --freeze_multi_modal_projector false": {"modules_to_save": "merger"},
        "target_modules: qkv is frozen. Give --freeze_vision_tower false": {"target_modules": "q_proj,qkv"},
        "visual holds both the vision tower and the projector": PROJECTOR | {"modules_to_save": "visual"},
        "loftq corrects quantised layers, and the vision_tower is never": ADAPTED | {"init_weights": "loftq"},
        "no layer is left to adapt": PROJECTOR | {"freeze_language_model": True, "target_modules": ".*q_proj"},
        "only the language model has 'q_proj'": ADAPTED
        | {"freeze_language_model": True, "target_modules": "qkv,q_proj"},
        "freeze_language_model cannot be honoured": ADAPTED
        | {"freeze_language_model": True, "modules_to_save": "lm_head"},
    }
    for message, options in refusals.items():
        with pytest.raises(UserError, match=message):
            run(**job | options)
