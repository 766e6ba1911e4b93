"""A thread in each rank that ends it when another rank has failed, died or stalled.

NCCL would wait for such a rank until its timeout. The threads talk over TCP connections of their own to a monitor in
the first rank, so they need no collective, and a rank that dies is noticed when its kernel closes its connection.
"""

import asyncio
import json
import os
import resource
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from shardtune.console import launcher_rank, warn
from shardtune.errors import Stopped, TrainingError, UserError
from shardtune.job.ending import end_process
from shardtune.job.monitor import Fault, Member, Message, Monitor, disconnected, encoded, longest_silence, silent
from shardtune.job.store import job_store

_LONGEST_TICK = 10  # seconds
_UNREACHABLE = 45  # seconds in which a machine's kernel acknowledges nothing
_GRACE_SECONDS = 5  # seconds for a last exchange with the monitor
_LONGEST_MESSAGE = 2**28


class Watch:
    """Until it is started, it only counts. `collectives` and `passes` are the progress that the monitor looks for."""

    def __init__(self) -> None:
        self.collectives = self.passes = 0
        self.is_started = False
        self.fault: Fault | None = None
        self.last_words: Callable[[str], str] = lambda text: text
        self._round, self._halted_round, self._halting = 0, 0, threading.Lock()
        self._on_halt: Callable[[int], None] = lambda _: None
        self.rank, self.host, self._is_training = launcher_rank(), socket.gethostname(), False
        self._offers: dict[str, Future[list[Any]]] = defaultdict(Future)
        self._is_connected, self._is_closed = threading.Event(), threading.Event()
        self._has_tried, self._has_fault, self._has_left = threading.Event(), threading.Event(), False
        self._writer: asyncio.StreamWriter | None = None

    @contextmanager
    def training(self, is_training: bool = True) -> Iterator[None]:
        """Only while all ranks train is a lack of progress a stall."""
        if self.is_started:
            self._has_tried.wait()  # the monitor would not notice the death of a rank that it has never heard from
        before, self._is_training = self._is_training, is_training
        try:
            yield
        finally:
            self._is_training = before

    def explain(self, guess: str) -> str:
        """Why a connection to another rank has broken. The monitor may need a moment to know."""
        self._has_fault.wait(_GRACE_SECONDS * self._is_connected.is_set())
        return self.fault.text if self.fault else guess

    def next_round(self, on_halt: Callable[[int], None]) -> int:
        """Every rank must begin the same rounds. If any halts this one, `on_halt` gets its number, in a new thread."""
        with self._halting:
            self._round, self._on_halt = self._round + 1, on_halt
            self._answer_halt()
        return self._round

    def halt(self) -> None:
        self._send({"halt": self._round})

    def _answer_halt(self) -> None:
        if self._halted_round == self._round:
            threading.Thread(target=self._on_halt, args=[self._round], daemon=True).start()

    def exchange(self, tag: str, value: Any, seconds: float) -> list[Any]:
        """Every rank's value, from any of its threads. Raises `TimeoutError` if one gives none."""
        result = self._offers[tag]
        self._send({"offer": tag, "value": value})
        return result.result(seconds)

    def start(self, store: Any, key: str, timeout: float) -> None:
        self._loop, self._timeout, self._tick = asyncio.new_event_loop(), timeout, min(timeout / 10, _LONGEST_TICK)
        self._store, self._key, self._task = store, key, self._loop.create_task(self._run(store, key))
        self._thread = threading.Thread(target=self._work, name="shardtune-watch", daemon=True)
        self._thread.start()
        self.is_started = True

    def close(self, error: str | None, status: int) -> None:
        self._has_left = True
        if error or self._is_connected.is_set() or not self.rank:
            self._send({"leave": error, "status": status})
            self._is_closed.wait(_GRACE_SECONDS)
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_GRACE_SECONDS)

    def _send(self, message: Message) -> None:
        if self._is_connected.wait(_GRACE_SECONDS) and self._writer:
            with suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._writer.write, encoded(message))

    def _work(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop), suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)
        finally:
            self._has_tried.set()

    async def _run(self, store: Any, key: str) -> None:
        size = int(os.environ["WORLD_SIZE"])
        is_local = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) == size
        monitor = server = None
        try:
            if not self.rank:
                listener, token = _listener(is_local, size), secrets.token_hex()
                monitor = Monitor(size, self._timeout, token)
                server = await asyncio.start_server(monitor.serve, sock=listener, backlog=size, limit=_LONGEST_MESSAGE)
                store.set(key, json.dumps([listener.getsockname()[1], token, self.host]))
            while not store.check([key]):
                await asyncio.sleep(0.05)
            port, token, host = json.loads(store.get(key))
            address = "127.0.0.1" if is_local or not self.rank else os.environ["MASTER_ADDR"]
            reader, self._writer = await asyncio.open_connection(address, port, limit=_LONGEST_MESSAGE)
        except (OSError, RuntimeError) as error:  # torch's store raises the second
            with suppress(RuntimeError):
                store.set(f"{key}/unreachable/{self.rank}", "")
            await asyncio.sleep(_GRACE_SECONDS)  # the first rank may just have ended a very short job
            warn(
                f"Rank {self.rank} cannot reach the first rank's monitor, so it notices no stall: {error}",
                on_any_machine=True,
            )
            return
        _time_out_if_unreachable(self._writer.get_extra_info("socket"))
        self._writer.write(encoded({"token": token, "rank": self.rank, "host": self.host}))
        self._is_connected.set()
        self._has_tried.set()
        first = Member(0, host, lambda _: None)
        beating = asyncio.create_task(self._beat(self._writer, first, monitor))
        try:
            await self._listen(reader, first)
            self._is_closed.set()
            beating.cancel()
            await asyncio.Event().wait()  # a fault's grace may still be running
        finally:
            self._writer.close()
            if server:
                server.close()

    async def _beat(self, writer: asyncio.StreamWriter, first: Member, monitor: Monitor | None) -> None:
        while True:
            writer.write(encoded({"beat": [self.collectives, self.passes, self._is_training]}))
            await asyncio.sleep(self._tick)
            first.silence += self._tick
            if monitor:
                monitor.tick(self._tick)
                monitor.expect_all(self._tick, lambda rank: self._store.check([f"{self._key}/unreachable/{rank}"]))
            elif first.silence > longest_silence(first, self._timeout):
                self._schedule_exit(silent([first], self._timeout))

    async def _listen(self, reader: asyncio.StreamReader, first: Member) -> None:
        failure = None
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                first.silence = 0
                match json.loads(line):
                    case {"beat": is_training}:
                        first.is_training = is_training
                    case {"halt": number}:
                        with self._halting:
                            self._halted_round = number
                            self._answer_halt()
                    case {"offers": tag, "values": values}:
                        self._offers[tag].set_result(values)
                    case {"fault": fault}:
                        self._schedule_exit(Fault(**fault))
                    case {"closed": _}:
                        return
        except OSError as error:
            failure = error
        self._schedule_exit(disconnected(first, failure))

    def _schedule_exit(self, fault: Fault) -> None:
        def end() -> None:
            if not self._has_left:
                end_process(fault, self.rank, self.last_words)

        if self.fault is None:
            self.fault = fault
            self._has_fault.set()
            self._loop.call_later(max(fault.grace, 0.1), end)  # the monitor's last messages go out first


