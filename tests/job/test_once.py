"""Two ranks hash, tokenise and ask the Hub no more than one process does."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import stock
import transformers
import yaml
from hub_server import serving
from runs import ROOT, Output, command, launcher
from tiny import make_model, make_tokenizer

from shardtune.data import tokenizer as tokenizers
from shardtune.model.fingerprint import source_fingerprints
from shardtune.options.recipes import SftOptions


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def launch(saved, inputs, tmp_path_factory):
    """Each case has repositories of its own, so that the server's log tells them apart."""
    folder, model = tmp_path_factory.mktemp("once"), make_model("llama")
    model.save_pretrained(folder / "model", max_shard_size="40KB")
    weights = sum(parameter.sum().item() for parameter in model.parameters())
    stock.get_peft_model(model, stock.LoraConfig(r=3, task_type="CAUSAL_LM")).save_pretrained(folder / "adapter")
    for part in ("model", "adapter"):
        make_tokenizer().save_pretrained(folder / part)
    repositories, requests = {}, []
    for owner in ("alone", "together", "apart", "recipe"):
        repositories[f"{owner}/model"] = {"main": files_of(saved("gpt2")), "v2": files_of(folder / "model")}
        repositories[f"{owner}/adapter"] = {"main": files_of(folder / "adapter")}
        rows = Path(inputs["dataset"]).read_bytes() + json.dumps({"instruction": "Who?", "output": owner}).encode()
        repositories[f"datasets/{owner}/set"] = {"main": {"train.jsonl": rows}}
    with serving(repositories, requests) as address:
        env = {"HF_ENDPOINT": address, "HF_HOME": str(folder / "home"), "SHARDTUNE_CACHE": str(folder / "cache")}
        done = command(*launcher(), ROOT / "tests/support" / "once_cases.py", folder, env=env | {"HF_HUB_OFFLINE": "0"})
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return SimpleNamespace(
        folder=folder,
        weights=weights,
        cases={name: [rank[name] for rank in ranks] for name in ranks[0]},
        requests=lambda owner: Counter(
            "/".join(word for word in line.split("/") if word != owner and len(word) != 40)  # without commits
            for line in requests
            if f"/{owner}/" in line
        ),
    )


def work(ranks):
    return sum(rank["hashed"] for rank in ranks), sum(rank["built"] for rank in ranks)


@pytest.mark.parametrize(("case", "last"), [("shared", ["B$"]), ("changed", ["C$"]), ("skipped", [])])
def test_one_rank_hashes_and_one_tokenises(launch, case, last):
    assert [rank.get("answers") for rank in launch.cases[case]] == [["A$", *last]] * 2
    assert work(launch.cases[case]) == (1, 1)


def test_a_bad_row_is_found_once_and_refused_by_all(launch):
    assert all("shared.jsonl, line 2" in rank["error"] for rank in launch.cases["bad"])
    assert work(launch.cases["bad"]) == (1, 1)


def test_each_cache_is_filled(launch):
    assert [rank["answers"] for rank in launch.cases["own caches"]] == [["A$", "D$"]] * 2
    assert work(launch.cases["own caches"]) == (1, 2)
    assert sum(launch.cases["one machine"]) == 1 and launch.cases["two machines"] == [1, 1]


def test_a_machine_with_another_file_is_still_noticed(launch):
    first, second = launch.cases["own files"]
    assert (first["answers"], second["answers"]) == (["0$"], ["1$"]) and first["fingerprint"] != second["fingerprint"]


def test_none_waits_for_a_rank_that_has_failed(launch):
    assert sorted(launch.cases["failing"]) == ["computed", "failed"]


# The Hub's client asks these before it opens a file, unless the rank that reads it is the one that listed it.
LOOK_UP = Counter(["GET /api/datasets/set/revision", "GET /api/datasets/set/tree"])


def test_two_ranks_ask_the_hub_what_one_process_asks(launch):
    assert launch.requests("together") in (launch.requests("alone"), launch.requests("alone") + LOOK_UP)
    assert launch.requests("together")["GET /api/models/model/revision/v2"] == 1


@pytest.mark.parametrize("case", ["together", "apart"])
def test_all_ranks_load_the_revision_that_was_named(launch, case):
    first, second = launch.cases[case]
    assert first == second and first | {"data": None} == launch.cases["alone"][0] | {"data": None}
    assert (first["weights"], first["lora_rank"]) == (pytest.approx(launch.weights), 3)
    local = {f"{part}_name_or_path": str(launch.folder / part) for part in ("model", "adapter")}
    assert first["sources"] == source_fingerprints(SftOptions.model_construct(**local))


def test_machines_with_their_own_caches_download_once_each_and_then_need_no_network(launch):
    downloads = {line: count for line, count in launch.requests("apart").items() if line.startswith("GET /model/")}
    assert len(downloads) > 5 and {*downloads.values()} == {2}
    for rank in range(2):
        offline = {"revision": "v2", "cache_dir": launch.folder / f"hub{rank}", "local_files_only": True}
        model = transformers.AutoModelForCausalLM.from_pretrained("apart/model", **offline)
        assert sum(parameter.sum().item() for parameter in model.parameters()) == pytest.approx(launch.weights)
        assert [*(launch.folder / f"tokens{rank}").glob("hub-*.json")]


def test_a_whole_run_asks_no_more_and_records_the_names_as_given(launch):
    extra = launch.requests("recipe") - launch.requests("alone")
    assert extra in (Counter(), LOOK_UP)
    output = Output(launch.folder / "out")
    recorded, adapter = yaml.safe_load((output.path / "run.yaml").read_text()), output.adapter_config
    assert (recorded["model_name_or_path"], recorded["model_revision"]) == ("recipe/model", "v2")
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("recipe/model", "v2")


def test_a_tokenizer_from_the_cache_counts_only_if_it_is_the_hubs(monkeypatch):
    right, wrong = make_tokenizer(), make_tokenizer(template="another")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(tokenizers, "once_a_job", lambda *_: tokenizers.tokenizer_digest(right))
    monkeypatch.setattr(tokenizers, "download_once", lambda *_: None)
    monkeypatch.setattr(tokenizers, "_load", lambda _, local_files_only=False: wrong if local_files_only else right)
    assert tokenizers.load_tokenizer(SftOptions.model_construct(model_name_or_path="org/model")) is right
