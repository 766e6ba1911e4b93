"""Merging and averaging: python train/export.py --adapter_name_or_path ... --output_dir ..."""

import shardtune


def export(options: shardtune.ExportOptions) -> None:
    """Merge an adapter, or the average of some checkpoints, into a model folder that stock Transformers loads."""
    shardtune.export_model(options)


if __name__ == "__main__":
    shardtune.run_script(export, shardtune.ExportOptions)
