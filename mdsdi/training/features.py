"""Frozen features: each image is embedded once, and kept under the digests of the image and the encoder."""

import hashlib
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from mdsdi.data.images import decode
from mdsdi.data.loading import prefetched
from mdsdi.data.stored import StoredDataset
from mdsdi.data.transforms import photo_preprocessing
from mdsdi.models.factory import frozen_encoder
from mdsdi.spec.identity import encoder_key
from mdsdi.spec.records import DamagedFileError, read_arrays, write_arrays
from mdsdi.spec.runs import BackboneSpec
from mdsdi.store import Store
from mdsdi.training.job import Job
from mdsdi.util.errors import UserError, warn
from mdsdi.util.files import remove_drafts
from mdsdi.util.machine import usable_cores
from mdsdi.util.progress import track

BATCH = {"cpu": 8, "gpu": 64}
SECONDS_BETWEEN_SAVES = 10


def ensure_features(
    store: Store,
    dataset: StoredDataset,
    backbone: BackboneSpec,
    device: torch.device,
    heartbeat: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """One row for each image of the dataset. `heartbeat` is called between batches, and may raise to stop."""
    if dataset.info.digit_shape:
        raise UserError(f"Frozen features are for photos, and {dataset.info.name} holds digits. Use a ConvNet.")
    folder = _folder(store, backbone)
    whole = folder / f"dataset-{dataset.info.fingerprint}.safetensors"
    if not whole.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not whole.exists():
                remove_drafts(folder)
                write_arrays(whole, "embeddings", {"features": _gather(folder, dataset, backbone, device, heartbeat)})
    return read_arrays(whole, "embeddings")[0]["features"]


def images_to_embed(job: Job) -> int:
    names, known = _known(_folder(job.features, job.spec.backbone), StoredDataset(Path(job.dataset)))
    return len(set(names) - known.keys())


def _folder(store: Store, backbone: BackboneSpec) -> Path:
    return store.root / "features" / encoder_key(backbone)


def _known(folder: Path, dataset: StoredDataset) -> tuple[list[bytes], dict[bytes, np.ndarray]]:
    """Each row's digest, and the features that are kept under any of those."""
    names = [hashlib.sha256(dataset.content(row)).digest() for row in range(len(dataset.labels))]
    wanted, known = set(names), dict[bytes, np.ndarray]()
    for part in sorted(folder.glob("part-*.safetensors")):
        try:
            arrays, _ = read_arrays(part, "embeddings")
        except DamagedFileError:
            warn(f"{part} is damaged; its images are embedded again.")
            part.unlink(missing_ok=True)
            continue
        pairs = zip(map(bytes, arrays["images"]), arrays["features"], strict=True)
        known |= {name: features.copy() for name, features in pairs if name in wanted}
    return names, known


def _gather(
    folder: Path, dataset: StoredDataset, backbone: BackboneSpec, device: torch.device, heartbeat: Callable[[], None]
) -> np.ndarray:
    names, known = _known(folder, dataset)
    if missing := list({name: row for row, name in enumerate(names) if name not in known}.values()):
        threads, unsaved, saved_at = torch.get_num_threads(), list[bytes](), time.monotonic()

        def save() -> None:
            if unsaved:
                images = np.frombuffer(b"".join(unsaved), np.uint8).reshape(len(unsaved), -1)
                part = {"images": images, "features": np.stack([known[name] for name in unsaved])}
                write_arrays(folder / f"part-{uuid.uuid4().hex}.safetensors", "embeddings", part)
                unsaved.clear()

        torch.set_num_threads(usable_cores())  # the other workers are waiting for these features
        try:
            embedded = track(_embed(dataset, missing, backbone, device, heartbeat), "Embedding images", len(missing))
            for row, features in zip(missing, embedded, strict=True):
                known[names[row]] = features
                unsaved.append(names[row])
                if time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                    save()
                    saved_at = time.monotonic()
        finally:
            torch.set_num_threads(threads)
            save()
    return np.stack([known[name] for name in names])


def _embed(
    dataset: StoredDataset, rows: list[int], backbone: BackboneSpec, device: torch.device, heartbeat: Callable[[], None]
) -> Iterator[np.ndarray]:
    encoder, preprocessing = frozen_encoder(backbone).to(device), photo_preprocessing(backbone)
    on_cpu = device.type == "cpu"
    size = BATCH["cpu" if on_cpu else "gpu"]

    def pixels(batch: list[int]) -> torch.Tensor:
        return torch.stack([preprocessing.pixels(decode(dataset.content(row), preprocessing.size)) for row in batch])

    batches = (partial(pixels, rows[start : start + size]) for start in range(0, len(rows), size))
    for batch in prefetched(batches, 0 if on_cpu else min(8, usable_cores())):
        heartbeat()
        yield from encoder(preprocessing.inputs(batch.to(device), torch.float32)).cpu().numpy()


def write_encoder(file: Path, backbone: BackboneSpec) -> None:
    """A copy of the frozen network, with which a model needs neither the Hub nor its cache."""
    write_arrays(
        file, "encoder", {name: tensor.numpy() for name, tensor in frozen_encoder(backbone).state_dict().items()}
    )
