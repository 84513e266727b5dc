"""Show which features an mDSDI model of Rotated-MNIST uses for upright digits, and whether their sharpness hurts it.

python scripts/upright.py MODEL.safetensors [MORE ...] --data-root MNIST_FOLDER
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tabulate import tabulate
from torch import Tensor

from mdsdi.data import mnist
from mdsdi.data.digits import rotated_mnist
from mdsdi.errors import UserError, friendly_exit
from mdsdi.evaluation.saved_model import build_method, read_model
from mdsdi.methods.base import accuracy
from mdsdi.methods.mdsdi import MDSDI
from mdsdi.models.backbone import Execution
from mdsdi.util.progress import track

BATCH = 100
SOURCE_DIGITS = 2000
# Turning blurs by a variance of 1/6 square pixel on average, and a bilinear shift of t pixels by t(1 - t).
SHIFT = 0.21


def upright_and_sources(digits: mnist.Digits) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The images of rot0, their labels, and an even sample of the other domains' images."""
    examples = list(rotated_mnist(digits))
    images = np.stack([np.frombuffer(example.read(), np.uint8) for example in examples])
    images = images.reshape(-1, mnist.SIDE, mnist.SIDE)
    labels = np.array([int(example.label) for example in examples])
    is_upright = np.array([example.domain == "rot0" for example in examples])
    sources = images[~is_upright]
    return images[is_upright], labels[is_upright], sources[:: max(1, len(sources) // SOURCE_DIGITS)]


def resampled(images: np.ndarray) -> np.ndarray:
    """As soft as turned digits are, and still upright."""
    shift = SHIFT, SHIFT
    return np.stack([Image.fromarray(image).rotate(0, Image.Resampling.BILINEAR, translate=shift) for image in images])


@torch.no_grad()
def accuracies(file: Path, upright: np.ndarray, labels: np.ndarray, sources: np.ndarray) -> dict[str, float]:
    card, weights = read_model(file)
    spec = card.spec
    if (spec.dataset, spec.test_env, spec.method, spec.backbone.image_size) != (
        "rotated_mnist",
        "rot0",
        "mdsdi",
        mnist.SIDE,
    ):
        raise UserError(f"{file} is not mDSDI on rotated_mnist at {mnist.SIDE} px without rot0. Give a model that is.")
    method = build_method(card, None, Execution(), pretrained=False).eval()
    assert isinstance(method, MDSDI)
    method.load_state_dict(weights)

    def features(images: np.ndarray) -> dict[str, Tensor]:
        batches = torch.from_numpy(images[:, None]).split(BATCH)
        parts = [method.representations(rows / 255) for rows in track(batches, str(file), len(batches))]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def score(Z: dict[str, Tensor]) -> float:
        return float(accuracy(method.F(torch.cat(list(Z.values()), 1)), torch.from_numpy(labels)))

    Z = features(upright)
    found = {"as they are": score(Z)}
    for name, values in features(sources).items():
        found[f"with {name} fixed at the sources' mean"] = score(Z | {name: values.mean(0).expand_as(Z[name])})
    return found | {"resampled, as turned digits are": score(features(resampled(upright)))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--data-root", type=Path, help="a folder with MNIST's files; without it they are downloaded")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as downloads:
        images = upright_and_sources(mnist.full(options.data_root, Path(downloads)))
    rows = [{"model": str(file), **accuracies(file, *images)} for file in options.models]
    print(tabulate(rows, "keys", "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    with friendly_exit():
        main()
