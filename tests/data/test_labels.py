"""A classifier's labels: as its data names them, and as they meet a stored head's."""

import json

import datasets
import pyarrow.parquet
import pytest
import stock
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from runs import Output, run
from stock import CLASSIFIER, stock_model
from tiny import LABELLED, write_jsonl

from shardtune.data.diagnostics.warnings import data_warnings
from shardtune.data.labels import check_evaluation, choose_labels, training_labels
from shardtune.errors import UserError
from shardtune.options.recipes import ClassifyOptions

NEWS = ["World", "Sports", "Business"]


def with_classes(names, numbers, texts=None):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    texts = texts or [f"row {number}" for number in numbers]
    return datasets.Dataset.from_dict({"text": texts, "label": numbers}, features)


@pytest.fixture
def parquet(tmp_path):
    def parquet(names, numbers):
        path = str(tmp_path / f"{len([*tmp_path.iterdir()])}.parquet")
        with_classes(names, numbers).to_parquet(path)
        return path

    return parquet


def choose(data, stored=None):
    return choose_labels(ClassifyOptions(model_name_or_path="base", dataset=__file__, output_dir="out"), data, stored)


def classes_of(rows, labels):
    return [labels.ids[row.label] for row in rows]


def test_labels_are_the_same_however_they_were_saved(load_rows, tmp_path):
    (tmp_path / "sheet.csv").write_bytes("\ufeffText;Category\r\na;10.0\r\nb; 2 \r\nc;1.50\r\n".encode())
    typed = tmp_path / "typed.jsonl"
    typed.write_text('{"text": "a", "label": 10}\n{"text": "b", "label": "2"}\n{"text": "c", "label": 1.50}\n')
    for path in (tmp_path / "sheet.csv", typed):
        data = load_rows("classify", str(path))
        assert [row.label for row in data.train] == ["10", "2", "1.50"] and training_labels(data) == ["1.50", "2", "10"]


def test_labels_that_look_like_slips_are_named(load_rows, capsys):
    for labels in (["yes", "no", "No"] * 5 + ["13"], [0, 1, 2, -1], [0.2, 1.4, 5.0]):
        training_labels(load_rows("classify", [{"text": "x", "label": label} for label in labels]))
    said = capsys.readouterr().err
    assert "total would: '13'." in said and "different classes: 'No', 'no'." in said
    assert "1 rows are unlabelled" in said and "trained as 3 classes" in said


def test_a_pair_of_texts_is_not_evaluated_by_halves(load_rows, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [{"sentence1": "a", "sent2": "b", "label": 0}])
    data = load_rows("classify", [{"question": "a", "sentence": "b", "label": 0}], eval_dataset=held)
    with pytest.raises(
        UserError, match="fields question, sentence, label, and the evaluation rows from sentence1, label"
    ):
        check_evaluation(data, ["0"])


def test_a_head_is_kept_for_its_labels_and_replaced_for_others(saved, data_for, tmp_path):
    def classify(name, base, labels, **options):
        rows = write_jsonl(tmp_path / f"{name}.jsonl", [{"text": "x", "label": label} for label in labels])
        return run(
            "classify", model_name_or_path=base, dataset=rows, output_dir=tmp_path / name, learning_rate=0, **options
        ).path

    job = data_for("classify") | {"model_name_or_path": saved("bert"), "learning_rate": 0.01}
    full, adapter = (
        run(**job, finetuning_type="full", output_dir=tmp_path / "full").path,
        run(**job, output_dir=tmp_path / "lora").path,
    )
    head = CLASSIFIER.from_pretrained(full).classifier.weight
    for name, labels, names in (
        ("some", ["sum", "long"], ["long", "short", "sum"]),
        ("ids", [2, 0], ["long", "short", "sum"]),
    ):
        kept = CLASSIFIER.from_pretrained(classify(name, full, labels, finetuning_type="full"))
        assert torch.equal(kept.classifier.weight, head) and [*kept.config.id2label.values()] == names
    assert Output(tmp_path / "ids").steps[0]["loss"] == Output(tmp_path / "some").steps[0]["loss"]
    other = CLASSIFIER.from_pretrained(classify("other", full, "abc", finetuning_type="full"))
    assert (other.classifier.weight - head).abs().mean() > 0.05 and [*other.config.id2label.values()] == [*"abc"]

    continued = classify("continued", saved("bert"), ["sum"], adapter_name_or_path=adapter)
    torch.testing.assert_close(Output(continued).adapter, Output(adapter).adapter, atol=0, rtol=0)
    assert stock_model(CLASSIFIER, saved("bert"), continued).config.label2id == {"long": 0, "short": 1, "sum": 2}
    with pytest.raises(UserError, match="has no label new"):
        classify("new", saved("bert"), ["new"], adapter_name_or_path=adapter)
    with pytest.raises(UserError, match="is a classifier's adapter"):
        run(
            **data_for("pretrain"),
            model_name_or_path=saved("bert"),
            adapter_name_or_path=adapter,
            output_dir=tmp_path / "x",
        )
    with pytest.raises(UserError, match="needs two"):
        classify("one", saved("bert"), "aa")


