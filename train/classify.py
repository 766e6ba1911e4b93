"""Classification: accelerate launch train/classify.py --model_name_or_path ... --dataset ... --output_dir ..."""

import shardtune

task = shardtune.ClassifyTask()


def classify(options: shardtune.ClassifyOptions) -> None:
    """Train an encoder or a decoder to classify a text or a pair of texts, with an adapter or all its weights."""
    with shardtune.start_run(task, options) as run:
        run.load_data()
        model = run.load_model()
        model = run.add_adapters(model)
        groups = shardtune.parameter_groups(model, options.learning_rate, options.weight_decay, **options.multipliers)
        trainer = run.wrap(model, groups)
        trainer.fit()


if __name__ == "__main__":
    shardtune.run_script(classify, task)
