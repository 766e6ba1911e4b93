"""Token ids and masks, on hand-written templates and on the real ones that TRL ships."""

import importlib.util
import json
import re
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import make_tokenizer

from shardtune.data.chat.messages import Layout, to_conversation
from shardtune.data.chat.templates import choose_template
from shardtune.data.records import BadRow
from shardtune.errors import UserError

CASES = Path(__file__).parents[1] / "cases"
REAL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# For each family, its EOS token and what ends a turn that is not the last.
ENDINGS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
    "deepseekv3": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "gemma3": ("<eos>", "<end_of_turn>"),
    "glm4moe": ("<|endoftext|>", "<|user|>"),
    "gptoss": ("<|return|>", "<|end|>"),
    "llama3": ("<|end_of_text|>", "<|eot_id|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "llama3_1_v2": ("<|end_of_text|>", "<|eot_id|>"),
    "mistral": ("</s>", "</s>"),
    "phi3": ("<|endoftext|>", "<|end|>"),
    "phi4": ("<|im_end|>", "<|im_end|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "smollm2": ("<|im_end|>", "<|im_end|>"),
}
MARKER = re.compile(
    r"<[|｜][^<>\s'\"]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_(?:turn|utterance)>|</?(?:tool_call|think|assistant)>"
    r"|\[/?[A-Z_]{3,}\]|</s>"
)
SHIPPED = sorted(path.stem for path in REAL.glob("*.jinja") if not path.stem.endswith("_training"))
REFUSED = ("idefics2", "idefics3", "llava_next", "smolvlm")  # they render only lists of parts, and no plain text


def real_tokenizer(family):
    source, eos = (REAL / f"{family}.jinja").read_text(), ENDINGS.get(family, ["<eos>"])[0]
    return make_tokenizer(sorted({eos, "<s>", *MARKER.findall(source)}), eos, source)


cached_tokenizer = cache(real_tokenizer)


def added_end(family):
    return "<|user|>" if family.startswith("glm") else ""


def runs_of(tokenizer, ids, mask):
    stretches = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in pairs]) for trained, pairs in stretches if trained]


