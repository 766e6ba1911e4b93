"""Classification: accelerate launch train/classify.py --model_name_or_path ... --dataset ... --output_dir ..."""

from shardtune.options.command_line import run_script
from shardtune.options.recipes import ClassifyOptions
from shardtune.options.sharding import resolve_sharding
from shardtune.output.folder import RunFolder


def classify(options: ClassifyOptions) -> None:
    """Train an encoder or a decoder to classify a text or a pair of texts, with an adapter or all its weights."""
    options, sharding = resolve_sharding(options)
    folder = RunFolder(options)

    # These bring in torch, which --help and the refusals above should not wait for.
    from shardtune.data.labels import choose_labels
    from shardtune.data.loading import load_examples
    from shardtune.data.tokenizer import load_tokenizer
    from shardtune.distributed.cluster import join_cluster
    from shardtune.distributed.wrapping import partitioning
    from shardtune.model.base_model import load_model, loading_dtype
    from shardtune.model.classifier_head import fit_head, stored_labels
    from shardtune.model.inherited import fit_cutoff, follow_adapter
    from shardtune.model.tuned import make_trainable
    from shardtune.objectives.classification import Classification
    from shardtune.optim.groups import parameter_groups
    from shardtune.run.training import open_run

    # The ranks join only afterwards, so that none waits in a collective while the tokens are cached.
    options = follow_adapter(fit_cutoff(folder.with_earlier_date(options)))
    tokenizer = load_tokenizer(options)
    data = load_examples(options, tokenizer, options.seed)
    labels = choose_labels(options, data, stored_labels(options))
    options, cluster = join_cluster(options, sharding)

    with open_run(options, cluster, folder, data) as run:
        if run is None:  # it has finished already, or was only to be checked
            return
        options = run.options
        with partitioning(cluster, loading_dtype(options), quantised=bool(options.quantization_bit)):
            model = load_model(options, cluster.device)
            fit_head(model, labels.names, labels.have_a_head, tokenizer.pad_token_id, options.seed)
            tuned = make_trainable(model, options, cluster.is_first, run.resumed_adapter)
        objective = Classification(tuned.model, cluster.device, labels.ids, options.fast_path)
        groups = parameter_groups(tuned.model, options.learning_rate, options.weight_decay, **options.multipliers)
        run.fit(tuned, objective, groups)


if __name__ == "__main__":
    run_script(classify, ClassifyOptions)
