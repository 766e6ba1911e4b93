"""What would be trained: python data_tools/check_data.py --model_name_or_path ... --dataset ..."""

import shardtune


def check_data(options: shardtune.CheckDataOptions) -> None:
    """Report the data's layout, counts, repeats and leaks, and show rows with their trained tokens. Loads no model."""
    shardtune.print_data_report(options)


if __name__ == "__main__":
    shardtune.run_script(check_data, shardtune.CheckDataOptions)
