"""`dry_run`: what a run would do and hold, printed from a model that has no weights."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields, replace
from typing import Any

from rich import box
from rich.padding import Padding
from rich.table import Table

from shardtune.cluster.memory import GIB, Fit, Memory, Workload, can_load, fit, on_the_host
from shardtune.console import table_console
from shardtune.data.examples import Examples
from shardtune.engine.budget import ON_A_CPU
from shardtune.engine.rates import warn_of_the_anneal
from shardtune.engine.timeline import Timeline
from shardtune.engine.workload import workload
from shardtune.model.experts import has_stacked_experts
from shardtune.model.stored import stored_names
from shardtune.model.task_head import poolers
from shardtune.objectives.tokens import TokenObjective, unwrapped
from shardtune.optim.groups import Group, groups_table
from shardtune.optim.schedule import Anneal, anneal_targets, warmup_steps
from shardtune.optim.setup import schedule_for
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.options.training import PLATEAU

_POOLER = "That takes the weights, which are not here, to have a pooler. One that they lack would be trained whole."


def print_plan(
    options: RecipeOptions,
    sharding: Sharding,
    data: Examples,
    timeline: Timeline,
    model: Any,
    objective: TokenObjective,
    groups: Sequence[Group],
) -> None:
    work = workload(options, sharding, data, timeline, model, objective, groups)
    lighter = workload(options.replace(gradient_checkpointing=True), sharding, data, timeline, model, objective, groups)
    trained, total = sum(work.trained), sum(work.trained) + work.frozen
    parts: list[Any] = [
        "Dry run: no weights are loaded, and nothing is written to output_dir.",
        "\nEXACT" + " (apart from the data's counts: a stream's size is not known)" * bool(data.stream),
        f"Parameters: {total:,} in all, and {trained:,} of them trained ({trained / total:.3%}).",
        *[_POOLER] * (options.recipe == "classify" and bool(poolers(unwrapped(model))) and not stored_names(options)),
        groups_table(groups),
        data.describe(),
        *_schedule(options, data, timeline, groups),
        "\nESTIMATED",
        *_memory(
            options, sharding, work, lighter, objective._bytes_per_token() is not None, has_stacked_experts(model)
        ),
    ]
    console = table_console()
    for part in parts:
        console.print(
            part if isinstance(part, str) else Padding(part, (1, 0), expand=False), soft_wrap=isinstance(part, str)
        )


def planned_rates(
    options: RecipeOptions, timeline: Timeline, groups: Sequence[Group], steps: set[int]
) -> dict[int, list[float]]:
    """Each group's rate in these steps, if none is skipped and no plateau is met. It warns of what the run would."""
    schedule = schedule_for(groups, options, timeline.total_steps)
    warn_of_the_anneal(schedule, groups, options, timeline)
    targets, plan, rates = options.swa_lrs and anneal_targets(options.swa_lrs, groups), timeline.snapshots, {}
    for step in sorted(steps):
        schedule.advances = step - 1
        rates[step] = schedule.rates()
        if targets and plan and step >= plan.first_step:
            schedule.advances = plan.first_step - 1
            anneal = Anneal(schedule.rates(), targets, options)
            anneal.advances = sum(snapshot < step for snapshot in plan.steps)
            rates[step] = anneal.rates()
    return rates


