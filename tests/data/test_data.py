"""Files, layouts, and the counts of what was cut or dropped."""

import json
from pathlib import Path

import pytest
from loading import CASES, TOKENIZER, answers, load, tokens
from tiny import ROWS, write_jsonl, write_pairs

from shardtune.data.layouts.conversations import to_conversation
from shardtune.data.layouts.layout import Layout
from shardtune.errors import UserError


def test_text_stays_as_typed():
    assert answers(load(CASES / "clean.jsonl")) == ["été$", "007$", "NA$", "你好\n再见$"]
    mixed = load(CASES / "mixed_types.jsonl")
    assert answers(mixed) == ["4$", "4$", "1.50$"]
    assert tokens(mixed)[0] == tokens(mixed)[1]
    (row,) = load(CASES / "line_separator.jsonl").train
    assert "\u2028" in TOKENIZER.decode(row.ids)


@pytest.mark.parametrize("name", ["bom.jsonl", "lines_named_json.json"])
def test_same_as_clean(name):
    assert tokens(load(CASES / name)) == tokens(load(CASES / "clean.jsonl"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.replace('"instruction"', '" Instruction"').encode(),
        lambda text: json.dumps([json.loads(line) for line in text.splitlines()], indent=2).encode(),
        lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
    ],
    ids=["utf-16", "no mark", "crlf and blank lines", "field case", "array", "joined files"],
)
def test_files_as_people_save_them(save, tmp_path):
    (tmp_path / "data").write_bytes(save((CASES / "clean.jsonl").read_text()))
    assert tokens(load(tmp_path / "data")) == tokens(load(CASES / "clean.jsonl"))


def test_windows_1252_is_read_and_other_code_pages_are_refused(tmp_path):
    (tmp_path / "data").write_bytes('{"prompt": "Q", "completion": "été à 5 €"}'.encode("cp1252"))
    assert answers(load(tmp_path / "data")) == ["été à 5 €$"]
    (tmp_path / "data").write_bytes('\n{"prompt": "Q", "completion": "你好再见"}'.encode("gbk"))
    with pytest.raises(UserError, match=r"line 2.*UTF-8"):
        load(tmp_path / "data")


def test_every_layout_gives_the_same_tokens(tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    texts = ["S", "a", "b", "c\nd", "e"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    sharegpt = [{"from": who, "value": text} for who, text in zip(["Human", "gpt"] * 2, texts[1:], strict=True)]
    records = [
        {"messages": messages},
        {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]},
        {"system": "S", "conversations": sharegpt},
        {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"},
        {"history": [["a", "b"]], "prompt": "c\nd", "completion": "e"},
        {"prompt": messages[:-1], "completion": messages[-1:]},
    ]
    data = load(write_jsonl(tmp_path / "data", records), system="S")
    expected = TOKENIZER.apply_chat_template(messages)["input_ids"]
    assert [row.ids.tolist() for row in data.train] == [expected] * 6
    assert answers(data) == ["b$e$"] * 5 + ["e$"]


def test_columns(tmp_path):
    path = write_jsonl(tmp_path / "data", [{"q": "Why?", "a": "So.", "output": "not this"}])
    assert answers(load(path, columns="prompt=q,response=a")) == ["So.$"]
    with pytest.raises(UserError, match="no known layout"):
        load(path)
    with pytest.raises(UserError, match="no field 'answer'"):
        load(path, columns="prompt=q,response=answer")
    with pytest.raises(UserError, match="has the field 'sys'"):
        load(path, columns="prompt=q,response=a,system=sys")


def test_cut_off_file():
    with pytest.raises(UserError, match=r"cut_off\.jsonl, line 4: not valid JSON"):
        load(CASES / "cut_off.jsonl")
    summary = load(CASES / "cut_off.jsonl", skip_bad_rows=True).summary()
    assert (summary["rows_kept"], summary["rows_dropped_by_reason"]) == (3, {"bad row": 1})


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": "Q", "output": {"a": 1}}, "'output' should be text"),
        ({"instruction": "Q", "output": None}, "'output' is null"),
        ({"instruction": "Q", "output": "\ud83d"}, "lone surrogate"),
        ({"instruction": "Q", "output": "A", "audios": ["a.wav"]}, "'audios'"),
        ({"messages": [{"role": "robot", "content": "A"}]}, r"'messages\[0\]': the role 'robot'"),
        ({"messages": [{"role": "user", "content": "Q"}]}, "no assistant message"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "video_url"),
        ("text", "should be a JSON object"),
    ],
)
def test_bad_row_is_named(record, cause, tmp_path):
    path = write_jsonl(tmp_path / "data", [{"instruction": "Q", "output": "A"}, record])
    with pytest.raises(UserError, match=f"data, line 2: .*{cause}"):
        load(path)


