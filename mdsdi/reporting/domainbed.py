"""A DomainBed sweep's results.jsonl files, and what its three rules select from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from mdsdi.errors import UserError, listed, warn
from mdsdi.util.progress import track

MOST_BYTES = 100_000_000
Rule = Literal["validation", "leave_one_out", "oracle"]
_ACCURACY = TypeAdapter[float](Annotated[float, Field(ge=0, le=1)])


class Arguments(BaseModel):
    dataset: str
    algorithm: str
    test_envs: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    trial_seed: int
    hparams_seed: int
    holdout_fraction: float = 0.2
    task: str = "domain_generalization"
    auto_lr: bool | None = None  # only train_autolr.py has this argument


class _OtherProtocolError(Exception):
    """The run is sound, and DomainBed's rules do not apply to it."""


class _Line(BaseModel):
    model_config = ConfigDict(extra="allow")

    args: Arguments
    hparams: dict[str, Any] = {}
    step: int


@dataclass(frozen=True)
class Checkpoint:
    """`inner` and `outer` are each domain's accuracy, from 0 to 1, on its 80% and its 20%."""

    args: Arguments
    hparams: dict[str, Any]
    step: int
    inner: list[float]
    outer: list[float]
    file: Path


class Place(NamedTuple):
    dataset: str
    algorithm: str
    test_env: int
    trial: int


class Choice(NamedTuple):
    merit: float
    checkpoint: Checkpoint


def read_sweep(folder: Path) -> list[Checkpoint]:
    files = sorted(file for file in folder.rglob("results.jsonl") if "__MACOSX" not in file.parts)
    found: list[Checkpoint] = []
    left_out = defaultdict[str, list[Path]](list)
    for file in track(files, "Reading", len(files)):
        try:
            found += list(_read(file))
        except _OtherProtocolError as reason:
            left_out[str(reason)].append(file)
    for why, runs in left_out.items():
        warn(f"{len(runs):,} run(s) {why} are left out: {listed(runs, 3)}.")
    if left_out and not found:
        raise UserError(f"That leaves no run under {folder}. Give a sweep of DomainBed's train.py.")
    if not found:
        raise UserError(f"There is no results.jsonl with a line in it under {folder}. Give a sweep's --output_dir.")
    owners: dict[object, Path] = {}
    for checkpoint in found:
        args = checkpoint.args
        run = (args.dataset, args.algorithm, frozenset(args.test_envs), args.trial_seed, args.hparams_seed)
        if (other := owners.setdefault(run, checkpoint.file)) != checkpoint.file:
            raise UserError(
                f"{other} and {checkpoint.file} are the same trial and draw of {args.algorithm} on {args.dataset}, "
                "perhaps from two sweeps. Give one sweep's folder, or move one of them away."
            )
    return found


def _read(file: Path) -> Iterable[Checkpoint]:
    if file.stat().st_size > MOST_BYTES:
        raise UserError(f"{file} is above {MOST_BYTES // 1_000_000} MB, which no run writes. Move it away.")
    for number, text in enumerate(file.read_text("utf-8-sig", "replace").split("\n"), 1):
        if not text.strip():
            continue
        try:
            line = _Line.model_validate_json(text)
            _check_protocol(line.args)
            values = line.model_extra or {}
            domains = list(takewhile(lambda index: f"env{index}_out_acc" in values, count()))  # noqa: B023
            inner, outer = (
                [_ACCURACY.validate_python(values.get(f"env{i}_{part}_acc")) for i in domains] for part in ("in", "out")
            )
        except ValidationError as error:
            raise UserError(f"{file}, line {number}: {_fault(error)}. Delete that line.") from None
        if max(line.args.test_envs) >= len(domains) or len(domains) < 2:
            raise UserError(f"{file}, line {number}: it lacks the accuracy of some domain. Delete that line.")
        yield Checkpoint(line.args, line.hparams, line.step, inner, outer, file)


def _check_protocol(args: Arguments) -> None:
    if args.auto_lr is not None:
        raise _OtherProtocolError("of train_autolr.py, which trains again on the validation images,")
    if args.task != "domain_generalization":
        raise _OtherProtocolError(f"of the task {args.task}, which sees the held-out images,")


def _fault(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return "cut short, or not JSON in UTF-8"
    return f"{'.'.join(map(str, first['loc'])) or 'an accuracy'}: {first['msg']}"


def select(checkpoints: Iterable[Checkpoint], rule: Rule) -> dict[Place, Choice]:
    """As in DomainBed, a tie goes to the earlier step and to the later draw."""
    draws: dict[Place, dict[int, list[Checkpoint]]] = defaultdict(lambda: defaultdict(list))
    for checkpoint in checkpoints:
        args = checkpoint.args
        for env in args.test_envs:
            draws[Place(args.dataset, args.algorithm, env, args.trial_seed)][args.hparams_seed].append(checkpoint)
    chosen = {}
    for place, by_draw in draws.items():
        latest_first = sorted(by_draw, reverse=True)
        if choices := [choice for draw in latest_first for choice in _choices(by_draw[draw], place.test_env, rule)]:
            chosen[place] = max(choices, key=lambda choice: choice.merit)
    return chosen


def _choices(checkpoints: list[Checkpoint], env: int, rule: Rule) -> list[Choice]:
    """What one draw offers, in the order of its steps."""
    alone = [checkpoint for checkpoint in checkpoints if len(checkpoint.args.test_envs) == 1]
    if rule == "validation":
        return [Choice(float(np.mean(np.delete(checkpoint.outer, env))), checkpoint) for checkpoint in alone]
    alone.sort(key=lambda checkpoint: checkpoint.step)
    if rule == "oracle":
        return [Choice(checkpoint.outer[env], checkpoint) for checkpoint in alone[-1:]]
    left_out = {}
    for checkpoint in checkpoints:
        if len(checkpoint.args.test_envs) == 2:
            for other in set(checkpoint.args.test_envs) - {env}:
                left_out[checkpoint.step, other] = checkpoint.inner[other]
    times_logged = Counter(checkpoint.step for checkpoint in alone)
    choices = []
    for checkpoint in alone:
        keys = [(checkpoint.step, other) for other in range(len(checkpoint.inner)) if other != env]
        # DomainBed passes over a step that a restarted run logged twice.
        if times_logged[checkpoint.step] == 1 and all(key in left_out for key in keys):
            choices.append(Choice(float(np.mean([left_out[key] for key in keys])), checkpoint))
    return choices
