"""Training on images: the speed against TRL, the memory as images are added, and what the manual's example learns.

python benchmarks/images.py speed|memory|example
"""

import json
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fire
import torch
import transformers
from comparison import AGREEMENT, difference, peak, ratios, spread, table, total
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from turns import Contestant, compete
from workloads import DEVICE, DTYPE

MODEL, ROOT = "HuggingFaceTB/SmolVLM-256M-Instruct", Path(__file__).parents[1]
_KIND = transformers.AutoModelForImageTextToText
_EXAMPLE = runpy.run_path(str(ROOT / "examples/shapes.py"))
_QUESTIONS = {
    "Name the colour, the shape and its place.": "{0} {1}, {2}",
    "What colour is the shape?": "It is {0}.",
    "Which shape is this?": "A {1}.",
    "Where in the picture is the shape?": "At the {2}.",
    "Describe the picture in one sentence.": "A {0} {1} stands at the {2} of a pale background.",
}


def _write_rows(folder: Path, images: int, questions: int, size: tuple[int, int], processor: Any) -> dict[str, str]:
    """A picture's rows follow each other. TRL gets them rendered, so that both train the very same tokens."""
    paths = {name: str(folder / f"{name}.jsonl") for name in ("conversations", "texts")}
    with open(paths["conversations"], "w") as ours, open(paths["texts"], "w") as theirs:
        for seed in range(images):
            facts = _EXAMPLE["draw"](path := folder / f"{seed}.jpg", seed, size)
            for question, answer in [*_QUESTIONS.items()][:questions]:
                asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
                answered = [*asked, {"role": "assistant", "content": answer.format(*facts)}]
                prompt = processor.apply_chat_template(asked, add_generation_prompt=True)
                completion = processor.tokenizer.apply_chat_template(answered, tokenize=False)[len(prompt) :].rstrip()
                print(json.dumps({"messages": answered, "images": [str(path)]}), file=ours)
                print(json.dumps({"prompt": prompt, "completion": completion, "image": str(path)}), file=theirs)
    return paths


def _save(model: Any, source: str, folder: Path, **sizes: Any) -> Any:
    """With the source's processor, at these sizes. Both trainers then resize with Pillow."""
    processor = transformers.AutoProcessor.from_pretrained(source, backend="pil", **sizes)
    processor.save_pretrained(folder)
    model.save_pretrained(folder)
    return processor