@pytest.mark.parametrize(("text", "cause"), [("", "it is empty"), ('[{"prompt": "Q", "completion": "A"},', "cut off")])
def test_bad_file(text, cause, tmp_path):
    (tmp_path / "data").write_text(text)
    with pytest.raises(UserError, match=cause):
        load(tmp_path / "data", skip_bad_rows=True)


def test_cutoff():
    summary = load(CASES / "answer_past_cutoff.jsonl", cutoff_len=64).summary()
    assert (summary["rows_kept"], summary["rows_dropped"]) == (1, 1)
    with pytest.raises(UserError, match=r"No row is left.*cutoff_len"):
        load(CASES / "answer_past_cutoff.jsonl", cutoff_len=8)
    cut = load(CASES / "uneven_answers.jsonl", cutoff_len=40)
    assert answers(cut) == ["Yes$", "word word "]
    assert cut.summary()["rows_truncated"] == 1


def test_train_on_prompt():
    for row in load(CASES / "clean.jsonl", train_on_prompt=True).train:
        assert row.trained.tolist() == [False] + [True] * (len(row.ids) - 1)


def test_several_files_and_the_held_out_rows(tmp_path):
    both = ",".join(write_pairs(tmp_path / name, [(name + q, a) for q, a in ROWS]) for name in ("a", "b"))
    data = load(both, max_samples=4, val_size=0.25)
    places = sorted((Path(row.place.file).name, row.place.line) for row in (*data.train, *data.evaluation))
    assert places == [(name, line) for name in "ab" for line in (1, 2, 3, 4)]
    assert len(data.evaluation) == 2
    assert tokens(data) == tokens(load(both, max_samples=4, val_size=2))
    assert tokens(data) != tokens(load(both, max_samples=4, val_size=2, seed=1))
    with pytest.raises(UserError, match="leaves none"):
        load(both, val_size=14)


def test_dollys_context_joins_the_instruction():
    record = {"instruction": "Who?", "context": "Ada wrote it.", "response": "Ada", "category": "qa"}
    assert to_conversation(record, Layout()).messages[0]["content"] == "Who?\nAda wrote it."


def test_odd_conversations_are_read_and_remarked_on(tmp_path):
    def talk(*turns):
        return {"messages": [{"role": role, "content": text, **dict(extra)} for role, text, *extra in turns]}

    records = [
        talk(("assistant", "Hello"), ("user", "Q"), ("assistant", "a"), ("user", "Thanks")),
        talk(("user", "Q"), ("assistant", "no", ("train", False)), ("ipython", {"x": 1}), ("assistant", "b")),
        {"instruction": "", "question": "Asked?", "input": "", "context": "Given.", "answer": "c"},
        {"instruction": None, "output": "d"},
    ]
    data = load(write_jsonl(tmp_path / "data", records))
    assert answers(data) == ["a$", "b$", "c$", "d$"]
    assert 'tool\n{"x": 1}' in TOKENIZER.decode(data.train[1].ids)
    assert "Asked?\nGiven." in TOKENIZER.decode(data.train[2].ids)
    assert "1 end in messages that have no answer" in data.describe() and "1 have an empty prompt" in data.describe()
