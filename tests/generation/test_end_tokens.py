"""A tuned model stops, also where the template ends a turn with another token than the base's EOS."""

import json

import pytest
import stock
import torch
import transformers
from runs import run, sft
from templates import ENDINGS, SHIPPED, real_tokenizer
from tiny import make_model, make_tokenizer, write_pairs

from shardtune.generation.end_tokens import end_tokens

END_OF_TEXT, END_OF_TURN = 256, 258
TOKENIZER = make_tokenizer(("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"), "<|endoftext|>")


@pytest.fixture
def base_job(tmp_path):
    """Of a base model like Qwen's. `change` gets its head's weight."""

    def base_job(change=lambda _: None):
        model = make_model("llama", eos_token_id=END_OF_TEXT, tie_word_embeddings=False)
        change(model.lm_head.weight.data)
        model.save_pretrained(tmp_path / "base")
        TOKENIZER.save_pretrained(tmp_path / "base")
        rows = write_pairs(tmp_path / "rows.jsonl", [("Tide?", "At six.")] * 2)
        return {"model_name_or_path": tmp_path / "base", "dataset": rows, "output_dir": tmp_path / "out"}

    return base_job


def listed(folder):
    return json.loads((folder / "generation_config.json").read_text())["eos_token_id"]


def test_results_checkpoints_and_exports_list_the_trained_end(base_job, tmp_path):
    done = sft(**base_job(), max_steps=30, learning_rate=2e-2, modules_to_save="lm_head")
    assert listed(done.path) == listed(done.path / "checkpoint-30") == [END_OF_TEXT, END_OF_TURN]
    (done.path / "generation_config.json").unlink()  # as in an adapter of the first release
    merged = run("export", adapter_name_or_path=done.path, output_dir=tmp_path / "merged").path
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert stock.answers(model, ["Tide?"], 30, tokenizer=TOKENIZER) == ["At six."]
    assert run("predict", **base_job() | {"adapter_name_or_path": done.path}).answers == ["At six."] * 2


def test_a_whole_model_lists_it_too(base_job):
    assert listed(sft(**base_job(), max_steps=1, finetuning_type="full").path) == [END_OF_TEXT, END_OF_TURN]


def zero(weight):
    weight[END_OF_TURN] = 0


def like_the_reserved(weight):
    weight[END_OF_TURN:] = weight[-1] + 1e-3 * torch.randn_like(weight[END_OF_TURN:])


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (zero, {}, "is next to zero"),
        (like_the_reserved, {}, "is nearly that of 2 other tokens"),
        (zero, {"modules_to_save": "lm_head"}, None),
        (zero, {"template": "default"}, None),
        (lambda _: None, {}, None),
    ],
)
def test_an_untrained_row_in_a_frozen_head_is_warned_of(change, options, words, base_job, capsys):
    sft(**base_job(change), **options, max_steps=1)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "untrained" in line]
    assert len(warnings) == bool(words)
    assert all(
        part in line
        for line in warnings
        for part in (words, "<|im_end|>", "--modules_to_save lm_head", "--template default")
    )


OWN = {"gptoss": {"<|return|>", "<|call|>"}, "glm4moe": {"<|user|>", "<|observation|>"}}


@pytest.mark.parametrize("family", [family for family in SHIPPED if family in ENDINGS])
def test_the_end_tokens_of_real_templates(family):
    tokenizer = real_tokenizer(family)
    assert {*tokenizer.convert_ids_to_tokens(end_tokens(tokenizer))} == OWN.get(family, {ENDINGS[family][1]})
