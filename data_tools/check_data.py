"""What would be trained: python data_tools/check_data.py --model_name_or_path ... --dataset ..."""

from rich.console import Console

from shardtune.console import say
from shardtune.options.command_line import run_script
from shardtune.options.tools import CheckDataOptions


def check_data(options: CheckDataOptions) -> None:
    """Report the data's layout, counts, repeats and leaks, and show rows with their trained tokens. Loads no model."""
    from shardtune.data.examples import load_examples
    from shardtune.data.findings import findings, highlighted, printable
    from shardtune.data.tokenizer import load_tokenizer
    from shardtune.model.loading import fit_cutoff

    tokenizer = load_tokenizer(options)
    data = load_examples(fit_cutoff(options, is_needed=False), tokenizer, options.seed, for_a_tool=True)
    for line in (data.describe(), *findings(data)):
        say(printable(line))

    console, count = Console(soft_wrap=True), min(options.samples, len(data.train))
    for row in (data.train[number * len(data.train) // count] for number in range(count)):
        say(printable(f"\n--- {row.place}: {len(row.ids):,} tokens, and the {row.trained.sum():,} in ⟦ ⟧ are trained"))
        console.print(highlighted(row, tokenizer))


if __name__ == "__main__":
    run_script(check_data, CheckDataOptions)
