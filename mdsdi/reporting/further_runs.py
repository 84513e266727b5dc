"""The records that the paper has no cell for: variants, controls and other images, each set against ERM."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from mdsdi.errors import listed
from mdsdi.linear.stats import PairedTest, paired_test, spread
from mdsdi.pages.tables import Table, TableCell
from mdsdi.reporting.captions import budget_text
from mdsdi.reporting.probe import COLLAPSED_BELOW, SPREAD_OF, collapsed
from mdsdi.reporting.published import table_with
from mdsdi.reporting.recorded import has_two_settings, study_of_row
from mdsdi.reporting.run_records import RunRecord
from mdsdi.reporting.study import Estimate, MethodRow, averaged, budget
from mdsdi.spec.method_names import CONTROL, label


@dataclass(frozen=True)
class FurtherRow:
    """The runs of one name, dataset and budget. `method` is what that name trains.

    `accuracy` and `balanced` have each seed's mean over the `held_out` domains, unless there is a `problem`. `spreads`
    has the mean for each set of features, and `collapses` counts the runs in which one of them collapsed.
    The leads over ERM and the control are in balanced accuracy.
    """

    dataset: str
    title: str
    name: str
    method: str
    held_out: list[str]
    steps: int
    budget: str
    problem: str | None
    accuracy: list[float]
    balanced: list[float]
    runs: int
    spreads: dict[str, float]
    collapses: int
    over_erm: PairedTest | None = None
    over_control: PairedTest | None = None


@dataclass(frozen=True)
class _Entrant:
    row: FurtherRow
    balanced_by_env: dict[str, Estimate]


def further_rows(records: Iterable[RunRecord]) -> list[FurtherRow]:
    """ERM and mDSDI stand beside them wherever they share the images and the budget."""
    groups: dict[tuple[object, ...], dict[str, RunRecord]] = defaultdict(dict)
    for record in records:
        groups[record.dataset.name, record.dataset.fingerprint, budget(record.run.result.spec.backbone)][record.key] = (
            record
        )
    rows = []
    for group in groups.values():
        names = {record.run.name for record in group.values() if not _has_a_cell(record)}
        if not names:
            continue
        by_name = defaultdict(list)
        for record in group.values():
            if record.run.name in names | {"erm", "mdsdi"}:
                by_name[record.run.name].append(record)
        entrants = {name: _entrant(found) for name, found in by_name.items()}
        compared = [_with_leads(entrant, entrants) for entrant in entrants.values()]
        rows += sorted(compared, key=lambda row: (row.method not in ("erm", CONTROL), row.method, row.name))
    return rows


def _has_a_cell(record: RunRecord) -> bool:
    return bool(table_with(record.dataset.name, record.run.name, record.run.env))


def _entrant(records: list[RunRecord]) -> _Entrant:
    study = study_of_row(records)
    dataset = records[0].dataset.name
    first = records[0].run
    row = MethodRow(first.name)
    envs = sorted({record.run.env for record in records})
    by_env = {env: study.cell(dataset, row, env, lambda run: run.scores["validation"].balanced) for env in envs}
    accuracy = averaged([study.cell(dataset, row, env) for env in envs])
    runs = accuracy.runs
    problem = "mixed settings" if has_two_settings(records, runs) else accuracy.problem
    spread_names = [name for name in runs[0].probe if name.startswith(SPREAD_OF)]
    found = FurtherRow(
        dataset=dataset,
        title=study.title(dataset),
        name=first.name,
        method=first.result.spec.wrapped_name,
        held_out=envs,
        steps=first.result.spec.backbone.steps,
        budget=budget_text(first.result.spec, searched=any(record.run.draw for record in records)),
        problem=problem,
        accuracy=accuracy.values,
        balanced=averaged(list(by_env.values())).values,
        runs=len(runs),
        spreads={name: fmean(run.probe[name] for run in runs if name in run.probe) for name in spread_names},
        collapses=sum(bool(collapsed(run.probe)) for run in runs),
    )
    return _Entrant(found, by_env)


def _with_leads(ours: _Entrant, entrants: dict[str, _Entrant]) -> FurtherRow:
    over_control = _lead(ours, entrants.get(CONTROL)) if ours.row.method == "mdsdi" else None
    return replace(ours.row, over_erm=_lead(ours, entrants.get("erm")), over_control=over_control)


def _lead(ours: _Entrant, rival: _Entrant | None) -> PairedTest | None:
    """The pairs are the held-out domains, or the seeds of the only one."""
    if rival is None or rival is ours or ours.row.problem or rival.row.problem:
        return None
    by_env = []
    for env, estimate in ours.balanced_by_env.items():
        theirs = rival.balanced_by_env.get(env, Estimate()).by_seed
        if leads := [value - theirs[seed] for seed, value in estimate.by_seed.items() if seed in theirs]:
            by_env.append(leads)
    if not by_env:
        return None
    pairs = by_env[0] if len(by_env) == 1 else [fmean(leads) for leads in by_env]
    return paired_test(np.array(pairs))


def further_table(rows: Sequence[FurtherRow]) -> Table:
    lines = []
    budgets: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in rows:
        held_out = row.held_out[0] if len(row.held_out) == 1 else f"{len(row.held_out)} in turn"
        texts = [row.title, held_out, label(row.name), f"{row.steps:,}", str(len(row.accuracy))]
        texts += [row.problem or _mean_text(values) for values in (row.accuracy, row.balanced)]
        texts += [lead_text(row.over_erm), lead_text(row.over_control), _spreads_text(row)]
        lines.append([TableCell(text) for text in texts])
        budgets[row.title, row.budget].append(label(row.name))
    caption = (
        "From the runs in records/ that the paper does not print. Held-out accuracy (%), selected by source "
        "validation, ± the standard error over seeds. Balanced is the mean over classes, and a lead is in that. Its "
        "95% interval is Student's, paired by held-out domain, or by seed where there is one domain. The control is "
        f"ERM with two backbones. Features have COLLAPSED at under {COLLAPSED_BELOW:.0%} of the others' spread."
    )
    header = "Dataset,Held out,Method,Steps,Seeds,Accuracy,Balanced,Lead over ERM,Over the control,Spreads".split(",")
    notes = [f"{title}, {listed(names, None)}: {text}." for (title, text), names in budgets.items()]
    return Table("further-runs", "Further recorded runs", caption, header, lines, notes, labels=3)


def _mean_text(values: list[float]) -> str:
    error = spread(values, "standard_error")
    return f"{fmean(values):.1f}" + ("" if error is None else f" ± {error:.2f}")


def lead_text(lead: PairedTest | None) -> str:
    if lead is None:
        return ""
    if lead.testable:
        return f"{lead.difference:+z.1f} ({lead.low:+z.1f} to {lead.high:+z.1f})"
    return f"{lead.difference:+z.1f} ({'1 pair' if lead.pairs == 1 else 'no spread'})"


def _spreads_text(row: FurtherRow) -> str:
    text = ", ".join(f"{name.removeprefix(SPREAD_OF)} {value:.2f}" for name, value in row.spreads.items())
    return f"{text}; COLLAPSED in {row.collapses} of {row.runs}" if row.collapses else text
