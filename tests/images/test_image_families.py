"""Each family of vision-language models against its stock processor and a plain PEFT loop."""

from pathlib import Path

import pytest
import transformers
from one_step import LORA, assert_one_step, trained_weights
from vision import VISION, mean_loss, stock_processor

KIND = transformers.AutoModelForImageTextToText
ADAPTED = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}


def one_step(base, dataset, tmp_path, **options):
    def loss_of(model):
        return mean_loss(model, stock_processor(base), Path(dataset).parent)

    job = {"model_name_or_path": base, "dataset": dataset, "micro_batch_tokens": 900}
    return assert_one_step(KIND, loss_of, tmp_path, **job | options)


@pytest.mark.parametrize("tower", [{}, ADAPTED], ids=["frozen", "adapted"])
@pytest.mark.parametrize("family", VISION)
def test_the_loss_and_every_gradient_are_stock(saved, image_rows, tmp_path, family, tower):
    out, model = one_step(saved(f"{family} with images"), image_rows, tmp_path, **LORA, **tower)
    of_the_tower = {*model.get_base_model().get_encoder("image").parameters()} & {*trained_weights(model).values()}
    assert any(weight.grad is not None and weight.grad.any() for weight in of_the_tower) == bool(tower)
    packed = {"packing", "packed_images", "shared_prefixes"}
    assert packed & {*out.summary["fast_path"]} == (set() if family == "llava_next" else packed)