def speed(
    model: str = MODEL,
    steps: int = 3,
    batch: int = 10,
    edge: int = 512,
    peer_batches: Sequence[int] = (1, 5) if DEVICE.type == "cpu" else (5, 10),
) -> None:
    """The tower is frozen, and the adapter is on all linear layers of the language model.

    Args:
        model: A SmolVLM, by name or as a folder.
        edge: The longest edge that the pictures, of 1024 x 768 pixels, are scaled to. At 512 each is one tile.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, base = Path(name), _KIND.from_pretrained(model, dtype=DTYPE)
        processor = _save(base, model, folder / "model", size={"longest_edge": edge})
        torch.manual_seed(0)
        config = LoraConfig(r=8, lora_alpha=32, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM")
        get_peft_model(base, config).save_pretrained(folder / "adapter")
        del base
        task = {"recipe": "sft", "model": str(folder / "model"), "adapter": str(folder / "adapter"), "dtype": DTYPE}
        optimizer = {"learning_rate": 1e-4, "weight_decay": 0.0, "lr_scheduler_type": "constant"}
        faults, rows = [], []
        for questions in (1, 5):
            files = _write_rows(folder, batch * (steps + 1) // questions + 1, questions, (1024, 768), processor)
            tuned = {"gradient_checkpointing": False, "dataloader_num_workers": 1}
            ours, *peers = entered = [Contestant("shardtune", "shardtune")] + [
                Contestant(f"TRL, micro-batch {size}", "trl_on_images", tuned | {"per_device_train_batch_size": size})
                for size in peer_batches
            ]
            own = task | files | {"batch": batch, "sequences": 1, "optimizer": optimizer}
            compete([(contestant, own) for contestant in entered], steps, folder)
            if any(len(contestant.steps) < steps for contestant in entered):
                sys.exit("A trainer failed.")
            for one in entered:
                differences = {key: difference(one, ours, key) for key in AGREEMENT}
                faults += [
                    f"The {key} of {one.name} disagrees." for key in AGREEMENT if differences[key] > AGREEMENT[key]
                ]
                compared = [spread(ratios(ours, one)), *(f"{value:.0e}" for value in differences.values())]
                rate = f"{batch * steps / total(one, 'seconds'):.2f}"
                rows.append([str(questions), one.name, rate, peak(one), *(compared if one in peers else [""] * 3)])
    heads = "Questions to an image", "Trainer", "Rows/s", "Peak GiB", "Ratio", "Loss differs", "Gradient norm"
    table(f"{model}, {batch} rows a step.", heads, rows)
    if faults:
        sys.exit(" ".join(faults))


def _script(name: str, *words: object, **settings: Any) -> None:
    subprocess.run([sys.executable, ROOT / name, *map(str, words)], check=True, stdout=sys.stderr, **settings)


def memory(counts: Sequence[int] = (1000, 10_000)) -> None:
    """One epoch of a narrow random SmolVLM, with the tokenising. An image's pixels take 0.75 MiB in fp32."""
    config, rows = transformers.AutoConfig.from_pretrained(MODEL), []
    narrow = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config.text_config.update(narrow | {"num_key_value_heads": 1})
    config.vision_config.update(narrow | {"image_size": 256})
    sizes = {name: {"longest_edge": 256} for name in ("size", "max_image_size")}
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            processor = _save(_KIND.from_config(config), MODEL, folder / "model", image_seq_len=16, **sizes)
            data = _write_rows(folder, count, 1, (512, 384), processor)["conversations"]
            places = "--dataset", data, "--output_dir", folder / "out", "--data_cache_dir", folder / "cache"
            _script("train/sft.py", "--model_name_or_path", folder / "model", *places, "--global_batch_size", 32)
            summary = json.loads((folder / "out/summary.json").read_text())
            cached = sum(path.stat().st_size for path in (folder / "cache").rglob("*"))
            rows.append([f"{count:,}", f"{summary['peak_memory_bytes'] / 2**20:,.0f}", f"{cached / 2**20:.1f}"])
    table("One epoch.", ("Images", "Peak MiB", "Token cache, MiB"), rows)


def example() -> None:
    """As in docs/images.md. Stock Transformers and PEFT then answer each held-out picture alone."""
    with tempfile.TemporaryDirectory() as name:
        _script("examples/shapes.py", "out/shapes", cwd=name)
        _script("train/sft.py", "--config", ROOT / "examples/shapes.yaml", cwd=name)
        run, same = Path(name, "out/shapes/run"), 0
        summary = json.loads((run / "summary.json").read_text())
        records = [*map(json.loads, (run / "eval_predictions.jsonl").read_text().splitlines())]
        processor = transformers.AutoProcessor.from_pretrained(run, backend="pil")
        model = PeftModel.from_pretrained(_KIND.from_pretrained(MODEL, dtype=torch.float32), run)
        for record in records:
            picture = Image.open(run.parent / record["images"][0])
            parts = [{"type": "image", "image": picture}, {"type": "text", "text": next(iter(_QUESTIONS))}]
            settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **settings)
            tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            same += processor.decode(tokens, skip_special_tokens=True) == record["predict"]
    row = [f"{summary[f'{when}eval_exact_match']:.3f}" for when in ("initial_", "")] + [f"{same} of {len(records)}"]
    table("Held-out pictures.", ("Exact match before", "After", "Answers that stock PEFT reproduces"), [row])


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    fire.Fire({"speed": speed, "memory": memory, "example": example})
