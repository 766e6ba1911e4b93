"""Running the real recipe: in this process, as a command, or many cases in one launch of several ranks."""

import json
import os
import runpy
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file

from shardtune.options.command_line import parse_options
from shardtune.options.sft import SftOptions

ROOT = Path(__file__).parents[1]
RECIPE = str(ROOT / "train" / "sft.py")
# The settings that `stock.train` follows.
LIKE_STOCK = {
    "global_batch_size": 3,
    "num_train_epochs": 2,
    "shuffle": False,
    "lr_scheduler_type": "linear",
    "weight_decay": 0.1,
    "micro_batch_tokens": 100,
}


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def sft(**options):
    runpy.run_path(RECIPE)["sft"](parse_options(SftOptions, flags(**options)))
    return Output(options["output_dir"])


class Output:
    def __init__(self, path):
        self.path = Path(path)

    def _lines(self, key):
        lines = map(json.loads, (self.path / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if key in line]

    steps = property(lambda self: self._lines("loss"))
    evaluations = property(lambda self: self._lines("eval_loss"))
    summary = property(lambda self: json.loads((self.path / "summary.json").read_text()))
    adapter = property(lambda self: load_file(self.path / "adapter_model.safetensors"))
    adapter_config = property(lambda self: json.loads((self.path / "adapter_config.json").read_text()))


def command(*words, timeout=180, env=(), gpus=False, **settings):
    """Run to the end. On a time-out the whole tree is killed, since ranks run in process groups of their own."""
    left_by_this_process = ("ACCELERATE_USE_CPU", "DS_ACCELERATOR", "LOCAL_RANK")
    inherited = {name: value for name, value in os.environ.items() if name not in left_by_this_process}
    process = psutil.Popen(
        [str(word) for word in words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=inherited | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}) | dict(env),
        **settings,
    )
    try:
        out, err = process.communicate(timeout=timeout)
    except BaseException as error:
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        error.add_note("\n".join(text[-3000:] for text in process.communicate()))
        raise
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(*settings, python=sys.executable, config=ROOT / "launch" / "cpu.yaml"):
    start = [python, "-m", "accelerate.commands.launch", "--main_process_port", free_port()]
    return [*start, *(["--config_file", config] if config else []), *settings]


def launch_cases(folder, cases, ranks=2):
    """Run `{name: (function of rank_cases.py, its arguments)}` in one launch. Returns each name's result by rank."""
    (folder / "cases.json").write_text(json.dumps(cases))
    done = command(*launcher("--num_processes", ranks), ROOT / "tests" / "rank_cases.py", folder, timeout=540)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [result[name] for result in results] for name in cases}
