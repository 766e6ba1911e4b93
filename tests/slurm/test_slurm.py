"""`slurm/train.sbatch` and `shardtune submit`, on a real cluster of two nodes."""

import json
import os
import shlex
import shutil
import sys

import pytest
import yaml
from runs import RECIPE, ROOT, Output, assert_same_run, command, flags, sft, wait_until

import slurm as test_cluster
from shardtune.errors import UserError
from shardtune.options.submit import SubmitOptions
from shardtune.slurm.submit import submit

TEXT = """It's "$(touch hacked)"; `touch hacked` costs $$5 ${local_rank} %j \\ *"""
RUN = {"zero_stage": 3, "use_dora": True, "lora_dropout": 0.1, "learning_rate": 1e-3, "global_batch_size": 2}
RUN |= {"max_steps": 60, "swa_start": 8, "swa_lrs": 5e-4, "eval_steps": 15, "system": TEXT, "save_steps": 0}
NO_SLURM = {"PATH": os.path.dirname(sys.executable)}


def sbatch(script=RECIPE, nodes=2):
    return "sbatch", "-N", nodes, "--output", "log", ROOT / "slurm/train.sbatch", script


@pytest.fixture(scope="module")
def slurm():
    with test_cluster.required_cluster() as running:
        yield running


@pytest.fixture
def home(tmp_path, slurm):
    (folder := tmp_path / "my $(touch hacked) runs").mkdir()
    yield folder
    slurm.run("scancel", "--user", "root")
    print(*(path.read_text() for path in folder.glob("log")))


def test_a_warning_and_a_preemption_end_on_the_undisturbed_weights(slurm, inputs, home):
    """With a user's copy of the custom recipe, which `submit` checks as it does a shipped one."""
    shutil.copy(ROOT / "examples/custom_recipe.py", home / "mine.py")
    own = {"overwrite_output_dir": True, "weight_power": 0.5}
    (home / "my run.yaml").write_text(yaml.safe_dump(inputs | RUN | own))
    words = ("--nodes", 2, "--time", "1:00:00", "--partition", "low", "--sbatch_args=--output=log --comment='a b'")
    options = flags(config="my run.yaml", system=TEXT, output_dir="a 'whole' $(run)")
    job = slurm.submit("shardtune", "submit", "mine.py", *options, *words, cwd=home)
    assert (
        slurm.wait_for_end(job).items() >= {"JobState": "COMPLETED", "Restarts": "0", "TimeLimit": "01:00:00"}.items()
    )
    whole, output = Output(home / "a 'whole' $(run)"), Output(home / "out")
    stored = yaml.safe_load((whole.path / "run.yaml").read_text())
    assert (stored["system"], stored["weight_power"]) == (TEXT, 0.5)
    assert (whole.summary["recipe"], whole.steps[0]["row_weight"]) == ("weighted_sft", 1)
    assert (whole.summary["world_size"], whole.summary["zero_stage"]) == (2, 3)

    job = slurm.submit(*sbatch("mine.py"), "--config", "my run.yaml", "--output_dir", "out", cwd=home)
    wait_until(lambda: output.count_steps() >= 2)
    slurm.run("scancel", "--batch", "--signal", "USR1", job)
    wait_until(lambda: output.checkpoints)
    wait_until(lambda: output.count_steps() >= max(10, output.checkpoints[0] + 1))
    urgent = slurm.submit("sbatch", "-N", 2, "--partition", "high", "--output", "/dev/null", "--wrap", "true", cwd=home)
    assert slurm.wait_for_end(urgent)["JobState"] == "COMPLETED"
    assert slurm.wait_for_end(job).items() >= {"JobState": "COMPLETED", "Restarts": "2"}.items()
    log = (home / "log").read_text()
    assert "Stopped by the time limit's warning" in log and "Stopped by SIGTERM" in log
    assert "FAILED" not in log
    assert output.summary["resumed_at"] == output.checkpoints and len(output.checkpoints) == 2
    assert_same_run(output, whole)
    assert not [*home.rglob("hacked")]


