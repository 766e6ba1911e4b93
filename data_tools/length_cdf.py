"""How long the rows are: python data_tools/length_cdf.py --model_name_or_path ... --dataset ..."""

import shardtune


def length_cdf(options: shardtune.LengthCdfOptions) -> None:
    """Count the rows by their length in tokens, uncut, and recommend a cutoff_len. Loads no model."""
    shardtune.print_length_report(options)


if __name__ == "__main__":
    shardtune.run_script(length_cdf, shardtune.LengthCdfOptions)
