import json

import pytest

from mdsdi.data import mnist
from scripts import repaint
from tests import stand_ins
from tests.pictures import write_files


def test_the_first_painting_is_the_held_out_domain_and_the_last_moves_every_background(cli, tmp_path):
    write_files(tmp_path / "mnist", stand_ins.mnist_files())
    settings = ["data.root=mnist", "convnet.width=8", "convnet.steps=30", "convnet.batch_size=8", "convnet.lr=0.01"]
    options = ["--data", "background_colored_mnist", "--method", "erm", "--test-env", "orange", "--out", "run"]
    code, _, error = cli("train", *options, *(word for setting in settings for word in ("-S", setting)))
    assert code == 0, error
    digits = mnist.full(tmp_path / "mnist", tmp_path)
    labels = digits.labels[digits.train_count :]
    ways = repaint.paintings(digits.images[digits.train_count :], labels)
    held_out, *_ = repaint.accuracies(tmp_path / "run/model.safetensors", ways, labels)
    assert held_out == pytest.approx(json.loads((tmp_path / "run/result.json").read_text())["test_accuracy"])
    first, *middle, last = (images[:, :, 0, 0] for images in ways.values())
    assert all((corners == first).all() for corners in middle) and (last != first).any(1).all()