def case(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def encode(tokenizer, record, template="auto", last_turn_only=False):
    """The whole text, and each run of trained tokens."""
    (encoded,) = choose_template(tokenizer, template).encode_many([to_conversation(record, Layout())], last_turn_only)
    if isinstance(encoded, BadRow):
        raise encoded
    return tokenizer.decode(encoded.ids), runs_of(tokenizer, encoded.ids, encoded.trained)


@pytest.mark.parametrize("family", SHIPPED)
def test_every_template_of_trl_against_its_twin_with_generation_tags(family):
    tokenizer, record = real_tokenizer(family), chat("Say yes.", "yes", "Again: yes?", "yes!")
    if family in REFUSED:
        with pytest.raises((BadRow, UserError), match="template"):
            encode(tokenizer, record)
        return
    text, runs = encode(tokenizer, record)
    assert text == tokenizer.apply_chat_template(record["messages"], tokenize=False) + added_end(family)
    assert text.count("<s>") <= 1

    def essence(run):
        """Twins differ on an empty reasoning block, and on what follows the token at which generation stops."""
        run = re.sub(r"</?think>|\s", "", run)
        return re.sub(f"(?<=>){re.escape(tokenizer.eos_token)}$", "", run)

    for run, answer in zip(runs, ("yes", "yes!"), strict=True):
        lead, _, end = essence(run).partition(answer)
        assert end and set(tokenizer.encode(end)) <= set(tokenizer.added_tokens_decoder)
        assert not re.search("assistant|model|(?<!to=)user|Say|Again", lead, re.IGNORECASE)  # a recipient is generated
    if (twin := REAL / f"{family}_training.jinja").exists():
        theirs = tokenizer.apply_chat_template(
            record["messages"], chat_template=twin.read_text(), return_assistant_tokens_mask=True
        )
        expected = [*map(essence, runs_of(tokenizer, theirs["input_ids"], theirs["assistant_masks"]))]
        if family.startswith("olmo3_instruct"):  # the twin ends the last turn like the others, and the original in EOS
            expected[-1] = "yes!<eos>"
        assert [*map(essence, runs)] == expected


words = st.lists(st.sampled_from(["yes", "assistant", "user", "é", "你好", ":", "<b>", "\n", " "]), max_size=5)
texts = words.map(lambda parts: f"a{''.join(parts)}z")


@settings(max_examples=150)
@given(st.sampled_from(sorted(ENDINGS)), st.lists(st.tuples(texts, texts), min_size=1, max_size=4), st.booleans())
def test_whatever_the_texts_each_answer_is_trained_and_no_question(family, turns, last_only):
    tokenizer = cached_tokenizer(family)
    record = chat(*(text for question, answer in turns for text in (f"{answer}?{question}", answer)))
    runs = encode(tokenizer, record, last_turn_only=last_only)[1]
    bare = [re.sub(r"^\s*(final)?\s*", "", MARKER.sub("", run).replace(tokenizer.eos_token, "")) for run in runs]
    assert bare == [answer for _, answer in turns][-1 if last_only else 0 :]


def test_the_next_roles_marker_ends_a_last_tool_call():
    record = case("tool_calls.jsonl")[0]
    (call,) = encode(real_tokenizer("glm4moe"), record | {"messages": record["messages"][:2]})[1]
    assert call.endswith("</tool_call><|observation|>")


@pytest.mark.parametrize("family", ENDINGS)
def test_real_templates_train_the_answer_and_its_end_token(family):
    tokenizer, record = real_tokenizer(family), chat("Say yes.", "yes", "Again: yes?", "yes!")
    text, (first, second) = encode(tokenizer, record)
    assert text == tokenizer.apply_chat_template(record["messages"], tokenize=False) + added_end(family)
    # What these put before the answer is generated by the model: it follows their generation prompt.
    lead = {"glm4moe": "\n<think></think>\n", "gptoss": "<|channel|>final<|message|>", "mistral": " "}.get(family, "")
    assert first == f"{lead}yes{ENDINGS[family][1]}"
    last_lead = "<think>\n\n</think>\n\n" if family == "qwen3" else lead
    last_end = {"gptoss": "<|return|>"}.get(family, ENDINGS[family][1])
    assert second == f"{last_lead}yes!{last_end}"


def test_only_the_assistants_own_turns_are_trained():
    repeated, quoted = case("answer_in_prompt.jsonl")
    assert encode(make_tokenizer(), repeated)[1] == ["yes<|im_end|>"] * 2
    assert encode(make_tokenizer(), quoted)[1] == ["It is a chat turn.<|im_end|>"]


def test_an_end_token_inside_an_answer_does_not_end_it():
    record = chat("Q", "Write <|im_end|> to stop.", "Q", "A")
    for family in ("qwen2_5", "qwen3"):
        assert encode(real_tokenizer(family), record)[1][0] == "Write <|im_end|> to stop.<|im_end|>"


def test_a_result_between_the_call_and_its_text_is_not_trained():
    source, record = (REAL / "gemma4.jinja").read_text(), case("tool_calls.jsonl")[0]
    record["messages"][1]["content"] = "Let me check."
    tokenizer = make_tokenizer(sorted({"<eos>", "<s>", *re.findall(r"<\|\w+>|<\w+\|>", source)}), "<eos>", source)
    call = "<|tool_call>call:move{x:2,y:3}<tool_call|><|tool_response>"
    assert encode(tokenizer, record)[1] == [call, "Let me check.<turn|>", "Done.<turn|>"]


def test_history_masks():
    record = chat("a", "b", "c", "d", "e", "f")
    assert encode(make_tokenizer(), record, last_turn_only=True)[1] == ["f<|im_end|>"]
    record["messages"][3]["weight"] = 0
    assert encode(make_tokenizer(), record)[1] == ["b<|im_end|>", "f<|im_end|>"]


def test_template_that_drops_earlier_reasoning():
    tokenizer, (record,) = real_tokenizer("qwen3"), case("reasoning.jsonl")
    text, trained = encode(tokenizer, record)
    assert text == tokenizer.apply_chat_template(record["messages"], tokenize=False)
    assert trained == ["12<|im_end|>", "<think>\nOne more.\n</think>\n\n13<|im_end|>"]


def test_template_that_drops_the_last_reasoning_is_refused():
    with pytest.raises(BadRow, match="drops the reasoning"):
        encode(real_tokenizer("deepseek_r1_distill"), case("reasoning.jsonl")[0])


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "move", "arguments": {"x": 2, "y": 3}}\n</tool_call><|im_end|>'),
        ("qwen3", '<tool_call>\n{"name": "move", "arguments": {"x": 2, "y": 3}}\n</tool_call><|im_end|>'),
        ("llama3_1", '{"name": "move", "parameters": {"x": 2, "y": 3}}<|eot_id|>'),
        ("gptoss", ' to=functions.move<|channel|>commentary json<|message|>{"x": 2, "y": 3}<|call|>'),
        ("smollm2", '<tool_call>\n{"name": "move", "arguments": {"x": 2, "y": 3}}\n</tool_call><|im_end|>'),
        ("gemma", '<tool_call>\n{"name": "move", "arguments": {"x": 2, "y": 3}}\n</tool_call><end_of_turn>'),
    ],
)
def test_calls_are_trained_and_results_are_not(family, call):
    tokenizer = real_tokenizer(family)
    as_object, _, as_text = (encode(tokenizer, record) for record in case("tool_calls.jsonl"))
    assert as_object == as_text
    text, trained = as_object
    assert trained[0] == call
    assert len(trained) == 2 and "Done." in trained[1] and "ok" not in trained[1]
    assert "move the robot" in text and "name the robot" in text


