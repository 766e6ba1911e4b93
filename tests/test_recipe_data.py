"""The rows of classification, pre-training and DPO, and what those recipes do with labels, stops and tools."""

import json
import signal

import numpy as np
import pytest
import stock
import torch
import transformers
from runs import Output, assert_same_run, run
from test_objectives import CLASSIFIER, stock_model
from tiny import LABELLED, make_encoder_tokenizer, make_tokenizer, write_jsonl
from tokenizers import processors

from shardtune.data.examples import load_examples
from shardtune.data.labels import check_evaluation, training_labels
from shardtune.engine.passes import Passes
from shardtune.errors import Stopped, UserError
from shardtune.options.recipes import RECIPES

Q, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "Q"), ("assistant", "good"), ("assistant", "bad"))
)


@pytest.fixture
def load(saved, tmp_path):
    def load(recipe, rows, family="llama", tokenizer=None, **options):
        path = rows if isinstance(rows, str) else write_jsonl(tmp_path / "rows.jsonl", rows)
        checked = RECIPES[recipe](model_name_or_path=saved(family), dataset=path, output_dir="unused", **options)
        return load_examples(checked, tokenizer or transformers.AutoTokenizer.from_pretrained(saved(family)), 42)

    return load


def texts(row):
    return [(stock.TOKENIZER.decode(side.ids), stock.TOKENIZER.decode(side.ids[side.trained])) for side in row.sides()]


def test_every_layout_of_a_pair_gives_the_same_row(load):
    sharegpt = {side: {"from": "gpt", "value": text} for side, text in (("chosen", "good"), ("rejected", "bad"))}
    layouts = [
        {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
        {"conversations": [{"from": "human", "value": "Q"}], **sharegpt},
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]},
    ]
    whole = [stock.TOKENIZER.apply_chat_template([Q, answer], tokenize=False) for answer in (GOOD, BAD)]
    expected = [(whole[0], "good<|im_end|>"), (whole[1], "bad<|im_end|>")]
    assert [texts(row) for row in load("dpo", layouts).train] == [expected] * 6
    assert (
        texts(load("dpo", [{"q": "Q", "a": "good", "b": "bad"}], columns="prompt=q,chosen=a,rejected=b").train[0])
        == expected
    )


def test_only_a_pairs_own_answers_are_trained(load):
    rows = [
        {"chosen": [Q, BAD, Q, GOOD], "rejected": [Q, BAD, Q, BAD]},
        {"chosen": "It is blue", "rejected": "It is red"},
    ]
    (chat,), (plain,) = load("dpo", rows[:1], system="S").train, load("dpo", rows[1:]).train
    with pytest.raises(UserError, match="no place for the system message"):
        load("dpo", rows, system="S")
    assert [trained for _, trained in texts(chat)] == ["good<|im_end|>", "bad<|im_end|>"]
    assert all(text.startswith("<|im_start|>system\nS") for text, _ in texts(chat))
    assert texts(plain) == [("It is blue<|im_end|>", "blue<|im_end|>"), ("It is red<|im_end|>", "red<|im_end|>")]


def test_pairs_that_teach_nothing_are_counted(load):
    pairs = [
        ("Q", "a" * 50, "b"),
        ("Q", "same", "same"),
        ("Q", "", "b"),
        ("Q" * 50, "a", "b"),
        ("Q", "a" * 50, "a" * 51),
    ]
    data = load(
        "dpo", [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs], cutoff_len=40
    )
    assert [len(side.ids) for side in data.train[0].sides()] == [40, 23] and data.tally.truncated == 1
    assert data.tally.dropped == {
        "the two answers are the same": 1,
        "empty answer": 1,
        "no difference within cutoff_len": 2,
    }


