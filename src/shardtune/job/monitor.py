"""The first rank's view of all ranks. It hears their heartbeats, and tells every rank when the job cannot go on.

Messages are lines of JSON. All times are sums of ticks, so that a job that was suspended as a whole has not stalled.
"""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from shardtune.console import warn
from shardtune.errors import some_of

Message = dict[str, Any]
# The same error usually ends all ranks, and the first has the status and the report to write before it leaves.
_AFTER_AN_ERROR = 15
_AFTER_A_DEATH = 3  # a rank's own collective may notice, and end it in better order
_LEAST_SILENCE = 20  # outside a step, where loading a library or a file may keep Python from sending a heartbeat
_WARNING_AFTER = 60
_LEAST_TO_START = 600  # importing from a busy shared disk can take minutes


@dataclass(frozen=True)
class Fault:
    """Why the job must end. A rank that is still running after `grace` seconds exits with `status`."""

    text: str
    grace: float = 0
    status: int = 1
    is_stall: bool = False  # nothing is wrong with the run itself, so it may be started again
    ranks: list[int] = field(default_factory=list)  # the dead or unresponsive ones


@dataclass
class Member:
    rank: int
    host: str
    send: Callable[[Message], None]
    silence: float = 0
    collectives: int = 0  # that it has entered
    passes: int = 0
    is_training: bool = False


def named(members: Iterable[Member]) -> str:
    return some_of(f"rank {member.rank} on {member.host}" for member in sorted(members, key=lambda one: one.rank))


def silent(members: Sequence[Member], seconds: float) -> Fault:
    text = f"The job has stalled: no sign of life from {named(members)} for {seconds:,.0f} s (ddp_timeout)."
    return Fault(text, is_stall=True, ranks=[member.rank for member in members])


def disconnected(member: Member, error: OSError | None) -> Fault:
    """A process that ends has its connections closed by its kernel. A machine that is gone answers nothing."""
    if error is None or isinstance(error, ConnectionError):
        text = f"Another rank has died: {named([member])}. Its launcher's report has the cause."
        return Fault(text, _AFTER_A_DEATH, ranks=[member.rank])
    return Fault(f"The machine of {named([member])} cannot be reached.", is_stall=True, ranks=[member.rank])


def longest_silence(member: Member, timeout: float) -> float:
    return timeout if member.is_training else max(timeout, _LEAST_SILENCE)


def encoded(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Monitor:
    def __init__(self, size: int, timeout: float, token: str) -> None:
        self._size, self._timeout, self._token = size, timeout, token
        self.members: dict[int, Member] = {}
        self._offers: dict[str, dict[int, Any]] = {}
        self._standing: dict[str, Message] = {}  # replayed to a rank that connects late
        self._standstill, self._has_warned = 0.0, False
        self._absent, self._age = set(range(size)), 0.0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One rank's connection."""
        member, failure = None, None
        with suppress(asyncio.CancelledError, ValueError):
            try:
                hello = json.loads(await reader.readline())
                if isinstance(hello, dict) and hello.get("token") == self._token:
                    member = self.join(Member(hello["rank"], hello["host"], lambda text: writer.write(encoded(text))))
                    while (line := await reader.readline()).endswith(b"\n"):
                        self.hear(member, json.loads(line))
            except OSError as error:
                failure = error
            if member and self.members.pop(member.rank, None):
                self._end(disconnected(member, failure))
        writer.close()

    def join(self, member: Member) -> Member:
        self.members[member.rank] = member
        self._absent.discard(member.rank)
        for message in self._standing.values():
            member.send(message)
        return member

    def hear(self, member: Member, message: Message) -> None:
        member.silence = 0
        match message:
            case {"beat": [collectives, passes, is_training]}:
                if (collectives, passes) != (member.collectives, member.passes):
                    self._standstill = 0
                member.collectives, member.passes, member.is_training = collectives, passes, is_training
            case {"halt": _} if self._standing.get("halt") != message:
                self._standing["halt"] = message
                self._tell(message)
            case {"offer": tag, "value": value}:
                self._offers.setdefault(tag, {})[member.rank] = value
                if len(self._offers[tag]) == self._size:
                    self._tell({"offers": tag, "values": [own for _, own in sorted(self._offers.pop(tag).items())]})
            case {"leave": error, "status": status}:
                del self.members[member.rank]
                if error:
                    self._end(
                        Fault(f"Rank {member.rank} on {member.host} has failed: {error}", _AFTER_AN_ERROR, status)
                    )
                member.send({"closed": True})
                if not member.rank:
                    self._tell({"closed": True})

    def tick(self, seconds: float) -> None:
        members = [*self.members.values()]
        self._tell({"beat": bool(members) and all(member.is_training for member in members)})
        for member in members:
            member.silence += seconds
        self._standstill = (self._standstill + seconds) * all(member.is_training for member in members)
        quiet = [member for member in members if member.silence > max(_WARNING_AFTER, 3 * seconds)]
        if quiet and not self._has_warned:
            warn(f"No sign of life from {named(quiet)}. The job ends after ddp_timeout, {self._timeout:,.0f} s.")
        self._has_warned = bool(quiet)

        missing = [member for member in members if member.silence > 3 * seconds]
        if any(member.silence > longest_silence(member, self._timeout) for member in missing):
            self._end(silent(missing, self._timeout))
        elif members and self._standstill > self._timeout and not missing:
            self._end(self._stuck(members))

    def expect_all(self, seconds: float, is_excused: Callable[[int], bool]) -> None:
        """A rank may freeze before its first heartbeat. One `is_excused` if it is alive, and cannot connect."""
        self._age += seconds
        if self._absent and self._age > max(self._timeout, _LEAST_TO_START):
            self._absent = {rank for rank in self._absent if not is_excused(rank)}
            if ranks := sorted(self._absent):
                text = f"The job has stalled: after {self._age:,.0f} s, these ranks have not started: {some_of(ranks)}."
                self._end(Fault(text, is_stall=True, ranks=ranks))

    def _stuck(self, members: Sequence[Member]) -> Fault:
        furthest = max(member.collectives for member in members)
        if behind := [member for member in members if member.collectives < furthest]:
            cause = f"The others are waiting for {named(behind)}."
        else:
            cause = f"All have entered the same collectives, so a device or the network may hang: {named(members)}."
        text = f"The job has stalled: no rank has moved for {self._timeout:,.0f} s (ddp_timeout). {cause}"
        return Fault(text, is_stall=True)

    def _end(self, fault: Fault) -> None:
        """Only the first fault is broadcast, since later ones are its consequences."""
        if "fault" not in self._standing:
            self._standing["fault"] = {"fault": asdict(fault)}
            self._tell(self._standing["fault"])

    def _tell(self, message: Message) -> None:
        for member in self.members.values():
            member.send(message)
