"""Supervised fine-tuning: accelerate launch train/sft.py --model_name_or_path ... --dataset ... --output_dir ..."""

import shardtune

task = shardtune.SftTask()


def sft(options: shardtune.SftOptions) -> None:
    """Fine-tune a causal language model on conversations, with LoRA, DoRA or all its weights."""
    with shardtune.start_run(task, options) as run:
        run.load_data()
        model = run.load_model()
        model = run.add_adapters(model)
        groups = shardtune.parameter_groups(model, options.learning_rate, options.weight_decay, **options.multipliers)
        trainer = run.wrap(model, groups)
        trainer.fit()


if __name__ == "__main__":
    shardtune.run_script(sft, task)
