"""Starting `shardtune webui`, and a real Chromium to use it with."""

import os
import re
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from playwright.sync_api import sync_playwright
from runs import started


@dataclass
class Served:
    address: str
    secret: str
    process: object


@contextmanager
def served(folder, *flags):
    words = [sys.executable, "-m", "shardtune", "webui", "--port", 0, "--state_dir", folder / "state", *flags]
    (temporary := folder / "temporary").mkdir(exist_ok=True)
    env = {"GRADIO_SHARE": "true", "GRADIO_SERVER_NAME": "0.0.0.0", "TMPDIR": str(temporary)}
    with started(*words, cwd=folder, env=env) as process:
        yield Served(*re.fullmatch(r"Open (\S+)/\?secret=(\S+)\n", process.stdout.readline()).groups(), process)
        process.terminate()
        assert "Traceback" not in (said := process.communicate(timeout=30)[1]), said
    assert not [*temporary.glob("shardtune-*")]


@contextmanager
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("SHARDTUNE_REQUIRE_CHROMIUM") else pytest.skip)("needs chromium")
    with sync_playwright() as playwright:
        # No name resolves, so nothing that the page or the browser asks for can leave this machine.
        arguments = ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with playwright.chromium.launch(executable_path=chromium, args=arguments) as running:
            page = running.new_page(viewport={"width": 1440, "height": 1000})
            page.set_default_timeout(60_000)
            yield page


def fill(page, **values):
    for name, value in values.items():
        box = page.locator(f"#{name}").locator("input:not([type=range]), textarea").first
        if value is True:
            box.check()
        elif box.get_attribute("role") in ("listbox", "combobox"):
            box.click()
            page.get_by_role("option", name=str(value), exact=True).click()
        else:
            box.fill(str(value))
            box.blur()
