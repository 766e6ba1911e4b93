"""The cache of tokens: made once, never stale, and the same from any number of processes."""

import fcntl
import multiprocessing
import os
import shutil
import time
from datetime import date

import pytest
import yaml
from loading import TOKENIZER, answers, load, tokens
from runs import assert_same_run, sft
from tiny import CHATML, ROWS, make_tokenizer, write_pairs

from shardtune.data import cache
from shardtune.data.chat import jinja_template
from shardtune.errors import UserError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_it_is_keyed_on_what_decides_the_tokens(folder, tmp_path):
    def files_after(path, **options):
        load(path, **options)
        return len([*folder.glob("*.arrow")])

    path = write_pairs(tmp_path / "a.jsonl", ROWS)
    assert files_after(path) == files_after(path, cutoff_len=40, train_on_prompt=True, val_size=1) == 1
    assert "b.jsonl" in str(load(shutil.copy(path, tmp_path / "b.jsonl")).train[0].place)
    changes = [
        {"system": "S"},
        {"mask_history": True},
        {"max_samples": 2},
        {"template": "default"},
        {"columns": "prompt=output,response=instruction"},
        {"tokenizer": make_tokenizer(template=" " + CHATML)},
        {"tokenizer": make_tokenizer(("<|im_start|>", "<|im_end|>", "<s>", "word"))},
    ]
    assert [files_after(path, **change) for change in changes] == [*range(2, 9)]
    before = os.stat(path)
    write_pairs(path, [("One word.", "Nay"), *ROWS[1:]])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answers(load(path))[0] == "Nay$"


def test_skipped_rows_are_still_refused_without_the_option(folder, tmp_path):
    path = write_pairs(tmp_path / "a.jsonl", [*ROWS, ("Q", None)])
    for _ in range(2):
        with pytest.raises(UserError, match="line 8"):
            load(path)
        assert not [*folder.glob("*.partial")]
        assert load(path, skip_bad_rows=True).summary()["rows_dropped"] == 1


def test_a_damaged_file_is_made_again(folder, tmp_path, capsys):
    whole = tokens(load(path := write_pairs(tmp_path / "a.jsonl", ROWS)))
    (stored,) = folder.glob("*.arrow")
    os.truncate(stored, 200)
    assert tokens(load(path)) == whole and "is damaged" in capsys.readouterr().err


def test_workers_keep_the_order_and_the_places(tmp_path):
    rows = [(f"Q{n}", None if n == 5500 else f"{n}") for n in range(6000)]
    path = write_pairs(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match="line 5501"):
        load(path, preprocessing_num_workers=2, template="default")
    data = load(path, preprocessing_num_workers=2, template="default", skip_bad_rows=True)
    assert answers(data) == [f"{answer}$\n" for _, answer in rows if answer]
    assert data.train[-1].place.line == 6000 and not multiprocessing.active_children()


def test_of_several_processes_one_builds(folder, tmp_path, monkeypatch):
    path, build = write_pairs(tmp_path / "a.jsonl", ROWS), cache._build

    def slow(*arguments):
        (tmp_path / f"built-{os.getpid()}").touch()
        time.sleep(0.5)
        build(*arguments)

    monkeypatch.setattr(cache, "_build", slow)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    ranks = [multiprocessing.get_context("fork").Process(target=load, args=(path,), daemon=True) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
    assert [rank.exitcode for rank in ranks] == [0] * 3 and len([*tmp_path.glob("built-*")]) == 1


@pytest.mark.parametrize("moment", ["while it writes", "as it publishes"])
def test_two_jobs_whose_locks_do_not_meet_harm_neither(folder, tmp_path, monkeypatch, moment):
    """The second does all its work in the midst of the first's. On NFS, a file that loses its name is unreadable."""
    path, second = write_pairs(tmp_path / "a.jsonl", ROWS), {}

    def interrupted(function):
        def call(*arguments):
            if not second:
                second["began"] = True
                second["tokens"] = tokens(load(path))
                second["files"] = {file: file.stat().st_ino for file in folder.glob("*.arrow")}
            return function(*arguments)

        return call

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    for name in ["fsync"] if moment == "while it writes" else ["rename", "replace"]:
        monkeypatch.setattr(os, name, interrupted(getattr(os, name)))
    assert tokens(load(path)) == second["tokens"] == tokens(load(path))
    ((mapped, inode),) = second["files"].items()
    assert mapped.stat().st_ino == inode and not [*folder.glob("*.partial")]
    assert len([*folder.glob("*.arrow")]) == (1 if moment == "while it writes" else 2)


def test_what_a_killed_writer_left_is_removed_after_a_day(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TOKENIZERS_PARALLELISM", "false")
        patch.setattr(os, "fsync", lambda _: os._exit(9))
        path = write_pairs(tmp_path / "a.jsonl", ROWS)
        (killed := multiprocessing.get_context("fork").Process(target=load, args=(path,), daemon=True)).start()
        killed.join(60)
    (left,) = folder.glob("*.partial")
    (foreign := folder / "download.partial").touch()
    load(other := write_pairs(tmp_path / "b.jsonl", ROWS[:2]))
    assert left.exists()  # for all that we know, its writer is at work
    for file in (left, foreign):
        os.utime(file, (time.time() - 25 * 3600,) * 2)
    load(other)
    assert [*folder.glob("*.partial")] == [foreign]


def test_a_template_that_prints_the_date_resumes_on_another_day(job, tmp_path, monkeypatch):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + CHATML)
    options = job | {"template": tmp_path / "dated.jinja", "global_batch_size": 2, "save_steps": 2}

    def today_is(day):
        monkeypatch.setattr(jinja_template, "date", type("Date", (date,), {"today": staticmethod(lambda: day)}))

    today_is(date(2030, 1, 31))
    whole = sft(**options)
    assert yaml.safe_load((whole.path / "run.yaml").read_text())["template_date"] == "2030-01-31"
    today_is(date(2030, 2, 1))
    assert TOKENIZER.decode(load(job["dataset"], template=str(options["template"])).train[0].ids)[:6] == "01 Feb"
    shutil.copytree(whole.path / "checkpoint-2", tmp_path / "resumed/checkpoint-2")
    assert_same_run(sft(**options | {"output_dir": tmp_path / "resumed"}, resume_from_checkpoint="auto"), whole)
