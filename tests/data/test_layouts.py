"""Every provider's layout gives the same tokens, and nothing in a row is ignored in silence."""

import json
from functools import cache

import dialects
import pytest
from dialects import Answer, Call
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from loading import TOKENIZER, answers, load, tokens
from templates import real_tokenizer
from tiny import make_tokenizer, write_jsonl

from shardtune import Conversations
from shardtune.data.formats.preferences import Preferences
from shardtune.data.layouts.layout import Layout
from shardtune.errors import UserError
from shardtune.options.data import DataOptions

texts = st.lists(st.sampled_from(["yes", "é", "你好", '"', "{", "'", "\n", " ", "\\"]), max_size=3).map(
    lambda parts: f"a{''.join(parts)}z"
)
thoughts = st.one_of(st.just(""), texts.map("hm {}".format))
calls = st.builds(Call, st.sampled_from(["tide", "wind"]), st.dictionaries(st.just("port"), texts), texts)
calling = st.builds(Answer, st.one_of(st.just(""), texts), thoughts, st.lists(calls, min_size=1, max_size=2).map(tuple))
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": ["port"]}
TOOLS = [{"name": name, "description": f"The {name}.", "parameters": SCHEMA} for name in ("tide", "wind")]
# Their forms of reasoning and of calls differ in every way that is known.
FAMILIES = (
    "qwen3",
    "qwen3_8",
    "gemma4_v10",
    "gptoss",
    "llama3_1",
    "glm4moe",
    "smollm2",
    "nemotron_3_nano",
    "mistral_medium_3_5",
    "default",
)


@st.composite
def talks(draw, last_thought=thoughts):
    turns, has_tools = [], draw(st.booleans())
    for left in reversed(range(draw(st.integers(1, 2)))):
        turns += [
            ("user", draw(texts)),
            *(("assistant", one) for one in draw(st.lists(calling, max_size=2 * has_tools))),
        ]
        turns.append(("assistant", Answer(draw(texts), draw(thoughts if left else last_thought))))
    return {"system": draw(st.one_of(st.just(""), texts)), "tools": TOOLS * has_tools, "turns": turns}


@cache
def row_format(family, kind=Conversations):
    tokenizer = make_tokenizer(template=None) if family == "default" else real_tokenizer(family)
    return kind(tokenizer, DataOptions(dataset=__file__, cutoff_len=10**6, template_date="2026-01-01"))


def encoded(form, record):
    reading = form.read(json.loads(json.dumps(record)), Layout(candidates=form.candidates))
    ((row,),) = form.encode([reading])
    assert not reading.unused and not row.why_dropped
    return form.tokenizer.decode(row.ids), row.trained.tolist()


@settings(max_examples=45, phases=[Phase.generate])
@given(st.sampled_from(FAMILIES), talks())
def test_a_conversation_has_the_same_tokens_and_mask_in_every_layout(family, talk):
    expected = encoded(form := row_format(family), dialects.openai(talk))
    assert talk["turns"][-1][1].text in expected[0] or family == "default"
    for name, write in dialects.WRITERS.items():
        if record := write(talk):
            assert (name, encoded(form, record)) == (name, expected)


@settings(max_examples=15, phases=[Phase.generate])
@given(talks())
def test_that_is_what_transformers_renders(talk):
    record, form = dialects.openai(talk), row_format("qwen3")
    for message in record["messages"]:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    text = form.tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
    assert encoded(form, dialects.gemini(talk))[0] == text


@settings(max_examples=15, phases=[Phase.generate])
@given(st.sampled_from(FAMILIES), talks(st.just("")))
def test_a_pair_has_the_same_tokens_and_mask_in_every_layout(family, talk):
    form, records = row_format(family, Preferences), dialects.pairs(talk, "Worse.")
    text, mask = expected = encoded(form, records["trl"])
    trained = form.tokenizer.decode(
        [token for token, own in zip(form.tokenizer.encode(text), mask, strict=True) if own]
    )
    assert 0 <= trained.index(talk["turns"][-1][1].text) < trained.index("Worse.")
    for name, record in records.items():
        assert (name, encoded(form, record)) == (name, expected)


@pytest.mark.parametrize(
    ("record", "question"),
    [
        ({"problem": "Q", "solution": "A"}, "Q"),
        ({"message_1": "Q", "message_2": "A"}, "Q"),
        ({"text_input": "Q", "output": "A"}, "Q"),
        ({"prompt": "Q", "generation": "A"}, "Q"),
        ({"article": "Q", "summary": "A"}, "Q"),
        ({"article": "Long.", "question": "Q", "answer": "A"}, "Q\nLong."),
        ({"question": "Q", "choices": ["x", "y"], "solution": "A"}, "Q\n- x\n- y"),
        ({"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}}, "Q"),
        ({"messages": ['{"role": "user", "content": "Q"}', '{"role": "assistant", "refusal": "A"}']}, "Q"),
    ],
)
def test_other_names_and_shapes(record, question, tmp_path):
    data = load(write_jsonl(tmp_path / "rows", [record, {"prompt": question, "completion": "A"}]))
    assert tokens(data)[0] == tokens(data)[1] and not data.tally.unused


def test_an_answer_that_is_json_stays_text(tmp_path):
    written = [
        '[{"role": "user", "content": "Hi"}]',
        '{"role": "admin", "content": "x"}',
        '[{"type": "text", "text": "x"}]',
    ]
    data = load(write_jsonl(tmp_path / "rows", [{"prompt": "Write JSON.", "completion": text} for text in written]))
    assert answers(data) == [f"{text}$" for text in written]


def test_a_document_and_a_labelled_text_as_one_message(load_rows):
    (row,) = load_rows("pretrain", [{"messages": [{"role": "assistant", "content": "Tides."}]}]).train
    assert TOKENIZER.decode(row.ids) == "Tides.<|im_end|>"
    (row,) = load_rows("classify", [{"messages": [{"role": "user", "content": "Tides."}], "label": 1}]).train
    assert (TOKENIZER.decode(row.ids), row.label) == ("Tides.", "1")


def test_unread_keys_are_named_at_any_depth(tmp_path):
    call = {"id": "c", "index": 3, "function": {"name": "f", "arguments": {"kept": 1}, "note": "x"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "tool_calls": [call], "mask": False, "empty": ""},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"json": {}}], "status": "error"}}]},
        {"role": "assistant", "content": "A", "reasoning": "x", "thinking": "y"},
    ]
    record = {"messages": messages, "source": "web", "chat_template_kwargs": {"tokenize": True}}
    assert {*load(write_jsonl(tmp_path / "rows", [record])).tally.unused} == {
        "source",
        "chat_template_kwargs.tokenize",
        "messages[].mask",
        "messages[].thinking",
        "messages[].content[].cache_control",
        "messages[].content[].toolresult.status",
        "messages[].tool_calls[].index",
        "messages[].tool_calls[].function.note",
    }


