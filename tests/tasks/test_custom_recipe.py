"""`examples/custom_recipe.py`, copied out of the checkout, and other things that a user's task can change."""

import ast
import html
import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import pydantic
import pytest
import stock
import torch
import yaml
from runs import LIKE_STOCK, ROOT, Output, assert_same_run, command, flags, launcher, run, sft
from tiny import ROWS, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardtune
from shardtune import UserError
from shardtune.options.command_line import parse_options
from shardtune.options.config_file import dump_config
from shardtune.options.help_text import help_text
from shardtune.options.scripts import inspect_script
from shardtune.options.submission import Submission, standing_in

EXAMPLE = ROOT / "examples/custom_recipe.py"
WEIGHTS = [4, 1, 0.25, 9, 1, 16, 1]
SGD = {"optim": "sgd", "weight_decay": 0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


def weighted(path, weights=WEIGHTS):
    rows = [{"instruction": question, "output": answer} for question, answer in ROWS]
    return write_jsonl(path, [row | ({"weight": w} if w != 1 else {}) for row, w in zip(rows, weights, strict=True)])


@pytest.fixture
def copied(tmp_path):
    return inspect_script(Path(shutil.copy(EXAMPLE, tmp_path / "mine.py")))


@pytest.fixture
def mine(copied, job, tmp_path):
    job["dataset"] = weighted(tmp_path / "weighted.jsonl")

    def train(**options):
        copied.function(parse_options(copied.options, flags(**job | options)))
        return Output((job | options)["output_dir"])

    return train


def test_scripts_are_short_and_use_only_documented_names():
    assert len(EXAMPLE.read_text().splitlines()) < 80
    manual = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    assert not [name for name in shardtune.__all__ if not re.search(rf"`(shardtune\.)?{name}\b", manual)]
    for path in (path for folder in ("train", "data_tools", "examples") for path in (ROOT / folder).glob("*.py")):
        used = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        assert {node.attr for node in used if getattr(node.value, "id", "") == "shardtune"} <= {*shardtune.__all__}
        assert not [node.attr for node in used if re.match("_[a-z]", node.attr)]


@pytest.mark.parametrize("fast_path", [True, False])
def test_its_loss_has_the_gradient_of_a_plain_loop(mine, job, tmp_path, fast_path, capsys):
    options = SGD | {"max_steps": 1, "init_weights": "false", "weight_power": 0.5, "fast_path": fast_path}
    start = mine(**options, learning_rate=0, output_dir=tmp_path / "start")
    stepped = mine(**options, learning_rate=1, micro_batch_tokens=100)
    before, after = (
        stock.stock_model(AutoModelForCausalLM, job["model_name_or_path"], out.path) for out in (start, stepped)
    )
    (loss := stock.mean_loss(before, ROWS, [weight**0.5 for weight in WEIGHTS])).backward()
    assert stepped.steps[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert stepped.steps[0]["row_weight"] == pytest.approx((2 + 1 + 0.5 + 3 + 1 + 4 + 1) / 7)
    for old, new in zip(before.parameters(), after.parameters(), strict=True):
        if old.requires_grad:
            torch.testing.assert_close(old - new, old.grad, atol=1e-5, rtol=1e-4)
    longer = mine(**options | {"max_steps": 2}, output_dir=tmp_path / "longer")  # one step draws no chart
    assert "<figcaption>row_weight<" in html.unescape((longer.path / "report.html").read_text())
    assert "not read" not in capsys.readouterr().out


def test_it_runs_on_two_zero3_ranks_and_resumes_on_one(mine, copied, job, tmp_path, capsys):
    options = LIKE_STOCK | {"weight_power": 0.5, "save_steps": 2, "eval_steps": 1, "swa_start": 3}
    sharded = Output(tmp_path / "sharded")
    words = flags(**job | options | {"output_dir": sharded.path, "zero_stage": 3})
    done = command(*launcher(), copied.path, *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (sharded.summary["world_size"], sharded.summary["recipe"]) == (2, "weighted_sft")
    assert yaml.safe_load((sharded.path / "run.yaml").read_text())["weight_power"] == 0.5

    words = ["--config", sharded.path / "run.yaml", "--zero_stage", 0, "--output_dir", tmp_path / "resumed"]
    copied.function(
        parse_options(copied.options, [*map(str, words), f"--resume_from_checkpoint={sharded.path}/checkpoint-4"])
    )
    assert_same_run(Output(tmp_path / "resumed"), sharded, atol=1e-5)
    assert_same_run(mine(**options), sharded, atol=1e-5)

    mine(**options, output_dir=tmp_path / "never", dry_run=True)
    assert "Steps: 6, of up to 3 rows" in capsys.readouterr().out and not (tmp_path / "never").exists()
    shown = command(sys.executable, copied.path, "--help", cwd=tmp_path).stdout
    assert "--weight_power FLOAT  (>= 0, default 1.0)\n      Raise each row's weight" in shown

    # run.yaml has the base's absolute path, beside options that export does not know.
    assert (
        run("export", adapter_name_or_path=sharded.path, output_dir=tmp_path / "merged").path / "config.json"
    ).exists()


def test_stopping_early_gives_a_finished_run_also_after_a_kill(mine, tmp_path):
    options = SGD | {
        "learning_rate": 0,
        "max_steps": 9,
        "eval_steps": 1,
        "patience": 2,
        "resume_from_checkpoint": "auto",
    }
    output = mine(**options)
    assert output.summary["steps"] == 2 and output.checkpoints == [2] and output.adapter
    (output.path / "summary.json").unlink()
    assert mine(**options).summary["steps"] == 2


def test_a_checkpoint_knows_its_task_its_options_and_its_fields(mine, job, tmp_path):
    checkpoint = mine(max_steps=2, save_steps=1).path / "checkpoint-1"
    resuming = {"max_steps": 2, "output_dir": tmp_path / "again", "resume_from_checkpoint": checkpoint}
    with pytest.raises(UserError, match='recipe was "weighted_sft", and is "sft"'):
        sft(**job | resuming)
    with pytest.raises(UserError, match="weight_power was 1, and is 2"):
        mine(**resuming, weight_power=2)
    with pytest.raises(UserError, match="the first difference is at"):
        mine(**resuming, dataset=weighted(tmp_path / "other.jsonl", [5, *WEIGHTS[1:]]))
    with pytest.raises(UserError, match=r"line 2: the field weight: Input should be greater than 0"):
        mine(**resuming, dataset=weighted(tmp_path / "bad.jsonl", [4, -1, *WEIGHTS[2:]]))


def test_fields_are_read_from_a_table_and_from_a_stream(mine, tmp_path):
    (table := tmp_path / "rows.csv").write_text("instruction,output, Weight\na,b,3\nc,d,\n")
    for streaming in (False, True):
        output = mine(dataset=table, streaming=streaming, max_steps=1, output_dir=tmp_path / str(streaming))
        assert output.steps[0]["row_weight"] == 2


def train(task, callbacks=(), optimizer=None, **options):
    with shardtune.start_run(task, task.options(**options)) as started:
        started.load_data()
        model = started.add_adapters(started.load_model())
        started.wrap(model, callbacks=callbacks, optimizer=optimizer and optimizer(model)).fit()
    return Output(options["output_dir"])


@pytest.mark.parametrize("task", [shardtune.DpoTask, shardtune.PretrainTask])
def test_an_option_that_is_added_later_had_its_default(task, job, data_for, tmp_path, capsys):
    class Later(task):
        name = task.name

        class options(task.options):
            gamma: float = 0.5
            names: tuple[str, ...] = ("a",)
            verbose: bool = shardtune.option(False, "Print more.", affects_result=False)

    options = job | data_for(task.name) | {"max_steps": 2, "save_steps": 1}
    whole = train(task(), **options)
    options |= {"output_dir": tmp_path / "again", "resume_from_checkpoint": whole.path / "checkpoint-1"}
    with pytest.raises(UserError, match=r"gamma was 0\.5, and is 1"):
        train(Later(), **options, gamma=1)
    assert_same_run(train(Later(), **options, verbose=True), whole)

    checkpoint, options["output_dir"] = options["output_dir"] / "checkpoint-2", tmp_path / "without"
    train(task(), **options | {"resume_from_checkpoint": checkpoint, "max_steps": 3})
    assert "trained with gamma 0.5, and this script has no such option" in capsys.readouterr().err


def test_any_added_option_is_in_the_help_and_in_run_yaml(job, tmp_path):
    class Mine(shardtune.SftOptions):
        lora_rank: int = 64
        bare: int | None = 3
        place: Path = Path("Here")
        sizes: list[int] = pydantic.Field(default_factory=list)
        shares: dict[str, float] | None = None

    text = help_text("", Mine, "zh")
    assert "--lora_rank INT  (默认 64)\n      适配器矩阵的秩" in text and text.count("--lora_rank") == 1
    assert all(f"--{name} " in text for name in ("bare", "place", "sizes"))
    (tmp_path / "run.yaml").write_text(dump_config(Mine(**job, bare=None, sizes=[1, 2])))
    again = parse_options(Mine, ["--config", str(tmp_path / "run.yaml")])
    assert (again.lora_rank, again.bare, again.place, again.sizes) == (64, None, Path("Here"), [1, 2])
    typed = parse_options(Mine, flags(**job, sizes="3,4", shares="a=0.5,b=2"))
    assert (typed.sizes, typed.shares) == ([3, 4], {"a": 0.5, "b": 2})


def test_a_row_format_and_an_optimizer_of_ones_own(job, tmp_path):
    class Joined(shardtune.Conversations):
        def __init__(self, tokenizer, options):
            super().__init__(tokenizer, options)
            self.separator = options.separator

        def read(self, record, layout):
            question, _, answer = record["line"].partition(self.separator)
            if not answer:
                raise shardtune.BadRow("it has no separator")
            return super().read({"instruction": question, "output": answer}, layout)

    class JoinedSft(shardtune.SftTask):
        class options(shardtune.SftOptions):
            separator: str = "=>"

        def row_format(self, options, tokenizer):
            return Joined(tokenizer, options)

    def optimizer(model):
        return torch.optim.SGD(shardtune.parameter_groups(model, 0.1, 0))

    del job["eval_dataset"]
    plain = sft(**job | SGD | {"output_dir": tmp_path / "plain", "learning_rate": 0.1})
    job["dataset"] = write_jsonl(tmp_path / "joined.jsonl", [{"line": "=>".join(row)} for row in ROWS])
    ours = train(JoinedSft(), optimizer=optimizer, **job, max_grad_norm=0)
    torch.testing.assert_close(ours.adapter, plain.adapter, atol=0, rtol=0)
    assert json.loads((ours.path / "summary.json").read_text())["recipe"] == "JoinedSft"
    with pytest.raises(UserError, match="line 1: it has no separator"):  # and not the cached tokens
        train(JoinedSft(), **job | {"output_dir": tmp_path / "other"}, separator="|||")

    again = parse_options(JoinedSft.options, flags(config=ours.path / "run.yaml", output_dir=tmp_path / "again"))
    assert_same_run(train(JoinedSft(), optimizer=optimizer, **again.model_dump(exclude_unset=True)), ours)
    with pytest.raises(UserError, match="is for the recipe JoinedSft, and the data tools know only"):
        parse_options(shardtune.CheckDataOptions, flags(config=ours.path / "run.yaml"))
    longer = job | {"max_grad_norm": 0, "num_train_epochs": 9, "resume_from_checkpoint": "auto"}
    with pytest.raises(UserError, match=r"the optimizer was SGD of \d groups, and is built from the options"):
        train(JoinedSft(), **longer)


def test_tokens_do_not_outlive_a_module_beside_the_row_format(job, tmp_path, monkeypatch):
    (tmp_path / "own_task.py").write_text(
        "import shardtune\n"
        "from own_words import ANSWER\n"
        "class Rows(shardtune.Conversations):\n"
        "    def read(self, record, layout):\n"
        "        return super().read(record | {'output': ANSWER}, layout)\n"
        "class Own(shardtune.SftTask):\n"
        "    def row_format(self, options, tokenizer):\n"
        "        return Rows(tokenizer, options)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(job["model_name_or_path"])
    for answer in ("north", "south-west"):
        (tmp_path / "own_words.py").write_text(f"ANSWER = {answer!r}")
        task = importlib.import_module("own_task").Own()
        assert answer in tokenizer.decode(task.load_examples(task.options(**job), tokenizer).train[0].ids)
        del sys.modules["own_task"], sys.modules["own_words"]


def test_code_after_the_run_needs_a_result(job, monkeypatch):
    reached = []

    def recipe(options):
        train(shardtune.SftTask(), **options.model_dump(exclude_unset=True))
        reached.append(options.dry_run)

    for dry_run in (True, False, False):  # the last has finished already
        monkeypatch.setattr(
            sys, "argv", ["-", *flags(**job, max_steps=1, dry_run=dry_run, resume_from_checkpoint="auto")]
        )
        shardtune.run_script(recipe, shardtune.SftTask())
    with standing_in(Submission(1, 0)) as submission:
        recipe(shardtune.SftOptions(**job, max_steps=1, resume_from_checkpoint="auto"))
    assert reached == [False, False] and submission.is_finished
