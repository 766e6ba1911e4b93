"""What would be trained: python data_tools/check_data.py --model_name_or_path ... --dataset ..."""

from rich.console import Console

from shardtune.console import say
from shardtune.options.command_line import run_script
from shardtune.options.tools import CheckDataOptions


def check_data(options: CheckDataOptions) -> None:
    """Report the data's layout, counts, repeats and leaks, and show rows with their trained tokens. Loads no model."""
    from shardtune.data.chat.adapter_template import as_in_training
    from shardtune.data.diagnostics.warnings import findings, printable, samples
    from shardtune.data.loading import load_examples
    from shardtune.data.tokenizer import load_tokenizer
    from shardtune.model.inherited import fit_cutoff

    options = as_in_training(options, options.adapter_name_or_path)
    tokenizer = load_tokenizer(options)
    data = load_examples(fit_cutoff(options, is_needed=False), tokenizer, options.seed, for_a_tool=True)
    for line in (data.describe(), *findings(data)):
        say(printable(line))

    console = Console(soft_wrap=True)
    for heading, text in samples(data, options.samples):
        say(f"\n--- {heading}")
        console.print(text)


if __name__ == "__main__":
    run_script(check_data, CheckDataOptions)
