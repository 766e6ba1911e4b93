"""Conversations with reasoning, and a tiny model whose chat template drops it from the history."""

from templates import real_tokenizer
from tiny import make_model


def answer(text, thought, family="qwen3", **more):
    return {
        "role": "assistant",
        "content": text,
        "thinking" if family == "gptoss" else "reasoning_content": thought,
        **more,
    }


def conversation(turns, family="qwen3", start=0):
    pairs = (
        ({"role": "user", "content": f"What is {n} + {n}?"}, answer(f"It is {2 * n}.", f"Twice {n}, surely.", family))
        for n in range(start, start + turns)
    )
    return [message for pair in pairs for message in pair]


def save_reasoner(folder):
    tokenizer = real_tokenizer("qwen3")
    make_model("qwen3", vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
