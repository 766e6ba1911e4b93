"""What the data tools print."""

from rich.console import Console

from shardtune.console import say
from shardtune.data.chat.adapter_template import as_in_training
from shardtune.data.diagnostics.lengths import LengthFigures
from shardtune.data.diagnostics.warnings import data_warnings, printable, sample_rows, samples
from shardtune.data.loading import describe_images, describe_losses
from shardtune.data.row_format import UNCUT
from shardtune.data.tokenizer import load_tokenizer
from shardtune.model.inherited import fit_cutoff
from shardtune.options.tools import CheckDataOptions, LengthCdfOptions


def print_data_report(options: CheckDataOptions) -> None:
    """Report the data's layout, counts, repeats and leaks, and show rows with their trained tokens. Loads no model."""

    options = as_in_training(options, options.adapter_name_or_path)
    tokenizer = load_tokenizer(options)
    data = options.task.load_examples(fit_cutoff(options, is_needed=False), tokenizer, for_a_tool=True)
    for line in (data.describe(), *data_warnings(data)):
        say(printable(line))

    console = Console(soft_wrap=True)
    for heading, text in samples(data, options.samples):
        say(f"\n--- {heading}")
        console.print(text)
    images = {image.digest: image for row in sample_rows(data, options.samples) for image in row.images}
    if options.save_images and images:
        from shardtune.data.diagnostics.contact_sheet import save_contact_sheet

        save_contact_sheet([*images.values()], options.save_images)


def print_length_report(options: LengthCdfOptions) -> None:
    """Count the rows by their length in tokens, uncut, and recommend a cutoff_len. Loads no model."""

    options = as_in_training(options, options.adapter_name_or_path)
    everything = options.replace(cutoff_len=UNCUT, val_size=0, eval_dataset=())
    data = options.task.load_examples(everything, load_tokenizer(options), for_a_tool=True)
    rows = data.train.by_side() if data.row_format.sequences_per_row > 1 else data.train
    lengths = LengthFigures.of(rows, options.interval, options.cutoff_len if options.given("cutoff_len") else None)
    say("\n".join(lengths.lines()))

    aside = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    aside.print(f"{lengths.rows:,} rows of {lengths.tokens:,} tokens. {data.row_format.describe()}")
    for part in (
        *data.describe_sources(),
        *describe_images(data.train),
        *describe_losses(data.tally),
        lengths.describe_percentiles(),
        lengths.table(),
        lengths.advice(),
    ):
        aside.print(part)
    if data.row_format.splits_long_records:
        aside.print("Pre-training splits a longer document, so what it loses is context, and no token.")
    if options.json:
        lengths.save(options.json)
        aside.print(f"Saved the statistics in {options.json}.")
    if options.plot:
        lengths.draw(rows, options.plot)
        aside.print(f"Saved the plot in {options.plot}.")
