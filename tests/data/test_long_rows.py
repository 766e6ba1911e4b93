"""Long conversations and long texts: the same tokens as ever, in linear time and bounded memory."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest
import transformers
from loading import load
from pyarrow import parquet
from templates import SHIPPED, real_tokenizer
from tiny import CHATML, make_tokenizer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from shardtune.data import tokens
from shardtune.data.chat import excerpts
from shardtune.data.chat.choosing import choose_template
from shardtune.data.encoding import in_batches
from shardtune.data.formats import labelled
from shardtune.data.layouts.conversations import to_conversation
from shardtune.data.layouts.layout import Layout
from shardtune.data.records import BadRow
from shardtune.data.sources import arrow_records
from shardtune.errors import UserError

TOOLS = [{"name": name, "description": "d", "parameters": {"type": "object", "properties": {}}} for name in "fg"]


def conversation(turns, calls=0.0):
    """With that share of tool calls among the assistant's turns. Every third turn has reasoning."""
    dice, messages = random.Random(0), [{"role": "system", "content": "Be brief."}]
    for turn in range(turns):
        if messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": f"Question {turn}?"})
        messages.append({"role": "assistant", "content": f"Answer {turn}."})
        if turn == turns - 1:
            break
        if turn % 3 == 0:
            messages[-1]["reasoning_content"] = f"Thought {turn}."
        if dice.random() < calls:
            name = dice.choice("fg")
            call = {"id": f"{turn:08}{name}", "type": "function", "function": {"name": name, "arguments": {"x": turn}}}
            messages[-1] |= {"tool_calls": [call], "content": dice.choice(["", "Looking."])}
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"Result {turn}"})
    return {"messages": messages, "tools": TOOLS if calls else []}


def encoded(template, record):
    (row,) = template.encode_many([to_conversation(record, Layout())], False)
    return str(row) if isinstance(row, BadRow) else (row.ids.tolist(), row.trained.tolist())


@pytest.mark.parametrize("family", SHIPPED)
def test_excerpts_find_the_turns_that_the_whole_conversation_does(family, monkeypatch):
    template, record = choose_template(real_tokenizer(family), "auto"), conversation(13, 0.6)
    ours = encoded(template, record)
    monkeypatch.setattr(excerpts, "_SHORT", 1000)
    assert ours == encoded(template, record)
    assert not isinstance(ours, str)


@pytest.mark.parametrize(
    "source",
    [
        CHATML.replace("<|im_start|>", "<|im_start|>{{ messages | length }}"),
        "{% for m in messages %}Round {{ loop.index }} {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}",
        # What the prompt opens, the model does not generate, and an early question decides that.
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}"
        "assistant: {{ 'Answer' if 'Question 1?' in messages | map(attribute='content') }}{% endif %}",
    ],
)
def test_a_template_that_looks_far_back_gets_the_whole_conversation(source, monkeypatch):
    template = choose_template(make_tokenizer(template=source), "auto")
    ours = encoded(template, conversation(20))
    monkeypatch.setattr(excerpts, "_SHORT", 1000)
    assert ours == encoded(template, conversation(20))
    assert not isinstance(ours, str)


@pytest.mark.parametrize(("family", "calls"), [("qwen3", 1), ("gemma4", 0.6), ("gptoss", 0.6), ("llama3_1", 0)])
def test_the_messages_rendered_grow_with_the_turns_and_not_with_their_square(family, calls, monkeypatch):
    tokenizer, rendered = real_tokenizer(family), []
    template, render = choose_template(tokenizer, "auto"), tokenizer.apply_chat_template

    def counting(messages, **arguments):
        rendered[-1] += len(messages)
        return render(messages, **arguments)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    for turns in (20, 60):
        rendered.append(0)
        assert not isinstance(encoded(template, conversation(turns, calls)), str)
    assert rendered[1] < 4.5 * rendered[0]  # linear is 3, and quadratic 9


def prose(characters):
    dice = random.Random(0)
    words = ["the", "then", "naïve", "你好", "🙂", "1234567", "  ", "\n\n", ",", "<s>", "ab" * 9, "e\u0301"]
    return "".join(word + dice.choice(["", " ", " "]) for word in dice.choices(words, k=characters))[:characters]