def test_a_job_preempted_as_it_starts_comes_back_and_then_a_killed_worker_fails_it(slurm, inputs, home):
    job = slurm.submit(*sbatch(), *flags(**inputs | RUN | {"max_steps": 10**6}, output_dir="out"), cwd=home)
    wait_until(lambda: f"{job}.0" in slurm.run("squeue", "--steps", "-h", "-j", job, "-o%i").stdout)
    slurm.submit("sbatch", "-N", 2, "--partition", "high", "--output", "/dev/null", "--wrap", "true", cwd=home)
    wait_until(lambda: Output(home / "out").count_steps() >= 2)
    (worker,) = (process for process in slurm.processes() if process.environ().get("RANK") == "1")
    worker.kill()
    assert slurm.wait_for_end(job, timeout=60).items() >= {"JobState": "FAILED", "Restarts": "1"}.items()
    assert "SIGKILL" in (home / "log").read_text()


@pytest.mark.parametrize(
    ("how", "state", "nodes"),
    [
        ((), "CANCELLED", 2),
        (("--signal", "TERM"), "FAILED", 1),
        pytest.param(("--signal", "TERM"), "FAILED", 2, marks=pytest.mark.exhaustive),
    ],
)
def test_a_cancelled_job_saves_and_stays_ended(slurm, inputs, home, how, state, nodes):
    output = Output(home / "out")
    job = slurm.submit(*sbatch(nodes=nodes), *flags(**inputs | RUN | {"max_steps": 10**6}, output_dir="out"), cwd=home)
    wait_until(lambda: output.count_steps() >= 2)
    slurm.run("scancel", *how, job)
    assert slurm.wait_for_end(job, 60).items() >= {"JobState": state, "Restarts": "0"}.items()
    assert output.checkpoints == [output.count_steps()]


def test_bad_data_never_reaches_the_queue(slurm, job, home):
    (home / "bad.jsonl").write_text('{"instruction": "a", "output": "b"}\n{"instruction": \n')
    done = slurm.run("shardtune", "submit", "sft", *flags(**job | {"dataset": "bad.jsonl"}), cwd=home, check=False)
    assert done.returncode == 2 and "bad.jsonl, line 2" in done.stderr and "Nothing was submitted" in done.stderr
    assert not done.stdout and not slurm.run("squeue", "-h", "-t", "pending,running").stdout


def test_the_doctor_passes_on_two_nodes_and_its_own_stops_do_not_requeue_it(slurm, home):
    job = slurm.submit("shardtune", "submit", "--nodes", 2, "doctor", "--sbatch_args=--output=log", cwd=home)
    assert slurm.wait_for_end(job).items() >= {"JobState": "COMPLETED", "Restarts": "0"}.items()
    report = json.loads((home / "out/doctor/doctor.json").read_text())
    checks = {check["name"]: check for check in report["checks"]}
    assert report["holds"] and all(checks[f"ZeRO stage {stage}"]["status"] == "ok" for stage in range(4))
    assert [rank["host"] for rank in checks["devices"]["facts"]["ranks"]] == ["node1", "node2"]
    assert checks["locks"]["text"] == "Locks hold across the machines."
    assert [link["kind"] for link in checks["bandwidth"]["facts"]["links"]] == ["between machines"]


def test_memory_is_asked_for_only_as_the_nodes_can_give_it(slurm):
    """These nodes declare no memory, which SLURM takes for 1 MB."""
    done = slurm.run("shardtune", "submit", "--nodes", 2, "--print", "doctor")
    assert "--mem" not in done.stdout and "asks for no --mem" in done.stderr
    assert done.stdout.endswith("train.sbatch -m shardtune doctor\n")


