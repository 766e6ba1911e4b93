import json
import sys

import operations
from runs import ROOT, command, flags
from tiny import PREFERENCES, ROWS, make_tokenizer


def test_the_benchmark_runs_and_trl_agrees(saved, tmp_path):
    rows = [{"instruction": question, "input": "", "output": answer} for question, answer in ROWS]
    (tmp_path / "alpaca_en_demo.json").write_text(json.dumps(rows))
    (tmp_path / "banking77_train.csv").write_text("text,category\nLost it.,card\nHow much?,fee\nWhere?,atm\n")
    pairs = [
        {key: {"from": "gpt", "value": row[key]} for key in ("chosen", "rejected")}
        | {"conversations": [{"from": "human", "value": row["prompt"]}]}
        for row in PREFERENCES
    ]
    (tmp_path / "dpo_en_demo.json").write_text(json.dumps(pairs))
    (tmp_path / "gsm8k_train.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "One more.\n#### 2"}))
    settings = flags(model=saved("llama"), cases="banking,dpo,turns", turns=2, steps=2, batch=2, defaults=False)
    done = command(sys.executable, ROOT / "benchmarks/speed.py", tmp_path, *settings, timeout=300)
    assert done.returncode == 0, done.stderr
    line, dpo, turns = (line for line in done.stdout.splitlines() if line.startswith("| TRL"))
    for loss, norm in (map(float, cells.split("|")[-3:-1]) for cells in (line, turns)):
        assert loss < 1e-6 and norm < 1e-5
    assert max(map(float, dpo.split("|")[-3:-1])) < 1e-4


def test_a_layer_has_no_more_operations_than_the_manual_says():
    found = operations.count(make_tokenizer(), 4) - operations.count(make_tokenizer(), 3)
    assert 0 < found["Computing"] <= 80 and found["Called"] <= 157
