"""`image_max_pixels` as settings of an image processor. They are saved with the result, and so hold in a server."""

import math
from typing import Any

_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the only budgets that Gemma 4 has


def bounding_settings(own: dict[str, Any], most: int) -> dict[str, Any] | None:
    """To replace some of a processor's `own`, and never to enlarge an image. None if it has no such setting."""
    size = own.get("size") or {}
    if "merge_size" in own and "longest_edge" in size:  # Qwen's "edges" are areas
        areas = {name: min(size[name], most) for name in ("shortest_edge", "longest_edge")}
        return {"size": areas, "min_pixels": areas["shortest_edge"], "max_pixels": areas["longest_edge"]}
    if "max_soft_tokens" in own:
        fitting = min(own["max_soft_tokens"], most / (own["patch_size"] * own["pooling_kernel_size"]) ** 2)
        return {"max_soft_tokens": max((one for one in _SOFT_TOKENS if one <= fitting), default=_SOFT_TOKENS[0])}
    if [*size] != ["longest_edge"]:
        return None
    edge = min(size["longest_edge"], math.isqrt(most))
    if "max_image_size" not in own:
        return {"size": {"longest_edge": edge}}
    tile = own["max_image_size"]["longest_edge"]  # SmolVLM scales every image to whole tiles, also upwards
    return {"size": {"longest_edge": max(edge // tile, 1) * tile}}
