"""`shardtune doctor` and `make gpu-check`. The doctor passes on two real nodes in test_slurm.py."""

import json
import sys
from collections import Counter
from pathlib import Path

import gpu_check
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import ROOT, command, launcher

from shardtune.distributed.cluster import lone_cluster
from shardtune.doctor.bandwidth import BETWEEN, WITHIN, judge_bandwidth
from shardtune.doctor.check import Target
from shardtune.doctor.devices import RankDevice, judge_devices
from shardtune.doctor.links import in_rounds, links_between, links_within, slow_ranks
from shardtune.doctor.locks import judge_locks
from shardtune.doctor.tiny_job import Outcome
from shardtune.doctor.training import compare
from shardtune.doctor.versions import judge_versions
from shardtune.options.doctor import DoctorOptions
from shardtune.options.help_text import help_text


def site(machines, ranks_each=1):
    return Target(lone_cluster(), [f"node{n}" for n in range(machines) for _ in range(ranks_each)], Path())


def read(path):
    report = json.loads(path.read_text())
    return report, {check["name"]: check for check in report["checks"]}


def test_it_passes_alone_with_no_arguments_whatever_the_launcher_had_set(tmp_path):
    (folder := tmp_path / "out/doctor").mkdir(parents=True)
    (folder / "doctor-rank-3.json").write_text("{}")
    settings = {"ACCELERATE_MIXED_PRECISION": "bf16", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3", "HF_TOKEN": "secret"}
    done = command(sys.executable, "-m", "shardtune", "doctor", cwd=tmp_path, env=settings | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout + done.stderr
    report, checks = read(folder / "doctor.json")
    assert (report["format_version"], report["holds"], report["versions"]["torch"]) == (1, True, torch.__version__)
    assert [check["status"] for check in checks.values()] == ["ok"] * 10
    assert all(f"\n {name} " in done.stdout for name in checks) and "secret" not in json.dumps(report)
    assert [path.name for path in folder.iterdir()] == ["doctor.json"]


@pytest.fixture(scope="module")
def sick(tmp_path_factory):
    """A case's error, which both ranks must have raised, and its checks."""
    home = tmp_path_factory.mktemp("sick")
    (home / "shared").mkdir()
    (home / "local").mkdir()
    done = command(*launcher(), ROOT / "tests/support/sick_cluster.py", home, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]

    def case(name):
        first, second = (json.loads((home / f"{name}-{rank}.error").read_text()) for rank in (0, 1))
        report, checks = read(home / f"{name}.json")
        assert first.splitlines()[:-1] == second.splitlines()[:-1] and not report["holds"]
        return first, checks, home / "shared/out"

    return case


def test_a_wrong_loss_scale_is_named(sick):
    error, checks, _ = sick("scale")
    assert [name for name, check in checks.items() if check["status"] == "failed"] == ["ZeRO stage 0", "ZeRO stage 2"]
    assert error.count("the gradient norm of step 1 is 0.5 times a plain PEFT loop's") == 2
    facts = checks["ZeRO stage 2"]["facts"]
    assert facts["sgd"]["update"] > 0.3 and facts["adamw"]["update"] < 0.01  # Adam alone would have hidden it


def test_a_rank_that_does_not_see_the_folder_is_named(sick):
    error, checks, _ = sick("folder")
    assert "shared folder: " in error and "is not the folder of rank 0 for rank 1 on " in error
    assert checks["shared folder"]["facts"]["failed_ranks"] == [1] and checks["ZeRO stage 0"]["status"] == "not run"


def test_a_check_that_raises_leaves_its_traceback(sick):
    error, checks, folder = sick("raises")
    assert error.startswith("bandwidth: RuntimeError: NCCL error")
    for own in (checks, read(folder / "doctor-rank-1.json")[1]):
        assert "in _speeds" in own["bandwidth"]["facts"]["traceback"]
        assert (own["devices"]["status"], own["locks"]["status"]) == ("ok", "not run")


def test_a_weight_that_is_not_a_number_is_no_agreement():
    plain = Outcome([1.0, 2.0], [1.0, 1.0], {"a": torch.ones(2)})
    ours = Outcome([1.0, torch.nan], [1.0, 1.0], {"a": torch.tensor([1, torch.nan])})
    errors = {what: error for what, (error, _) in compare(ours, plain, {"a": torch.zeros(2)}).items()}
    assert [what for what, error in errors.items() if not error <= 1] == ["loss", "update"]


@given(st.lists(st.sampled_from("abcde"), min_size=2, max_size=40))
def test_every_rank_is_timed_in_a_few_rounds(hosts):
    within, between = links_within(hosts), links_between(hosts)
    assert {rank for link in within + between for rank in link} == {*range(len(hosts))}
    assert all(hosts[a] == hosts[b] for a, b in within) and all(hosts[a] != hosts[b] for a, b in between)
    for links in (within, between):
        rounds = in_rounds(links)
        assert len(rounds) <= 3 and sorted(link for chosen in rounds for link in chosen) == sorted(links)
        assert all(max(Counter(rank for link in chosen for rank in link).values()) == 1 for chosen in rounds)


@pytest.mark.parametrize(("machines", "slow"), [(3, 9), (64, 0), (64, 301)])
def test_the_slow_rank_is_named_and_not_its_neighbours(machines, slow):
    where = site(machines, 8)
    within = dict.fromkeys(links_within(where.hosts), 300e9)
    healthy = {link: 10e9 + link[0] % 11 * 1e9 for link in links_between(where.hosts)}
    assert judge_bandwidth({WITHIN: within, BETWEEN: healthy}, 1e9, where).status == "ok"
    between = {link: 1e9 if slow in link else speed for link, speed in healthy.items()}
    result = judge_bandwidth({WITHIN: within, BETWEEN: between}, 1e9, where)
    assert result.status == "failed" and f"machines: rank {slow} on node{slow // 8}, down to 1 GB/s." in result.text


def test_one_slow_link_or_uneven_wiring_does_not_fail():
    bridged_pairs = {(0, 1): 200e9, (1, 2): 20e9, (2, 3): 200e9, (3, 0): 20e9}
    assert slow_ranks(bridged_pairs) == slow_ranks({(0, 1): 1.0}) == []
    result = judge_bandwidth({WITHIN: {(0, 1): 200e9, (1, 2): 20e9, (2, 0): 20e9}}, 1e9, site(1, 3))
    assert result.status == "warning" and "rank 2 on node0" in result.text


def test_another_version_fails_and_another_driver_warns():
    usual = {"torch": "2.13.0", "driver": "580.1"}
    result = judge_versions([usual, usual, usual | {"torch": "2.14.0"}], site(3))
    assert (result.status, result.text) == (
        "failed",
        "torch is 2.13.0 for rank 0 on node0, and 2.14.0 for rank 2 on node2.",
    )
    assert judge_versions([usual, usual | {"driver": "590.2"}], site(2)).status == "warning"


def test_each_rank_needs_a_gpu_of_its_own():
    def judged(*uuids, gpus=2):
        return judge_devices([RankDevice("node0", "cuda:0", "H100", uuid, gpus) for uuid in uuids], site(1, len(uuids)))

    assert (judged("a", "b").status, judged("a", "b").text) == ("ok", "2 ranks on 1 machine: 2 on H100.")
    assert judged("a", "b", "a").status == "failed" and "rank 0 on node0, rank 2 on" in judged("a", "b", "a").text
    assert judged("a", gpus=8).status == "warning" and "1 of the 8 GPUs" in judged("a", gpus=8).text
    fallen_back = judge_devices([RankDevice("node0", "cpu", obstacle="The driver is old.")], site(1))
    assert fallen_back.status == "failed" and "The driver is old." in fallen_back.text


def test_locks_that_are_local_to_a_machine_are_reported():
    result = judge_locks(["taken", "refused", "taken", "refused"], site(2, 2))
    assert result.status == "warning" and "so did rank 2 on node1." in result.text
    assert "There is no flock" in judge_locks(["unsupported"], site(1)).text


def test_the_help_is_in_both_languages():
    assert "doctor.json 也写在这里" in help_text("", DoctorOptions, "zh") and "to test" in help_text(
        "", DoctorOptions, "en"
    )


def test_gpu_check_goes_on_after_a_failure(tmp_path):
    parts = {name: [sys.executable, "-c", f"print('{name}'); exit({status})"] for name, status in (("a", 3), ("b", 0))}
    assert gpu_check.run_all(parts, tmp_path, {}) == 1
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [part["status"] for part in summary["parts"].values()] == [3, 0] and not summary["holds"]
    assert (tmp_path / "b.log").read_text() == "b\n" and gpu_check.run_all({"b": parts["b"]}, tmp_path, {}) == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a process that has no GPU")
def test_gpu_check_without_a_gpu_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--output_dir", str(tmp_path)])
    assert gpu_check.main() == 1 and "There is no GPU that torch can use" in capsys.readouterr().err
    assert not json.loads((tmp_path / "summary.json").read_text())["holds"]
