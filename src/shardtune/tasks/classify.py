"""Classification of a text or a pair of texts."""

from typing import Any

from shardtune.options.recipes import ClassifyOptions
from shardtune.tasks.base import Task


class ClassifyTask(Task):
    name = "classify"
    options = ClassifyOptions

    def row_format(self, options: Any, tokenizer: Any) -> Any:
        from shardtune.data.formats.labelled import LabelledTexts

        return LabelledTexts(tokenizer, options.cutoff_len)

    def check_data(self, run: Any) -> None:
        from shardtune.data.labels import choose_labels
        from shardtune.model.classifier_head import stored_labels

        self._labels = choose_labels(run.options, run.data, stored_labels(run.options))

    def model_class(self, config: Any) -> Any:
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification

    def prepare_model(self, run: Any, model: Any) -> None:
        from shardtune.model.classifier_head import fit_head

        fit_head(model, self._labels.names, self._labels.have_a_head, run.tokenizer.pad_token_id, run.options.seed)

    def objective(self, run: Any, model: Any) -> Any:
        from shardtune.objectives.classification import Classification

        return Classification(model, run.device, self._labels.ids, run.options.fast_path)
