"""The runs behind a recommendation."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from mdsdi.data.stored import DatasetInfo, read_info
from mdsdi.execution.jobs import embed_beforehand
from mdsdi.execution.local import train_locally
from mdsdi.planning.planner import Planner
from mdsdi.spec.config import Config
from mdsdi.spec.runs import RunResult, read_result
from mdsdi.store import Store
from mdsdi.training.job import Job
from mdsdi.util.errors import UserError, warn

# With fewer, holding out two leaves a single source, which most methods cannot take.
FEWEST_FOR_NESTING = 4


@dataclass(frozen=True)
class Trials:
    """By method. `outer` holds out each domain, once a seed. `inner` holds out a domain and one of its judges."""

    info: DatasetInfo
    outer: dict[str, dict[str, list[RunResult]]]
    inner: dict[str, dict[frozenset[str], RunResult]]


def judges(domains: Sequence[str], site: str) -> list[str]:
    """The other domains on which the choice is made, when `site` plays the new one."""
    if len(domains) < FEWEST_FOR_NESTING:
        return []
    at = domains.index(site)
    # Neighbours on a ring judge each other, so that one run serves both.
    return [domains[(at + step) % len(domains)] for step in (1, -1, 2)]


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Workers would otherwise run the caller's script again, unless it guards its top level."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class Comparison:
    """Every run is kept in the store, so a repeated or interrupted comparison trains only what is missing."""

    def __init__(
        self, config: Config, dataset: str, folder: Path, store: Store, methods: Sequence[str], seeds: Sequence[int]
    ) -> None:
        self.config, self.dataset, self.folder, self.store, self.seeds = config, dataset, folder, store, list(seeds)
        self.info = read_info(folder)
        self.domains = list(self.info.domains)
        if len(self.domains) < 2 or self.info.test_envs != self.domains:
            raise UserError(
                f"A comparison holds out each domain in turn, so it needs two or more that can be; this data has "
                f"{len(self.info.test_envs)}. Sort the images by site, or train on all of them with `mdsdi train`."
            )
        self.planners = {}
        for name in methods:
            planner = Planner(config, name)
            if (needed := planner.settings_class.min_sources) < len(self.domains):
                self.planners[name] = planner
            else:
                warn(f"{name} is left out: it needs {needed} domains besides the held-out one.")
        if not self.planners:
            raise UserError(f"None of these methods can train on {len(self.domains) - 1} domain(s). Add erm.")

    def job(self, method: str, held_out: Sequence[str], seed: int) -> Job:
        planner, held_out = self.planners[method], sorted(held_out, key=self.domains.index)
        spec = planner.spec(self.dataset, next(iter(held_out), None), seed)
        return Job(
            label=f"{method}, seed {seed}, {' and '.join(held_out) or 'no domain'} held out",
            spec=replace(spec, also_held_out=tuple(held_out[1:])),
            compute=self.config.compute,
            store=str(self.store.root),
            dataset=str(self.folder.absolute()),
            fingerprint=self.info.fingerprint,
            method_file=str(planner.file.absolute()) if planner.file else None,
        )

    def _train(self, jobs: Sequence[Job]) -> None:
        embed_beforehand(jobs)
        with _main_hidden():
            train_locally(jobs, self.config.compute, quiet=all(job.spec.backbone.kind == "frozen" for job in jobs))

    def trials(self, announce: Callable[[list[Job]], None] = lambda jobs: None) -> Trials:
        """`announce` is shown the jobs before any starts."""
        outer = {
            name: {site: [self.job(name, [site], seed) for seed in self.seeds] for site in self.domains}
            for name in self.planners
        }
        pairs = dict.fromkeys(frozenset((site, judge)) for site in self.domains for judge in judges(self.domains, site))
        most_sources = max(planner.settings_class.min_sources for planner in self.planners.values())
        inner: Mapping[str, dict[frozenset[str], Job]] = {
            name: {pair: self.job(name, list(pair), self.seeds[0]) for pair in pairs}
            for name in (self.planners if len(self.planners) > 1 and most_sources <= len(self.domains) - 2 else ())
        }
        jobs = [job for sites in outer.values() for seeds in sites.values() for job in seeds]
        jobs += [job for by_pair in inner.values() for job in by_pair.values()]
        announce(jobs)
        self._train(jobs)
        return Trials(
            self.info,
            {name: {site: list(map(_result, seeds)) for site, seeds in sites.items()} for name, sites in outer.items()},
            {name: {pair: _result(job) for pair, job in by_pair.items()} for name, by_pair in inner.items()},
        )

    def train_on_all(self, method: str) -> Job:
        job = self.job(method, [], self.seeds[0])
        self._train([job])
        if (result := _result(job)).status == "diverged":
            raise UserError(f"{job.label}: {result.summary}")
        return job


def _result(job: Job) -> RunResult:
    return read_result(job.slot.folder)
