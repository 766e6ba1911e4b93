"""`make gpu-check`: the doctor, the `gpu` tests and the benchmark on this machine's GPUs, all into one folder.

python benchmarks/gpu_check.py [--output_dir FOLDER] [--data DATA] [--model MODEL]
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil

from shardtune.distributed.devices import gpu_obstacle, this_machine

ROOT = Path(__file__).resolve().parents[1]
MOST_SECONDS = 3600  # for each part, so that one that hangs does not keep the others from running


def parts(gpus: int, folder: Path, data: str | None, model: str | None) -> dict[str, list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = ROOT / "launch" / f"{'multi' if gpus > 1 else 'single'}_gpu.yaml"
    launch = ["-m", "accelerate.commands.launch", "--config_file", config, "--main_process_port", port]
    cases = "alpaca,dora,dropout,compile" + ",ranks" * (gpus > 1)
    commands = {
        "doctor": [*launch, "--num_processes", gpus, "-m", "shardtune", "doctor", "--output_dir", folder],
        "tests": ["-m", "pytest", ROOT / "tests", "-m", "gpu", f"--junitxml={folder / 'tests.xml'}"],
        "benchmark": [ROOT / "benchmarks/speed.py", data or _tickets(folder), "--cases", cases],
    }
    commands["benchmark"] += ["--model", model or "llama_1b"]
    return {name: [sys.executable, *map(str, words)] for name, words in commands.items()}


def _tickets(folder: Path) -> Path:
    """The demo's rows, as the file that the benchmark reads. They are short, so they show agreement more than speed."""
    rows = map(json.loads, (ROOT / "examples/tickets_train.jsonl").read_text("utf-8").splitlines())
    (data := folder / "demo_rows").mkdir(exist_ok=True)
    (data / "alpaca_en_demo.json").write_text(json.dumps([{"input": "", **row} for row in rows]), "utf-8")
    return data


def run_all(commands: dict[str, list[str]], folder: Path, facts: dict[str, object]) -> int:
    """Each in turn, whatever became of the others. Returns the exit status."""
    results = {}
    for name, command in commands.items():
        log, started = folder / f"{name}.log", time.monotonic()
        print(f"Running the {name}, into {log}", flush=True)
        status = _run(command, log)
        results[name] = {"status": status, "seconds": round(time.monotonic() - started), "command": command}
        print(f"  FAILED with status {status}" if status else "  passed", flush=True)
    failed = [name for name, result in results.items() if result["status"]]
    _summarise(folder, not failed, facts | {"parts": results})
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'All passed'}. The results are in {folder}.")
    return int(bool(failed))


def _run(command: list[str], log: Path) -> int:
    with log.open("w") as file:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        try:
            return int(process.wait(MOST_SECONDS))
        except psutil.TimeoutExpired:
            for member in (*process.children(recursive=True), process):  # ranks have process groups of their own
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            file.write(f"\nKilled after {MOST_SECONDS} s.\n")
            return -signal.SIGKILL


def _summarise(folder: Path, holds: bool, facts: dict[str, object]) -> None:
    summary = {"format_version": 1, "holds": holds, **facts}
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", "utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", default=f"out/gpu-check/{datetime.now():%Y-%m-%d-%H%M%S}")
    parser.add_argument("--data", help="A folder with alpaca_en_demo.json. Unset: the demo's rows.")
    parser.add_argument("--model", help="The benchmark's model. Unset: random weights in the shape of Llama 3.2 1B.")
    options = parser.parse_args()
    (folder := Path(options.output_dir).absolute()).mkdir(parents=True, exist_ok=True)
    machine = this_machine(with_driver=True)
    facts: dict[str, object] = {"host": socket.gethostname(), "machine": vars(machine)}
    if cause := gpu_obstacle(machine):  # the tests would skip, and the rest would pass on the CPU
        _summarise(folder, False, facts | {"cause": cause})
        print(f"There is no GPU that torch can use, so nothing was checked. {cause}", file=sys.stderr)
        return 1
    os.environ.pop("ACCELERATE_USE_CPU", None)
    print(f"Checking {machine.usable} x {machine.gpu_name}.")
    return run_all(parts(machine.usable, folder, options.data, options.model), folder, facts)


if __name__ == "__main__":
    sys.exit(main())
