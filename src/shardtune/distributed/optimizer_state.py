"""The optimizer's state, in the form that a checkpoint holds. Every rank must make each call."""

from typing import Any

import torch
from torch import Tensor

from shardtune.distributed.backend import Backend
from shardtune.distributed.by_name import ByName, Named, Read
from shardtune.distributed.cluster import Cluster
from shardtune.errors import UserError


def _tensor_names(state: dict[str, Any]) -> list[str]:
    return sorted(name for name, value in state.items() if name != "step" and isinstance(value, Tensor))


class Moments:
    """State with a value for each element of the weights. It is stored by parameter name, and so fits any sharding."""

    def __init__(self, backend: Backend, by_name: ByName) -> None:
        self._backend, self._by_name = backend, by_name

    def state_dict(self) -> dict[str, Any]:
        first = self._backend.optimizer_states()[0]  # all parameters take every step
        return {"step": int(first.get("step", 0)), "moments": _tensor_names(first)}

    def tensors(self) -> Named:
        states = self._backend.optimizer_states()
        for moment in _tensor_names(states[0]):
            yield from self._by_name.whole(f"optimizer/{moment}", [state[moment] for state in states])

    def load_state_dict(self, stored: dict[str, Any], read: Read) -> None:
        states, masters = self._backend.optimizer_states(), self._backend.masters()
        for moment in stored["moments"]:
            for state, master in zip(states, masters, strict=True):
                state["step"] = torch.tensor(stored["step"], dtype=torch.float32, device=master.device)
                state[moment] = torch.zeros_like(master)
            self._by_name.fill(f"optimizer/{moment}", [state[moment] for state in states], read)


class Blocks:
    """8-bit state, which is quantised in blocks of each master. It is stored as each rank holds it."""

    def __init__(self, backend: Backend, cluster: Cluster) -> None:
        self._backend, self._cluster = backend, cluster
        self._own = cluster.rank if cluster.sharding.stage else 0  # without ZeRO, all ranks hold the same

    def state_dict(self) -> dict[str, Any]:
        masters = [
            {"elements": master.numel(), "step": int(state.get("step", 0)), "tensors": _tensor_names(state)}
            for master, state in zip(self._backend.masters(), self._backend.optimizer_states(), strict=True)
        ]
        return {"ranks": self._cluster.gather(masters)[: None if self._cluster.sharding.stage else 1]}

    def tensors(self) -> Named:
        states = self._backend.optimizer_states()
        for key, rank, index, name in self._keys(self.state_dict()):
            yield key, self._cluster.broadcast_tensor(states[index][name] if rank == self._cluster.rank else None, rank)

    def load_state_dict(self, stored: dict[str, Any], read: Read) -> None:
        def sizes(state: dict[str, Any]) -> list[list[int]]:
            return [[master["elements"] for master in masters] for masters in state["ranks"]]

        if sizes(stored) != sizes(self.state_dict()):
            raise UserError("adamw_8bit's state fits only the shards it was saved from. Use the same DeepSpeed file.")
        states, masters = self._backend.optimizer_states(), self._backend.masters()
        for key, rank, index, name in self._keys(stored):
            value = read(key)
            if rank == self._own:
                states[index] |= {"step": stored["ranks"][rank][index]["step"], name: value.to(masters[index].device)}

    @staticmethod
    def _keys(stored: dict[str, Any]) -> list[tuple[str, int, int, str]]:
        return [
            (f"optimizer/rank{rank}/{index}/{name}", rank, index, name)
            for rank, masters in enumerate(stored["ranks"])
            for index, master in enumerate(masters)
            for name in master["tensors"]
        ]
