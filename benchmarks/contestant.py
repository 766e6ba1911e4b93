"""One trainer of `speed.py`, in a process of its own. It takes a step whenever it is given its turn.

This file also runs in LLaMA-Factory's and Unsloth's environments, so each trainer imports its libraries itself.
"""

import os
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any
from unittest import mock

import torch


class Turns:
    """Every trainer is timed alike: from getting its turn until it has logged the step's loss."""

    def __init__(self, address: str) -> None:
        self._connection = Client(address)
        self.task: dict[str, Any] = self._connection.recv()
        self._started, self._memory, self._traffic = 0.0, 0, (0.0, 0.0)

    def begin(self) -> None:
        """Report that this trainer is ready, and wait for its first turn."""
        self._wait({})

    def end(self, loss: float, grad_norm: float, sent: float = 0, idle: float = 0, earlier: float = 0) -> None:
        """`sent` and `idle` are the bytes and the seconds of all collectives so far.

        `earlier` are seconds that were spent on this step in an earlier turn.
        """
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
            self._memory = max(self._memory, torch.accelerator.max_memory_allocated())
        else:  # getrusage would start from the peak of the process that started this one
            self._memory = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        report = {"loss": loss, "grad_norm": grad_norm, "seconds": time.perf_counter() - self._started + earlier}
        report |= {"memory": self._memory, "sent": sent - self._traffic[0], "idle": idle - self._traffic[1]}
        self._traffic = sent, idle
        self._wait(report)

    def _wait(self, report: dict[str, float]) -> None:
        """The others need the device's memory meanwhile. It is reserved again before the clock starts."""
        device, lent = torch.accelerator.current_accelerator(check_available=True), 0
        if device:
            lent = torch.accelerator.memory_reserved()
            torch.accelerator.empty_cache()
            lent = min(lent - torch.accelerator.memory_reserved(), 2 * self._memory)
        self._connection.send(report)
        self._connection.recv()
        if device:
            torch.empty(lent, dtype=torch.uint8, device=device)
            torch.accelerator.reset_peak_memory_stats()
        self._started = time.perf_counter()


def shardtune(turns: Turns, task: dict[str, Any]) -> None:
    """A reference is computed before the first step, in that step's turn. Each step is charged for its rows."""
    from watched_run import watched_run

    from shardtune.engine.reference import Reference

    take, marks = Reference.compute, list[float]()

    def timed_take(reference: Any, _: Any = None) -> None:
        if not marks:
            turns.begin()
            marks.append(time.perf_counter())
            take(reference, lambda: marks.append(time.perf_counter()))

    def on_step(trainer: Any, line: dict[str, Any]) -> None:
        traffic, step = trainer.cluster.traffic, line["step"]
        reference = marks[step] - marks[step - 1] if marks[1:] else 0
        turns.end(line["loss"], line["grad_norm"], traffic.bytes, traffic.seconds, reference)

    with mock.patch.object(Reference, "compute", timed_take):
        watched_run(
            on_step,
            recipe=task["recipe"],
            model_name_or_path=task["model"],
            adapter_name_or_path=task["adapter"],
            dataset=task["conversations"],
            global_batch_size=task["batch"] // task["sequences"],
            shuffle=False,
            **task["optimizer"],
            **task["settings"],
        )


def _callback(turns: Turns) -> Any:
    from transformers import TrainerCallback

    class EndTurn(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.begin()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                turns.end(float(logs["loss"]), float(logs["grad_norm"]))

    return EndTurn()


def _arguments(task: dict[str, Any], folder: str) -> dict[str, Any]:
    """Those of Transformers' trainer, which both peers build on."""
    settings = {"per_device_train_batch_size": 8} | task["settings"]
    return {
        "output_dir": folder,
        "gradient_accumulation_steps": task["batch"] // settings["per_device_train_batch_size"],
        "num_train_epochs": 1,
        "bf16": task["dtype"] == "bfloat16",
        "use_cpu": not torch.accelerator.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        **task["optimizer"],
        **settings,
    }


def trl(turns: Turns, task: dict[str, Any]) -> None:
    """Without padding, rows are kept apart by FlashAttention if it is installed, and otherwise by a mask."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    uses_flash = task["settings"].get("padding_free") and find_spec("flash_attn")
    attention = {"attn_implementation": "flash_attention_2"} if uses_flash else {}
    scores = task["loss"] == "reward"
    kind, head = (AutoModelForSequenceClassification, {"num_labels": 1}) if scores else (AutoModelForCausalLM, {})
    base = kind.from_pretrained(task["model"], dtype=task["dtype"], **attention, **head)
    _train_with_trl(turns, task, PeftModel.from_pretrained(base, task["adapter"], is_trainable=True))


def trl_on_images(turns: Turns, task: dict[str, Any]) -> None:
    """Its own collator reads and processes the images."""
    from datasets import Image, load_dataset
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    base = AutoModelForImageTextToText.from_pretrained(task["model"], dtype=task["dtype"])
    model = PeftModel.from_pretrained(base, task["adapter"], is_trainable=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = load_dataset("json", data_files=task["texts"], cache_dir=folder)["train"].cast_column("image", Image())
        settings = SFTConfig(**_arguments(task, folder), max_length=None, train_sampling_strategy="sequential")
        processor = AutoProcessor.from_pretrained(task["model"])
        SFTTrainer(
            model, settings, train_dataset=rows, processing_class=processor, callbacks=[_callback(turns)]
        ).train()


def unsloth(turns: Turns, task: dict[str, Any]) -> None:
    from unsloth import FastLanguageModel  # before TRL, which it changes

    settings = {"dtype": getattr(torch, task["dtype"]), "load_in_4bit": False, "use_gradient_checkpointing": False}
    model, _ = FastLanguageModel.from_pretrained(task["adapter"], max_seq_length=8192, **settings)
    _train_with_trl(turns, task, model)


def _train_with_trl(turns: Turns, task: dict[str, Any], model: Any) -> None:
    from datasets import load_from_disk
    from transformers import AutoTokenizer

    library, longest = import_module("trl.experimental.orpo" if task["loss"] == "orpo" else "trl"), 10**6
    name = "Reward" if task["loss"] == "reward" else task["loss"].upper()
    with tempfile.TemporaryDirectory() as folder:
        own = {"max_length": longest if name == "ORPO" else None, "train_sampling_strategy": "sequential"}
        parts = {"args": getattr(library, f"{name}Config")(**_arguments(task, folder), **own)}
        parts |= {"train_dataset": load_from_disk(task["tokens"])["train"], "callbacks": [_callback(turns)]}
        parts |= {"processing_class": AutoTokenizer.from_pretrained(task["model"])} if name == "ORPO" else {}
        getattr(library, f"{name}Trainer")(model, **parts).train()


def llama_factory(turns: Turns, task: dict[str, Any]) -> None:
    from llamafactory.train.tuner import run_exp

    with tempfile.TemporaryDirectory() as folder:
        inputs = {"model_name_or_path": task["model"], "adapter_name_or_path": task["adapter"]}
        rows = {"tokenized_path": task["tokens"], "dataset": "tokenized", "template": "default", "cutoff_len": 10**6}
        recipe = {"stage": "sft", "do_train": True, "finetuning_type": "lora", "disable_shuffling": True}
        run_exp(_arguments(task, folder) | inputs | rows | recipe, [_callback(turns)])


if __name__ == "__main__":
    taking = Turns(sys.argv[1])
    try:
        globals()[taking.task["trainer"]](taking, taking.task)
    except EOFError:  # there are no more turns, and nothing that it would save is wanted
        os._exit(0)
