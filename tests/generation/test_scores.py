"""The metrics of generated answers, and evaluations that generate, are split into sets, or train nothing."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
import stock
from rouge_score.rouge_scorer import RougeScorer
from runs import assert_same_run, run, sft
from templates import ONLY_PARTS, SHIPPED, real_tokenizer
from tiny import EVAL_ROWS, ROWS, make_model, write_jsonl, write_pairs

from shardtune.data.chat.choosing import choose_template
from shardtune.data.chat.messages import Conversation
from shardtune.data.chat.prompting import Prompter
from shardtune.data.questions import Question
from shardtune.errors import UserError
from shardtune.generation.end_tokens import end_tokens
from shardtune.generation.metrics import text_scores
from shardtune.generation.predictions import AnswerReader
from shardtune.generation.tool_calls import ExpectedCalls

ASKED = {"role": "user", "content": "Q"}


def test_rouge_and_bleu_are_their_libraries():
    answers = ["The cat sat on the mat, didn't it?", "A dog_house of 12 bricks stands here.", ""]
    labels = ["The cat sat on a mat.", "A dog house of 12 red bricks stands here.", "Nothing"]
    found, scorer = text_scores(answers, labels), RougeScorer(["rouge1", "rouge2", "rougeL"])
    for name in scorer.rouge_types:
        assert found[name] == pytest.approx(
            sum(scorer.score(*pair)[name].fmeasure for pair in zip(labels, answers, strict=True)) / 3
        )
    assert 0 < found["bleu"] == sacrebleu.corpus_bleu(answers, [labels]).score / 100


def test_other_scripts_are_scored_too():
    found = text_scores(["今天天气很好"], ["今天天气不好"])
    assert (found["rouge1"], found["rouge2"]) == pytest.approx((5 / 6, 3 / 5)) and found["bleu"] > 0.5
    assert text_scores(["Привет, мир", "नमस्ते दुनिया"], ["привет всем", "नमस्ते आप"])["rouge1"] == 0.5


@pytest.mark.parametrize(
    ("answer", "label", "pattern", "is_right"),
    [
        (" 5\n", "5", None, True),
        ("5.", "5", None, False),
        ("#### 3, or rather\n#### 1000", "so\n#### 1,000", "#### (.+)", True),
        ("#### 7", "7", "#### (.+)", True),
        ("7", "#### 7", "#### (.+)", False),
        ("no number", "none here", r"\d+", False),
        ("it is 1,2", "12", r"[\d,]+", False),
        ("2 and 40 make 42", "42 it is", r"\d+", True),
    ],
)
def test_exact_match(answer, label, pattern, is_right):
    assert text_scores([answer], [label], pattern)["exact_match"] == is_right


def calling(*functions):
    calls = [{"id": "a" * 9, "type": "function", "function": {"name": n, "arguments": own}} for n, own in functions]
    return Conversation([ASKED, {"role": "assistant", "content": "", "tool_calls": calls}], [])


@pytest.mark.parametrize("family", [*SHIPPED, "default"])
def test_tool_calls_are_judged_in_each_templates_form(family):
    template = choose_template(
        real_tokenizer("qwen3" if family == "default" else family), "default" if family == "default" else "auto"
    )
    trip, clock = ("book_trip", {"name": "Oslo", "nights": -2}), ("now", {})

    def judged(expected, *made):
        text = template.tokenizer.decode(template.answer_ids(calling(*made))) if made else "I will book_trip."
        return (*ExpectedCalls(template, calling(*expected)).judge(text),)

    assert judged([trip], trip) == judged([trip], ("book_trip", {"nights": -2, "name": "Oslo"})) == (True, True)
    assert judged([clock], clock) == judged([trip, clock], clock, trip) == (True, True)
    for wrong in ({"nights": 2}, {"nights": -25}, {"name": "Oslo 2"}, {"zone": 1}, {"a": 1}):
        assert judged([trip], ("book_trip", trip[1] | wrong)) == (True, False), wrong
    assert judged([trip], ("book_trip", {"name": "Oslo"})) == judged([clock], ("now", {"a": 1})) == (True, False)
    assert (
        judged([trip]) == judged([trip], ("book_trips", trip[1])) == judged([trip, clock], trip, trip) == (False, False)
    )
    assert judged([trip], trip, clock) == (False, False)


@pytest.mark.parametrize("family", SHIPPED)
def test_prompts_are_the_trained_ones_and_reasoning_is_not_scored(family):
    template = choose_template(tokenizer := real_tokenizer(family), "auto")
    plain, reader = (
        Conversation([ASKED, {"role": "assistant", "content": "Four"}], []),
        AnswerReader(template, end_tokens(tokenizer)),
    )
    asked = ASKED | {"content": [{"type": "text", "text": ASKED["content"]}]} if family in ONLY_PARTS else ASKED
    stock_prompt = tokenizer.apply_chat_template([asked], add_generation_prompt=True, tokenize=False)
    assert template.date or tokenizer.decode(Prompter(template).ids(plain)).startswith(stock_prompt)
    for thought in [{}, {"reasoning_content": "Two and two."}, {"content": "<think>\nTwo and two.\n</think>\n\nFour"}]:
        (row,) = template.encode_many([Conversation([ASKED, plain.messages[1] | thought], [])], True)
        if isinstance(row, Exception):
            continue
        prompt, ids = Prompter(template, bool(thought)).ids(plain), row.ids[row.trained].tolist()
        assert prompt.tolist() == row.ids[: row.trained.argmax()].tolist(), thought
        whole = reader.read(question := Question(prompt, plain, None, 0), ids)
        assert whole.answer.strip() == "Four", thought
        assert re.sub(r"</?think>|Two and two\.|\s", "", whole.record["predict"]) == "Four", thought
        pieces = [reader.text(ids[:end]) for end in range(len(ids)) if reader.is_settled(ids[:end])]
        assert all(whole.record["predict"].startswith(piece) for piece in pieces), thought
        if thought:
            assert reader.read(question, ids[: ids.index(tokenizer.encode(".")[0])]).answer == ""


def test_a_model_that_was_tuned_without_reasoning_is_asked_without_it(tmp_path, capsys):
    """This template's own prompt opens a `<think>` block, where the trained answers close one."""
    (tokenizer := real_tokenizer("glm4_7")).save_pretrained(tmp_path / "base")
    make_model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(
        tmp_path / "base"
    )
    rows = write_pairs(tmp_path / "rows.jsonl", [("Tide?", "At six."), ("Lunch?", "Noon")])
    job = {
        "model_name_or_path": tmp_path / "base",
        "dataset": rows,
        "eval_dataset": rows,
        "output_dir": tmp_path / "out",
    }
    job |= {"predict_with_generate": True, "max_new_tokens": 12, "modules_to_save": "lm_head", "eval_steps": 99}
    assert sft(**job, max_steps=50, learning_rate=2e-2).summary["eval_exact_match"] == 1
    assert "give the template enable_thinking=False" in capsys.readouterr().err
    merged = run("export", adapter_name_or_path=tmp_path / "out", output_dir=tmp_path / "merged").path
    done = run("predict", model_name_or_path=merged, dataset=rows, max_new_tokens=12, output_dir=tmp_path / "p")
    assert [answer.removeprefix("</think>") for answer in done.answers] == ["At six.", "Noon"]