def trained_tokenizer(kind):
    special = {"vocab_size": 330, "special_tokens": ["<s>", "<unk>"], "show_progress": False}
    if kind == "bytes":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.post_processor = pre_tokenizers.ByteLevel(), processors.ByteLevel(trim_offsets=True)
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **special)
    elif kind == "unsplit":  # as Llama 2's, which takes a whole text for one word
        core, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(max_token_length=16, **special)
        core.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    elif kind == "unigram":
        core, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **special)
        core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    else:
        core, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**special)
        core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    core.train_from_iterator([prose(3000)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<s>", chat_template=CHATML)


@pytest.fixture
def small_pieces(monkeypatch):
    for name, value in {"PIECE": 1500, "_OVERLAP": 600, "_LONGEST_PIECE": 12_000}.items():
        monkeypatch.setattr(tokens, name, value)
    monkeypatch.setattr(labelled, "PIECE", 1500)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("kind", ["bytes", "unsplit", "unigram", "wordpiece"])
def test_pieces_join_to_the_tokens_of_the_whole_text(kind):
    tokenizer = trained_tokenizer(kind)
    texts = ["", prose(30_000), "short", *(prose(1000) + run * 2000 + prose(3000) for run in ("ab", " ", "1", "🙂"))]
    expected = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    assert [ids.tolist() for ids in tokens.token_ids(tokenizer, texts)] == expected["input_ids"]
    located = [[*pieces] for pieces in tokens.located_tokens(tokenizer, texts)]
    places = [[place for piece in own for place in zip(piece.starts, piece.ends, strict=True)] for own in located]
    assert places == expected["offset_mapping"]
    assert len(located[1]) > 20


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("kind", ["bytes", "unsplit"])
def test_bpe_takes_one_endless_word_in_pieces(kind):
    tokenizer, text = trained_tokenizer(kind), "".join(random.Random(0).choices(["ab", "abab", "the", "n"], k=15_000))
    assert tokens.token_ids(tokenizer, [text])[0].tolist() == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.usefixtures("small_pieces")
def test_a_mask_spans_the_pieces(tmp_path):
    answer = prose(5000).replace("<s>", "")
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": prose(4000), "completion": answer}))
    (row,) = load(tmp_path / "a.jsonl", cutoff_len=50_000).train
    assert make_tokenizer().decode(row.ids[row.trained]) == answer + "<|im_end|>"


@pytest.mark.usefixtures("small_pieces")
def test_a_text_that_cannot_be_taken_in_pieces_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in ("the", "ab" * 9000, "then")))
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: it has 12,000 characters in a row"):
        load(tmp_path / "a.jsonl", tokenizer=trained_tokenizer("wordpiece"))
    assert len(load(tmp_path / "a.jsonl", tokenizer=trained_tokenizer("wordpiece"), skip_bad_rows=True).train) == 2


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("side", ["left", "right"])
def test_long_texts_to_classify_are_truncated_as_by_the_tokenizer(side):
    tokenizer = trained_tokenizer("bytes")
    tokenizer.truncation_side = side
    rows = [(prose(9000),), (prose(9000), "the"), (prose(9000), prose(1400)), (prose(5000), prose(9000))]
    found = labelled.LabelledTexts(tokenizer, 33).encode([labelled.LabelledText(parts, "a") for parts in rows])
    expected = [tokenizer(*parts, truncation=True, max_length=33)["input_ids"] for parts in rows]
    assert [row.ids.tolist() for (row,) in found] == expected
    assert all(row.is_cut for (row,) in found)


def test_batches_are_bounded_by_rows_and_by_bytes():
    def sizes(lengths):
        return [len(batch) for batch in in_batches((None, {"text": "x" * length}) for length in lengths)]

    assert sizes([10] * 2500) == [1000, 1000, 500]
    assert sizes([10, 2_000_000, *[300_000] * 7]) == [1, 1, 3, 3, 1]


def test_large_parquet_rows_are_converted_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_records, "_BATCH_BYTES", 35_000)
    texts = [f"{number:010}" * 1000 for number in range(20)]
    parquet.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    with open(tmp_path / "a.parquet", "rb") as file:
        batches = [batch["text"].to_pylist() for batch in arrow_records._batches(file, b"PAR1")]
    assert max(map(len, batches)) <= 3 and np.concatenate(batches).tolist() == texts
