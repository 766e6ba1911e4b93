import gc
import os
import shutil
from contextlib import suppress
from functools import cache

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings
from runs import EXHAUSTIVE, RECIPES, TASKS, run
from tiny import (
    DOCUMENTS,
    EVAL_ROWS,
    FEEDBACK,
    LABELLED,
    PREFERENCES,
    RATED,
    ROWS,
    TAGGED,
    save_model,
    write_jsonl,
    write_pairs,
)
from vision import save_vision_model, write_rows

from shardtune.run import dry_run

# Neither chance nor a busy machine may decide a test.
settings.register_profile("repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("repeatable")

# Files of few tests that start many processes. Last in line, they would leave the other worker idle.
_SLOWEST = (
    "slurm",
    "slurm_faults",
    "ranks",
    "current_models",
    "averaging_ranks",
    "resuming_ranks",
    "webui",
    "launch",
    "dry_run",
    "recipe_ranks",
    "image_ranks",
    "image_families",
    "faults",
    "export",
    "traffic",
    "sequence_parallel",
    "sharded_saves",
    "generating_ranks",
    "moving_in_ranks",
    "stalls",
    "failing_ranks",
    "benchmark",
    "branching_ranks",
    "doctor",
    "once",
    "initialisation",
    "custom_recipe",
)


def pytest_configure():
    # Gloo's network thread spins while the thread that it has just preempted holds its lock. With more ranks than
    # cores, that costs a time slice for each message. This policy, which children inherit, does not preempt on waking.
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    order = {f"test_{name}": number for number, name in enumerate(_SLOWEST)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and each full collection would go through them


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("exhaustive") and not EXHAUSTIVE:
        pytest.skip("runs in `make test-all`")


@pytest.fixture(scope="session", autouse=True)
def _on_the_cpu(tmp_path_factory):
    """The references run on the CPU, so the recipe must too. `gpu` tests launch their own processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        patch.setenv("SHARDTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _the_same_draws_in_any_order():
    transformers.set_seed(0)


# The folders that every test of a worker reads, with their files as they were written.
_shared = {}


def _files(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def _share(folder):
    _shared[folder] = _files(folder)


@pytest.fixture(autouse=True)
def _shared_inputs_stay_as_they_are():
    """Blame the test that changes one. Its readers would fail only in some orders, and on one of the workers."""
    yield
    changed = [folder for folder, files in _shared.items() if _files(folder) != files]
    for folder in changed:
        _share(folder)
    assert not changed, "Other tests read these folders. Change a copy."


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family's tiny model."""

    @cache
    def save(family, **overrides):
        folder = tmp_path_factory.mktemp(family.replace(" ", "_"))
        if family.endswith(" with images"):
            save_vision_model(folder, family.removesuffix(" with images"))
        else:
            save_model(folder, family, **overrides)
        _share(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def inputs(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    paths = {
        "model_name_or_path": saved("llama"),
        "dataset": write_pairs(folder / "train.jsonl", ROWS),
        "eval_dataset": write_pairs(folder / "eval.jsonl", EVAL_ROWS),
    }
    _share(folder)
    return paths


@pytest.fixture(scope="session")
def data_for(inputs, saved, tmp_path_factory):
    """Each recipe's training rows, and some of them to evaluate on."""
    folder, found = tmp_path_factory.mktemp("recipes"), {"sft": {k: inputs[k] for k in ("dataset", "eval_dataset")}}
    kinds = {"classify": LABELLED, "pretrain": DOCUMENTS, "dpo": PREFERENCES, "kto": FEEDBACK, "reward": PREFERENCES}
    for recipe, rows in (kinds | {"multi_label_classification": TAGGED, "regression": RATED}).items():
        parts = {"dataset": rows, "eval_dataset": rows[1:6]}
        found[recipe] = {key: write_jsonl(folder / f"{recipe}_{key}.jsonl", part) for key, part in parts.items()}
    for problem in ("multi_label_classification", "regression"):
        found[problem] |= {"recipe": "classify", "problem_type": problem}
    found["distill"] = found["sft"] | {"teacher_name_or_path": saved("mistral")}
    _share(folder)
    return lambda recipe: {"recipe": recipe, **found[recipe]}


@pytest.fixture(scope="session")
def image_rows(tmp_path_factory):
    """The file of `vision.ROWS`, with its images beside it."""
    path = write_rows(folder := tmp_path_factory.mktemp("images"))
    _share(folder)
    return path


@pytest.fixture
def job(inputs, tmp_path):
    return {**inputs, "output_dir": str(tmp_path / "out")}


@pytest.fixture
def load_rows(saved, tmp_path):
    """A recipe's examples, from rows or from a file."""

    def load(recipe, rows, family="llama", tokenizer=None, **options):
        path = rows if isinstance(rows, str) else write_jsonl(tmp_path / "rows.jsonl", rows)
        checked = RECIPES[recipe](model_name_or_path=saved(family), dataset=path, output_dir="unused", **options)
        return TASKS[recipe].load_examples(
            checked, tokenizer or transformers.AutoTokenizer.from_pretrained(saved(family))
        )

    return load


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    """A dry run, on a copy of the model that has no weights. Returns its text and its workload."""

    def plan(**options):
        bare, found, workload = tmp_path / "bare", [], dry_run.workload
        shutil.copytree(
            options["model_name_or_path"], bare, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
        )
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(dry_run, "workload", lambda *arguments: found.append(workload(*arguments)) or found[-1])
            run(**options | {"model_name_or_path": bare, "output_dir": tmp_path / "never"}, dry_run=True)
        assert not (tmp_path / "never").exists()
        return capsys.readouterr().out, found[0]

    return plan
