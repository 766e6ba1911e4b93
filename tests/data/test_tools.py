"""`length_cdf` and `check_data`, and the data sets of `../shared/data` where that folder exists."""

import json
import runpy
import sys

import pytest
import yaml
from loading import CASES
from runs import ROOT, command, flags, sft
from tiny import ROWS, write_jsonl, write_pairs

from shardtune.errors import UserError
from shardtune.options.command_line import parse_options
from shardtune.options.tools import CheckDataOptions, LengthCdfOptions

SHARED = ROOT.parent / "shared" / "data"
with_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data sets in ../shared/data")


def tool(name, **options):
    kind = {"length_cdf": LengthCdfOptions, "check_data": CheckDataOptions}[name]
    runpy.run_path(str(ROOT / "data_tools" / f"{name}.py"))[name](parse_options(kind, flags(**options)))


def test_the_tools_take_a_continued_adapters_template(job, tmp_path, capsys):
    earlier = sft(**job, template="default").path
    (counts,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Data: ")]
    del job["output_dir"]
    tool("check_data", **job, adapter_name_or_path=earlier)
    assert counts in capsys.readouterr().out
    tool("length_cdf", **job, adapter_name_or_path=earlier)
    assert f"7 rows of {counts.split('(')[1].split()[0]} tokens" in capsys.readouterr().err
    tool("check_data", **job, adapter_name_or_path=tmp_path / "not yet")
    assert "the model's own template is used" in capsys.readouterr().err


def test_length_cdf(saved, tmp_path):
    # 21 tokens of markers and role names, so the rows have 30, 49, 50 and 3000.
    rows = [("Q", "a" * 8), ("Q", "a" * 27), ("Q", "a" * 28), ("Q" * 2970, "a" * 9), ("Q", "")]
    options = flags(model_name_or_path=saved("llama"), dataset=write_pairs(tmp_path / "rows", rows), interval=50)
    done = command(sys.executable, "-m", "shardtune", "length_cdf", *options, "--plot", "--json", cwd=tmp_path)
    assert done.stdout == (
        "2 (50.00%) samples have length < 50.\n"
        "3 (75.00%) samples have length < 100.\n"
        "4 (100.00%) samples have length < 3050.\n"
    ), done.stderr
    assert all(part in done.stderr for part in ("Tokenising", "1 dropped", "100%: 3,000", "cutoff_len 4096"))
    figures = json.loads((tmp_path / "length_cdf.json").read_text())
    assert (figures["trained_tokens"], figures["percentiles"]["50"]) == (9 + 28 + 29 + 10, 49)
    # At 32 the first row is whole, and the next two keep 12 trained tokens each.
    assert figures["cutoffs"][0] == {"cutoff_len": 32, "rows_cut": 3, "rows_dropped": 1, "trained_tokens_lost": 43}
    assert (tmp_path / "length_cdf.png").read_bytes().startswith(b"\x89PNG")


def test_one_freak_row_does_not_decide_the_recommendation(inputs, tmp_path, capsys):
    path = write_pairs(tmp_path / "rows", [("Q", "a" * 30)] * 99 + [("Q", "a" * 9000)])
    tool("length_cdf", model_name_or_path=inputs["model_name_or_path"], dataset=path)
    assert "Recommended: cutoff_len 64," in capsys.readouterr().err


def test_a_report_never_replaces_data(inputs, tmp_path):
    path = write_pairs(tmp_path / "rows.json", ROWS)
    with pytest.raises(UserError, match="is not a report"):
        tool("length_cdf", model_name_or_path=inputs["model_name_or_path"], dataset=path, json=path)
    assert len((tmp_path / "rows.json").read_text().splitlines()) == 7


def test_check_data_with_a_runs_own_file(saved, tmp_path, capsys):
    rows = [("A?", "[red]a\x1b[2J"), ("B?", "b"), ("B?", "b"), ("B?", "other"), ("C?", "c<|im_end|>c")]
    settings = {
        "model_name_or_path": saved("llama"),
        "dataset": write_jsonl(tmp_path / "train", [{"question": q, "answer": a, "id": 1} for q, a in rows]),
        "eval_dataset": write_pairs(tmp_path / "eval", [("D?", "d"), ("B?", "other"), ("C?", "x")]),
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings | {"lora_rank": 4, "stage": "sft", "output_dir": "x"}))
    tool("check_data", config=tmp_path / "run.yaml", samples=1)
    said = capsys.readouterr().out.replace(f"{tmp_path}/", "")
    for line in (
        "Fields that are not read: 'id'.",
        "Layout of train: question/answer (5 rows).\nLayout of eval: Alpaca (3 rows).",
        "Duplicate training rows: 1. The first is train, line 3, like train, line 2.",
        "Repeated prompts with another answer: 1. The first is train, line 4, like train, line 2.",
        "also trained on: 1. The first is eval, line 2, like train, line 4.",
        "trained with another answer: 1. The first is eval, line 3, like train, line 5.",
        "in their text: 1. The first is train, line 5, with <|im_end|>.",
        "<|im_start|>user\nA?<|im_end|>\n<|im_start|>assistant\n⟦[red]a\\x1b[2J<|im_end|>⟧",
    ):
        assert line in said


@with_shared
def test_length_cdf_prints_what_llama_factory_does(capsys):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tool(
        "length_cdf",
        model_name_or_path=model,
        dataset="alpaca_en_demo",
        dataset_dir=SHARED,
        template="default",
        interval=100,
    )
    assert capsys.readouterr().out == (CASES / "length_cdf_alpaca_interval_100.txt").read_text()


@with_shared
@pytest.mark.parametrize(
    ("name", "rows"),
    [("alpaca_en_demo", 999), ("glaive_toolcall_en_demo", 300), ("c4_demo", 300), ("gsm8k_train.jsonl", 2000)],
)
def test_real_data_trains(job, name, rows):
    output = sft(**job | {"dataset": name}, dataset_dir=SHARED, max_steps=2, global_batch_size=2)
    assert output.summary["train_rows"] + output.summary["rows_dropped"] == rows
    assert set(output.summary["rows_dropped_by_reason"]) <= {"no trained token within cutoff_len"}


@pytest.mark.parametrize(
    ("recipe", "longest", "shown"),
    [
        ("classify", 84, ["3 labels: short (3), long (2), sum (2).", "12 tokens, and the label short\nOne word.Yes\n"]),
        ("pretrain", 86, ["O⟦ne word. Yes<|im_end|>⟧"]),
        ("dpo", 105, ["line 1, chosen: 33 tokens", "⟦Yes<|im_end|>⟧", "line 1, rejected: 103 tokens"]),
    ],
)
def test_the_tools_read_rows_as_the_runs_recipe_does(saved, data_for, tmp_path, capsys, recipe, longest, shown):
    config = tmp_path / "run.yaml"
    config.write_text(json.dumps(data_for(recipe) | {"model_name_or_path": saved("llama"), "learning_rate": 1}))
    tool("check_data", config=config, samples=1)
    out = capsys.readouterr().out
    assert [text for text in [*shown, "Evaluation rows that are also trained on: 5."] if text not in out] == []
    tool("length_cdf", config=config)
    assert f"100%: {longest}." in capsys.readouterr().err