def answer(content, **keys):
    return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": content, **keys}]}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (answer("A", loss_weight=0.5), "loss_weight should be 0 or 1, and is 0.5.*interleave_probs"),
        (answer([{"type": "text", "text": "A", "loss_scale": 2}]), r"content\[0\]': loss_scale should be 0 or 1"),
        (answer([{"type": "text", "body": "A"}]), "has no text, but only 'body'"),
        (answer([{"inlineData": {"mimeType": "video/mp4"}}]), "'inlinedata', and only text and images can be trained"),
        (answer(None, txt="A"), "has no content, but only 'txt'"),
        (answer("A", train_detail=[{"begin_offset": 5, "end_offset": 9}]), "end_offset in the text"),
        (answer(["A", {"type": "tool_use", "name": "f", "train": False}]), "only with its whole message"),
        (
            dialects.pairs({"system": "", "tools": [], "turns": [("user", "Q"), ("assistant", Answer("A"))]}, "B")[
                "gemini"
            ],
            "dpo",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(record, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        load(write_jsonl(tmp_path / "rows", [record]))


def part(text, train):
    return {"type": "text", "text": text, "train": train}


@pytest.mark.parametrize("per_turn", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gptoss", "gemma4_v10", "smollm2", "default"])
def test_marked_text_is_rendered_and_never_trained(family, per_turn, tmp_path):
    tokenizer = make_tokenizer(template=None) if family == "default" else real_tokenizer(family)
    tokenizer.add_tokens([" WRONG", " right"])  # as a real vocabulary joins a space to the next word
    rows = [
        answer([part("One", True), part(" WRONG", False), part(" right", True), part(" WRONG", False)]),
        answer([part("<think>\nWRONG\n</think>\n\n", False), part("One right", True)]),
        answer("One right", reasoning_content=[part("WRONG", False), part(" hm", True)]),
        answer([part("WRONG ", None), part("One right", True)], train=False),
    ]
    rows += [{"messages": row["messages"] + answer("Two")["messages"]} for row in rows]
    for number, row in enumerate(
        load(write_jsonl(tmp_path / "rows", rows), 42, tokenizer, train_per_turn=per_turn).train
    ):
        trained = tokenizer.decode(row.ids[row.trained])
        assert "One right" in trained and not {*"WRONG"} & {*trained.replace("One", "")}
        assert "WRONG" in tokenizer.decode(row.ids) or number > 4


def test_segments_have_no_template_and_train_what_they_label(tmp_path):
    segments = [{"label": False, "text": "Ask: tide? "}, {"label": True, "text": "Six."}]
    data = load(write_jsonl(tmp_path / "rows", [{"segments": segments}]))
    assert (TOKENIZER.decode(data.train[0].ids), answers(data)) == ("Ask: tide? Six.<|im_end|>", [" Six.$"])


def test_marks_that_are_overruled_are_told(tmp_path, capsys):
    row = answer([part("x", False), part("y", True)])
    row["messages"][0]["train"] = True
    data = load(write_jsonl(tmp_path / "rows", [row]), train_on_prompt=True)
    assert "needs train_on_prompt" in data.describe() and "also those that the data marks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *(
            (name, "train")
            for name in ("unit_test_train", "web_dev_train", "train_web_dev", "train/unit_test", "cooking")
        ),
        *(
            (name, "test")
            for name in ("unit_test_test", "web_dev_test", "sft_train_test", "test/my_train_like", "test-00001")
        ),
        *((name, "validation") for name in ("train_dev", "training_data_validation", "train_v2_val-00000-of-00002")),
        ("train_test_split_test", "test"),
    ],
)
def test_the_split_of_a_file_in_a_folder(name, split, tmp_path):
    for stem in ("train", "test", "dev", name):
        (path := tmp_path / "set" / f"{stem}.jsonl").parent.mkdir(exist_ok=True)
        write_jsonl(path, [answer(stem)])
    assert f"{name}$" in answers(load(f"{tmp_path / 'set'}::{split}"))


def test_a_folder_that_holds_every_file_does_not_decide_their_split(tmp_path):
    (tmp_path / "set/training").mkdir(parents=True)
    for stem in ("sft_train", "sft_val"):
        write_jsonl(tmp_path / "set/training" / f"{stem}.jsonl", [answer(stem)])
    assert answers(load(str(tmp_path / "set"))) == ["sft_train$"]