def test_an_unseen_evaluation_label_is_named_before_anything_is_written(saved, data_for, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [LABELLED[0], LABELLED[0] | {"label": "Short"}])
    with pytest.raises(UserError, match=r"held.jsonl, line 2: .*'Short'.* Did you mean short"):
        run(
            **data_for("classify") | {"eval_dataset": held},
            model_name_or_path=saved("bert"),
            output_dir=tmp_path / "out",
        )
    assert not (tmp_path / "out").exists()


def test_a_class_label_column_keeps_its_names_and_their_order(load_rows, parquet, tmp_path, capsys):
    numbers = [2, 0, -1, 2]
    with_classes(NEWS, numbers).save_to_disk(tmp_path / "saved")
    for path in (parquet(NEWS, numbers), str(tmp_path / "saved")):
        labels = choose(data := load_rows("classify", path))
        assert labels.names == NEWS and classes_of(data.train, labels) == [2, 0, 2]
        assert data.tally.dropped == {"unlabelled (-1 in a ClassLabel column)": 1}
        assert "no training row has: Sports." in capsys.readouterr().err
    with pytest.raises(UserError, match="row 1: this evaluation row has the label 'Sports'"):
        choose(load_rows("classify", path, eval_dataset=parquet(NEWS, [1])))
    assert [row.label for row in load_rows("classify", parquet(["a", "a "], [1, 0])).train] == ["1", "0"]


def test_names_reach_the_workers_that_tokenise_a_large_file(load_rows, parquet):
    numbers = [2, 1, 0] * 1700
    data = load_rows("classify", parquet(NEWS, numbers), preprocessing_num_workers=2)
    assert choose(data).names == NEWS and classes_of(data.train, choose(data)) == numbers


def test_files_agree_on_a_class_by_its_name(load_rows, parquet, tmp_path):
    train, backwards = parquet(NEWS, [0, 1, 2]), parquet(NEWS[::-1], [0, 1, 2])
    bare = write_jsonl(tmp_path / "bare.jsonl", [{"text": "x", "label": label} for label in (2, "Sports", 0)])
    for other in (backwards, bare):
        labels = choose(data := load_rows("classify", f"{train},{other}", eval_dataset=other))
        assert labels.names == NEWS and classes_of(data.evaluation, labels) == [2, 1, 0]
        assert classes_of(data.train, labels) == [0, 1, 2, 2, 1, 0]
        assert [line for line in data_warnings(data) if "labels" in line] == [
            "3 labels: World (2), Sports (2), Business (2)."
        ]


@pytest.mark.parametrize(
    ("declared", "number", "why"),
    [
        ([NEWS], 3, "are numbered 0 to 2"),
        ([NEWS], -1, "are numbered 0 to 2"),
        ([NEWS, NEWS[::-1]], 0, "have no one set of numbers"),
        ([["billing", "404", "login"]], 0, "have no one set of numbers"),
        ([["1", "2", "3"]], 0, "have no one set of numbers"),
    ],
)
def test_a_plain_number_that_is_no_declared_class_is_refused(load_rows, parquet, tmp_path, declared, number, why):
    bare = write_jsonl(tmp_path / "bare.jsonl", [{"text": "x", "label": number}])
    with pytest.raises(UserError, match=f"bare.jsonl, line 1: the label is {number}, .* {why}"):
        choose(load_rows("classify", ",".join([*(parquet(names, [0, 1, 2]) for names in declared), bare])))


def labelled(*labels):
    return [{"text": "x", "label": label} for label in labels]


def test_a_word_among_numbers_is_named_and_moves_no_id(load_rows, capsys):
    labels = choose(load_rows("classify", labelled(*range(12), "n/a", "n/a")))
    assert labels.names == [*map(str, range(12)), "n/a"] and "beside them: 'n/a'." in capsys.readouterr().err


def test_a_heads_names_are_read_as_the_datas_are(load_rows, tmp_path):
    labels = choose(data := load_rows("classify", labelled("1.0", "2.0")), ["1.0", "2.0", "3.0"])
    assert labels.have_a_head and classes_of(data.train, labels) == [0, 1]
    held = write_jsonl(tmp_path / "held.jsonl", labelled("neu"))
    labels = choose(data := load_rows("classify", labelled("pos", "neg"), eval_dataset=held), ["NEG", "NEU", "POS"])
    assert classes_of([*data.train, *data.evaluation], labels) == [2, 0, 1]


