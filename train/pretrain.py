"""Pre-training: accelerate launch train/pretrain.py --model_name_or_path ... --dataset ... --output_dir ..."""

from shardtune.errors import UserError
from shardtune.options.command_line import run_script
from shardtune.options.recipes import PretrainOptions
from shardtune.options.sharding import resolve_sharding
from shardtune.output.folder import RunFolder


def pretrain(options: PretrainOptions) -> None:
    """Go on pre-training on plain documents: a decoder on the next token, an encoder on masked ones."""
    options, sharding = resolve_sharding(options)
    folder = RunFolder(options)

    # These bring in torch, which --help and the refusals above should not wait for.
    from shardtune.data.loading import load_examples
    from shardtune.data.tokenizer import load_tokenizer
    from shardtune.distributed.cluster import join_cluster
    from shardtune.distributed.wrapping import partitioning
    from shardtune.model.base_model import load_model, loading_dtype
    from shardtune.model.inherited import fit_cutoff, follow_adapter
    from shardtune.model.tuned import make_trainable
    from shardtune.objectives.causal_lm import causal_lm
    from shardtune.objectives.masked_lm import MaskedLM
    from shardtune.optim.groups import parameter_groups
    from shardtune.pretrained import is_encoder
    from shardtune.run.training import open_run

    # The ranks join only afterwards, so that none waits in a collective while the tokens are cached.
    options = follow_adapter(fit_cutoff(folder.with_earlier_date(options)))
    is_masked = is_encoder(options)
    if options.changed("mlm_probability") and not is_masked:
        raise UserError(f"mlm_probability is for encoders, and {options.model_name_or_path} is none.")
    tokenizer = load_tokenizer(options)
    data = load_examples(options, tokenizer, options.seed)
    options, cluster = join_cluster(options, sharding)

    with open_run(options, cluster, folder, data) as run:
        if run is None:  # it has finished already, or was only to be checked
            return
        options = run.options
        with partitioning(cluster, loading_dtype(options), quantised=bool(options.quantization_bit)):
            tuned = make_trainable(load_model(options, cluster.device), options, cluster.is_first, run.resumed_adapter)
        objective = (
            MaskedLM(tuned.model, cluster.device, tokenizer, options.mlm_probability, options.seed, options.fast_path)
            if is_masked
            else causal_lm(tuned.model, cluster.device, options.fast_path)
        )
        groups = parameter_groups(tuned.model, options.learning_rate, options.weight_decay, **options.multipliers)
        run.fit(tuned, objective, groups)


if __name__ == "__main__":
    run_script(pretrain, PretrainOptions)
