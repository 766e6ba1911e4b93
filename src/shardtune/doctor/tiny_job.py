"""A tiny random model with an adapter and rows to train on, and what a plain PEFT loop makes of them.

Nothing here uses shardtune, so that the answer is independent of it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

STEPS = 3
LEARNING_RATES = {"sgd": 0.05, "adamw": 1e-3}
LONGEST_ROW = 48  # tokens
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    gradient_norms: list[float]
    weights: dict[str, Tensor]


@dataclass(frozen=True)
class TinyJob:
    folder: Path
    ranks: int

    model = property(lambda self: self.folder / "model")
    adapter = property(lambda self: self.folder / "adapter")
    dataset = property(lambda self: self.folder / "rows.jsonl")

    @property
    def batch_size(self) -> int:
        """Every rank gets several rows, and not all the same number."""
        return 3 * self.ranks + 1

    def rows(self) -> list[tuple[str, str]]:
        """The last step has a single row, so that the other ranks have none."""
        random = Random(0)

        def text() -> str:
            return "".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=random.randint(1, 12)))

        return [(text(), text()) for _ in range((STEPS - 1) * self.batch_size + 1)]

    def write(self) -> None:
        """The sizes are odd where they can be, so that shards need padding."""
        tokenizer = _tokenizer()
        sizes = {"hidden_size": 32, "intermediate_size": 47, "num_hidden_layers": 1, "num_attention_heads": 4}
        tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        config = transformers.LlamaConfig(**sizes, **tokens, num_key_value_heads=2, initializer_range=0.1)
        transformers.LlamaForCausalLM(config).save_pretrained(self.model)
        tokenizer.save_pretrained(self.model)
        lora = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", use_dora=True, task_type="CAUSAL_LM")
        model = get_peft_model(self._base(), lora)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # at zero, A would have no gradient in the first step
                torch.nn.init.normal_(parameter, std=0.05)
        model.save_pretrained(self.adapter, save_embedding_layers=False)
        lines = (json.dumps({"instruction": question, "output": answer}) + "\n" for question, answer in self.rows())
        self.dataset.write_text("".join(lines))

    def train(self, optim: str) -> Outcome:
        """On the CPU in fp32, in the rows' order, with a linear schedule and no clipping or weight decay."""
        model = PeftModel.from_pretrained(self._base(), self.adapter, is_trainable=True, torch_device="cpu")
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        kind: Any = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optim]
        optimizer = kind(trained, lr=LEARNING_RATES[optim], weight_decay=0)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
        losses, norms = [], []
        for ids, labels in zip(*(part.split(self.batch_size) for part in self._encoded()), strict=True):
            total = 0.0
            for own_ids, own_labels in zip(ids.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True):
                share = (own_labels >= 0).sum() / (labels >= 0).sum()
                loss = model(input_ids=own_ids, labels=own_labels, use_cache=False).loss * share
                loss.backward()
                total += loss.item()
            losses.append(total)
            norms.append(torch.cat([parameter.grad.flatten() for parameter in trained]).norm().item())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return Outcome(losses, norms, get_peft_model_state_dict(model, save_embedding_layers=False))

    def _base(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.model, dtype=torch.float32, attn_implementation="eager", use_kernels=False
        )

    def _encoded(self) -> tuple[Tensor, Tensor]:
        """Ids and labels [rows, LONGEST_ROW]. Padding comes last, where no trained token attends to it."""
        tokenizer, ids, labels = _tokenizer(), [], []
        for question, answer in self.rows():
            prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
            reply = tokenizer.encode(f"{answer}<|im_end|>")
            padding = LONGEST_ROW - len(prompt) - len(reply)
            ids.append(prompt + reply + [0] * padding)
            labels.append([-100] * len(prompt) + reply + [-100] * padding)
        return torch.tensor(ids), torch.tensor(labels)


def _tokenizer() -> Any:
    """One token for each byte."""
    core = Tokenizer(models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|pad|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=_TEMPLATE
    )
