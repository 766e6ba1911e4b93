"""Reading a model's files without mapping them."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from shardtune.model.unmapped import UnmappedFile


def test_tensors_are_read_when_they_are_used_and_the_file_is_never_mapped(tmp_path):
    stored = {"a": torch.randn(3, 4).bfloat16(), "b": torch.arange(5)}
    save_file(stored, path := tmp_path / "weights.safetensors")
    with UnmappedFile(str(path), framework="pt") as file:
        a, b = file.get_tensor("a"), file.get_slice("b")
    assert (a.shape, a.dtype) == ((3, 4), torch.bfloat16)
    found = torch.empty(3, 4).copy_(a), torch.stack([a, a]), b[...]
    torch.testing.assert_close(found, (stored["a"].float(), torch.stack([stored["a"]] * 2), stored["b"]))
    assert str(path) not in Path("/proc/self/maps").read_text()
