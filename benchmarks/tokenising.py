"""`length_cdf` from a cold cache against the bare tokenizer, as whole processes, on an Alpaca file repeated to size.

python benchmarks/tokenising.py ALPACA.json
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import fire
import psutil

from shardtune.assets import shipped_path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BARE = """
import json, sys
from transformers import AutoTokenizer
tokenizer, rows = AutoTokenizer.from_pretrained(sys.argv[1]), json.load(open(sys.argv[2]))
for start in range(0, len(rows), 1000):
    tokenizer(["\\n".join(row.values()) for row in rows[start : start + 1000]])
"""


def write_rows(sample: list[dict[str, str]], count: int, path: Path) -> None:
    """As one JSON array. Each row is numbered, so that none is a copy of another."""
    with open(path, "w", encoding="utf-8") as file:
        for number in range(count):
            row = sample[number % len(sample)]
            file.write(",\n" if number else "[")
            file.write(json.dumps(row | {"instruction": f"{number}. {row['instruction']}"}))
        file.write("]")


def private_bytes(process: psutil.Process) -> int:
    """Its share of the memory that no file backs."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0]) * 1024
    return 0


def measure(*words: object) -> tuple[float, int]:
    """Seconds, and the most private memory of the process and its workers together."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(map(private_bytes, (process, *process.children()))))
        time.sleep(0.2)
    assert process.returncode == 0, words
    return time.perf_counter() - started, peak


def main(alpaca: str, model: str = MODEL, rows: int = 100_000, many: int = 1_000_000) -> None:
    sample = json.loads(Path(alpaca).read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.json")
        tool = shipped_path("data_tools/length_cdf.py"), "--model_name_or_path", model, "--dataset", data
        tool += "--data_cache_dir", folder, "--template"
        write_rows(sample, 10, data)
        measure(*tool, "default")  # downloads the tokenizer, and warms the disk
        write_rows(sample, rows, data)
        bare, memory = measure("-c", BARE, model, data)
        print("| Rows | Run | Time | Against the bare tokenizer | Private memory |\n" + "|---" * 5 + "|")
        print(f"| {rows:,} | Bare tokenizer | {bare:.1f} s | 1 | {memory / 1e9:.2f} GB |", flush=True)
        for count, template, cache in (
            (rows, "default", "cold"),
            (rows, "default", "warm"),
            (rows, "auto", "cold"),
            (many, "default", "cold"),
        ):
            write_rows(sample, count, data)
            seconds, memory = measure(*tool, template)
            ratio = f"{seconds / bare * rows / count:.2f}" + " a row" * (count != rows)
            print(
                f"| {count:,} | `{template}`, {cache} | {seconds:.1f} s | {ratio} | {memory / 1e9:.2f} GB |", flush=True
            )


if __name__ == "__main__":
    fire.Fire(main)