@pytest.mark.parametrize(
    ("recipe", "row", "message"),
    [
        ("dpo", {"prompt": "Q", "completion": "A"}, "hold no chosen answer"),
        ("dpo", {"chosen": "good", "rejected": "bad"}, "has no prompt"),
        ("dpo", {"task": "Q", "chosen": "The good", "rejected": "The bad"}, "give --columns prompt=task"),
        (
            "dpo",
            {"prompt": [Q, GOOD], "chosen": [GOOD], "rejected": [BAD]},
            "the message that the two answers reply to",
        ),
        ("dpo", {"chosen": [Q, GOOD], "rejected": [Q | {"content": "R"}, BAD]}, "the same prompt"),
        ("dpo", {"prompt": [Q], "chosen": [GOOD, Q], "rejected": [BAD]}, "should end with the assistant"),
        ("classify", {"body": "x", "label": 1}, "known as its text"),
        ("classify", {"text": "x", "label": [1, 2]}, "only one label"),
        ("classify", {"text": "x", "label": None}, "holds no label"),
        ("pretrain", {"instruction": "x", "output": "y"}, "is a document"),
    ],
)
def test_a_row_of_another_kind_is_refused_with_its_line(load, recipe, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load(recipe, [row])


def test_labels_are_the_same_however_they_were_saved(load, tmp_path):
    (tmp_path / "sheet.csv").write_bytes("\ufeffText;Category\r\na;10.0\r\nb; 2 \r\nc;1.50\r\n".encode())
    typed = tmp_path / "typed.jsonl"
    typed.write_text('{"text": "a", "label": 10}\n{"text": "b", "label": "2"}\n{"text": "c", "label": 1.50}\n')
    for path in (tmp_path / "sheet.csv", typed):
        data = load("classify", str(path))
        assert [row.label for row in data.train] == ["10", "2", "1.50"] and training_labels(data) == ["1.50", "2", "10"]


def test_labels_that_look_like_slips_are_named(load, capsys):
    for labels in (["yes", "no", "No"] * 5 + ["13"], [0, 1, 2, -1], [0.2, 1.4, 5.0]):
        training_labels(load("classify", [{"text": "x", "label": label} for label in labels]))
    said = capsys.readouterr().err
    assert "total would: '13'." in said and "different classes: 'No', 'no'." in said
    assert "1 rows are unlabelled" in said and "trained as 3 classes" in said


def test_a_pair_of_texts_is_not_evaluated_by_halves(load, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [{"sentence1": "a", "sent2": "b", "label": 0}])
    data = load("classify", [{"question": "a", "sentence": "b", "label": 0}], eval_dataset=held)
    with pytest.raises(
        UserError, match="fields question, sentence, label, and the evaluation rows from sentence1, label"
    ):
        check_evaluation(data, ["0"])


def test_a_long_pair_of_texts_is_cut_as_at_inference(load):
    rows = [{"premise": "a" * 30, "hypothesis": "bcd", "label": 0}, {"premise": "a", "hypothesis": "", "label": 1}]
    data, tokenizer = load("classify", rows, "bert", cutoff_len=12), make_encoder_tokenizer()
    expected = tokenizer("a" * 30, "bcd", truncation=True, max_length=12)
    assert [data.train[0].ids.tolist(), data.train[0].types.tolist()] == [
        expected["input_ids"],
        expected["token_type_ids"],
    ]
    assert data.train[1].ids.tolist() == tokenizer("a", "")["input_ids"] and data.tally.truncated == 1


def test_a_split_document_keeps_its_bos_every_token_and_its_side_of_the_hold_out(load):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 258)])
    documents = [letter * 25 for letter in "abcd"]
    data = load("pretrain", [{"text": text} for text in documents], tokenizer=tokenizer, cutoff_len=10, val_size=1)
    assert (len(data.train), len(data.evaluation)) == (9, 3)
    assert all(row.ids[0] == 258 and len(row.ids) <= 10 for row in data.train)
    trained = [
        tokenizer.decode(np.concatenate([row.ids[row.trained] for row in part]))
        for part in (data.train, data.evaluation)
    ]
    assert sorted("".join(trained).split("<|im_end|>")) == ["", *documents]


def test_streamed_documents_train_like_stored_ones(saved, data_for, tmp_path):
    job = data_for("pretrain") | {
        "model_name_or_path": saved("bert"),
        "cutoff_len": 24,
        "max_steps": 4,
        "global_batch_size": 5,
    }
    stored, streamed = run(**job, output_dir=tmp_path / "a"), run(**job, streaming=True, output_dir=tmp_path / "b")
    torch.testing.assert_close(streamed.adapter, stored.adapter, atol=0, rtol=0)


