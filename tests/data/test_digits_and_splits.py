from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import rotate

from mdsdi.data import mnist
from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.splits import source_rows, validation_mask
from mdsdi.data.stored import NO_GROUP, StoredDataset
from mdsdi.errors import UserError
from mdsdi.planning.params import parse_config
from mdsdi.store import Store
from tests.harness import stored


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("digits"))
    return lambda name: StoredDataset(ensure_dataset(store, recipe_for(parse_config({}), name)))


def originals(dataset):
    """Each row's index among the MNIST digits."""
    import datasets

    return np.array(
        [int(image["path"]) for image in datasets.Dataset.from_file(str(dataset.folder / "images.arrow"))["image"]]
    )


def test_colored_mnist(digits):
    dataset = digits("colored_mnist")
    pixels, rows, sample = dataset.digit_pixels(), originals(dataset), mnist.sample()
    assert sorted(rows) == list(range(5000))
    assert np.array_equal(pixels.max(1), sample.images[rows]) and not pixels.reshape(5000, 2, -1).max(2).min(1).any()
    assert np.mean(dataset.labels != (sample.labels[rows] >= 5)) == pytest.approx(0.25, abs=0.02)
    flipped = pixels.sum((2, 3)).argmax(1) != dataset.labels
    assert [flipped[dataset.rows_of(d)].mean() for d in dataset.info.domains] == pytest.approx(
        [0.1, 0.2, 0.9], abs=0.03
    )


def test_rotated_mnist_turns_anticlockwise_and_mixes_the_sorted_digits(digits):
    dataset = digits("rotated_mnist")
    rows = dataset.rows_of("rot45")
    expected = rotate(
        torch.from_numpy(mnist.sample().images[originals(dataset)[rows], None]), 45, InterpolationMode.BILINEAR
    )
    assert np.abs(dataset.digit_pixels()[rows].astype(int) - expected.numpy()).mean() < 0.2
    assert all(np.bincount(dataset.labels[dataset.rows_of(d)], minlength=10).min() > 50 for d in dataset.info.domains)


def test_background_colored_mnist(digits):
    dataset = digits("background_colored_mnist")
    pixels, rows = dataset.digit_pixels(), originals(dataset)

    def colours(chosen):
        return {tuple(colour) for colour in pixels[chosen[0]].reshape(3, -1).T.tolist()}

    red, green, blue, orange = (dataset.rows_of(domain) for domain in dataset.info.domains)
    assert colours(red[dataset.labels[red] == 3]) == {(255, 0, 0), (85, 107, 47)}
    assert colours(orange[dataset.labels[orange] == 5]) == {(255, 165, 0), (0, 139, 139)}
    assert colours(dataset.swapped_rows) == {(255, 165, 0), (124, 252, 0)}
    assert (len(red), len(orange)) == (1000, 4000) and not set(rows[red]) & set(rows[orange])
    mask = validation_mask(dataset, 0, 0.2)
    assert set(rows[red[mask[red]]]) == set(rows[green[mask[green]]]) == set(rows[blue[mask[blue]]])
    assert mask[red].sum() == 200


def test_the_split_is_80_20_and_follows_the_seed(digits):
    dataset = digits("rotated_mnist")
    first, again, other = (validation_mask(dataset, seed, 0.2) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert [first[dataset.rows_of(domain)].sum() for domain in dataset.info.domains] == [167] * 6


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(NO_GROUP, 6)), min_size=1, max_size=60), st.integers(0, 9))
def test_a_group_is_on_one_side_in_every_domain(rows, seed):
    domains, groups = np.array(rows).T
    info = SimpleNamespace(domains=sorted(set(domains)))
    dataset = SimpleNamespace(labels=domains, groups=groups, info=info, rows_of=lambda d: np.flatnonzero(domains == d))
    mask = validation_mask(dataset, seed, 0.2)
    assert all(len(set(mask[groups == group])) == 1 for group in set(groups) - {NO_GROUP})


def test_a_manifests_groups_reach_the_split(photos, tmp_path):
    lines = [
        f"{f},{f.parts[-3]},{f.parts[-2]},{'only' if f.parts[-3] == 'd' else f.stem}" for f in photos.glob("*/*/*")
    ]
    (tmp_path / "m.csv").write_text("\n".join(["path,domain,label,group", *lines]))
    dataset = stored(tmp_path, tmp_path / "m.csv", own_datasets={"own": {"shared_groups": "keep"}})
    mask = validation_mask(dataset, 0, 0.2)
    train, validation = source_rows(dataset, mask, "b")
    assert len(validation) == 4 and not set(dataset.groups[train]) & set(dataset.groups[validation])
    with pytest.raises(UserError, match="Domain d of own cannot give both"):
        source_rows(dataset, mask, "d")