GENERATES = {"predict_with_generate": True, "max_new_tokens": 6, "learning_rate": 1e-2, "global_batch_size": 3}


def test_live_and_averaged_answers_before_and_after(job, tmp_path):
    (tmp_path / "own.py").write_text(
        "def score(rows):\n    return {'characters': sum(len(r['predict']) for r in rows)}\n"
    )
    job |= GENERATES | {"max_steps": 8, "swa_start": 2, "swa_space": "weights", "eval_steps": 4, "save_steps": 2}
    job |= {"learning_rate": 5e-2, "modules_to_save": "lm_head", "lr_scheduler_type": "constant"}
    done = sft(**job, compute_metrics=f"{tmp_path}/own.py:score", train_on_prompt=True, cutoff_len=30)
    questions, base = [question for question, _ in EVAL_ROWS], job["model_name_or_path"]
    before, last, after = (
        stock.answers(stock.load(base, one), questions, 6) for one in (None, done.path / "last", done.path)
    )
    records = done.records("eval_predictions.jsonl")
    assert [(one["before"], one["predict"], one["label"]) for one in records] == [
        (*pair, label) for *pair, (_, label) in zip(before, after, EVAL_ROWS, strict=True)
    ]
    found = [done.summary[f"{whose}eval_characters"] for whose in ("initial_", "last_", "")]
    assert found == [len("".join(answers)) for answers in (before, last, after)] and before != after != last
    again = {"output_dir": tmp_path / "again", "resume_from_checkpoint": done.path / "checkpoint-2"}
    resumed = sft(config=done.path / "run.yaml", **again)
    assert_same_run(resumed, done)
    assert resumed.records("eval_predictions.jsonl") == records
    quiet = {"predict_with_generate": False, "max_new_tokens": 512, "compute_metrics": "none", "max_steps": 9}
    sft(config=done.path / "run.yaml", output_dir=done.path, resume_from_checkpoint="auto", **quiet)
    assert not (done.path / "eval_predictions.jsonl").exists()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("x = (", "fails with SyntaxError"),
        ("x = 1", "has no function f"),
        ("def f(rows): return 1 / 0", "raised ZeroDivisionError"),
        ("def f(rows): return 0.5", "finite numbers by name, and returned 0.5"),
        ("def f(rows): return {'loss': 1}", "returns loss, which shardtune uses"),
    ],
)
def test_a_users_function_that_fails_is_named(source, words, job, tmp_path):
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(UserError, match=words):
        sft(**job, **GENERATES, compute_metrics=f"{tmp_path}/own.py:f")


