"""Which pairs of ranks to time, and which ranks the times show to be slow. Pure."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

Link = tuple[int, int]
SLOW = 0.25  # of the usual speed. Healthy links of one kind can differ by a factor of two.


def links_within(hosts: Sequence[str]) -> list[Link]:
    """A ring through each machine's ranks."""
    return [link for ranks in _by_host(hosts) for link in _ring(ranks)]


def links_between(hosts: Sequence[str]) -> list[Link]:
    """A ring through the first ranks of all machines, another through the second ranks, and so on."""
    machines = _by_host(hosts)
    rings = ([ranks[place] for ranks in machines if place < len(ranks)] for place in range(max(map(len, machines))))
    return [link for ring in rings for link in _ring(ring)]


def _by_host(hosts: Sequence[str]) -> list[list[int]]:
    ranks = defaultdict[str, list[int]](list)
    for rank, host in enumerate(hosts):
        ranks[host].append(rank)
    return [*ranks.values()]


def _ring(ranks: list[int]) -> list[Link]:
    links = [*zip(ranks, ranks[1:] + ranks[:1], strict=True)]
    return links if len(ranks) > 2 else links[: len(ranks) - 1]


def in_rounds(links: Sequence[Link]) -> list[list[Link]]:
    """No rank is twice in a round. Rings take at most three, whatever their size."""
    rounds: list[tuple[list[Link], set[int]]] = []
    for link in links:
        if not (free := next((found for found in rounds if found[1].isdisjoint(link)), None)):
            rounds.append(free := ([], set()))
        free[0].append(link)
        free[1].update(link)
    return [chosen for chosen, _ in rounds]


def best_speeds(speeds: Mapping[Link, float]) -> dict[int, float]:
    """A slow rank has no fast link, while its neighbours have another."""
    best: dict[int, float] = {}
    for link, speed in speeds.items():
        for rank in link:
            best[rank] = max(speed, best.get(rank, 0))
    return best


def usual_speed(speeds: Mapping[Link, float]) -> float:
    return statistics.median_high(best_speeds(speeds).values())


def slow_ranks(speeds: Mapping[Link, float]) -> list[int]:
    """Among links of one kind, the slowest rank first. Where a rank has only one link, both its ends are named."""
    best, limit = best_speeds(speeds), SLOW * usual_speed(speeds) if speeds else 0
    return sorted((rank for rank, speed in best.items() if speed < limit), key=lambda rank: (best[rank], rank))
