"""The installed package trains under ZeRO, away from the checkout. A wheel and a Git URL install the same files."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from runs import ROOT, Output, command, flags, launcher


def checked(*words, **settings):
    done = command(*words, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_installed(job, tmp_path):
    copy, elsewhere = tmp_path / "checkout", tmp_path / "else where"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "out", "dist", "__pycache__"))
    elsewhere.mkdir()
    # The new environment borrows this one's dependencies. A plain path does not bring its editable shardtune.
    venv.create(tmp_path / "env", symlinks=True)
    python, shardtune = tmp_path / "env" / "bin" / "python", tmp_path / "env" / "bin" / "shardtune"
    packages = Path(checked(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
    git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        checked(*git, *words)
    checked(python, "-m", "pip", "install", *offline, "--ignore-installed", "--no-compile", f"git+{copy.as_uri()}")
    from_git = contents(packages / "shardtune") | {shardtune: shardtune.read_bytes()}
    checked(python, "-m", "pip", "uninstall", "--yes", "shardtune")

    shutil.rmtree(copy / ".git")
    checked(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, copy)
    checked(python, "-m", "pip", "install", *offline, "--ignore-installed", *tmp_path.glob("*.whl"))
    assert contents(packages / "shardtune") | {shardtune: shardtune.read_bytes()} == from_git
    shutil.rmtree(copy)

    assert [path.name for path in packages.iterdir() if path.is_dir() and "dist-info" not in path.name] == ["shardtune"]
    assert "--lora_rank" in checked(shardtune, "sft", "--help", cwd=elsewhere)
    config = Path(checked(shardtune, "path", "launch/cpu.yaml", cwd=elsewhere))
    assert config.is_relative_to(packages.resolve())
    settings = flags(**job | {"output_dir": "out"}, deepspeed="zero3", use_dora=True, learning_rate=1e-3)
    checked(*launcher(python=python, config=config), "-m", "shardtune", "sft", *settings, cwd=elsewhere)
    summary = Output(elsewhere / "out").summary
    assert (summary["world_size"], summary["zero_stage"]) == (2, 3)
    assert summary["eval_loss"] < summary["initial_eval_loss"]