def test_a_users_function_that_fails_on_an_average_loses_no_step(job, tmp_path):
    (tmp_path / "own.py").write_text(
        "calls = []\ndef f(rows):\n    calls.append(1)\n    return {'a': 1 / (3 - len(calls))}"
    )
    with pytest.raises(UserError, match="Step 2 is saved"):
        sft(**job, **GENERATES, compute_metrics=f"{tmp_path}/own.py:f", swa_start=1, eval_steps=2, max_steps=4)


def test_nothing_is_compared_across_a_change_of_the_evaluation_data(job, tmp_path, capsys):
    done = sft(**job, **GENERATES, max_steps=6, modules_to_save="lm_head")
    (before,) = [record["before"] for record in done.records("eval_predictions.jsonl") if record["label"] == "2"]
    run("predict", adapter_name_or_path=done.path, dataset=job["dataset"], max_new_tokens=1, output_dir=done.path)
    job |= {"eval_dataset": write_pairs(tmp_path / "other.jsonl", [("Odd", "#$%&" * 9), EVAL_ROWS[1]])}
    sft(**job, **GENERATES, max_steps=8, modules_to_save="lm_head", resume_from_checkpoint="auto")
    assert [record.get("before") for record in done.records("eval_predictions.jsonl")] == [None, before]
    assert (
        done.summary["best_value"]
        == min(line["eval_loss"] for line in done.evaluations[2:])
        > done.evaluations[1]["eval_loss"]
    )
    assert "clearly worse" not in (warnings := capsys.readouterr().err) and "score an earlier result" in warnings


def test_a_result_is_evaluated_with_its_system_message(job, tmp_path):
    done = sft(**job, system="Be brief.", max_steps=1)
    sft(model_name_or_path=done.path, eval_dataset=job["eval_dataset"], do_train=False, output_dir=tmp_path / "e")
    assert json.loads((tmp_path / "e/eval_results.json").read_text())["eval_loss"] == pytest.approx(
        done.summary["eval_loss"]
    )


