"""What a user would write to fine-tune without mdsdi: a small ResNet of timm, in a plain torch loop."""

from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from torchvision.transforms import v2

from mdsdi.spec.normalisation import IMAGENET_MEAN, IMAGENET_STD
from mdsdi.util.progress import track

NETWORK = "resnet18.a1_in1k"
SIZE = 96
STEPS = 150
BATCH = 24
HIGHEST_RATE = 1e-3
AS_INPUT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
AUGMENTATION = [
    v2.RandomResizedCrop(SIZE, scale=(0.7, 1.0)),
    v2.RandomHorizontalFlip(),
    v2.ColorJitter(0.3, 0.3, 0.3, 0.3),
    v2.RandomGrayscale(0.1),
]


def trained(pictures: list[Image.Image], labels: torch.Tensor, classes: int) -> torch.nn.Module:
    torch.manual_seed(0)
    network = timm.create_model(NETWORK, pretrained=True, num_classes=classes)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, HIGHEST_RATE, total_steps=STEPS)
    altered = v2.Compose([*AUGMENTATION, *AS_INPUT])
    chances = 1 / labels.bincount()[labels]
    for _ in track(range(STEPS), "Fine-tuning", STEPS):
        rows = torch.multinomial(chances, BATCH, replacement=True)
        images = torch.stack([altered(pictures[row]) for row in rows.tolist()])
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


def balanced_by_site(folder: Path) -> dict[str, float]:
    files = sorted(folder.glob("*/*/*"))
    pictures = [Image.open(file).convert("RGB") for file in files]
    classes, labels = np.unique([file.parent.name for file in files], return_inverse=True)
    sites = np.array([file.parents[1].name for file in files])
    plain = v2.Compose([v2.Resize((SIZE, SIZE)), *AS_INPUT])
    scores = {}
    for site in np.unique(sites).tolist():
        sources = np.flatnonzero(sites != site)
        network = trained([pictures[row] for row in sources], torch.from_numpy(labels[sources]), len(classes))
        held_out = torch.stack([plain(pictures[row]) for row in np.flatnonzero(sites == site)])
        with torch.inference_mode():
            answers = torch.cat([network(batch).argmax(1) for batch in held_out.split(BATCH)])
        scores[site] = 100 * balanced_accuracy_score(labels[sites == site], answers)
    return scores