def test_roberta_is_given_no_more_tokens_than_it_has_positions_for(saved, tmp_path):
    dataset = write_jsonl(tmp_path / "long.jsonl", [{"text": "a" * 600}])
    output = run("pretrain", model_name_or_path=saved("roberta"), dataset=dataset, output_dir=tmp_path / "out")
    assert f"cutoff_len: {511 - make_encoder_tokenizer().pad_token_id}\n" in (output.path / "run.yaml").read_text()


def test_a_head_is_kept_for_its_labels_and_replaced_for_others(saved, data_for, tmp_path):
    def classify(name, base, labels, **options):
        rows = write_jsonl(tmp_path / f"{name}.jsonl", [{"text": "x", "label": label} for label in labels])
        return run(
            "classify", model_name_or_path=base, dataset=rows, output_dir=tmp_path / name, learning_rate=0, **options
        ).path

    job = data_for("classify") | {"model_name_or_path": saved("bert"), "learning_rate": 0.01}
    full, adapter = (
        run(**job, finetuning_type="full", output_dir=tmp_path / "full").path,
        run(**job, output_dir=tmp_path / "lora").path,
    )
    head = CLASSIFIER.from_pretrained(full).classifier.weight
    for name, labels, names in (
        ("some", ["sum", "long"], ["long", "short", "sum"]),
        ("ids", [2, 0], ["long", "short", "sum"]),
    ):
        kept = CLASSIFIER.from_pretrained(classify(name, full, labels, finetuning_type="full"))
        assert torch.equal(kept.classifier.weight, head) and [*kept.config.id2label.values()] == names
    assert Output(tmp_path / "ids").steps[0]["loss"] == Output(tmp_path / "some").steps[0]["loss"]
    other = CLASSIFIER.from_pretrained(classify("other", full, "abc", finetuning_type="full"))
    assert (other.classifier.weight - head).abs().mean() > 0.05 and [*other.config.id2label.values()] == [*"abc"]

    continued = classify("continued", saved("bert"), ["sum"], adapter_name_or_path=adapter)
    torch.testing.assert_close(Output(continued).adapter, Output(adapter).adapter, atol=0, rtol=0)
    assert stock_model(CLASSIFIER, saved("bert"), continued).config.label2id == {"long": 0, "short": 1, "sum": 2}
    with pytest.raises(UserError, match="has no label new"):
        classify("new", saved("bert"), ["new"], adapter_name_or_path=adapter)
    with pytest.raises(UserError, match="is a classifier's adapter"):
        run(
            **data_for("pretrain"),
            model_name_or_path=saved("bert"),
            adapter_name_or_path=adapter,
            output_dir=tmp_path / "x",
        )
    with pytest.raises(UserError, match="needs two"):
        classify("one", saved("bert"), "aa")


def test_an_unseen_evaluation_label_is_named_before_anything_is_written(saved, data_for, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [LABELLED[0], LABELLED[0] | {"label": "Short"}])
    with pytest.raises(UserError, match=r"held.jsonl, line 2: .*'Short'.* Did you mean short"):
        run(
            **data_for("classify") | {"eval_dataset": held},
            model_name_or_path=saved("bert"),
            output_dir=tmp_path / "out",
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("recipe", "family"), [("classify", "distilbert"), ("pretrain", "bert"), ("dpo", "llama")])
def test_each_recipe_resumes_and_repeats_bit_for_bit_and_only_as_itself(saved, data_for, tmp_path, recipe, family):
    job = data_for(recipe) | {"model_name_or_path": saved(family), "global_batch_size": 3, "num_train_epochs": 2}
    job |= {"save_steps": 2, "swa_start": 3, "learning_rate": 0.01}
    whole = run(**job, output_dir=tmp_path / "whole")
    assert_same_run(
        run(**job, resume_from_checkpoint=whole.path / "checkpoint-4", output_dir=tmp_path / "resumed"), whole
    )
    assert_same_run(run(recipe, config=whole.path / "run.yaml", output_dir=tmp_path / "again"), whole)
    with pytest.raises(UserError, match=f"for the recipe {recipe}, and this is sft"):
        run(config=whole.path / "run.yaml", output_dir=tmp_path / "other")
    changed = write_jsonl(
        tmp_path / "changed.jsonl", [row | {"label": "sum"} if n == 0 else row for n, row in enumerate(LABELLED)]
    )
    change = {"classify": {"dataset": changed}, "pretrain": {"mlm_probability": 0.3}, "dpo": {"beta": 0.2}}[recipe]
    with pytest.raises(UserError, match="Cannot continue"):
        run(**job | change, resume_from_checkpoint="auto", output_dir=whole.path)


