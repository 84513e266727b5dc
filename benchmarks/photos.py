"""Loading photos for training, and importing a folder of them."""

import io
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.timing import Result, compare, process_peak_gb, seconds, summary
from mdsdi.data.folder import read_folder
from mdsdi.data.loading import PhotoImages, Placement
from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import StoredDataset
from mdsdi.planning.params import parse_config
from mdsdi.spec.backbone_config import IMAGENET_MEAN, IMAGENET_STD
from mdsdi.store import Store
from mdsdi.util.files import write_file
from mdsdi.util.seeds import stream

BATCH = 96


def made_up_photo(seed: int, size: tuple[int, int]) -> bytes:
    """Smooth colour with some grain, which compresses about as a photo does."""
    random = stream("photo", seed)
    smooth = Image.fromarray(random.randint(0, 256, (12, 12, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    grainy = np.asarray(smooth) + random.normal(0, 6, (size[1], size[0], 1))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _import(folder: Path, store: Path) -> Path:
    return ensure_dataset(Store(store), recipe_for(parse_config({"own_datasets": {"photos": str(folder)}}), "photos"))


def loading(size: tuple[int, int], rounds: int) -> Result:
    """A batch of 96 with the paper's augmentation, on one core."""
    torch.set_num_threads(1)
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(0.7, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
            transforms.RandomGrayscale(0.1),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "photos")
        for index in range(BATCH):
            write_file(folder / f"domain/{index % 2}/{index}.jpg", made_up_photo(index, size))
        files = [str(example.image) for example in read_folder(folder, "").examples]
        images = PhotoImages(StoredDataset(_import(folder, Path(scratch))), Placement(torch.device("cpu")), 224)
        batches = images.training(lambda _: np.arange(BATCH), range(rounds + 1), 0)
        result = compare(
            lambda: lambda: torch.stack([augment(Image.open(file).convert("RGB")) for file in files]),
            lambda: lambda: next(batches),
            rounds,
        )
    rates = {name: round(BATCH / result[name]["seconds"]["median"]) for name in ("baseline", "ours")}
    return result | {"images_a_second": rates}


def _drop_from_cache(folder: Path) -> None:
    if sys.platform == "linux":
        for file in folder.rglob("*.jpg"):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def importing(counts: tuple[int, int]) -> Result:
    """Two folders of 227-pixel JPEGs. The peak is the whole process's, imports included.

    One short import would sample the machine's noise, so the small folder's time is the mean of as many as
    make up the large one, half before it and half after. Every import reads from the disk and waits for it, or
    the small ones alone would be served by the system's cache.
    """
    variety = [made_up_photo(index, (227, 227)) for index in range(200)]
    few, many = counts
    with tempfile.TemporaryDirectory() as scratch:

        def timed(count: int) -> float:
            folder = Path(scratch, str(count))
            store = Path(tempfile.mkdtemp(dir=scratch))
            _drop_from_cache(folder)
            return seconds(lambda: _import(folder, store)) + seconds(os.sync)

        for count in (10, *counts):
            for index in range(count):
                file = Path(scratch, f"{count}/{index % 4}/{index % 25}/{index}.jpg")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(variety[index % len(variety)])
        timed(10)  # pays for importing `datasets`, and for writing the folders out
        small = [timed(few) for _ in range(many // few // 2)]
        large = timed(many)
        small += [timed(few) for _ in range(many // few // 2)]
    return {
        "seconds": {str(few): summary(small), str(many): round(large, 1)},
        "time_ratio_over_count_ratio": round(large / fmean(small) / (many / few), 2),
        "process_peak_gb": round(process_peak_gb(), 2),
    }
