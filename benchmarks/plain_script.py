"""What a user would write without mdsdi: transformers for the features, and scikit-learn for the rest.

python -m benchmarks.plain_script FOLDER BACKBONE     prints the mean accuracy over held-out sites
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.preprocessing import normalize
from transformers import AutoImageProcessor, AutoModel

BATCH = 16


def embedded(folder: Path, backbone: str) -> tuple[np.ndarray, list[str], list[str]]:
    """Features, labels and sites."""
    name, _, revision = backbone.partition("@")
    processor = AutoImageProcessor.from_pretrained(name, revision=revision or "main")
    model = AutoModel.from_pretrained(name, revision=revision or "main").eval()
    model = getattr(model, "vision_model", model)
    files = sorted(folder.glob("*/*/*"))
    batches = []
    with torch.inference_mode():
        for start in range(0, len(files), BATCH):
            pictures = [Image.open(file).convert("RGB") for file in files[start : start + BATCH]]
            batches.append(model(**processor(images=pictures, return_tensors="pt")).pooler_output.numpy())
    features = normalize(np.concatenate(batches))
    labels = [file.parent.name for file in files]
    sites = [file.parents[1].name for file in files]
    return features, labels, sites


def balanced_by_site(folder: Path, backbone: str) -> dict[str, float]:
    features, labels, sites = embedded(folder, backbone)
    probe = LogisticRegression(C=10, max_iter=1000, class_weight="balanced")
    scores = cross_val_score(probe, features, labels, groups=sites, cv=LeaveOneGroupOut(), scoring="balanced_accuracy")
    return dict(zip(sorted(set(sites)), (100 * scores).tolist(), strict=True))


def held_out_accuracy(folder: Path, backbone: str) -> float:
    features, labels, sites = embedded(folder, backbone)
    probe = LogisticRegression(C=10, max_iter=1000)
    scores = cross_val_score(probe, features, labels, groups=sites, cv=LeaveOneGroupOut())
    probe.fit(features, labels)
    return 100 * float(scores.mean())


if __name__ == "__main__":
    print(held_out_accuracy(Path(sys.argv[1]), sys.argv[2]))