def test_system_message_that_a_template_rejects_goes_into_the_first_turn():
    text, trained = encode(real_tokenizer("gemma"), {"system": "Be brief.", **chat("Hi", "Hello")})
    assert "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>" in text
    assert trained == ["Hello<end_of_turn>"]


def test_template_that_drops_turns_is_refused():
    last_pair = "{% for m in messages[-2:] %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    with pytest.raises(BadRow, match=r"drops message 1 \(user\)"):
        encode(make_tokenizer(template=last_pair), chat("a", "b", "c", "d"))


def test_jinja_file_without_a_generation_prompt(tmp_path):
    source = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    (tmp_path / "plain.jinja").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    tokenizer = make_tokenizer()
    text, trained = encode(tokenizer, chat("a", "b", "c", "d"), str(tmp_path / "plain.jinja"))
    assert text.startswith("### user:\na<|im_end|>\n### assistant:\nb")
    assert trained == ["b<|im_end|>", "d<|im_end|>"]
    assert tokenizer.chat_template == source


def test_default_template():
    tokenizer, record = make_tokenizer(template=None), {"system": "S", **chat("a", "b", "c", "d")}
    text, trained = encode(tokenizer, record)
    assert text == "System: S$\nHuman: a$\nAssistant:b$\nHuman: c$\nAssistant:d$\n".replace("$", "<|im_end|>")
    assert trained == ["b<|im_end|>\n", "d<|im_end|>\n"]
    # The saved template renders the same text for inference.
    assert tokenizer.apply_chat_template(to_conversation(record, Layout()).messages, tokenize=False) == text


def test_the_default_templates_label_is_tokenised_with_its_text():
    tokenizer = make_tokenizer(("<|im_end|>", "<s>", " a", ":b"), template=None)
    (encoded,) = choose_template(tokenizer, "default").encode_many([to_conversation(chat("a", "b"), Layout())], False)
    pieces = [tokenizer.decode(token) for token in encoded.ids]
    assert " a" in pieces and ":b" not in pieces
