"""Folders of pictures for the benchmarks on frozen features.

python -m benchmarks.tasks digits MNIST_ROOT OUT         MNIST at four rotations, as pictures
python -m benchmarks.tasks sample PACS OUT [--without FOLDER] [--each 45]
"""

import argparse
import gzip
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from mdsdi.util.files import file_digest
from mdsdi.util.seeds import stream

ANGLES = (0, 20, 40, 60)
DIGITS_OF_A_CLASS = 25


def digits(root: Path, out: Path) -> None:
    """Different digits at each site, from MNIST's test set."""
    raw = root / "MNIST/raw"
    images = np.frombuffer(gzip.decompress((raw / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((raw / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    for label in range(10):
        rows = stream("digits", label).permutation(np.flatnonzero(labels == label))
        for angle, of_site in zip(
            ANGLES, rows[: len(ANGLES) * DIGITS_OF_A_CLASS].reshape(len(ANGLES), -1), strict=True
        ):
            folder = out / f"rot{angle}" / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            for row in of_site:
                picture = Image.fromarray(images.reshape(-1, 28, 28)[row])
                picture.rotate(angle, Image.Resampling.BILINEAR).save(folder / f"{row}.png")


def sample(source: Path, out: Path, without: Path | None, each: int) -> None:
    """Up to `each` pictures of every site and class, none of which is in `without`."""
    taken = {file_digest(file) for file in without.glob("*/*/*")} if without else set()
    for folder in sorted(source.glob("*/*/")):
        files = [file for file in sorted(folder.iterdir()) if file_digest(file) not in taken]
        destination = out / folder.relative_to(source)
        destination.mkdir(parents=True, exist_ok=True)
        for position in stream("sample", folder.parent.name, folder.name).permutation(len(files))[:each]:
            shutil.copy(files[position], destination)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["digits", "sample"])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--without", type=Path)
    parser.add_argument("--each", type=int, default=45)
    given = parser.parse_args()
    if given.task == "digits":
        digits(given.source, given.out)
    else:
        sample(given.source, given.out, given.without, given.each)