def test_calls_before_a_rows_last_answer_are_scored(job, tmp_path):
    messages = [
        *calling(("now", {})).messages,
        {"role": "tool", "content": "6"},
        {"role": "assistant", "content": "Six"},
    ]
    rows = write_jsonl(tmp_path / "calls.jsonl", [{"messages": messages}] * 3)
    job |= {"dataset": rows, "eval_dataset": "", "val_size": 1, "modules_to_save": "lm_head", "eval_steps": 100}
    summary = sft(**job | GENERATES | {"max_new_tokens": 60, "learning_rate": 2e-2}, max_steps=60).summary
    assert (summary["initial_eval_tool_name_accuracy"], summary["eval_tool_call_accuracy"]) == (0, 1)
    done = run("predict", adapter_name_or_path=job["output_dir"], dataset=rows, output_dir=tmp_path / "p")
    assert done.answers == ["Six"] * 3 and len(calls := done.records("predicted_calls.jsonl")) == 3
    assert calls[0]["predict"] == calls[0]["label"] == '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def test_each_set_is_scored_on_its_own(job, tmp_path):
    sets = {"sums": EVAL_ROWS[:2], "2_swa": ROWS[:5]}
    files = [write_pairs(tmp_path / f"{name.removeprefix('2_')}.jsonl", rows) for name, rows in sets.items()]
    done = sft(
        **job | GENERATES | {"eval_dataset": ",".join(files)}, eval_on_each_dataset=True, max_steps=2, swa_start=1
    )
    model = stock.load(job["model_name_or_path"], done.path)
    for prefix, rows in {
        "": [*sets["sums"], *sets["2_swa"]],
        **{f"{name}_": rows for name, rows in sets.items()},
    }.items():
        assert done.summary[f"eval_{prefix}loss"] == pytest.approx(stock.mean_loss(model, rows).item(), abs=1e-5)
        assert f"eval_swa_{prefix}rougeL" in done.evaluations[-1]


@pytest.mark.parametrize(
    ("recipe", "family", "options"),
    [
        ("sft", "llama", {"init_weights": "pissa", "swa_start": 1, **GENERATES}),
        ("sft", "llama", {"finetuning_type": "full", "eval_dataset": "", "val_size": 2}),
        ("classify", "bert", {}),
        ("dpo", "llama", {"use_dora": True, **GENERATES}),
        ("pretrain", "bert", {}),
    ],
)
def test_a_saved_result_is_evaluated_without_training(recipe, family, options, saved, data_for, tmp_path):
    job = data_for(recipe) | {"model_name_or_path": saved(family), "output_dir": tmp_path, "learning_rate": 1e-2}
    done = run(**job | options, max_steps=2)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    run(recipe, config=tmp_path / "run.yaml", do_train=False, output_dir=tmp_path)
    results = json.loads((tmp_path / "eval_results.json").read_text())
    wanted = {name: value for name, value in done.summary.items() if name.startswith("eval_")}
    assert {name: results[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)
    assert not math.isclose(results["eval_loss"], done.summary["initial_eval_loss"], abs_tol=1e-4)
    assert all(path.read_bytes() == content for path, content in files.items())


def test_evaluating_needs_no_training_data(inputs, tmp_path):
    base = inputs["model_name_or_path"]
    sft(model_name_or_path=base, eval_dataset=inputs["eval_dataset"], do_train=False, output_dir=tmp_path / "new")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["eval_results.json"]
    found = json.loads((tmp_path / "new" / "eval_results.json").read_text())["eval_loss"]
    assert found == pytest.approx(stock.mean_loss(stock.load(base), EVAL_ROWS).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        ("sft", {"eval_dataset": "", "predict_with_generate": True}, "predict_with_generate needs an evaluation"),
        ("sft", {"eval_dataset": "", "do_train": False}, "do_train false needs an evaluation"),
        ("sft", {"answer_pattern": "a"}, "answer_pattern has no effect without predict_with_generate"),
        ("classify", {"predict_with_generate": True}, "classify cannot honour predict_with_generate"),
        ("dpo", {"do_train": False}, "compares an adapter with its base"),
    ],
)
def test_refusals(recipe, options, words, job, data_for):
    with pytest.raises(UserError, match=words):
        run(**job | data_for(recipe) | options)


def test_a_special_token_that_the_right_answer_has_is_scored():
    (tokenizer := real_tokenizer("qwen2_5")).add_tokens(["<flood>"], special_tokens=True)
    reader = AnswerReader(choose_template(tokenizer, "auto"), end_tokens(tokenizer))
    asked = SimpleNamespace(
        images=(),
        conversation=Conversation([ASKED, {"role": "assistant", "content": "A<flood>"}], []),
        prompt=np.array([1]),
    )
    found = reader.read(asked, tokenizer.encode("A<|im_start|><flood><|im_end|>"))
    assert found.record["predict"] == found.answer == found.expected == "A<flood>"