def test_the_printed_command_keeps_text_as_text_and_nothing_is_written(job):
    own = flags(nodes=3, gpus_per_node=4, gpu_type="a100", time=8, account="a b")
    options = flags(**job, system=TEXT, per_device_train_batch_size=1, swa_start=1)
    done = command(sys.executable, "-m", "shardtune", "submit", *own, "--print", RECIPE, *options, env=NO_SLURM)
    expected = ["SHARDTUNE_RANKS_PER_NODE=4", "sbatch", "--nodes=3", "--gpus-per-node=a100:4", "--cpus-per-task=16"]
    expected += ["--time=8", "--signal=B:USR1@240", "--account=a b", "--mem=32G"]  # 1.25 x (1 + 4 x 6) and a little
    assert shlex.split(done.stdout)[2:] == [*expected, str(ROOT / "slurm/train.sbatch"), RECIPE, *options]
    assert done.stderr.count("Data: 7 training rows") == done.stderr.count("5 of the 12 ranks") == 1
    assert not Output(job["output_dir"]).path.exists()


def test_a_finished_run_is_not_submitted(job):
    sft(**job)
    done = command(sys.executable, "-m", "shardtune", "submit", "sft", *flags(**job), "--print")
    assert (done.returncode, done.stdout) == (0, "") and "has already finished" in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--nodes", "2"], "Name a recipe"),
        (["mine.py"], "not one of the recipes"),
        (["--print", "doctor", "--lora_rank", "4"], "Unknown option --lora_rank"),
        (["--nodes", "0", "sft"], "--nodes '0'"),
        (["sft", "--time", "4h"], "should be minutes"),
        (["sft", "--time", "5", "--warning_seconds", "300"], "leaves nothing"),
        (["sft", "--sbatch_args=--qos high -N4"], "-N4 is set by --nodes"),
        (["sft", "--sbatch_args=--gres=gpu:8"], "is set by --gpus_per_node"),
        (["sft", "--sbatch_args=--no-requeue"], "needs to be requeued"),
        (["sft", "--sbatch_args=--comment='open"], "No closing quotation"),
    ],
)
def test_submit_refuses(words, cause):
    with pytest.raises(UserError, match=cause):
        submit(words)


@pytest.mark.parametrize(("limit", "seconds"), [("4", 120), ("4:30", 135), ("0:04:30", 135), ("0-1", 300), ("0", 300)])
def test_the_warning_fits_the_time_limit(limit, seconds):
    assert SubmitOptions(time=limit).warning == seconds


PAGE = """
import os, sys, json, time
from pathlib import Path
from shardtune.webui.form import Setup
from shardtune.webui.jobs import Jobs

def until(phase):
    while (found := (jobs := Jobs(Path("state 100%").absolute(), os.environ)).phase(job := jobs.all()[0])) != phase:
        assert found != "failed", jobs.log(job)
        time.sleep(0.3)
    return jobs, job

jobs = Jobs(Path("state 100%").absolute(), os.environ)
jobs.start(Setup("dpo", json.loads(sys.argv[1]), {"launcher": "slurm", "nodes": "2", "partition": "low"}))
jobs, job = until("running")
jobs.stop(job)
jobs, job = until("stopped")
jobs.resume(job)
print(jobs.log(until("finished")[1]))
"""


def test_the_web_form_submits_stops_and_resumes_a_job(slurm, saved, data_for, home):
    options = {key: value for key, value in data_for("dpo").items() if key != "recipe"}
    options |= {
        "model_name_or_path": saved("llama"),
        "output_dir": "out",
        "max_steps": "100",
        "eval_steps": "100",
        "logging_steps": "20",  # the page shows only the end of the log
        "system": TEXT,
    }
    log = slurm.run("python", "-c", PAGE, json.dumps(options), cwd=home).stdout
    assert "Stopped by the file" in log and "Running 2 ranks" in log
    assert (Output(home / "out").summary["steps"], (home / "hacked").exists()) == (100, False)
