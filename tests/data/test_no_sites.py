"""Data that names no site: <class>/<image>, and tables without a domain column."""

import pytest

from mdsdi.data.survey import ONE_SITE
from mdsdi.errors import UserError
from tests.harness import stored
from tests.pictures import layout, picture, write_files
from tests.stand_ins import parquet

CLASSES = {name.partition("/")[2]: content for name, content in layout("a", count=3).items()}
COUNTS = {"all": {"cat": 3, "dog": 3}}


def test_class_folders_are_one_domain_and_that_is_said(check, photos, tmp_path):
    folder = write_files(tmp_path / "data", CLASSES)
    assert check(folder) == (COUNTS, ONE_SITE)
    info = stored(tmp_path, folder).info
    assert not info.has_sites and stored(tmp_path, photos).info.has_sites
    with pytest.raises(UserError, match="has one domain.*without --test-env"):
        info.held_out("cat")


def test_a_subfolder_in_one_class_makes_no_domain(check, tmp_path):
    counts, _ = check(write_files(tmp_path / "data", CLASSES | {"cat/old/9.png": picture(9)}))
    assert counts == {"all": {"cat": 4, "dog": 3}}


def test_a_layout_may_leave_out_the_domain(check, tmp_path):
    folder = write_files(tmp_path / "data", layout(["train", "test", "val"], count=1))
    assert check(folder, layout="any/class") == (COUNTS, ONE_SITE)


def test_a_manifest_without_a_domain_gives_the_dataset_that_its_folders_give(cli, check, tmp_path):
    table = "path,label,clinic\n" + "".join(f"data/{name},{name[:3]},x\n" for name in CLASSES)
    folder = write_files(tmp_path / "data", CLASSES)
    (tmp_path / "table.csv").write_text(table)
    assert stored(tmp_path, tmp_path / "table.csv").info.fingerprint == stored(tmp_path, folder).info.fingerprint
    said = check("table.csv")[1]
    assert ONE_SITE in said and "domain_column=COLUMN" in said
    code, _, errors = cli("data", "check", "table.csv", "-S", "own_datasets.data.domain_column=site")
    assert code == 1 and "lacks the column(s) site" in errors


def test_parquet_files_without_a_domain_are_one_site(check, tmp_path):
    files = {"train.parquet": parquet(layout("a", count=3), columns=("image", "clinic", "label"))}
    counts, said = check(write_files(tmp_path / "data", files))
    assert counts == COUNTS and "domain_column=COLUMN" in said


def test_train_takes_class_folders(trained, tmp_path):
    assert ONE_SITE in trained(write_files(tmp_path / "data", CLASSES))
    assert (tmp_path / "run/model.safetensors").exists()
