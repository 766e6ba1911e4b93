"""Pre-training: accelerate launch train/pretrain.py --model_name_or_path ... --dataset ... --output_dir ..."""

import shardtune

task = shardtune.PretrainTask()


def pretrain(options: shardtune.PretrainOptions) -> None:
    """Go on pre-training on plain documents: a decoder on the next token, an encoder on masked ones."""
    with shardtune.start_run(task, options) as run:
        run.load_data()
        model = run.load_model()
        model = run.add_adapters(model)
        groups = shardtune.parameter_groups(model, options.learning_rate, options.weight_decay, **options.multipliers)
        trainer = run.wrap(model, groups)
        trainer.fit()


if __name__ == "__main__":
    shardtune.run_script(pretrain, task)
