"""The README and docs/ against each other and against the code."""

import ast
import re
import runpy
import shlex

import pytest
from runs import ROOT, Output, flags

import shardtune
from shardtune.options.command_line import parse_options
from shardtune.options.config_file import accepted_names
from shardtune.options.scripts import inspect_script

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLE = ROOT / "examples/custom_recipe.py"
GENERATOR = runpy.run_path(str(DOCS / "generate_options.py"))
COMMANDS = GENERATOR["RECIPES"] | GENERATOR["COMMANDS"] | {"my_recipe": inspect_script(EXAMPLE).options}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(page.read_text("utf-8")) if kind == language]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


@every_page
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= {*links(ROOT / "README.md")}


def test_pages_that_the_code_names_exist():
    folders = ("src", "train", "data_tools", "examples", "benchmarks", "slurm", "launch")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    texts = [path.read_text("utf-8") for path in files if path.suffix in (".py", ".pyi", ".yaml", ".sbatch")]
    named = re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", "\n".join(texts))
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_options_reference_is_current():
    assert GENERATOR["PAGE"].read_text("utf-8") == GENERATOR["page"](), "Run `make docs`."


def test_every_public_name_is_in_the_python_api():
    page = prose(DOCS / "python-api.md")
    assert [name for name in shardtune.__all__ if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize(
    "name",
    [
        "Callback",
        "Objective",
        "TokenObjective",
        "CausalLM",
        "Example",
        "Run",
        "Task",
        "RowFormat",
        "Reading",
        "Encoded",
    ],
)
def test_every_hook_is_in_the_python_api(name):
    kind, page = getattr(shardtune, name), prose(DOCS / "python-api.md")
    members = {*vars(kind), *getattr(kind, "__dataclass_fields__", ())}
    assert [member for member in members if member[0] != "_" and not re.search(rf"`{member}\b", page)] == []


def unknown_flags(line):
    """Of a shell command. The flags of a launcher, which stand before the script, are not ours."""
    words = shlex.split(line, comments=True)
    names = [re.sub(r"^(train|data_tools)/|\.py$", "", word) for word in words]
    if "benchmarks/" in line or not (found := [name for name in names if name in COMMANDS]):
        return []
    known = {"config", "help", *(option for name in found for option in accepted_names(COMMANDS[name]))}
    ours = words[names.index(found[0]) :]
    return [word for word in ours if word.startswith("--") and word[2:].partition("=")[0] not in known]


def test_a_wrong_flag_would_be_found():
    assert unknown_flags("accelerate launch --num_processes 2 train/sft.py --beta 1 --seed 1") == ["--beta"]
    assert unknown_flags("shardtune submit --time 5 dpo --beta=1 --port 1  # --note") == ["--port"]


@every_page
def test_commands_have_only_real_flags(page):
    for block in blocks(page, "bash"):
        script = block.replace("\\\n", " ")
        for name, value in re.findall(r'^(\w+)="(.*)"$', script, re.MULTILINE):
            script = script.replace(f"${name}", value)
        assert [flag for line in script.splitlines() for flag in unknown_flags(line)] == []


@every_page
def test_flags_in_the_prose_exist(page):
    known = {"config", "help", "name", *(option for kind in COMMANDS.values() for option in accepted_names(kind))}
    of_launchers = {"num_processes", "machine_rank", "main_process_ip", "multi_gpu", "gpu_ids", "cpu"}
    of_others = {"mem", "mem-per-cpu", "mem-per-gpu", "exclusive", "kills", "sharded", "checkout", "model"}
    assert {*re.findall(r"`--([\w-]+)", prose(page))} <= known | of_launchers | of_others


def test_the_recipe_guide_quotes_the_example_as_it_is():
    source, guide = EXAMPLE.read_text("utf-8"), "\n".join(blocks(DOCS / "custom-recipe.md", "python"))
    parts = [ast.get_source_segment(source, node) for node in ast.parse(source).body[1:]]
    assert [part for part in parts if part not in guide] == []


@pytest.fixture
def guide(tmp_path):
    (script := tmp_path / "guide.py").write_text("\n".join(blocks(DOCS / "custom-recipe.md", "python")))
    return runpy.run_path(str(script))


def train(task, **options):
    with shardtune.start_run(task, task.options(**options)) as run:
        run.load_data()
        run.wrap(run.add_adapters(run.load_model())).fit()
    return Output(options["output_dir"])


def test_the_guides_other_recipes_train(guide, job, tmp_path):
    job |= {"max_steps": 1}
    plain = train(shardtune.SftTask(), **job).steps[0]["loss"]
    smoothed = train(guide["SmoothedSft"](), **job | {"output_dir": tmp_path / "smoothed"}).steps[0]["loss"]
    assert smoothed != plain and smoothed == pytest.approx(plain, rel=0.05)

    words = flags(**job | {"output_dir": tmp_path / "rms", "rms_lr": 0.5})
    guide["rms_sft"](parse_options(guide["RmsSft"].options, words))
    assert Output(tmp_path / "rms").steps[0]["lr"] == {"decay": 0.5}

    (rows := tmp_path / "joined.jsonl").write_text('{"line": "a=>b"}\n')
    joined = job | {"dataset": rows, "eval_dataset": rows, "output_dir": tmp_path / "joined"}
    assert train(guide["JoinedSft"](), **joined).summary["train_rows"] == 1
