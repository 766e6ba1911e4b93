"""Show what the demo changed, with stock Transformers and PEFT alone: python examples/before_and_after.py out/demo"""

import json
import sys
from pathlib import Path

import torch
import transformers
import yaml
from peft import PeftModel


def main(folder: Path) -> None:
    run = yaml.safe_load((folder / "run.yaml").read_text("utf-8"))
    summary = json.loads((folder / "summary.json").read_text("utf-8"))
    ticket = json.loads(Path(run["eval_dataset"][0]).read_text("utf-8").splitlines()[0])

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(run["model_name_or_path"], dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder)
    messages = [{"role": "system", "content": run["system"]}, {"role": "user", "content": ticket["instruction"]}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def answer() -> str:
        tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        return " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())

    print(f"\nA ticket that was not trained on: {ticket['instruction']}")
    with model.disable_adapter():
        print(f"  before (evaluation loss {summary['initial_eval_loss']:.3f}): {answer()}")
    print(f"  after  (evaluation loss {summary['eval_loss']:.3f}): {answer()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