def _schedule(options: RecipeOptions, data: Examples, timeline: Timeline, groups: Sequence[Group]) -> Iterator[Any]:
    total, plan, batch = timeline.total_steps, timeline.snapshots, options.global_batch_size or 1
    per_epoch, warmup = data.steps_per_epoch(batch), warmup_steps(options, total)
    epochs = f", and {per_epoch:,} to an epoch" if per_epoch else ""
    yield f"Steps: {total:,}, of up to {batch:,} rows each{epochs}."
    anneals = options.swa_lrs and not (plan and plan.count == 1 and options.swa_anneal)
    later = f" From step {plan.first_step:,} it anneals to swa_lrs." if plan and anneals else ""
    falls = " The rates are those before any plateau." * (options.lr_scheduler_type == PLATEAU)
    yield f"Schedule: {options.lr_scheduler_type}, with {warmup:,} steps of warm-up.{later}{falls}"
    shown = {1, warmup + 1, *(total * quarter // 4 for quarter in range(1, 5)), plan.first_step if plan else 1}
    rates = planned_rates(options, timeline, groups, {step for step in shown if 1 <= step <= total})
    table = _table("rate at step", *(f"{step:,}" for step in rates))
    for number, group in enumerate(groups):
        table.add_row(group["name"], *(f"{own[number]:.3g}" for own in rates.values()))
    yield table
    if plan:
        steps = [f"{step:,}" for step in plan.steps]
        listed = "; ".join(steps if len(steps) <= 12 else [*steps[:4], "...", *steps[-2:]])
        yield f"SWA: {plan.count:,} snapshot{'s' * (plan.count > 1)}, after step {listed}."
    else:
        yield "SWA: off."
    if os.path.exists(options.output_dir) or options.resume_from_checkpoint not in (None, "auto"):
        yield "This is the whole run, from its first step. No checkpoint has been read."


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    return table


def _memory(
    options: RecipeOptions, sharding: Sharding, work: Workload, lighter: Workload, is_lean: bool, has_experts: bool
) -> Iterator[Any]:
    ranks, room = sharding.ranks, options.gpu_memory * GIB

    def fits(load: Workload, tokens: int | None = None) -> list[Fit]:
        return [
            fit(load, stage, ranks, room, tokens or (None if options.gpus_per_node else ON_A_CPU)) for stage in range(4)
        ]

    def lowest(load: Workload) -> Fit | None:
        needs = 3 if load.offloads_weights else int(load.offloads_optimizer)
        return next((found for found in fits(load)[needs:] if found.fits), None)

    nodes, gpus = options.nodes, options.gpus_per_node or 0
    devices = f"{nodes} node{'s' * (nodes > 1)} with {gpus} GPU{'s' * (gpus > 1)}"
    devices = devices if gpus else f"{nodes} CPU rank{'s' * (nodes > 1)}"
    yield f"GiB on each device, for {devices} of {options.gpu_memory:g} GiB, in {options.dtype}:"
    shown = fits(work, options.micro_batch_tokens)
    table = _table("zero_stage", *(f"{found.stage}{' (chosen)' * (found.stage == sharding.stage)}" for found in shown))
    for part, sizes in zip(fields(Memory), zip(*(astuple(found.memory) for found in shown), strict=True), strict=True):
        table.add_row(part.name, *map(_gib, sizes))
    table.add_row("total", *(_gib(found.memory.total) for found in shown))
    table.add_row("micro_batch_tokens", *(f"{found.micro_batch_tokens:,}" for found in shown))
    table.add_row("fits in 90%", *("yes" if found.fits else "no" for found in shown))
    if any(hosted := [on_the_host(work, found.stage, ranks) for found in shown]):
        table.add_row("on the host", *map(_gib, hosted))
    yield table
    yield "Weights, gradients, optimizer and average follow from the counts. Buffers and activations are estimates" + (
        "." if is_lean else ", and rough ones for this model and these options."
    )
    if any(hosted):
        yield "On the host is what each rank offloads, and its snapshots. The process itself needs a few GiB more."
    if (whole := 4 * sum(work.trained)) >= GIB:
        yield f"At each save, the first rank's host also holds the trained weights whole: {_gib(whole)} GiB or more."

    if not can_load(work, room):
        yield f"No stage fits: a quantised base loads whole on each device, and takes {_gib(work.frozen_bytes)} GiB."
        yield "Try a larger device, or zero_stage 3 without quantization_bit."
    elif best := lowest(work):
        yield _recommended(best, options, sharding)
    elif best := lowest(lighter):
        yield "No stage fits as the options stand."
        yield f"{_recommended(best, options, sharding)} --gradient_checkpointing true"
    else:
        smaller = "a larger device" if options.quantization_bit == 4 or has_experts else "quantization_bit 4"
        ways = ["a lower cutoff_len", "finetuning_type lora" if options.finetuning_type == "full" else smaller]
        more = (count * ranks for count in (2, 4, 8, 16, 32, 64))
        if enough := next((count for count in more if fit(lighter, 3, count, room).fits), None):
            ways.insert(0, f"{enough} devices with zero_stage 3 and gradient_checkpointing")
        if options.gpus_per_node and lowest(replace(lighter, offloads_optimizer=True, offloads_weights=True)):
            ways.append("deepspeed zero3_offload")
        yield f"No stage fits, even with gradient_checkpointing. Try {', or '.join(ways)}."


def _recommended(best: Fit, options: RecipeOptions, sharding: Sharding) -> str:
    """A DeepSpeed file's stage cannot be overridden."""
    how = ""
    if options.deepspeed and best.stage != sharding.stage:
        is_needed = sharding.offloads("optimizer") or (best.stage == 3 and sharding.node_size > 1)
        how = f", with a copy of {options.deepspeed} that names this stage" if is_needed else ", without --deepspeed"
    return f"Recommended{how}: --zero_stage {best.stage} --micro_batch_tokens {best.micro_batch_tokens}"


def _gib(size: float) -> str:
    if size >= GIB / 10 or not size:
        return f"{size / GIB:,.2f}"
    return f"{size / GIB:.3f}" if size >= GIB / 1000 else "<0.001"
