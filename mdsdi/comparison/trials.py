"""Carrying out a comparison's trials: linear heads are solved here, and methods train in workers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mdsdi.comparison.backbones import Embedded
from mdsdi.comparison.candidates import Candidate, Encoder, HeldOutScores
from mdsdi.comparison.holding_out import HeldOut
from mdsdi.comparison.runs import Announce, MethodRuns, Workspace, result_of, spread_of
from mdsdi.comparison.selection import ScoreRequest
from mdsdi.data.stored import StoredDataset
from mdsdi.errors import UserError, warn
from mdsdi.linear.folds import UNSCORED
from mdsdi.linear.probe_search import ProbeSearch, one_blas_thread
from mdsdi.methods.shared.linear import logit_spread
from mdsdi.planning.planner import Planner
from mdsdi.spec.records import read_arrays
from mdsdi.spec.runs import PREDICTIONS_FILE
from mdsdi.training.job import Job
from mdsdi.training.solving import search_for
from mdsdi.util.progress import track


class CandidateScorer:
    """The `Evidence` of a real dataset. Without any `backbones`, the methods train on pixels and there is no head."""

    def __init__(
        self,
        workspace: Workspace,
        dataset: StoredDataset,
        held_out: HeldOut,
        backbones: Mapping[Encoder, Embedded],
        method_names: Sequence[str],
        seeds: Sequence[int],
        announce: Announce,
    ) -> None:
        self.workspace = workspace
        self.dataset = dataset
        self.held_out = held_out
        self.method_names = method_names
        self.seeds = seeds
        self.announce = announce
        self.folds = held_out.folds
        self.metric: str = workspace.config.training.select_by
        self.backbones: dict[Encoder, Embedded] = {}
        self.searches: dict[Candidate, ProbeSearch] = {}
        self.planners: dict[Candidate, Planner] = {}
        self.tuned: list[Candidate] = []
        self.add_heads(backbones)

    def add_heads(self, backbones: Mapping[Encoder, Embedded]) -> None:
        self.backbones |= backbones
        for encoder, embedded in backbones.items():
            for name, spec in embedded.heads.items():
                try:
                    search = search_for(
                        spec, self.workspace.store, embedded.features, self.folds, self.workspace.info.classes
                    )
                except UserError as error:
                    if name == "probe" or spec.settings["descriptions"]:
                        raise
                    warn(f"The heads from class names are left out. {error}")
                    break
                self.searches[Candidate(name, *encoder)] = search

    def add_tuned(self, candidate: Candidate, planner: Planner, held_out: Sequence[Sequence[int]]) -> None:
        """Train it without each of these sets of folds, all side by side. It takes no part if that fails."""
        jobs = [self.planned(planner, candidate.method, folds, self.seeds[0]) for folds in held_out]
        self.workspace.train([job for job in jobs if not job.slot.finished])
        self.planners[candidate] = planner
        self.tuned.append(candidate)

    def best_score(self) -> float:
        """Of the heads and the tunings so far."""
        every_fold = tuple(range(self.folds.count))
        with one_blas_thread():
            standings = self.score([ScoreRequest(candidate, every_fold) for candidate in (*self.heads, *self.tuned)])
        return max(self.folds.average(standing.by_site) for standing in standings if standing)

    @property
    def heads(self) -> list[Candidate]:
        return list(self.searches)

    def methods(self, head: Candidate | None) -> list[Candidate]:
        config = self.backbones[head.encoder].config if head else self.workspace.config
        candidates = []
        for name in self.method_names:
            planner = Planner(config, name)
            backbone = planner.spec(self.workspace.dataset, None, 0).backbone
            candidates.append(Candidate(name, *Encoder.of(backbone)))
            self.planners[candidates[-1]] = planner
        return candidates

    def score(self, requests: Sequence[ScoreRequest]) -> list[HeldOutScores | None]:
        of_methods = [request for request in requests if request.candidate in self.planners]
        jobs = [job for request in of_methods for seeds in self._jobs(request).values() for job in seeds]
        if missing := list({job.slot: job for job in jobs if not job.slot.finished}.values()):
            self.announce(missing)
            self.workspace.train(missing)
        return [self._held_out_scores(request) for request in track(requests, "Scoring candidates", len(requests))]

    def planned(self, planner: Planner, name: str, folds: Sequence[int], seed: int) -> Job:
        held_out = np.array(self.workspace.domains)[np.isin(self.folds.fold_of_site, folds)].tolist()
        return self.workspace.planned(planner, name, held_out, seed)

    def job(self, candidate: Candidate, folds: Sequence[int], seed: int, unseen: int | None = None) -> Job:
        """A method's run without these folds. Its settings owe nothing to the fold `unseen`."""
        job = self.planned(self.planners[candidate], candidate.method, folds, seed)
        probe = self.searches.get(candidate._replace(method="probe"))
        if probe is None or candidate in self.tuned:
            return job
        # The probe's penalty, for features that an adapter scales to length √width and a loss that is a mean.
        strength = probe.strength(frozenset() if unseen is None else frozenset([unseen]))
        images = max(1, len(self.folds.training_rows(folds)))
        decay = float(f"{probe.features.shape[1] / ((strength or 1) * images):.2g}")
        spec = job.spec
        backbone = replace(spec.backbone, weight_decay=spec.backbone.weight_decay or decay)
        training = replace(spec.training, balance_classes=spec.training.balance_classes or self.metric != "accuracy")
        return replace(job, spec=replace(spec, backbone=backbone, training=training))

    def _jobs(self, request: ScoreRequest) -> dict[int, list[Job]]:
        """By fold. The choice without a fold rests on one seed, as a tuning does."""
        if request.without is None:
            seeds = self.seeds[:1] if request.candidate in self.tuned else self.seeds
            return {f: [self.job(request.candidate, [f], seed, f) for seed in seeds] for f in request.folds}
        if self.folds.count == 2:  # no third is left to train on
            return {request.without: [self.job(request.candidate, [request.without], self.seeds[0], request.without)]}
        return {
            f: [self.job(request.candidate, [f, request.without], self.seeds[0], request.without)]
            for f in request.folds
        }

    def _held_out_scores(self, request: ScoreRequest) -> HeldOutScores | None:
        if request.candidate in self.planners:
            jobs = self._jobs(request)
            if any(result_of(job).status == "diverged" for seeds in jobs.values() for job in seeds):
                return None
            if request.without in jobs:
                return self._by_validation(request, jobs[request.without][0])
            predictions = np.stack([self._logits(jobs, seed).argmax(1) for seed in range(len(jobs[request.folds[0]]))])
        elif request.without is None:
            predictions = self.held_out_logits(request.candidate).argmax(1)[None]
        else:
            predictions = self.searches[request.candidate].trial_predictions(frozenset([request.without]))[None]
        asked = np.isin(self.folds.of_image, request.folds)
        return HeldOutScores.of(self.folds, self.metric, np.where(asked, predictions, UNSCORED))

    def _by_validation(self, request: ScoreRequest, job: Job) -> HeldOutScores:
        """A single source judges a run by the images that it kept back."""
        result = result_of(job)
        validation = result.validation_at(result.selected_step or 0)
        asked = np.where(np.isin(self.folds.fold_of_site, request.folds), 1.0, np.nan)[None]
        return HeldOutScores(asked * validation.merit[0], asked * validation.accuracy)

    def _logits(self, jobs: Mapping[int, Sequence[Job]], seed: int) -> np.ndarray:
        """Of each fold's images, by its job at that position. Other images get zeros."""
        logits = np.zeros((len(self.folds.labels), len(self.workspace.info.classes)), np.float32)
        for fold, seeds in jobs.items():
            rows = np.concatenate([self.dataset.rows_of(domain) for domain in seeds[seed].spec.held_out])
            stored = read_arrays(seeds[seed].slot.folder / PREDICTIONS_FILE, "predictions")[0]["logits"]
            in_fold = self.folds.of_image[rows] == fold
            logits[rows[in_fold]] = stored[in_fold]
        return logits

    def held_out_logits(self, candidate: Candidate) -> np.ndarray:
        """Of every image, from the first seed's model without its fold."""
        if candidate.members:
            return np.asarray(np.mean([self.scaled_logits(member) for member in candidate.members], 0))
        if candidate in self.planners:
            return self._logits(self._jobs(ScoreRequest(candidate, tuple(range(self.folds.count)))), 0)
        return self.searches[candidate].held_out_logits()

    def scaled_logits(self, member: Candidate) -> np.ndarray:
        """As `held_out_logits`, with each fold's divided by the spread that its model has on its own sources."""
        spreads = []
        for fold in range(self.folds.count):
            if member in self.tuned:
                spreads.append(spread_of(self.job(member, [fold], self.seeds[0])))
            else:
                search = self.searches[member]
                sources = search.features[self.folds.training_rows([fold])]
                spreads.append(logit_spread(search.head(frozenset([fold])).logits(sources)))
        return self.held_out_logits(member) / np.array(spreads, np.float32)[self.folds.of_image, None]

    def runs(self, candidates: Sequence[Candidate]) -> MethodRuns:
        """The runs behind the table's rows of methods."""
        outer = {}
        for candidate in candidates:
            if candidate in self.planners:
                jobs = self._jobs(ScoreRequest(candidate, tuple(range(self.folds.count))))
                sites = zip(self.workspace.domains, self.folds.fold_of_site, strict=True)
                outer[candidate.method] = {site: [result_of(job) for job in jobs[fold]] for site, fold in sites}
        return MethodRuns(self.workspace.info, outer)
