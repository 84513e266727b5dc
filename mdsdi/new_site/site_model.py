"""A saved model as `inspect` and `adapt` use it: images become features, and the sources' statistics are at hand."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mdsdi.data import marks
from mdsdi.data.decoding_warnings import DecodingWarnings
from mdsdi.data.images import UnreadableImageError, pixels_digest
from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.splits import split_sources
from mdsdi.data.stored import StoredDataset, as_units
from mdsdi.data.unlabelled import FoundImages
from mdsdi.errors import UserError, listed, warn
from mdsdi.evaluation.model_folder import MisfitError, model_file_in, read_calibration
from mdsdi.evaluation.prediction import load_classifier
from mdsdi.evaluation.reading import Reading
from mdsdi.linear.calibration import HOW_TO_ADD, Calibration, calibrate
from mdsdi.linear.folds import groups_across_sites
from mdsdi.linear.sample import in_real_mix, sample_rows
from mdsdi.methods.probe import LinearProbe
from mdsdi.methods.shared.linear import LinearHead, unit_length
from mdsdi.new_site.study import SourceStudy, read_statistics, study_sources
from mdsdi.spec.command_line import Changes, Place, settings_with_source
from mdsdi.spec.config import parse_without_methods
from mdsdi.spec.runs import AVERAGE, RESULT_FILE, read_result
from mdsdi.store import dataset_cache
from mdsdi.training.features import cached_features
from mdsdi.training.last_layer import LastLayer, typical_length
from mdsdi.training.scoring import SMALLEST_BATCH, batch_positions, evaluating, in_first_order
from mdsdi.util.files import as_text
from mdsdi.util.progress import track

Content = Callable[[int], bytes]
FEATURE_BATCH = 1024


@dataclass(frozen=True)
class SourceData:
    """The data that a model trained on, given as to `mdsdi train`."""

    source: Place
    changes: Changes = None
    params: Place | None = None

    def open(self) -> StoredDataset:
        values, name = settings_with_source(self.source, self.params, self.changes)
        recipe = recipe_for(parse_without_methods(values), name)
        if recipe.digits:
            raise UserError(f"{name} holds raw digits, and this command reads pictures. Give a folder of images.")
        return StoredDataset(ensure_dataset(dataset_cache(), recipe))


class Pictures(NamedTuple):
    """Readable files, each content once, with their names and digests. `notes` tell what was left out or doubted."""

    files: list[Path]
    names: list[str]
    digests: list[bytes]
    notes: list[str]


class SiteModel:
    """Features are the frozen encoder's, or for a fine-tuned model those that enter its last layer."""

    def __init__(self, model: Path, reading: Reading, method_file: Path | None = None) -> None:
        self.file = model_file_in(model)
        self.classifier = load_classifier(model, method_file, calibrated=False)
        self.card = self.classifier.card
        self.is_frozen = self.classifier.encoder is not None
        self.last_layer = LastLayer(self.classifier.method, self.card.spec.wrapped_name)
        self._reading_notes = reading.apply_to(self.classifier)

    def study(self, sources: SourceData | None) -> SourceStudy:
        """The stored statistics and calibration, or new ones from `sources`."""
        if sources:
            return self._study_anew(sources)
        statistics = read_statistics(self.file)
        calibration = read_calibration(self.file)
        if statistics is None or calibration is None:
            raise UserError(f"{self.file.parent} holds no statistics of the model's sources. {HOW_TO_ADD}")
        return SourceStudy(statistics, calibration)

    def pictures(self, found: FoundImages, labelled: Sequence[Path] = ()) -> Pictures:
        """Those of `labelled` were checked already, and may be among the `found`. Each note is also a warning."""
        by_digest: dict[bytes, tuple[Path, str]] = {}
        unreadable = []
        decoding = DecodingWarnings()
        for file, name in track(zip(found.files, found.names, strict=True), "Reading images", len(found.files)):
            try:
                decoding.look(name, self.classifier.open(file))
            except UnreadableImageError as error:
                unreadable.append(f"{name} {error}")
            else:
                by_digest.setdefault(hashlib.sha256(file.read_bytes()).digest(), (file, name))
        notes = found.notes + self._reading_notes + decoding.notes()
        if unreadable:
            notes.append(f"Left out {len(unreadable):,} unreadable image(s): {listed(unreadable, 3)}.")
        if repeats := len(found.files) - len(by_digest) - len(unreadable):
            notes.append(f"{repeats:,} file(s) repeat another, and count once.")
        for file in labelled:
            by_digest.setdefault(hashlib.sha256(file.read_bytes()).digest(), (file, as_text(str(file))))
        if not by_digest:
            raise UserError(f"No image can be read: {listed(unreadable, 3)}. Replace them.")
        for note in notes:
            warn(note)
        files, names = zip(*by_digest.values(), strict=True)
        return Pictures(list(files), list(names), list(by_digest), notes)

    def see(self, files: Sequence[Path], scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Features like those of the statistics, and logits before any calibration."""
        features, logits = self.outputs(len(files), lambda row: files[row].read_bytes())
        return unit_length(features) if self.is_frozen else features / scale, logits

    def outputs(self, count: int, content: Content) -> tuple[np.ndarray, np.ndarray]:
        """Raw features and logits. `content` gives each image's file by its position."""
        method = self.classifier.method
        spec = self.card.spec
        size = FEATURE_BATCH if self.is_frozen else SMALLEST_BATCH
        parts = batch_positions(count, method, spec.backbone.batch_size, size, spec.seed)
        with evaluating(method):
            if not self.is_frozen:
                batches = (self._batch(part, content) for part in track(parts, "Embedding images", len(parts)))
                outputs = in_first_order([self.last_layer(batch) for batch in batches], parts)
                return self.last_layer.split(outputs.float().numpy())
            features = self._embedded(count, content)
            dtype = next(method.parameters()).dtype
            logits = in_first_order([method(torch.from_numpy(features[part]).to(dtype)) for part in parts], parts)
            return features, logits.float().numpy()

    def _batch(self, rows: Sequence[int] | np.ndarray, content: Content) -> torch.Tensor:
        return self.classifier.preprocess([content(row) for row in rows])

    def _embedded(self, count: int, content: Content) -> np.ndarray:
        encoder = self.classifier.encoder
        backbone = self.card.spec.backbone
        assert encoder is not None

        def embed(rows: list[int]) -> Iterator[np.ndarray]:
            for start in range(0, len(rows), SMALLEST_BATCH):
                yield from encoder(self._batch(rows[start : start + SMALLEST_BATCH], content)).float().numpy()

        preprocessing = self.classifier.preprocessing
        digests = [pixels_digest(content(row), preprocessing.size, preprocessing.intensity) for row in range(count)]
        return cached_features(dataset_cache(), backbone, digests, embed)

    def training_data(self, data: SourceData) -> StoredDataset:
        """To show its pictures. An adapted model may know further classes."""
        dataset = data.open()
        if not set(self.card.sources) <= dataset.info.domains.keys():
            raise UserError(
                f"The model trained at {listed(self.card.sources)}, but --data has {listed(dataset.info.domains)}. "
                "Give "
                "the data that it trained on."
            )
        return dataset

    def refuse_if_trained_on(self, files: Sequence[Path]) -> None:
        trained_on = marks.from_text(self.card.trained_on or "")
        seen = [
            file
            for file in files
            if len(trained_on) and marks.any_among(marks.marks_of_file(file.read_bytes()), trained_on)
        ]
        if seen:
            raise UserError(
                f"The model trained on {listed(seen, 3)}, which so cannot test it. Take that out of --test-labels."
            )

    def _study_anew(self, sources: SourceData) -> SourceStudy:
        dataset = sources.open()
        card = self.card
        info = dataset.info
        if info.classes != card.classes or not set(card.sources) <= info.domains.keys():
            raise UserError(
                f"The model trained on the classes {listed(card.classes)} at {listed(card.sources)}, but --sources has "
                f"{listed(info.classes)} at {listed(info.domains)}. Give the data that it trained on."
            )
        rows, is_validation = self._source_rows(dataset)
        # A network has bent the features of the images that it trained on. An ensemble keeps back none.
        if not self.is_frozen and card.spec.recipe != AVERAGE:
            rows = rows[is_validation[rows]]
        if not len(rows):
            raise UserError(
                "The model trained on every image of --sources. Give all of its data, with those that validated it."
            )
        sampled = sample_rows(dataset.labels[rows], dataset.domains[rows])
        is_real = in_real_mix(dataset.labels[rows], sampled)
        class_sizes = np.bincount(dataset.labels[rows], minlength=len(card.classes)).tolist()
        rows = rows[sampled]
        labels = dataset.labels[rows]
        features, logits = self.outputs(len(rows), lambda position: dataset.content(rows[position]))
        scale = 1.0 if self.is_frozen else typical_length(features)
        features = unit_length(features) if self.is_frozen else features / scale
        present, sites = np.unique(dataset.domains[rows], return_inverse=True)
        names = [list(info.domains.values())[site] for site in present]
        head = self._own_head(scale)
        study = study_sources(
            features, labels, sites, card.classes, names, head=head, units=as_units(groups_across_sites(dataset))[rows]
        )
        unseen = is_validation[rows] & is_real
        calibration = self._sound_calibration()
        if calibration is None:
            calibration = (
                calibrate(logits[unseen], labels[unseen], "validation", dataset.units[rows][unseen])
                if unseen.any()
                else study.calibration
            )
        findings = replace(study.statistics.findings, scale=scale, class_sizes=class_sizes)
        if head:
            findings = replace(findings, head_calibration=calibration)
        return SourceStudy(replace(study.statistics, findings=findings), calibration)

    def _sound_calibration(self) -> Calibration | None:
        try:
            return read_calibration(self.file)
        except MisfitError as error:
            warn(f"The model is calibrated anew. {str(error).partition('. ')[0]}.")
            return None

    def _source_rows(self, dataset: StoredDataset) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the model's sources, and a mask over the dataset of those that it did not train on."""
        spec = self.card.spec
        is_validation = np.zeros(len(dataset.labels), bool)
        rows = np.concatenate([dataset.rows_of(domain) for domain in self.card.sources])
        if not spec.validation_fraction:
            return rows, is_validation
        if self.card.trained_on and dataset.marks is not None:
            trained_on = marks.from_text(self.card.trained_on)
            exact = set(map(bytes, trained_on))
            trained = [
                row
                for row, mark in zip(rows, dataset.marks[rows], strict=True)
                if bytes(mark) in exact or marks.any_among(mark[None], trained_on)
            ]
            is_validation[rows] = ~np.isin(dataset.units[rows], dataset.units[trained])
            return rows, is_validation
        self._require_the_same_images(dataset)
        others = [domain for domain in dataset.info.domains if domain not in self.card.sources]
        split = split_sources(dataset, others, spec.seed, spec.validation_fraction)
        is_validation[np.concatenate(split.validation)] = True
        return np.concatenate([*split.train, *split.validation]), is_validation

    def _require_the_same_images(self, dataset: StoredDataset) -> None:
        """Other images would give another split, and the model would be calibrated on some that it trained on."""
        folder = self.file.parent
        if (folder / RESULT_FILE).exists():
            result = read_result(folder)
            fingerprint = dataset.info.fingerprint
            if result.key in (result.spec.key(fingerprint), result.spec.first_key(fingerprint)):
                return
        raise UserError(
            "The images of --sources, or how they are read, are not known to be those that the model trained on, so "
            "its validation images cannot be told from the others. Give the data as it was then, or train again."
        )

    def _own_head(self, scale: float) -> LinearHead | None:
        """None for a model that is not linear in the features."""
        if not self.is_frozen:
            return self.last_layer.head(scale)
        method = self.classifier.method
        if isinstance(method, LinearProbe):
            return LinearHead(method.classifier.weight.numpy(force=True), method.classifier.bias.numpy(force=True))
        return None
