"""A step of the section `tuned`, beside a plain torch loop that trains the same weights of the same network.

python -m benchmarks.tuning_step FOLDER     It needs timm. Both sides have one thread, and start from decoded pictures.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms import v2
from transformers import AutoModel

from benchmarks.plain_tuning import AS_INPUT, NETWORK
from mdsdi.comparison.search_space import CONVNET
from mdsdi.data.loading import Placement, SmallPhotoImages
from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import StoredDataset
from mdsdi.data.transforms import photo_preprocessing
from mdsdi.methods.base import Batch
from mdsdi.models.backbone import Execution
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.spec.backbone_config import DINOV2_SMALL, Tuned
from mdsdi.store import Store
from mdsdi.training.averaging import add_to_mean
from mdsdi.training.hardware import computes_in_bf16
from mdsdi.training.saved_model import ModelCard, build_method
from mdsdi.util.machine import keep_freed_memory

ROWS = 32
ROUNDS = 7
CPU = torch.device("cpu")


def ours(folder: Path, store: Store, section: dict[str, Any]) -> Callable[[], None]:
    own = {"own": {"source": str(folder), "backbone": "tuned"}}
    config = parse_config({"own_datasets": own, "tuned": section})
    dataset = StoredDataset(ensure_dataset(store, recipe_for(config, "own")))
    spec = Planner(config, "erm").spec("own", None, 0)
    preprocessing = photo_preprocessing(spec.backbone)
    card = ModelCard(spec, dataset.info.classes, ["site"], preprocessing)
    method = build_method(card, None, Execution(bf16=computes_in_bf16(spec, CPU)), pretrained=True)
    images = SmallPhotoImages(dataset, Placement(CPU, cache_bytes=1e9), preprocessing.size, preprocessing)
    rows = np.arange(ROWS)
    batches = images.training(lambda step: rows, range(ROUNDS + 1), 0)
    mean = add_to_mean(None, method, 1)
    steps = count(2)

    def step() -> None:
        method.update(Batch(next(batches), images.labels(rows), 1), 0)
        add_to_mean(mean, method, next(steps))

    return step


def plain(folder: Path, is_resnet: bool) -> Callable[[], None]:
    pictures = [Image.open(file).convert("RGB") for file in sorted(folder.glob("*/*/*"))[:ROWS]]
    crop = v2.RandomResizedCrop(96 if is_resnet else 112, scale=(0.7, 1.0))
    recolour = [v2.ColorJitter(0.3, 0.3, 0.3, 0.3), v2.RandomGrayscale(0.1)]
    altered = v2.Compose([crop, v2.RandomHorizontalFlip(), *recolour, *AS_INPUT])
    network: Any
    if is_resnet:
        network = timm.create_model(NETWORK, pretrained=True, num_classes=0)
    else:
        name, _, revision = DINOV2_SMALL.partition("@")
        network = AutoModel.from_pretrained(name, revision=revision)
        for part in (network.embeddings, network.encoder.layer[: -(Tuned.blocks or 0)]):
            part.requires_grad_(False)
    head = torch.nn.Linear(512 if is_resnet else 384, 2)
    optimizer = torch.optim.AdamW([*network.parameters(), *head.parameters()], 1e-4)

    def step() -> None:
        output = network(torch.stack([altered(picture) for picture in pictures]))
        optimizer.zero_grad()
        F.cross_entropy(head(output if is_resnet else output.pooler_output), torch.arange(ROWS) % 2).backward()
        optimizer.step()

    return step


def seconds(step: Callable[[], None]) -> float:
    start = perf_counter()
    step()
    return perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="<site>/<class>/<image>")
    given = parser.parse_args().folder
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        tuned = partial(ours, given, Store(Path(scratch)))
        for name, section in (("ResNet-18", CONVNET), ("DINOv2-small", {})):
            steps = [plain(given, section is CONVNET), tuned(section), tuned(section | {"bf16": False})]
            rounds = [[seconds(step) for step in steps] for _ in range(ROUNDS + 1)][1:]
            theirs, default, in_float32 = map(median, zip(*rounds, strict=True))
            print(f"{name}: plain {theirs:.2f} s. Ours is {theirs / default:.2f} times as quick", end=", ")
            print(f"and {theirs / in_float32:.2f} times in float32.")
