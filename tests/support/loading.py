"""Loading data with the tiny tokenizer, and looking at the result."""

from pathlib import Path

from tiny import make_tokenizer

from shardtune import Conversations
from shardtune.data.loading import load_examples
from shardtune.options.data import DataOptions

CASES = Path(__file__).parents[1] / "cases"
TOKENIZER = make_tokenizer()


def load(path, seed=42, tokenizer=None, **options):
    checked = DataOptions(dataset=str(path), **options)
    return load_examples(checked, Conversations(tokenizer or make_tokenizer(), checked), seed)


def tokens(data):
    return [(row.ids.tolist(), row.trained.tolist()) for row in data.train]


def answers(data, part="train"):
    return [TOKENIZER.decode(row.ids[row.trained]).replace("<|im_end|>", "$") for row in getattr(data, part)]
