"""The vision-language models whose rows with images may be packed, and what is particular to each.

The proof has no real tower, so it cannot find a model that reads more from its images than their features and grids.
A family is therefore listed only once the tests have compared it with its own processor and tower.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class ImageFamily(NamedTuple):
    has_grid_positions: bool = False  # an image's tokens have a row and a column, and later positions follow from those
    takes_one_tensor: bool = False  # of features, where the others take a list
    # From the text model's config, and whether a layer has a window: whether an image's tokens all see each other.
    is_two_way: Callable[[Any, bool], bool] = lambda config, has_window: False


def _in_gemma4(config: Any, has_window: bool) -> bool:
    return has_window and config.use_bidirectional_attention == "vision"


_QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
IMAGE_FAMILIES = {
    **dict.fromkeys(_QWENS, ImageFamily(has_grid_positions=True)),
    **dict.fromkeys(("llava", "mistral3", "idefics3", "smolvlm"), ImageFamily()),
    "gemma3": ImageFamily(takes_one_tensor=True, is_two_way=lambda config, has_window: True),
    "gemma4": ImageFamily(is_two_way=_in_gemma4),
}
