"""Every kind of file and source gives the tokens of the clean JSON Lines file, or an error that says where and why."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import sys
from unittest import mock

import datasets
import pyarrow as pa
import pytest
from hub_server import hub
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import CASES, TOKENIZER, answers, load, tokens
from pyarrow import feather, parquet
from runs import ROOT, command, flags
from tiny import make_tokenizer, write_jsonl, write_pairs

from shardtune import text_files
from shardtune.data.sources import json_records, table_records
from shardtune.data.sources.files import DataFile
from shardtune.errors import UserError

CLEAN = [json.loads(line) for line in (CASES / "clean.jsonl").read_text().splitlines()]


def table(rows=CLEAN, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def arrow(write):
    write(pa.Table.from_pylist(CLEAN), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


FORMS = {
    "a.csv": (CASES / "spreadsheet.csv").read_bytes(),
    "b.csv": table().encode(),
    "c.csv": ("sep=;\nQuestion list\n\n" + table(delimiter=";", quoting=csv.QUOTE_ALL)).encode(),
    "joined.csv": (table(CLEAN[:2]).encode("utf-8-sig") + table(CLEAN[2:]).encode("utf-8-sig")),
    "d.tsv": table(delimiter="\t").encode(),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "no-suffix": table(delimiter="|").encode(),
    "e.csv.gz": gzip.compress(table().encode()),
    "f.jsonl.bz2": bz2.compress((CASES / "clean.jsonl").read_bytes(), 1),
    "pandas.json": json.dumps([row | {"input": row["input"] or float("nan")} for row in CLEAN]).encode(),
    "g.json.xz": lzma.compress(json.dumps(CLEAN).encode()),
    "fenced.jsonl": b"```json\n// rows\n" + (CASES / "clean.jsonl").read_bytes() + b"# end\n```",
    "fenced.csv": f"```csv\n{table()}```\n".encode(),
    "json.txt": (CASES / "clean.jsonl").read_bytes(),
    "h.parquet": arrow(parquet.write_table),
    "i.parquet.gz": gzip.compress(arrow(parquet.write_table)),
    "j.arrow": arrow(feather.write_feather),
}


@pytest.mark.parametrize("name", FORMS)
def test_same_as_clean(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert tokens(load(tmp_path / name)) == tokens(load(CASES / "clean.jsonl"))


cells = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0") | st.sampled_from('",;\t\n[]{}\\'))
records = st.lists(
    st.fixed_dictionaries({"prompt": cells, "completion": cells.map("A{}".format)}), min_size=1, max_size=5
)


@settings(max_examples=200)
@given(
    records,
    st.sampled_from(["array", "lines", ",", ";", "\t"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 40),
)
def test_any_text_survives_any_form_and_any_chunk_size(tmp_path_factory, rows, form, encoding, line_end, chunk):
    if form == "array":
        text = json.dumps(rows, indent=1, ensure_ascii=chunk % 2 == 0)
    elif form == "lines":
        text = "\n".join(json.dumps(row, ensure_ascii=chunk % 2 == 0) for row in rows)
    else:
        text = table(rows, delimiter=form, lineterminator="\n")
    (path := tmp_path_factory.getbasetemp() / "property").write_bytes(text.replace("\n", line_end).encode(encoding))
    with mock.patch.object(text_files, "CHUNK_BYTES", chunk):
        assert [record for _, record in DataFile(str(path)).records({"prompt", "completion"}, print)] == rows


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_long_files_are_read_across_chunks(chunk):
    rows = [{"n": 1.25 + n, "s": 'é"\\' * n, "t": True} for n in range(60)]
    lines = [json.dumps(row) for row in rows]
    lines[30] = lines[30][:-20]
    text = "\n".join(lines)
    found = list(json_records.json_records(iter(text[at : at + chunk] for at in range(0, len(text), chunk)), "f"))
    assert [line for line, _ in found] == [*range(1, 61)]
    assert [row for _, row in found if isinstance(row, dict)] == rows[:30] + rows[31:]


@pytest.mark.parametrize("ending", ["é", "é€ ", "ééé", "“Un café…”", "„Spaß“", "«\xa0café\xa0»", "CAFÉ®é"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_encoding_is_decided_wherever_the_first_accent_is(encoding, ending, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK_BYTES", 8)
    for text in ("a" * count + ending + "\n" for count in range(20)):
        assert "".join(text_files.text_chunks(io.BytesIO(text.encode(encoding)), "f")) == text
    with pytest.raises(UserError, match="line 21"):
        list(text_files.text_chunks(io.BytesIO(ending.encode() + b"\n" * 20 + ending.encode("cp1252") + b"..."), "f"))


@pytest.mark.parametrize(
    "text", ["\u03b1 😀 \u03b2", "Καλημέρα 🎉", "😀", "λ", "café — “ok”", "你好", "Việt", "中", "thư"]
)
@pytest.mark.parametrize("line", [2, 40, 61])
def test_a_stray_byte_in_utf_8_is_refused_with_its_line(text, line, tmp_path):
    lines = [b"prompt,completion", *[b"Q,A"] * 60]
    lines[39] += text.encode()
    lines[line - 1] += b" it\x92s"
    (tmp_path / "a.csv").write_bytes(b"\n".join(lines))
    with pytest.raises(UserError, match=f"a.csv, line {line}: .*as UTF-8.*--encoding"):
        load(tmp_path / "a.csv", skip_bad_rows=True)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_be_megabytes_into_the_file(encoding, tmp_path):
    text = "plain\n" * 500_000 + "café\n"
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert text_files.read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize("text", ['<meta charset="windows-1252"> é', "Ã©Ã¨ â€™", "£5", "\x1b[0m ☃", "\0", "é\0"])
def test_valid_utf_8_is_never_taken_for_anything_else(text):
    assert "".join(text_files.text_chunks(io.BytesIO(f"text\n{text}".encode()), "f")) == f"text\n{text}"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["a", "中", "हिन्दी", "\xa0"])
def test_utf_16_needs_no_byte_order_mark(encoding, word):
    text = "prompt,completion\n" + f"Q,{word * 8}\n" * 60
    assert "".join(text_files.text_chunks(io.BytesIO(text.encode(encoding)), "f")) == text


@pytest.mark.parametrize(("encoding", "text"), [("gbk", "你好再见"), ("cp932", "東京は首都"), ("cp1251", "Москва")])
@pytest.mark.parametrize("streaming", [False, True])
def test_other_code_pages_need_the_encoding_option(encoding, text, streaming, tmp_path):
    (tmp_path / "a.csv").write_bytes(f"prompt,completion\nQ,{text}\n".encode(encoding))
    with pytest.raises(UserError, match=r"line 2: .*--encoding"):
        load(tmp_path / "a.csv", streaming=streaming)
    assert answers(load(tmp_path / "a.csv", streaming=streaming, encoding=encoding)) == [f"{text}$"]


def test_a_named_encoding_is_strict_and_drops_the_byte_order_mark(tmp_path):
    (tmp_path / "a.txt").write_bytes("One\né\n".encode("utf-8-sig"))
    assert tokens(load(tmp_path / "a.txt", encoding="utf-8")) == tokens(load(tmp_path / "a.txt"))
    (tmp_path / "a.txt").write_bytes("One\né\n".encode("cp1252"))
    for encoding, line in (("utf-8", 2), ("utf-16", 1)):
        with pytest.raises(UserError, match=f"line {line}: .*not text in {encoding}"):
            load(tmp_path / "a.txt", encoding=encoding)


def test_the_cache_and_the_resume_check_see_the_encoding(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"prompt,completion\nQ,\xe8\n")
    names = (None, "cp1250", "cp1251", "windows-1251")
    assert [answers(load(path, encoding=name)) for name in names] == [["è$"], ["č$"], ["и$"], ["и$"]]
    unset, czech, russian, alias = (
        load(path, encoding=name, streaming=True).stream.sources[0].digests for name in names
    )
    assert unset == [hashlib.sha256(path.read_bytes()).hexdigest() + ".csv"]  # as existing checkpoints store it
    assert unset != czech != russian == alias


@pytest.mark.parametrize("others", [{}, {"id": "1"}])
@pytest.mark.parametrize("inner", ["| Document | Content |", "text,content", "document\tcontent"])
def test_a_line_inside_a_cell_is_never_the_header(others, inner, tmp_path):
    rows = [others | {"text": text} for text in ("First", f"A table:\n{inner}\n| a | b |", inner, "Last")]
    (tmp_path / "a.csv").write_text(table(rows))
    found = DataFile(str(tmp_path / "a.csv")).records({"text", "content", "document"}, print)
    assert [(place.line, row) for place, row in found] == [*zip((2, 3, 6, 7), rows, strict=True)]


@pytest.mark.parametrize("title", ["Text", "Text,\n", "Source,text", "System,v2\nDate,2024", '"Tickets, 2024'])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.txt", "\t")])
def test_a_title_is_never_the_header(title, name, delimiter, tmp_path):
    rows = [{"text": "Hello there", "label": "1"}, {"text": "Two\nlines", "label": "0"}]
    (tmp_path / name).write_text(f"{title}\n{table(rows, delimiter=delimiter)}")
    assert [row for _, row in DataFile(str(tmp_path / name)).records({"text", "label", "system"}, print)] == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"prompt,completion\nQ,A\nQ,one, two\n", r"line 3 \(row 2\): it has more cells"),
        ("a.csv", b'prompt,completion\nQ,"open\nQ,A\n', "line 2: a quote is misplaced or never closed"),
        ("a.csv", b"prompt,completion,Prompt\nQ,A,B\n", "two columns have the same name"),
        ("a.csv", b"My rows\nq;a\n1;2\n", "the fields q, a are no known layout"),
        ("a.csv", b"instruction,output,input\nQ,one\ntwo, more\n", "line 2 .*no cell for 'input'"),
        ("a.jsonl", b'{"prompt": "Q", "completion": "A", "label": false}', "an answer to avoid"),
        ("a.jsonl", b'{"prompt": "Q", "completion": NaN}', "'completion' is null"),
        ("a.xlsx", b"PK\x03\x04....", "save the sheet as CSV"),
        ("a.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.gz", FORMS["e.csv.gz"][:-30], "Cannot read"),
        ("a.parquet", FORMS["h.parquet"][:-30], "damaged or cut off"),
        ("a.json", b'[\n{"prompt": "Q",\n "completion": A}]', "line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "Q", "Prompt": "R", "completion": "A"}', "differ only in case"),
        ("a.jsonl", b'{"prompt": "Q", "completion": "A", "x": ' + b"[" * 70 + b"]" * 70 + b"}", "nested more than 64"),
        ("a.jsonl", b'{"x": ' * 100_000, "nested more than 64"),
        ("a.jsonl", b'{"prompt": "Q", "completion": "' + b"x" * 3_000_000, "line 1: the row has more than"),
        ("a.txt", b"x" * 3_000_000, "line 1: the row has more than"),
        ("a.jsonl", json.dumps({"messages": [{"role": "user", "content": "Q"}] * 5000}).encode(), "4,096 messages"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "Q"}], "chosen": "A", "rejected": "B"}', "preference"),
        ("a.jsonl", b'{"text": "Q", "answer": "A"}', "no known layout"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_files(name, content, cause, tmp_path, monkeypatch):
    for reader in (json_records, table_records):
        monkeypatch.setattr(reader, "MOST_CHARACTERS", 1_500_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load(tmp_path / name)


def test_unquoted_tsv_and_padded_csv(tmp_path):
    (tmp_path / "a.tsv").write_text('question\tanswer\nQ\t"Hi"\nQ\t"open\nQ\t 1.50\nQ\t12"\n')
    assert answers(load(tmp_path / "a.tsv")) == ['"Hi"$', '"open$', " 1.50$", '12"$']
    (tmp_path / "a.csv").write_text('query, response\nQ, "a, b"\n')
    assert answers(load(tmp_path / "a.csv")) == ["a, b$"]


def test_prose_is_no_table_and_a_cell_may_hold_messages(tmp_path):
    (tmp_path / "a.txt").write_text("It has id, question, answer, and so on\n| Question | Answer |\n")
    assert len(load(tmp_path / "a.txt").train) == 2
    sides = {"prompt": "user", "completion": "assistant"}
    row = {name: json.dumps([{"role": role, "content": name}]) for name, role in sides.items()}
    (tmp_path / "a.csv").write_text(table([row]))
    assert answers(load(tmp_path / "a.csv")) == ["completion$"]


def test_documents_are_trained_whole_with_one_bos_and_one_eos(tmp_path):
    (tmp_path / "a.txt").write_text('text\n\n  [1] "Two", words\n<s>Three<|im_end|>')
    tokenizer = make_tokenizer()
    tokenizer.add_bos_token = True
    data = load(tmp_path / "a.txt", tokenizer=tokenizer)
    assert answers(data) == ["text$", '  [1] "Two", words$', "Three$"]
    assert {(row.ids[0], row.trained[0]) for row in data.train} == {(tokenizer.bos_token_id, False)}
    data = load(write_jsonl(tmp_path / "b", [{"text": "One.", "url": "u"}]))
    assert answers(data) == ["ne.$"] and "not read: 'url'" in data.describe()


@pytest.mark.parametrize("as_json", [False, True])
def test_arrow_merges_no_rows_keys_into_anothers(as_json, tmp_path):
    rows = [json.loads(line) for line in (CASES / "tool_calls.jsonl").read_text().splitlines()][:2]
    rows = [{"messages": row["messages"]} for row in rows]
    if as_json:
        features = datasets.Features(messages=datasets.List(datasets.Json()))
        datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a.parquet")
    else:
        parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert tokens(load(tmp_path / "a.parquet")) == tokens(load(write_jsonl(tmp_path / "a.jsonl", rows)))


def write_answers(path, *texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_pairs(path, [("Q", text) for text in texts])


def test_folders_and_globs(tmp_path):
    for name in ("b.jsonl", "a.json", "sub/c.jsonl", ".hidden.jsonl", "notes.md"):
        write_answers(tmp_path / "data [1]" / name, name[0])
    assert answers(load(tmp_path / "data [1]")) == ["a$", "b$", "s$"]
    assert answers(load(f"{tmp_path}/*/**/*.jsonl", max_samples=5)) == ["b$", "s$"]
    assert answers(load(f"{tmp_path}/*/*.json,{tmp_path}/*/sub")) == ["a$", "s$"]
    with pytest.raises(UserError, match="there is no file"):
        load(f"{tmp_path}/*.csv")


def test_a_folder_of_splits_is_not_trained_on_whole(tmp_path):
    write_answers(tmp_path / "set/Train.jsonl", "007")
    write_answers(tmp_path / "set/TestSet.jsonl", "held")
    (tmp_path / "set/more.csv").write_text("prompt,completion\nQ,more")
    (tmp_path / "set/notes.txt").write_text("Not data.")
    data = load(tmp_path / "set", eval_dataset=str(tmp_path / "set"))
    assert (answers(data), answers(data, "evaluation")) == (["007$", "more$"], ["held$"])
    assert "is Train.jsonl, more.csv. Left out: TestSet.jsonl, notes.txt." in data.describe()
    assert answers(load(f"{tmp_path}/set::test")) == ["held$"]
    with pytest.raises(UserError, match=r"no split dev\. It has test, train"):
        load(f"{tmp_path}/set::dev")


def test_saved_datasets(tmp_path):
    rows = datasets.Dataset.from_list(CLEAN)
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=rows, validation=rows.select([1])).save_to_disk(tmp_path / "two")
    datasets.load_from_disk(tmp_path / "one").map(lambda _: {"output": "stale"})
    clean = tokens(load(CASES / "clean.jsonl"))
    assert tokens(load(f"{tmp_path}/one::train")) == clean
    assert tokens(load(tmp_path / "one")) == tokens(load(tmp_path / "two")) == clean
    assert answers(load(tmp_path / "one", eval_dataset=str(tmp_path / "two")), "evaluation") == ["007$"]


def test_the_hub_with_subset_and_split_and_then_without_the_hub(saved, tmp_path):
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: train, path: a.csv}\n"
    card += "  - {split: extra, path: b.csv}\n- config_name: other\n  data_files: a.csv\n---\n"
    files = {"README.md": card.encode(), "a.csv": b"question,answer\nQ,no\n", "b.csv": b"question,answer\nQ,007\n"}
    words = [ROOT / "data_tools/check_data.py", *flags(model_name_or_path=saved("llama"), dataset="org/set:main:extra")]
    with hub("org/set", files) as address:
        environment = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path)}
        online = command(sys.executable, *words, env=environment)
    offline = command(sys.executable, *words, env=environment | {"HF_HUB_OFFLINE": "1"})
    for done in (online, offline):
        assert "⟦007<|im_end|>⟧" in done.stdout, done.stderr
    assert "the Hub does not answer" in offline.stderr


@pytest.fixture
def registry(tmp_path):
    write_answers(tmp_path / "data/abc.json", *"abc")
    turns = [("sys", "S"), ("me", "Q"), ("act", '{"name": "f", "arguments": {}}'), ("seen", "ok"), ("bot", "A")]
    write_jsonl(tmp_path / "data/talk.json", [{"talk": [{"who": who, "said": text} for who, text in turns]}])
    write_jsonl(tmp_path / "data/docs.json", [{"text": "Once."}])
    write_jsonl(tmp_path / "data/context.json", [{"q": "Q", "context": "passage", "output": "A"}])
    tags = {"role": "who", "content": "said", "user": "me", "assistant": "bot", "system": "sys"}
    tags |= {"function": "act", "observation": "seen"}
    entries = {
        "plain": {"file_name": "abc.json"},
        "swapped": {"file_name": "abc.json", "columns": {"prompt": "output", "response": "instruction", "query": ""}},
        "sampled": {"file_name": "abc.json", "num_samples": 7},
        "docs": {"file_name": "docs.json", "columns": {"prompt": "text"}},
        "talk": {
            "file_name": "talk.json",
            "formatting": "sharegpt",
            "columns": {"messages": "talk"},
            "tags": {f"{tag}_tag": value for tag, value in tags.items()},
        },
        "bare": {"file_name": "context.json", "columns": {"prompt": "q"}},
        "pairs": {"file_name": "abc.json", "ranking": True},
        "films": {"file_name": "abc.json", "columns": {"videos": "videos"}},
        "script": {"script_url": "x"},
        "gone": {"file_name": "gone.json"},
    }
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(entries), "utf-8-sig")
    return str(tmp_path / "data")


def test_llama_factorys_registry(registry, tmp_path, monkeypatch):
    assert answers(load("plain, swapped,docs", dataset_dir=registry, max_samples=1)) == ["a$", "Q$", "nce.$"]
    assert "passage" not in TOKENIZER.decode(load("bare", dataset_dir=registry).train[0].ids)
    sampled = answers(load("sampled", dataset_dir=registry))
    assert len(sampled) == 7 and sorted(sampled[:3]) == sorted(sampled[3:6]) == ["a$", "b$", "c$"]
    monkeypatch.chdir(tmp_path)
    talk = load("talk")
    assert answers(talk) == ['<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>$A$']
    assert TOKENIZER.decode(talk.train[0].ids).startswith("<|im_start|>system\nS")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pairs", "holds preferences"),
        ("films", "has videos"),
        ("script", "has script_url, which shardtune cannot honour"),
        ("gone", "no such file"),
        ("plian", "Did you mean plain"),
    ],
)
def test_entries_that_cannot_be_honoured(registry, name, cause):
    with pytest.raises(UserError, match=cause):
        load(name, dataset_dir=registry)
