"""Reading rows with images: layouts, faults, cuts and the cache."""

import base64
import functools
import http.server
import json
import os
import shutil
import struct
import threading
import zlib
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
import vision
from PIL import Image
from runs import RECIPES, TASKS
from tiny import write_jsonl
from vision import ROWS, stock_inputs, stock_processor

from shardtune.data.cache_folder import cache
from shardtune.data.images.processor import picture_of
from shardtune.data.images.sizes import bounding_settings
from shardtune.errors import UserError
from shardtune.model.fast.image_features import Pixels

ANSWER = {"role": "assistant", "content": "Noise."}


@pytest.fixture
def load(saved, tmp_path):
    vision.write_rows(tmp_path)

    def load(rows, family="qwen2_vl", recipe="sft", base=None, **options):
        path = write_jsonl(tmp_path / "own.jsonl", rows) if isinstance(rows, list) else str(rows)
        base = str(base or saved(f"{family} with images"))
        checked = RECIPES[recipe](model_name_or_path=base, dataset=path, output_dir="unused", **options)
        return TASKS[recipe].load_examples(checked, transformers.AutoTokenizer.from_pretrained(base))

    return load


def asking(*parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": content}, ANSWER], **fields}


def test_every_layout_gives_the_stock_processors_tokens(load, saved, tmp_path):
    encoded, question = base64.b64encode((tmp_path / "wide.png").read_bytes()).decode(), "What is it?"
    url, talk = (
        f"data:image/png;base64,{encoded}",
        [{"from": "human", "value": f"<image>{question}"}, {"from": "gpt", "value": "Noise."}],
    )
    gemini = [
        {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": encoded}}, {"text": question}]}
    ]
    rows = [
        vision.record(*ROWS[0]),
        {"conversations": talk, "image": "wide.png"},
        {"instruction": f"<image>{question}", "output": "Noise.", "images": [str(tmp_path / "wide.png")]},
        {"query": f"<image>{question}", "response": "Noise.", "images": ".\\wide.png"},
        {"question": question, "answer": "Noise.", "image": {"path": "wide.png", "bytes": None}},
        asking({"type": "image"}, question, images=["wide.png"]),
        asking({"type": "image", "text": None}, question, images=[url]),
        asking({"type": "image", "index": 0}, question, images=[encoded]),
        asking({"type": "image", "image": "wide.png"}, question, image="wide.png"),
        *(asking({"type": "image", key: "wide.png"}, question) for key in ("image", "url", "path")),
        asking({"type": "image_url", "image_url": {"url": url, "detail": "high"}}, question),
        asking({"type": "input_image", "image_url": f"file://{tmp_path}/wide.png"}, question),
        asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}, question),
        asking({"image": {"format": "png", "source": {"bytes": encoded}}}, question),
        {"contents": [*gemini, {"role": "model", "parts": [{"text": "Noise."}]}]},
    ]
    (tmp_path / "rows.csv").write_text(f"question,answer,images\n<image>{question},Noise.,['wide.png']\n")
    table = {
        "messages": [asking({"type": "image"}, question)["messages"][:1]],
        "images": [[str(tmp_path / "wide.png")]],
    }
    table["messages"][0].append({"role": "assistant", "content": [{"type": "text", "text": "Noise."}]})
    table["images"] = [[{"bytes": (tmp_path / "wide.png").read_bytes(), "path": "elsewhere.png"}]]
    datasets.Dataset.from_dict(table).cast_column("images", datasets.List(datasets.Image())).to_parquet(
        tmp_path / "rows.parquet"
    )
    entry = {"file_name": "named.jsonl", "columns": {"prompt": "q", "response": "a", "images": "pictures"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"named": entry}))
    write_jsonl(tmp_path / "named.jsonl", [{"q": f"<image>{question}", "a": "Noise.", "pictures": ["wide.png"]}])

    loaded = [
        load(rows),
        load(tmp_path / "rows.csv"),
        load(tmp_path / "rows.parquet"),
        load("named", dataset_dir=str(tmp_path)),
    ]
    expected = stock_inputs(stock_processor(saved("qwen2_vl with images")), tmp_path, *ROWS[0])
    assert [len(data.train) for data in loaded] == [len(rows), 1, 1, 1] and not any(
        data.tally.unused for data in loaded
    )
    for data, row in ((one, row) for one in loaded for row in one.train):
        assert row.ids.tolist() == expected["input_ids"][0].tolist(), row.place
        assert np.array_equal(data.processor.pixels(row.images)["pixel_values"], expected["pixel_values"])
    assert len({digest for data in loaded for digest in data.train.digests}) == 1


