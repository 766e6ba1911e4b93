"""Images in `check_data`, `length_cdf` and the web form's preview."""

import base64
import io
import json
import os
from pathlib import Path

import numpy as np
from PIL import Image
from vision import ROWS, stock_inputs, stock_processor

import shardtune
from shardtune.options.tools import CheckDataOptions, LengthCdfOptions
from shardtune.webui.commands import Tools
from shardtune.webui.form import Setup


def test_the_tools_count_and_show_images(saved, image_rows, tmp_path, capsys):
    job = {"model_name_or_path": saved("qwen2_vl with images"), "dataset": image_rows}
    shardtune.print_data_report(CheckDataOptions(**job, samples=7, save_images=tmp_path / "images.png"))
    shown = capsys.readouterr().out
    assert "Images: 6 in 5 rows, of which 4 differ. Each takes 4 to 10 tokens." in shown
    assert "[image wide.png: 40 x 16 pixels, 10 tokens]" in shown and "<|image_pad|>" not in shown
    assert "Repeated prompts with another answer: none." in shown
    assert np.array_equal(
        Image.open(tmp_path / "images.png").crop((4, 4, 44, 20)), Image.open(Path(image_rows).with_name("wide.png"))
    )

    shardtune.print_length_report(LengthCdfOptions(**job, json=tmp_path / "lengths.json"))
    processor = stock_processor(job["model_name_or_path"])
    tokens = sum(stock_inputs(processor, Path(image_rows).parent, *row)["input_ids"].numel() for row in ROWS)
    assert (
        json.loads((tmp_path / "lengths.json").read_text())["tokens"] == tokens
        and "Images: 6" in capsys.readouterr().err
    )


def test_the_web_forms_preview_shows_the_images(saved, image_rows):
    setup = Setup("sft", {"model_name_or_path": saved("qwen2_vl with images"), "dataset": image_rows}, {})
    text, _, (sheet, _) = Tools(os.environ).preview(setup)
    assert "[image wide.png: 40 x 16 pixels, 10 tokens]" in text
    shown = Image.open(io.BytesIO(base64.b64decode(sheet))).crop((4, 4, 44, 20))
    assert np.array_equal(shown, Image.open(Path(image_rows).with_name("wide.png")))
