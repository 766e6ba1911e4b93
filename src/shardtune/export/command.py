"""An export from start to end. Importing it loads no torch."""

from shardtune.console import say
from shardtune.export.destination import Destination
from shardtune.export.gguf import Converter
from shardtune.options.export import ExportOptions
from shardtune.options.model import use_hub_cache
from shardtune.startup import importing_torch


def export_model(options: ExportOptions) -> None:
    """Merge an adapter, or the average of some checkpoints, into a model folder that stock Transformers loads."""
    use_hub_cache(options)
    destination = Destination(options)
    converter = Converter(options.llama_cpp_dir) if options.llama_cpp_dir else None

    with importing_torch():  # which --help and the refusals above should not wait for
        from shardtune.data.chat.choosing import template_of
        from shardtune.export.inputs import find_inputs
        from shardtune.export.precision import choose_precision
        from shardtune.export.shards import write_model
        from shardtune.export.shipping import Shipment
        from shardtune.export.verifying import verified_files, verify_logits
        from shardtune.export.weights import adapted_model, averaged_models, merged_weights
        from shardtune.generation.end_tokens import list_end_tokens
        from shardtune.model.classes import processor_files
        from shardtune.model.dtypes import DTYPES
        from shardtune.model.results import write_files

    inputs = find_inputs(options)
    destination.refuse_input(inputs.options.model_name_or_path)
    tokenizer, dtype, shard_bytes = inputs.tokenizer(), DTYPES.get(options.dtype), options.shard_megabytes * 1e6
    if options.changed("template"):
        template_of(tokenizer, options, inputs.options)
    shipment = Shipment(options, inputs, tokenizer, converter)
    say(inputs.describe())
    if options.dry_run:
        say(inputs.describe_model(dtype))
        shipment.try_converter()
        return
    destination.facts |= {"base": inputs.options.model_name_or_path, "inputs": inputs.folders}
    destination.facts["trained_with"] = inputs.trained_with()

    with destination.staging() as (result, scratch):
        folder = scratch / "to-convert" if converter else result
        tokenizer.save_pretrained(folder)
        if not inputs.are_adapters:
            weights = averaged_models(inputs, options.swa_decay, scratch)
            list_end_tokens(weights.model, tokenizer)
            write_model(weights, folder, dtype, shard_bytes)
            write_files(processor_files(weights.model, inputs.options), folder)
            verified_files(weights, inputs, folder, scratch)
            what = "unchanged" if options.is_of_a_whole_model else "the average"
            say(f"Verified: as Transformers loads them, the weights are {what}.")
        else:
            tuned, facts = adapted_model(inputs, options, scratch)
            destination.facts |= facts
            list_end_tokens(tuned.model.get_base_model(), tokenizer)
            if options.merge:
                weights = merged_weights(tuned, inputs)
                dtype, lost = choose_precision(tuned.model, dtype, weights.config.dtype)
                write_model(weights, folder, dtype, shard_bytes)
                write_files(tuned.base_files, folder)
                written = verified_files(weights, inputs, folder, scratch)
                destination.facts |= {"lost_to_rounding": lost} | verify_logits(
                    tuned.model, weights, written, tokenizer, inputs.processor(tuned.model, tokenizer)
                )
            else:
                tuned.save({name: p.detach() for name, p in tuned.model.named_parameters() if p.requires_grad}, folder)
        shipment.complete(folder, result)
    say(f"Saved the {'model' if options.merge else 'adapter'} in {destination.path}.")
    shipment.deliver(destination.path)
