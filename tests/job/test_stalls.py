"""A rank that fails, dies or stalls ends the others, and is named."""

import json
import socket
import sys
from contextlib import ExitStack

import pytest
from runs import RECIPE, ROOT, Output, flags, free_port, launcher, outcome, started, wait_until

from shardtune.job.monitor import Member, Monitor, disconnected

HOST = socket.gethostname()
# The rank that is left, and what it says.
FAULTS = {
    "killed": (0, f"Another rank has died: rank 1 on {HOST}."),
    "first killed": (1, f"Another rank has died: rank 0 on {HOST}."),
    "error": (0, f"Rank 1 on {HOST} has failed: OSError: the disk is gone"),
    "error in a collective": (0, f"Rank 1 on {HOST} has failed: OSError: the disk is gone"),
    "hangs": (0, f"no rank has moved for 5 s (ddp_timeout). The others are waiting for rank 1 on {HOST}."),
    "first frozen": (1, f"no sign of life from rank 0 on {HOST} for 5 s"),
}


@pytest.fixture(scope="module")
def ended():
    """Each rank is a machine of its own, with no launcher to end it. The jobs mostly wait, so all run at once."""
    with ExitStack() as stack:
        jobs = {}
        for fault in FAULTS:
            common = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            script = sys.executable, ROOT / "tests/support/stalling.py", fault
            jobs[fault] = [stack.enter_context(started(*script, env=common | {"RANK": rank})) for rank in "01"]
        found = {fault: {rank: outcome(jobs[fault][rank])} for fault, (rank, _) in FAULTS.items()}
        found["error"][1], found["hangs"][1] = outcome(jobs["error"][1], 30), outcome(jobs["hangs"][1], 20)
        jobs["first frozen"][0].kill()
    return found


@pytest.mark.parametrize("fault", FAULTS)
def test_the_other_rank_ends_and_names_it(ended, fault):
    rank, text = FAULTS[fault]
    assert text in ended[fault][rank].stderr
    assert {done.returncode for done in ended[fault].values()} == {1}


def test_a_frozen_rank_ends_a_launch_with_a_true_message(job):
    output, options = Output(job["output_dir"]), flags(**job, max_steps=10**6, eval_steps=10**6, ddp_timeout=8)
    with started(*launcher(), RECIPE, *options, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600"}) as process:
        wait_until(lambda: output.count_steps() > 2)
        (frozen,) = (rank for rank in process.children() if rank.environ()["RANK"] == "1")
        frozen.suspend()
        done = outcome(process, 60)
    assert done.returncode and not frozen.is_running()
    assert f"no sign of life from rank 1 on {HOST} for 8 s" in done.stderr and "saved no checkpoint" in done.stderr
    status = json.loads((output.path / "status.json").read_text())
    assert (status["state"], status["step"]) == ("failed", output.count_steps()) and "rank 1" in status["message"]


class Job:
    def __init__(self):
        self.monitor, self.heard = Monitor(3, 100, ""), []
        self.ranks = [self.monitor.join(Member(rank, f"node{rank}", self.heard.append)) for rank in range(3)]

    def wait(self, seconds, beat):
        """`beat` gives a rank's heartbeat in a second, or None. Returns the fault."""
        for second in range(0, seconds, 10):
            for rank in self.ranks:
                if own := beat(rank.rank, second):
                    self.monitor.hear(rank, {"beat": own})
            self.monitor.tick(10)
        return next((message["fault"] for message in self.heard if "fault" in message), None)


@pytest.mark.parametrize(
    "beat",
    [
        lambda rank, second: [5, 5, rank > 0],  # the first saves
        lambda rank, second: [5, 5, False],
        lambda rank, second: [5, second // 90 * (rank == 2), True],  # one long step, of many passes on one rank
    ],
)
def test_slow_work_is_no_stall(beat):
    assert Job().wait(10_000, beat) is None


def test_a_silent_rank_is_reported_before_it_ends_the_job_even_during_a_save(capsys):
    job = Job()
    assert job.wait(90, lambda rank, second: rank != 2 and [5, 5, False]) is None
    assert capsys.readouterr().err.count("No sign of life from rank 2 on node2") == 1
    fault = job.wait(20, lambda rank, second: rank != 2 and [5, 5, False])
    assert fault["is_stall"] and fault["ranks"] == [2]


def test_ranks_that_all_wait_in_one_collective_have_stalled():
    assert "the network may hang" in Job().wait(120, lambda rank, second: [5, 5, True])["text"]


def test_only_a_machine_that_answers_nothing_is_worth_a_restart():
    errors = None, ConnectionResetError(), TimeoutError()
    assert [disconnected(Member(1, "", print), error).is_stall for error in errors] == [False, False, True]


@pytest.mark.parametrize("is_firewalled", [False, True])
def test_a_rank_that_never_connects_has_stalled_unless_it_says_why(is_firewalled):
    heard, monitor = [], Monitor(2, 100, "")
    monitor.join(Member(0, "node0", heard.append))
    monitor.expect_all(590, lambda rank: is_firewalled)
    assert not heard
    monitor.expect_all(20, lambda rank: is_firewalled)
    assert [message["fault"]["ranks"] for message in heard] == ([] if is_firewalled else [[1]])
