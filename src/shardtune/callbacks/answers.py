"""`predict_with_generate`: the scores of generated answers in each evaluation, and the result's answers in a file."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from shardtune.data.questions import Question
from shardtune.distributed.cluster import Cluster
from shardtune.engine.callback import Callback, Metrics
from shardtune.engine.loop import Loop
from shardtune.errors import BadData, UserError
from shardtune.generation.generator import Answers, Generator
from shardtune.generation.metrics import Scorer, Scores
from shardtune.generation.predictions import AnswerReader

EVAL_PREDICTIONS = "eval_predictions.jsonl"
_KEPT_FROM_BEFORE = 20  # answers of the starting weights, which each checkpoint carries


def _key(record: dict[str, Any], question: Question) -> str:
    return hashlib.sha256("".join([record["prompt"], *(one.digest for one in question.images)]).encode()).hexdigest()


class GeneratedAnswers(Callback):
    """Every rank must make each call. Only the first has the texts."""

    def __init__(
        self,
        questions: Sequence[Question],
        generator: Generator,
        reader: AnswerReader,
        scorer: Scorer,
        size: int,
        limit: int,
        cluster: Cluster,
    ) -> None:
        self._questions, self._generator, self._reader, self._scorer = questions, generator, reader, scorer
        self._size, self._limit, self._cluster = generator.batch_size(size, questions), limit, cluster
        self._latest: list[dict[str, Any]] | None = None
        self._before: dict[str, str] = {}  # by the prompt's digest, since a resumed run may have other rows

    def scores(self, set_names: Sequence[str], before_batch: Callable[[], None]) -> Scores:
        """Of the weights that the model holds."""
        answers, scores, self._latest = Answers(), Scores(), None
        for found in self._generator.rounds(self._questions, self._size, self._limit):
            answers |= found
            before_batch()
        self._latest = []
        try:
            with self._cluster.together():
                if self._cluster.is_first:
                    read = [self._reader.read(one, answers[number]) for number, one in enumerate(self._questions)]
                    self._latest = [one.record for one in read if one.question.is_last]
                    scores = self._scorer.scores(read, set_names)
        except UserError as error:  # all ranks have it, so the run can still be saved
            raise BadData(str(error)) from None
        return self._cluster.broadcast(scores, 0)

    def on_evaluation(self, trainer: Loop[Any], line: Metrics) -> None:
        if not trainer.step and self._latest:
            self._before = {key: record["predict"] for record, key in self._keyed()[:_KEPT_FROM_BEFORE]}

    def records(self) -> list[dict[str, Any]]:
        """Once the model holds the result, which is what a run evaluates last. The first ones also have `before`."""
        if self._latest is None:  # that was in an earlier launch
            self.scores((), lambda: None)
        keyed = self._keyed()
        return [record | ({"before": self._before[key]} if key in self._before else {}) for record, key in keyed]

    def _keyed(self) -> list[tuple[dict[str, Any], str]]:
        asked = (question for question in self._questions if question.is_last)
        return [(record, _key(record, question)) for record, question in zip(self._latest or (), asked, strict=False)]

    def state_dict(self) -> dict[str, Any]:
        return {"before": self._before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._before = state["before"]
