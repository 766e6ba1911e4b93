"""The speed between ranks, and the rank that would hold up the others."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, distributed

from shardtune.distributed.cluster import Cluster
from shardtune.doctor.check import Result, Target
from shardtune.doctor.links import Link, best_speeds, in_rounds, links_between, links_within, slow_ranks, usual_speed

_BYTES_ON_A_CPU, _BYTES_ON_A_GPU = 2**22, 2**26  # enough that latency does not count
# Other work on a machine only ever adds time. So the best time counts, and a rank that looks slow is timed again.
_REPEATS, _ATTEMPTS = 6, 4
WITHIN, BETWEEN = "within a machine", "between machines"


class Bandwidth:
    name = "bandwidth"
    needs: tuple[str, ...] = ("devices",)

    def run(self, target: Target) -> Result:
        cluster = target.cluster
        if cluster.world_size == 1:
            return Result("ok", "One rank has no links to time.")
        size = _BYTES_ON_A_CPU if cluster.device.type == "cpu" else _BYTES_ON_A_GPU
        payload = torch.zeros(size // 4, device=cluster.device)
        kinds = {WITHIN: links_within(target.hosts), BETWEEN: links_between(target.hosts)}
        speeds = {kind: _speeds(links, payload, cluster) for kind, links in kinds.items() if links}
        seconds = max(cluster.gather(_best_time(partial(cluster.sum, payload), payload)))
        return judge_bandwidth(speeds, size / seconds, target)


def judge_bandwidth(speeds: dict[str, dict[Link, float]], all_reduce: float, target: Target) -> Result:
    """Speeds are in bytes a second."""
    facts = {
        "all_reduce_bytes_per_second": all_reduce,
        "links": [
            {"ranks": link, "kind": kind, "bytes_per_second": speed}
            for kind, found in speeds.items()
            for link, speed in found.items()
        ],
    }
    usual = [f"{_shown(usual_speed(found))} {kind}" for kind, found in speeds.items()]
    text = f"{', '.join(usual)}, and {_shown(all_reduce)} for a sum over all ranks."
    slow = {kind: ranks for kind, found in speeds.items() if (ranks := slow_ranks(found))}
    for kind, ranks in slow.items():
        text += f" Slow {kind}: {target.name(ranks)}, down to {_shown(best_speeds(speeds[kind])[ranks[0]])}."
    if BETWEEN in slow:
        return Result("failed", f"{text} Every step would wait for that. Leave the node out, or report it.", facts)
    # Within a machine it may be the wiring: NVLink often joins only some of the GPUs.
    return Result("warning" if slow else "ok", text, facts)


def _speeds(links: list[Link], payload: Tensor, cluster: Cluster) -> dict[Link, float]:
    """Every rank must call this."""
    speeds = dict.fromkeys(links, 0.0)
    for _ in range(_ATTEMPTS):
        for chosen in in_rounds(links):
            own = next((link for link in chosen if cluster.rank in link), None)
            seconds = cluster.gather(own and _best_time(partial(_round_trip, own, payload, cluster.rank), payload))
            for link in chosen:  # only the rank that sends first sees the whole trip
                speeds[link] = max(speeds[link], 2 * payload.nbytes / (seconds[link[0]] or 1))
        if not slow_ranks(speeds):
            break
    return speeds


def _round_trip(link: Link, payload: Tensor, rank: int) -> None:
    if rank == link[0]:
        distributed.send(payload, link[1])
        distributed.recv(payload, link[1])
    else:
        distributed.recv(payload, link[0])
        distributed.send(payload, link[0])


def _best_time(transfer: Callable[[], object], payload: Tensor) -> float:
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        transfer()
        payload[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times)


def _shown(speed: float) -> str:
    return f"{speed / 1e9:.3g} GB/s"
