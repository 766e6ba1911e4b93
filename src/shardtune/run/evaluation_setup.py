"""What a recipe adds to its trainer's evaluations: the named sets, and generated answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardtune.callbacks.answers import GeneratedAnswers
from shardtune.data.chat.prompting import Prompter, prompter_of
from shardtune.data.formats.chat_format import ChatFormat
from shardtune.data.loading import Examples
from shardtune.data.questions import answers_reason, questions_of_rows, set_names
from shardtune.engine.loop import Loop
from shardtune.errors import UserError
from shardtune.generation.end_tokens import stop_tokens
from shardtune.generation.generator import Generator, longest_answer
from shardtune.generation.metrics import Scorer
from shardtune.generation.predictions import AnswerReader
from shardtune.objectives.tokens import unwrapped
from shardtune.options.recipes import RecipeOptions
from shardtune.output.saved_run import trained_options
from shardtune.pretrained import load_config


def _prompter(options: RecipeOptions, data: Examples) -> Prompter | None:
    if not isinstance(data.row_format, ChatFormat):
        return None
    if not options.do_train:
        return prompter_of(
            data.row_format.template, trained_options(options.adapter_name_or_path or options.model_name_or_path)
        )
    prompter = Prompter(data.row_format.template)
    if not prompter.depends_on_the_answers():
        return prompter
    source = data.stream.sources[0] if data.stream else data.train.parts[0][0].source
    return replace(prompter, reasons=answers_reason(source, data.row_format))


class EvaluationSetup:
    """Making it needs no model, and refuses what cannot be done."""

    def __init__(self, options: RecipeOptions, data: Examples) -> None:
        self._options, parts = options, data.evaluation.parts
        self._names: Sequence[str] = set_names([table.source for table, _ in parts]) * options.eval_on_each_dataset
        self._sets = {name: own for name, own in zip(self._names, data.evaluation.ranges(), strict=False) if own}
        prompter = _prompter(options, data)
        self.answers_reason = prompter and prompter.reasons  # None if the template's prompt is the same either way
        if options.predict_with_generate:
            if not (prompter and isinstance(data.row_format, ChatFormat)):
                raise UserError(f"predict_with_generate needs conversations, and {options.recipe} reads other rows.")
            prompter.warn_of_other_servers()
            self._template, self._scorer = prompter.template, Scorer(options)
            self.questions = questions_of_rows(data.evaluation, data.row_format, prompter)
            self.limit = longest_answer(load_config(options), self.questions, options.max_new_tokens)

    def apply(self, trainer: Loop[Any]) -> GeneratedAnswers | None:
        """Every rank must call this."""
        options, model, trainer.eval_sets = self._options, unwrapped(trainer.model), self._sets
        if not options.predict_with_generate:
            return None
        generator = Generator(
            model, trainer.state.backend, options, options.seed, trainer.cluster, self._template.images
        )
        reader, size = AnswerReader(self._template, stop_tokens(model)), options.per_device_eval_batch_size
        answers = GeneratedAnswers(self.questions, generator, reader, self._scorer, size, self.limit, trainer.cluster)
        trainer.scorers.append(lambda before_batch: answers.scores(self._names, before_batch))
        trainer.callbacks.append(answers)
        return answers
