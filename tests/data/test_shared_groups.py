"""Patients who have images at several sites."""

import numpy as np
import pytest

from mdsdi.data.splits import _first_draw, place_jointly, source_rows, split_sources, validation_mask
from mdsdi.errors import UserError
from mdsdi.util.seeds import stream
from tests.harness import stored
from tests.pictures import picture, write_files

# Site c's three patients all occur at other sites too.
PATIENTS = {"a": range(10), "b": range(10, 20), "c": (0, 1, 10), "d": range(20, 25)}
SAME_PATIENTS = {"own_datasets": {"own": {"shared_groups": "leave_out"}}}


def manifest(tmp_path, patients):
    rows = [
        (f"{site}{patient}{label}.png", site, label, f"p{patient}")
        for site, its in patients.items()
        for patient in its
        for label in ("cat", "dog")
    ]
    text = "\n".join(map(",".join, [("path", "domain", "label", "group"), *rows]))
    return write_files(tmp_path, {row[0]: picture(row) for row in rows} | {"m.csv": text.encode()}) / "m.csv"


def works(dataset, mask, domains):
    return all(0 < mask[dataset.rows_of(domain)].mean() < 1 for domain in domains)


def test_every_seed_gives_a_split_and_those_that_worked_stay(tmp_path):
    dataset, mended = stored(tmp_path, manifest(tmp_path, PATIENTS), **SAME_PATIENTS), 0
    for seed in range(100):
        first, mask = _first_draw(dataset, seed, 0.2), validation_mask(dataset, seed, 0.2)
        assert works(dataset, mask, "abcd") and not set(dataset.groups[mask]) & set(dataset.groups[~mask])
        if works(dataset, first, "abcd"):
            assert np.array_equal(first, mask)
        else:
            mended += 1
            assert 2 <= mask[dataset.rows_of("a")].sum() <= 6
    assert 30 < mended < 70


def test_a_run_keeps_its_split_where_only_the_held_out_site_failed(tmp_path):
    dataset = stored(tmp_path, manifest(tmp_path, PATIENTS), **SAME_PATIENTS)
    object.__setattr__(dataset.info, "hides_groups", False)
    seed = next(seed for seed in range(100) if not works(dataset, _first_draw(dataset, seed, 0.2), "c"))
    expected = source_rows(dataset, _first_draw(dataset, seed, 0.2), "a")[1]
    assert np.array_equal(split_sources(dataset, ["c"], seed, 0.2).validation[0], expected)


def test_joint_placement_stratifies_the_classes():
    labels = np.repeat([0, 1, 2], [180, 20, 4])
    units = np.concatenate([np.arange(200) // 2, [100] * 4])
    for seed in range(10):
        mask = place_jointly([np.arange(204)], units, labels, 0.2, stream(seed))
        assert np.bincount(labels[mask], minlength=3).tolist() == [36, 4, 0]


def test_the_held_out_sites_patients_are_left_out_of_the_sources(tmp_path):
    dataset = stored(tmp_path, manifest(tmp_path, PATIENTS), **SAME_PATIENTS)
    assert (
        "3 group(s) stand in several domains, such as those of a0cat.png, a1cat.png, b10cat.png."
        in dataset.info.notes[0]
    )
    for held_out in "abcd":
        for seed in range(20):
            split = split_sources(dataset, [held_out], seed, 0.2)
            used = dataset.groups[np.concatenate([*split.train, *split.validation])]
            assert not set(used) & set(dataset.groups[dataset.rows_of(held_out)])
    assert split_sources(dataset, ["c"], 0, 0.2).note.startswith("Left out 6 image(s) of the sources")
    assert split_sources(dataset, ["d"], 0, 0.2).note is None
    without_a = split_sources(dataset, ["a"], 0, 0.2)
    assert without_a.sources == ["b", "d"] and "too few groups of c" in without_a.note


def test_training_leaves_them_out_and_says_so(trained, tmp_path):
    assert "Left out 6 image(s) of the sources" in trained(
        manifest(tmp_path, PATIENTS), "--test-env", "c", "-S", "own_datasets.data.shared_groups=leave_out"
    )


def test_sites_that_share_every_group_are_refused_unless_that_is_meant(trained, tmp_path):
    source = manifest(tmp_path, dict.fromkeys("ab", range(4)))
    with pytest.raises(UserError, match="leaves nothing to train on.*shared_groups: keep"):
        split_sources(stored(tmp_path, source, **SAME_PATIENTS), ["a"], 0, 0.2)
    assert "are trained on" in trained(source, "--test-env", "a", "-S", "own_datasets.data.shared_groups=keep")
