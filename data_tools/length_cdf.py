"""How long the rows are: python data_tools/length_cdf.py --model_name_or_path ... --dataset ..."""

from rich.console import Console

from shardtune.console import say
from shardtune.options.command_line import run_script
from shardtune.options.tools import LengthCdfOptions


def length_cdf(options: LengthCdfOptions) -> None:
    """Count the rows by their length in tokens, uncut, and recommend a cutoff_len. Loads no model."""
    from shardtune.data.chat.adapter_template import as_in_training
    from shardtune.data.diagnostics.lengths import LengthFigures
    from shardtune.data.loading import describe_losses, load_examples
    from shardtune.data.row_format import UNCUT
    from shardtune.data.tokenizer import load_tokenizer

    options = as_in_training(options, options.adapter_name_or_path)
    everything = options.replace(cutoff_len=UNCUT, val_size=0, eval_dataset=())
    data = load_examples(everything, load_tokenizer(options), options.seed, for_a_tool=True)
    rows = data.train.by_side() if options.recipe == "dpo" else data.train  # cutoff_len applies to each conversation
    figures = LengthFigures.of(rows, options.interval, options.cutoff_len if options.given("cutoff_len") else None)
    say("\n".join(figures.lines()))

    aside = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    aside.print(f"{figures.rows:,} rows of {figures.tokens:,} tokens. {data.row_format.describe()}")
    for part in (
        *data.describe_sources(),
        *describe_losses(data.tally),
        figures.describe_percentiles(),
        figures.table(),
        figures.advice(),
    ):
        aside.print(part)
    if options.recipe == "pretrain":
        aside.print("Pre-training splits a longer document, so what it loses is context, and no token.")
    if options.json:
        figures.save(options.json)
        aside.print(f"Saved the figures in {options.json}.")
    if options.plot:
        figures.draw(rows, options.plot)
        aside.print(f"Saved the plot in {options.plot}.")


if __name__ == "__main__":
    run_script(length_cdf, LengthCdfOptions)
