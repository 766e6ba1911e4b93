"""`predict`: an answer to each row's prompt, and their scores. Every rank must make each call."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from shardtune.callbacks.logging import as_json_lines
from shardtune.callbacks.stopping import StopRequests
from shardtune.console import say, warn
from shardtune.data.cache_folder import cache_folder
from shardtune.data.formats.conversations import Conversations
from shardtune.data.formats.preferences import Preferences
from shardtune.data.questions import Question, questions_of_sources, set_names
from shardtune.data.sources.source import find_sources
from shardtune.distributed.cluster import Cluster, noticing_lost_ranks
from shardtune.errors import Stopped, UserError, counted, some_of
from shardtune.generation.end_tokens import stop_tokens
from shardtune.generation.generator import Answers, Generator, longest_answer
from shardtune.generation.metrics import Scorer
from shardtune.generation.predictions import AnswerReader, Prediction
from shardtune.inference.answering import Answering, join
from shardtune.inference.saved_answers import EARLIER_CALLS, PREDICTIONS, RESULTS, SavedAnswers
from shardtune.model.fingerprint import source_fingerprints
from shardtune.options.inference import PredictOptions
from shardtune.output.atomic import write_atomically, write_json, writing

_SECONDS_BETWEEN_LINES = 10


def predict(options: PredictOptions, saved: SavedAnswers) -> dict[str, float]:
    answering, scorer = Answering(options), Scorer(options)
    data = options.data_options(answering.system)
    found = find_sources(data, Conversations(answering.tokenizer, data), cache_folder(None), bool(options.eval_dataset))
    sources, pairs = [replace(one, most=options.max_samples) for one in found], Preferences(answering.tokenizer, data)
    if not (questions := [*questions_of_sources(sources, pairs, answering.prompter, options.skip_bad_rows)]):
        raise UserError(f"{some_of(source.name for source in sources)} has no row to answer.")
    limit, cluster = longest_answer(answering.config, questions, options.max_new_tokens), join(options)
    say(f"{cluster.describe()} {answering.describe()}")
    say(f"Answering {counted(len(questions), 'prompt')} of {some_of(source.name for source in sources)}.")
    if unread := dict.fromkeys(repr(name) for question in questions for name in question.conversation.unused):
        say(f"Fields that are not read: {some_of(unread)}. If one holds the label, give --columns response=FIELD.")
    identity, answers, scores = _identity(options, answering, questions, limit, cluster), Answers(), {}
    with noticing_lost_ranks(), ExitStack() as stack:
        cluster.require_same(identity["prompts"], "data")
        with cluster.together():
            if cluster.is_first:
                stack.enter_context(saved.held())
                answers = saved.earlier(identity)
        if answers := cluster.broadcast(answers, 0):
            say(f"{len(answers):,} are saved in {saved.folder} already.")
        generator = answering.load(cluster)
        with cluster.together():
            if cluster.is_first:
                saved.begin(identity, answers)
        _generate(generator, questions, answers, limit, options, saved, cluster)
        with cluster.together():
            if cluster.is_first:
                reader = AnswerReader(answering.template, stop_tokens(answering.model))
                predictions = [reader.read(question, answers[number]) for number, question in enumerate(questions)]
                _write(predictions, saved)  # first, so that a fault in the user's metrics loses nothing
                scores = scorer.scores(predictions, set_names(sources) * options.eval_on_each_dataset)
                _report(scores, predictions, answering, saved, [source.name for source in sources])
        return cluster.broadcast(scores, 0)


def _identity(
    options: PredictOptions, answering: Answering, questions: Sequence[Question], limit: int, cluster: Cluster
) -> dict[str, Any]:
    """All that decides the answers' tokens, apart from rounding."""
    prompts = hashlib.sha256()
    for question in questions:
        prompts.update(len(question.prompt).to_bytes(8) + question.prompt.tobytes())
        prompts.update("".join(image.digest for image in question.images).encode())
    return {
        "model": source_fingerprints(answering.spec),
        "precision": [cluster.dtype, answering.spec.quantization_bit],
        "prompts": prompts.hexdigest(),
        "max_new_tokens": limit,
        "sampling": [options.temperature, options.top_p, options.seed] if options.do_sample else None,
    }


def _generate(
    generator: Generator,
    questions: Sequence[Question],
    answers: Answers,
    limit: int,
    options: PredictOptions,
    saved: SavedAnswers,
    cluster: Cluster,
) -> None:
    """Completes `answers`."""
    stops, size = (
        StopRequests(saved.folder, cluster),
        generator.batch_size(options.per_device_eval_batch_size, questions),
    )
    said_at = time.monotonic()
    with stops.listening():
        for found in generator.rounds(questions, size, limit, {*answers}):
            answers |= found
            with cluster.together():
                if cluster.is_first:
                    saved.add(found)
            progress = f"{len(answers):,} of {len(questions):,} prompts"
            if time.monotonic() - said_at >= _SECONDS_BETWEEN_LINES:
                say(f"Answered {progress}.")
                said_at = time.monotonic()
            try:
                if len(answers) < len(questions):
                    stops.check()
            except Stopped as stop:
                raise stops.answer(stop, f"after {progress}, whose answers are saved") from None
    if cluster.is_first:
        stops.clear()


def _write(predictions: Sequence[Prediction], saved: SavedAnswers) -> None:
    with writing(saved.folder):
        for name, is_last in ((EARLIER_CALLS, False), (PREDICTIONS, True)):
            if records := [one.record for one in predictions if one.question.is_last == is_last]:
                write_atomically(saved.folder / name, as_json_lines(records, ensure_ascii=False))


def _report(
    scores: dict[str, float],
    predictions: Sequence[Prediction],
    answering: Answering,
    saved: SavedAnswers,
    data: list[str],
) -> None:
    rows, spec = [one for one in predictions if one.question.is_last], answering.spec
    facts = {"model_name_or_path": spec.model_name_or_path, "adapter_name_or_path": spec.adapter_name_or_path}
    metrics = {f"predict_{name}": value for name, value in scores.items()}
    with writing(saved.folder):
        write_json(
            saved.folder / RESULTS,
            {"format_version": 1, **facts, "dataset": data, "predict_rows": len(rows), **metrics},
        )
    if cut := sum(not one.is_finished for one in rows):
        warn(f"{cut:,} of {len(rows):,} answers had not ended at max_new_tokens, and are cut off.")
    say("  ".join(f"{name} {value:.4f}" for name, value in scores.items()))
    say(f"Saved the predictions in {saved.folder / PREDICTIONS}.")