def test_images_keep_their_messages_through_tools_and_pairs(load):
    def shown(name):
        return [{"type": "image", "image": name}]

    calls = [{"id": name, "function": {"name": "look", "arguments": {}}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": shown(one)}
        for name, one in (("b", "tall.png"), ("a", "small.png"))
    ]
    question = {"role": "user", "content": shown("wide.png")}
    (row,) = load(
        [{"messages": [question, {"role": "assistant", "tool_calls": calls}, *results, ANSWER]}], "qwen3_vl"
    ).train
    assert [image.name for image in row.images] == ["wide.png", "small.png", "tall.png"]

    sides = {side: [question, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    (pair,) = load([sides], recipe="dpo").train
    assert [[image.name for image in side.images] for side in pair.sides()] == [["wide.png"]] * 2


def header_of_a_png(edge):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", edge, edge, 8, 2, 0, 0, 0), b"IDAT"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def with_images(*images, text="<image>What?"):
    return {"instruction": text, "output": "Noise.", "images": [*images]}


FAULTS = {
    "the image lost.png is missing": with_images("lost.png"),
    "the image cut.png is damaged": with_images("cut.png"),
    "the image rows.jsonl is damaged, or is not one of JPEG": with_images("rows.jsonl"),
    r"the image \. is not a regular file": with_images("."),
    "the image large.png has more than 80,000,000 pixels": with_images("large.png"),
    "the image bomb.png has more than 80,000,000 pixels": with_images("bomb.png"),
    "the image sparse.png is larger than 100 MiB": with_images("sparse.png"),
    "the image thin.png is refused by the model's processor": with_images("thin.png"),
    "an embedded image is damaged": with_images("data:image/png;base64,AAAA"),
    "is a web address, which is fetched only with --fetch_images true": with_images("http://127.0.0.1:1/a.png"),
    "it lists 2 images, and has 1 place": with_images("wide.png", "tall.png"),
    "it lists 1 image, and has 2 places": with_images("wide.png", text="<image><image>"),
    "it lists 1 image, and has 0 places.* --columns image=FIELD": with_images("wide.png", text="What?"),
    "it lists 0 images, and has 1 place": asking({"type": "image"}),
    "its text holds <image>, and it has no image for that": with_images(),
    "its text holds <.image_pad.>": with_images("wide.png", text="<image><|image_pad|>"),
    "its text holds the private character": with_images("wide.png", text="<image>\U0010f005"),
    "should be an image's path, address or content": with_images(7),
    "its text holds <.image_pad.>, and it has no image": with_images(text="What is <|image_pad|>?"),
    "the image float.tif has 32 bits": with_images("float.tif"),
    "it has images in two fields": with_images("wide.png") | {"image": "tall.png"},
    "an answer holds an image": {
        "prompt": "Draw.",
        "completion": [{"role": "assistant", "content": [{"type": "image", "image": "wide.png"}]}],
    },
    "it is a plain text with images": {"text": "<image>A caption.", "images": ["wide.png"]},
    "field 'videos': video cannot be trained": with_images("wide.png") | {"videos": ["a.mp4"]},
    "a part of type input_audio, and only text and images can be trained": asking({"type": "input_audio"}),
}


def test_each_fault_is_named_with_its_file_and_line_or_is_skipped(load, tmp_path):
    (tmp_path / "cut.png").write_bytes((tmp_path / "wide.png").read_bytes()[:900])
    (tmp_path / "large.png").write_bytes(header_of_a_png(9000))
    (tmp_path / "bomb.png").write_bytes(header_of_a_png(60_000))
    vision.draw(tmp_path / "thin.png", 400, 1, 0)
    Image.new("F", (30, 30), 0.5).save(tmp_path / "float.tif")
    with open(tmp_path / "sparse.png", "wb") as file:
        file.truncate(2**30)
    for message, row in FAULTS.items():
        with pytest.raises(UserError, match=f"own.jsonl, line 2: .*{message}"):
            load([with_images("wide.png"), row])
    data = load([with_images("wide.png"), *FAULTS.values()], skip_bad_rows=True)
    assert len(data.train) == 1 and data.tally.dropped == {"bad row": len(FAULTS)}


def test_a_lost_image_is_noticed_in_the_evaluation_set_and_where_the_mark_is_the_models_token(load, tmp_path):
    lost = write_jsonl(tmp_path / "lost.jsonl", [with_images()])
    with pytest.raises(UserError, match=r"lost\.jsonl, line 1: its text holds <image>"):
        load([with_images("wide.png")], eval_dataset=lost)
    with pytest.raises(UserError, match=r"lost\.jsonl, line 1: its text holds <image>"):
        load(lost, "llava")


def test_both_answers_of_a_pair_must_have_the_same_images(load):
    pair = {"query": "<image>What?", "response": "A", "rejected_response": "B", "images": ["wide.png"]}
    assert len(load([pair | {"rejected_images": ["wide.png"]}], recipe="dpo").train) == 1
    with pytest.raises(UserError, match="line 1: field 'rejected_images': the two answers of a pair must have"):
        load([pair | {"rejected_images": ["tall.png"]}], recipe="dpo")


def test_llava_onevision_takes_one_image_to_a_row(load, tmp_path):
    with pytest.raises(UserError, match="line 3: it has several images, and this model can be trained with only one"):
        load(tmp_path / "rows.jsonl", "llava_onevision")


def test_pixels_are_prepared_ahead_without_waiting_for_them(load, tmp_path):
    images, may_finish, prepared = load(tmp_path / "rows.jsonl").train[2].images, threading.Event(), []

    def prepare(group):
        prepared.append((may_finish.wait(30), threading.current_thread() is threading.main_thread()))
        return group

    (pixels := Pixels(prepare)).expect([images[:1], images[1:]])
    pixels.expect([images[:1], images[1:]])
    may_finish.set()
    assert [pixels.take((image,)) for image in images] == [images[:1], images[1:]]
    assert prepared == [(True, False)] * 2


def test_a_part_takes_the_image_of_its_index(load):
    row = asking({"type": "image", "index": 1}, {"type": "image", "index": 0}, "?", images=["wide.png", "tall.png"])
    assert [image.name for image in load([row]).train[0].images] == ["tall.png", "wide.png"]


def test_in_data_without_images_the_mark_is_text(load):
    data = load([with_images()])
    assert "<image>What?" in data.row_format.tokenizer.decode(data.train[0].ids) and data.processor is None
    assert "1 have <image> in their text and no image" in data.describe()


@pytest.mark.parametrize("recipe", ["pretrain", "classify"])
def test_recipes_for_text_refuse_images(load, recipe):
    with pytest.raises(UserError, match="line 1: field 'image': images can be trained only"):
        load([{"text": "A", "label": "b", "image": "wide.png"}], recipe=recipe)


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_image_tokens_are_never_trained_and_no_cut_splits_them(load, family):
    rows = [vision.record(["Look: ", "wide.png", " and ", "tall.png", "Which?"], "No.")]
    (whole,), own = (data := load(rows, family, train_on_prompt=True)).train, data.row_format.tokenizer
    trained = own.decode(whole.ids[whole.trained])
    assert "Look:" in trained and "and" in trained and "Which?" in trained and "im" not in trained
    gaps, seen = np.flatnonzero(~whole.trained)[1:], set()
    for cutoff in (*range(2, len(whole.ids), 5), gaps[0] + 1, gaps[-1], gaps[-1] + 1):
        data = load(rows, family, train_on_prompt=True, cutoff_len=int(cutoff))
        (row,) = data.train
        expected = max(end for end in range(cutoff + 1) if not {end - 1, end} <= {*gaps})
        assert (
            row.ids.tolist() == whole.ids[:expected].tolist()
            and row.trained.tolist() == whole.trained[:expected].tolist()
        )
        assert (row.ids == data.processor.placeholder).sum() == sum(image.features for image in row.images)
        assert f"({expected} tokens, {row.trained.sum()} of them trained)" in data.describe()
        seen.add(len(row.images))
    assert seen == {0, 1, 2}


def test_each_turns_sequence_has_the_images_before_it(load):
    turns = [
        message
        for name in ("wide.png", "tall.png")
        for message in (asking({"type": "image", "image": name})["messages"][0], ANSWER | {"reasoning_content": "Hm."})
    ]
    (row,) = load([{"messages": turns}], "qwen3_5", train_per_turn=True).train
    assert [[image.name for image in one.images] for one in row.sequences()] == [["wide.png"], ["wide.png", "tall.png"]]
    cut = int(np.flatnonzero(row.sequences()[1].ids == row.images[0].placeholder)[-2])
    (row,) = load([{"messages": turns}], "qwen3_5", train_per_turn=True, cutoff_len=cut).train
    assert [len(one.images) for one in row.sequences()] == [1]


def test_the_processors_own_template_is_taken_where_the_tokenizers_is_for_text(load, saved, tmp_path):
    base = shutil.copytree(saved("llava with images"), tmp_path / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": (base / "chat_template.jinja").read_text()}))
    (base / "chat_template.jinja").unlink()
    data = load(tmp_path / "rows.jsonl", base=base)
    assert "the processor's own" in data.describe()
    assert np.array_equal(data.train.digests, load(tmp_path / "rows.jsonl", "llava").train.digests)


def test_image_max_pixels_never_enlarges_and_knows_gemma_4():
    gemma = {"max_soft_tokens": 280, "patch_size": 16, "pooling_kernel_size": 3}
    assert [bounding_settings(gemma, most)["max_soft_tokens"] for most in (1, 140 * 48**2, 10**9)] == [70, 140, 280]
    qwen = {"merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 900}}
    assert bounding_settings(qwen, 10**9)["size"] == qwen["size"]
    assert bounding_settings({"size": {"height": 896, "width": 896}}, 100) is None


def test_the_cache_holds_references_and_follows_the_files(load, tmp_path, monkeypatch):
    options, path = {"data_cache_dir": str(tmp_path / "cache"), "skip_bad_rows": True}, tmp_path / "large.png"
    rows = [with_images(vision.draw(path, 500, 500, 0).name), with_images("later.png")]
    (first,) = load(rows, **options).train
    assert sum(one.stat().st_size for one in (tmp_path / "cache").rglob("*")) < path.stat().st_size / 20
    with monkeypatch.context() as patch:
        patch.setattr("shardtune.data.cache._build", None)
        assert load(rows, **options).train[0].images == first.images

    before = path.stat()
    vision.draw(path, 500, 500, 1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=r"Since the run began, the image large\.png has changed"):
        picture_of(first.images[0])
    assert load(rows, **options).train[0].images[0].digest != first.images[0].digest
    vision.draw(tmp_path / "later.png", 16, 16, 0)
    assert len(load(rows, **options).train) == 2


def test_paths_start_beside_each_file_or_at_media_dir(load, tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        vision.draw(tmp_path / name / "own.png", 16, 16, seed)
        write_jsonl(tmp_path / name / "part.jsonl", [with_images("own.png")])

    def folders(*given, **options):
        return [Path(row.images[0].path).parent.name for row in load(*given, **options).train]

    assert folders(tmp_path / "*/part.jsonl") == ["a", "b"]
    assert folders(tmp_path / "a/part.jsonl") + folders(tmp_path / "b/part.jsonl") == ["a", "b"]
    assert folders(tmp_path / "*/part.jsonl", media_dir=str(tmp_path / "b")) == ["b", "b"]


def test_a_web_address_is_fetched_once_and_again_only_after_pruning(load, tmp_path, capsys):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        start, options = f"http://127.0.0.1:{server.server_port}", {"data_cache_dir": str(tmp_path / "cache")}
        rows = [with_images(f"{start}/wide.png", text=f"<image>{text}") for text in "AB"]
        try:
            with pytest.raises(UserError, match="fetch_images true"):
                load(rows, **options)
            options |= {"fetch_images": True}
            assert asked == []
            for family in ("qwen2_vl", "llava"):
                assert picture_of(load(rows, family, **options).train[1].images[0]).size == (40, 16)
            assert asked == ["/wide.png"]
            cache(["--data_cache_dir", options["data_cache_dir"]])
            assert "fetched" in capsys.readouterr().out
            cache(["--data_cache_dir", options["data_cache_dir"], "--prune", "true", "--older_than_days", "0"])
            assert picture_of(load(rows, **options).train[0].images[0]).size == (40, 16) and len(asked) == 2
            with pytest.raises(UserError, match=r"line 1: the image .*lost\.png cannot be fetched: File not found"):
                load([with_images(f"{start}/lost.png")], **options)
            rows.append(with_images(f"{start}/lost.png"))
            assert len(load(rows, **options, skip_bad_rows=True).train) == 2
            vision.draw(tmp_path / "lost.png", 16, 16, 0)
            assert [len(load(rows, **options, skip_bad_rows=skips).train) for skips in (True, False)] == [2, 3]
        finally:
            server.shutdown()
