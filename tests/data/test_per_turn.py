"""`train_per_turn`, against what the tokenizer gives at inference and against a file with a row for each turn."""

import numpy as np
import pytest
import transformers
from reasoning import answer, conversation, save_reasoner
from runs import assert_same_run, sft
from templates import REAL, SHIPPED, real_tokenizer
from tiny import write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from shardtune.errors import UserError

THINKING = ("qwen3", "gptoss", "gemma4_v5", "glm4moe")
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def prompts_and_answers(row, tokenizer):
    """For each run of trained tokens: all the ids before it, and its text."""
    for sequence in row.sequences():
        for start, end in np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False)).reshape(-1, 2):
            yield sequence.ids[:start].tolist(), tokenizer.decode(sequence.ids[start:end])


@pytest.mark.parametrize("family", [*THINKING, "gemma4_v10", "qwen3_5_nothink", "laguna"])
def test_each_turn_has_its_reasoning_after_exactly_its_prompt(load_rows, family):
    tokenizer, tools = real_tokenizer(family), [{"type": "function", "function": TOOL}]
    messages = conversation(3, family)
    messages[3:3] = [answer("", "Twice by the tool.", family, tool_calls=[CALL]), {"role": "tool", "content": "2"}]
    data = load_rows("sft", [{"messages": messages, "tools": tools}], tokenizer=tokenizer, train_per_turn=True)
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (prompt, trained) in zip(turns, prompts_and_answers(data.train[0], tokenizer), strict=True):
        asked = tokenizer.apply_chat_template(
            messages[:turn], tools=tools, add_generation_prompt=True, enable_thinking=True
        )
        assert tokenizer.decode(prompt) == tokenizer.decode(asked["input_ids"])
        assert trained.count("Twice") == 1 and messages[turn]["content"] in trained
    assert not data.tally.reasoning_left_out


@pytest.mark.parametrize("family", SHIPPED)
def test_every_template_trains_what_a_row_for_each_turn_does(load_rows, family):
    tokenizer = real_tokenizer(family)
    messages = [{key: message[key] for key in ("role", "content")} for message in conversation(3)]
    (row,) = load_rows("sft", [{"messages": messages}], tokenizer=tokenizer, train_per_turn=True).train
    each = load_rows("sft", [{"messages": messages[:end]} for end in (2, 4, 6)], tokenizer=tokenizer, mask_history=True)
    assert [*prompts_and_answers(row, tokenizer)] == [next(prompts_and_answers(one, tokenizer)) for one in each.train]


def test_tokens_that_merge_and_a_space_before_the_first_word(load_rows):
    messages, core = conversation(12), Tokenizer(models.BPE())
    template = (REAL / "qwen3.jinja").read_text()
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    texts = [real_tokenizer("qwen3").apply_chat_template(messages, tokenize=False)]
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=120, special_tokens=["<|im_start|>", "<|im_end|>"]))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=template
    )
    (row,) = load_rows("sft", [{"messages": messages}], tokenizer=tokenizer, train_per_turn=True).train
    expected = [tokenizer.apply_chat_template(messages[:end])["input_ids"] for end in range(2, 25, 2)]
    assert [sequence.ids.tolist() for sequence in row.sequences()] == expected
    assert len(row.ids) < sum(map(len, expected)) / 3


def test_a_template_that_keeps_its_history_gives_the_usual_row(load_rows):
    rows = [{"messages": [{key: message[key] for key in ("role", "content")} for message in conversation(3)]}]
    ours, usual = (load_rows("sft", rows, train_per_turn=flag).train for flag in (True, False))
    assert ours.digests == usual.digests and not ours[0].branches