def _listener(is_local: bool, size: int) -> socket.socket:
    """Its connections inherit its options."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * size + 1024, hard)), hard))
    if is_local or not socket.has_dualstack_ipv6():
        listener = socket.create_server(("127.0.0.1" if is_local else "", 0))
    else:
        listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    _time_out_if_unreachable(listener)
    return listener


def _time_out_if_unreachable(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREACHABLE)


_current, _numbers = Watch(), count()
_has_failed = False


def current() -> Watch:
    return _current


def has_failed() -> bool:
    """Whether this rank left its last watch with an error, after which the others may never meet it again."""
    return _has_failed


@contextmanager
def watching(timeout: float) -> Iterator[Watch]:
    """Every rank must enter. Inside another one it does nothing, and in a single process it starts no thread."""
    global _current, _has_failed
    if _current.is_started:
        yield _current
        return
    _current = own = Watch()
    text, status = None, 1
    if store := job_store():
        own.start(store, f"watch/{next(_numbers)}", timeout)
    try:
        yield own
    except BaseException as error:
        if not (isinstance(error, Stopped) or (isinstance(error, SystemExit) and not error.code)):
            text, status = describe(error), 2 if isinstance(error, UserError) else 1
        raise
    finally:
        if own.is_started:
            own.close(text, status)
        _current, _has_failed = Watch(), text is not None


def describe(error: BaseException) -> str:
    """For another rank to print."""
    return str(error) if isinstance(error, UserError | TrainingError) else f"{type(error).__name__}: {error}"[:2000]