def test_an_adapter_that_names_no_labels_has_its_bases(saved, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = CLASSIFIER.from_pretrained(saved("bert"), id2label=dict(enumerate(NEWS)))
    model.save_pretrained(base)
    transformers.AutoTokenizer.from_pretrained(saved("bert")).save_pretrained(base)
    config = LoraConfig(task_type="SEQ_CLS", target_modules=["query"])
    get_peft_model(CLASSIFIER.from_pretrained(base), config).save_pretrained(adapter)
    job = {"model_name_or_path": base, "dataset": write_jsonl(tmp_path / "rows", labelled("World", "World", "Sports"))}
    alone = run("classify", **job, output_dir=tmp_path / "alone")
    continued = run("classify", **job, adapter_name_or_path=adapter, output_dir=tmp_path / "continued")
    assert continued.steps[0]["loss"] == pytest.approx(alone.steps[0]["loss"], rel=1e-6)
    for folder in (continued.path, run("export", adapter_name_or_path=adapter, output_dir=tmp_path / "merged").path):
        assert [*transformers.AutoConfig.from_pretrained(folder).id2label.values()] == NEWS


def test_a_number_beyond_the_declared_classes_is_a_bad_row(load_rows, parquet):
    table = pyarrow.parquet.read_table(path := parquet(NEWS, [0, 1]))
    pyarrow.parquet.write_table(table.set_column(1, "label", [[0, 3]]), path)
    with pytest.raises(UserError, match="row 2: field 'label' is 3, and its ClassLabel has 3 classes"):
        load_rows("classify", path)


@pytest.mark.parametrize(
    ("stored", "names", "classes", "have_a_head"),
    [
        (["BUSINESS", "SPORTS", "WORLD"], ["BUSINESS", "SPORTS", "WORLD"], [2, 1, 0], True),
        (["LABEL_0", "LABEL_1", "LABEL_2"], NEWS, [0, 1, 2], True),
        (["LABEL_0", "LABEL_1"], NEWS, [0, 1, 2], False),
        (["red", "green", "blue"], NEWS, [0, 1, 2], False),
    ],
)
def test_a_stored_head_is_met_by_name_and_by_number_only_if_it_has_no_names(
    load_rows, parquet, stored, names, classes, have_a_head
):
    labels = choose(data := load_rows("classify", parquet(NEWS, [0, 1, 2])), stored)
    assert (labels.names, classes_of(data.train, labels), labels.have_a_head) == (names, classes, have_a_head)


def test_a_run_does_not_resume_on_the_same_rows_with_their_classes_in_another_order(saved, tmp_path):
    path = tmp_path / "rows.parquet"
    job = {"model_name_or_path": saved("bert"), "dataset": path, "output_dir": tmp_path / "out"}
    with_classes(NEWS, [0, 1, 2]).to_parquet(path)
    run("classify", **job)
    with_classes(NEWS[::-1], [2, 1, 0], ["row 0", "row 1", "row 2"]).to_parquet(path)
    with pytest.raises(UserError, match="classes that the training files declare"):
        run("classify", **job, num_train_epochs=5, resume_from_checkpoint="auto")


def test_other_recipes_read_a_class_label_as_its_number(load_rows, parquet):
    (row,) = load_rows("sft", parquet(NEWS, [2]), columns="prompt=text,response=label").train
    assert stock.TOKENIZER.decode(row.ids[row.trained]) == "2<|im_end|>"


@pytest.mark.parametrize("family", ["distilbert", "llama"])
def test_an_adapter_predicts_the_declared_names_in_a_stock_pipeline(saved, parquet, tmp_path, family):
    job = {"model_name_or_path": saved(family), "dataset": parquet(NEWS, [0, 1, 2]), "output_dir": tmp_path / "out"}
    folder = run("classify", **job, num_train_epochs=60, learning_rate=3e-3, save_steps=0).path
    config = json.loads((folder / "config.json").read_text())
    assert config["id2label"] == {"0": "World", "1": "Sports", "2": "Business"}
    model = AutoPeftModelForSequenceClassification.from_pretrained(
        folder, id2label=dict(enumerate(NEWS)), pad_token_id=config["pad_token_id"]
    )
    classify = transformers.pipeline("text-classification", model, tokenizer=str(folder), device="cpu")
    assert [found["label"] for found in classify(["row 0", "row 1", "row 2"], batch_size=3)] == NEWS