@pytest.mark.parametrize("cutoff_len", [60, 150, 190, 2048])
def test_the_cutoff_and_a_weight_of_zero_apply_to_each_turn(load_rows, cutoff_len):
    tokenizer, messages = real_tokenizer("qwen3"), conversation(5)
    messages[3]["weight"] = 0
    settings = {"tokenizer": tokenizer, "cutoff_len": cutoff_len}
    data = load_rows("sft", [{"messages": messages}], train_per_turn=True, **settings)
    each = load_rows(
        "sft", [{"messages": messages[:end]} for end in (2, 6, 8, 10)], mask_history=True, **settings
    ).train
    for ours, theirs in zip(data.train[0].sequences(), each, strict=True):
        assert ours.ids.tolist() == theirs.ids.tolist() and ours.trained.tolist() == theirs.trained.tolist()
    assert data.train.trained_counts([cutoff_len])[0].sum() == sum(row.trained.sum() for row in each)
    assert data.tally.truncated == (cutoff_len < 2048)


@pytest.mark.parametrize("family", THINKING)
def test_without_it_the_run_counts_the_reasoning_that_it_leaves_out(load_rows, family):
    tokenizer, rows = real_tokenizer(family), [{"messages": conversation(turns, family)} for turns in (3, 1, 2)]
    data = load_rows("sft", rows, tokenizer=tokenizer)
    assert f"{3 * len('Twice 0, surely.')} tokens of reasoning are left out" in data.describe()
    assert "reasoning" not in load_rows("sft", rows, tokenizer=tokenizer, mask_history=True).describe()


@pytest.mark.parametrize(
    ("recipe", "other"), [("sft", "mask_history"), ("sft", "train_on_prompt"), ("pretrain", "shuffle")]
)
def test_what_it_cannot_be_combined_with_is_refused(load_rows, recipe, other):
    with pytest.raises((UserError, ValueError), match="train_per_turn"):
        load_rows(recipe, [{"text": "a"}], train_per_turn=True, **{other: True})


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    return save_reasoner(tmp_path_factory.mktemp("reasoner"))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_equals_one_with_a_row_for_each_turn_and_computes_the_tree(reasoner, tmp_path, streaming):
    whole = [conversation(4, start=start) for start in (1, 20, 300, 4000)]
    files = {
        True: write_jsonl(tmp_path / "whole.jsonl", [{"messages": messages} for messages in whole]),
        False: write_jsonl(tmp_path / "turns.jsonl", [{"messages": m[:end]} for m in whole for end in (2, 4, 6, 8)]),
    }
    common = {"model_name_or_path": reasoner, "max_steps": 3, "shuffle": False, "optim": "sgd", "learning_rate": 0.1}
    ours, theirs = (
        sft(**common, dataset=files[flag], eval_dataset=files[flag], output_dir=tmp_path / str(flag), **options)
        for flag, options in (
            (True, {"train_per_turn": True, "global_batch_size": 2, "streaming": streaming}),
            (False, {"mask_history": True, "global_batch_size": 8, "fast_path": False}),
        )
    )
    for key in ("loss", "grad_norm", "tokens"):
        assert [line[key] for line in ours.steps] == pytest.approx([line[key] for line in theirs.steps], rel=1e-5)
    assert ours.summary["eval_loss"] == pytest.approx(theirs.summary["eval_loss"], rel=1e-5)
    assert ours.evaluations[0]["eval_rows"] == 4
    assert ours.summary["computed_tokens"] < 0.55 * ours.summary["tokens"]


def test_it_resumes_exactly_and_not_without_the_option(reasoner, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": conversation(3, start=start)} for start in range(6)])
    options = {"model_name_or_path": reasoner, "dataset": rows, "global_batch_size": 2, "lora_dropout": 0.1}
    options |= {"lr_scheduler_type": "constant", "save_steps": 1, "resume_from_checkpoint": "auto"}
    whole = sft(**options, train_per_turn=True, max_steps=3, output_dir=tmp_path / "whole")
    sft(**options, train_per_turn=True, max_steps=1, output_dir=tmp_path / "parts")
    with pytest.raises(UserError, match="train_per_turn"):
        sft(**options, max_steps=3, output_dir=tmp_path / "parts")
    assert_same_run(sft(**options, train_per_turn=True, max_steps=3, output_dir=tmp_path / "parts"), whole)
