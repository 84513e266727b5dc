"""Show what a Background-Colored-MNIST model reads, by painting the held-out digits in other ways.

python scripts/repaint.py MODEL.safetensors [MORE ...] --data-root MNIST_FOLDER
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from mdsdi.data import mnist
from mdsdi.data.digits import BACKGROUNDS, INK
from mdsdi.errors import UserError, friendly_exit
from mdsdi.models.backbone import Execution
from mdsdi.training.saved_model import build_method, read_model
from mdsdi.util.progress import track

DIGITS = 2000
BATCH = 100


def paintings(shapes: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Each way's images, as [n, 3, 28, 28] bytes."""
    backgrounds = np.array([row[row[3]] for row in BACKGROUNDS], np.uint8)
    source_inks = np.array([list(INK.values())[row[3]] for row in BACKGROUNDS], np.uint8)[labels]
    orange = np.array([INK["orange"]], np.uint8)
    others = (labels + np.random.RandomState(0).randint(1, 10, len(labels))) % 10
    of_other_class = shapes[[np.flatnonzero(labels == label)[0] for label in others]]

    def painted(digits: np.ndarray, inks: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return np.where(digits[:, None] > 0, inks[:, :, None, None], backgrounds[classes, :, None, None])

    return {
        "as in the held-out domain": painted(shapes, orange, labels),
        "in the ink that the background had in training": painted(shapes, source_inks, labels),
        "the background alone": painted(np.zeros_like(shapes), orange, labels),
        "its background, and another class's shape": painted(of_other_class, orange, labels),
        "its shape, and another class's background": painted(shapes, orange, others),
    }


@torch.no_grad()
def accuracies(file: Path, ways: dict[str, np.ndarray], labels: np.ndarray) -> list[float]:
    card, weights = read_model(file)
    if (card.spec.dataset, card.spec.backbone.image_size) != ("background_colored_mnist", mnist.SIDE):
        raise UserError(f"{file} was not trained on background_colored_mnist at {mnist.SIDE} px. Give one that was.")
    method = build_method(card, None, Execution(), pretrained=False).eval()
    method.load_state_dict(weights)
    logits = [
        torch.cat([method(rows / 255) for rows in torch.from_numpy(images).split(BATCH)])
        for images in track(ways.values(), str(file), len(ways))
    ]
    return [100 * float(np.mean(scores.argmax(1).numpy() == labels)) for scores in logits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--data-root", type=Path, help="a folder with MNIST's files; without it they are downloaded")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as downloads:
        digits = mnist.full(options.data_root, Path(downloads))
    shapes, labels = (values[digits.train_count :][:DIGITS] for values in (digits.images, digits.labels))
    ways = paintings(shapes, labels)
    columns = {str(file): accuracies(file, ways, labels) for file in options.models}
    print(tabulate({"the digit": list(ways), **columns}, "keys", "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    with friendly_exit():
        main()