def test_the_reference_is_computed_once_through_a_stop_and_an_extension(saved, data_for, tmp_path, monkeypatch):
    job = data_for("dpo") | {"model_name_or_path": saved("llama"), "global_batch_size": 2, "learning_rate": 0.01}
    job |= {"lr_scheduler_type": "constant", "resume_from_checkpoint": "auto", "eval_steps": 2}
    whole, measured, summed = run(**job, max_steps=6, output_dir=tmp_path / "whole"), [], Passes._summed_loss

    def watched(passes, step, call, when):
        if "starting" in when:
            measured.extend(row.place for row in step.rows)
            if len(measured) == 7:
                signal.raise_signal(signal.SIGUSR1)
        return summed(passes, step, call, when)

    monkeypatch.setattr(Passes, "_summed_loss", watched)
    handler = signal.getsignal(signal.SIGUSR1)
    with pytest.raises(Stopped, match="computing the reference, and saved its 7 rows"):
        run(**job, max_steps=2, output_dir=tmp_path / "out")
    signal.signal(signal.SIGUSR1, handler)
    run(**job, max_steps=2, output_dir=tmp_path / "out")
    assert len(measured) == 5 + 4  # only the rows that two steps read
    assert_same_run(run(**job, max_steps=6, output_dir=tmp_path / "out"), whole)
    assert len(measured) == len({*measured}) == 5 + 7


def test_a_stored_reference_of_another_start_is_not_used(saved, data_for, tmp_path):
    job = data_for("dpo") | {"model_name_or_path": saved("llama"), "save_steps": 0, "output_dir": tmp_path / "out"}
    (run(**job).path / "summary.json").unlink()
    again = run(**job, init_weights="false", resume_from_checkpoint="auto")
    assert again.steps[0]["loss"] == pytest.approx(np.log(2), abs=1e-7)


def test_llama_factorys_stages_and_registry_entries_run(saved, tmp_path):
    pair = {
        "talk": [{"from": "human", "value": "Q"}],
        "yes": {"from": "gpt", "value": "a"},
        "no": {"from": "gpt", "value": "b"},
    }
    write_jsonl(tmp_path / "pairs.json", [pair])
    write_jsonl(tmp_path / "texts.json", [{"body": "abc", "text": "not this one"}])
    columns = {"messages": "talk", "chosen": "yes", "rejected": "no"}
    registry = {
        "pairs": {"file_name": "pairs.json", "ranking": True, "formatting": "sharegpt", "columns": columns},
        "texts": {"file_name": "texts.json", "columns": {"prompt": "body"}},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(registry))
    job = {"model_name_or_path": saved("llama"), "dataset_dir": tmp_path}
    dpo = run(
        "dpo",
        **job,
        stage="dpo",
        dataset="pairs",
        pref_beta=0.2,
        pref_loss="sigmoid",
        pref_ftx=0,
        output_dir=tmp_path / "a",
    )
    assert "beta: 0.2\n" in (dpo.path / "run.yaml").read_text()
    assert run("pretrain", **job, stage="pt", dataset="texts", output_dir=tmp_path / "b").summary["tokens"] == 4
    for recipe, options, message in (
        ("sft", {"dataset": "pairs"}, "for the recipe dpo"),
        ("sft", {"dataset": "texts", "stage": "pt"}, "for the recipe pretrain"),
        ("dpo", {"dataset": "pairs", "pref_loss": "orpo"}, "pref_loss is orpo"),
        ("dpo", {"dataset": "pairs", "streaming": True, "max_steps": 1}, "cannot honour streaming"),
        ("pretrain", {"dataset": "texts", "mlm_probability": 0.3}, "is for encoders"),
        ("pretrain", {"dataset": "texts", "system": "S"}, "cannot honour system"),
    ):
        with pytest.raises(UserError, match=message):
            run(recipe, **job, **options, output_dir=tmp_path / "c")
