import json

import numpy as np
import pytest

from mdsdi.data import mnist
from scripts import upright
from tests import stand_ins
from tests.pictures import write_files


def test_the_first_figure_is_the_runs_own_and_fixing_a_set_of_features_changes_it(cli, tmp_path):
    write_files(tmp_path / "mnist", stand_ins.mnist_files())
    settings = ["data.root=mnist", "convnet.width=8", "convnet.steps=30", "convnet.batch_size=8", "convnet.lr=0.01"]
    options = ["--data", "rotated_mnist", "--method", "mdsdi", "--test-env", "rot0", "--out", "run"]
    code, _, error = cli("train", *options, *(word for setting in settings for word in ("-S", setting)))
    assert code == 0, error
    images = upright.upright_and_sources(mnist.full(tmp_path / "mnist", tmp_path))
    plain, _, *fixed = upright.accuracies(tmp_path / "run/model.safetensors", *images).values()
    assert plain == pytest.approx(json.loads((tmp_path / "run/result.json").read_text())["test_accuracy"], abs=1e-3)
    assert len(fixed) == 2 and min(fixed) < plain


def test_resampling_blurs_as_much_as_turning_does():
    point = np.zeros((1, 28, 28), np.uint8)
    point[0, 14, 14] = 255
    across = upright.resampled(point)[0].sum(0)
    assert np.cov(np.arange(28), fweights=across, ddof=0) == pytest.approx(1 / 6, abs=0.01)
