"""Labels, sheets and file names as people really write them."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import mdsdi
from tests.defaults.drawn import jpeg, scene
from tests.pictures import layout, make_folder, picture, write_files


def write_sheet(rows, header=("path", "domain", "label"), file="sheet.csv"):
    with open(file, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])
    return file


def rows_for(root, **options):
    files = layout(**options)
    write_files(root, files)
    return [[name, *name.split("/")[:2]] for name in files]


def predicted(said):
    return [row["path"] for row in csv.DictReader(io.StringIO(said))]


def advice_in(errors):
    return shlex.split(re.search(r"-S \S+", errors)[0].rstrip(".,"))


def test_masks_are_left_out_by_every_command(cli, check, model, tmp_path):
    files = layout(domains="ef", count=2)
    data = write_files(tmp_path / "data", files | {name.replace(".png", "_mask.png"): picture(name) for name in files})
    counts, said = check(data)
    assert counts["e"] == {"cat": 2, "dog": 2} and "Left out 8 image(s) named as masks" in said
    assert len(predicted(cli("predict", model, data)[1])) == 8
    assert check(data, *advice_in(said))[0]["e"] == {"cat": 4, "dog": 4}
    assert len(predicted(cli("predict", model, data, *advice_in(said))[1])) == 16


@pytest.mark.parametrize(("site", "label"), [("OSLO", "CAT"), ("oslo.", "cat."), ("ｏｓｌｏ", "ｃａｔ")])
def test_another_spelling_gives_the_clean_files_result_in_every_command(site, label, check, as_json, model, tmp_path):
    rows = rows_for(tmp_path, domains=["oslo", "lima"], count=3)
    clean = check(write_sheet(rows))[0]
    scores = as_json("evaluate", model, "sheet.csv")
    rows[0][2] = label
    rows[1][1] = site
    assert check(write_sheet(rows))[0] == clean
    found = as_json("evaluate", model, "sheet.csv")
    assert (found["confusion"], list(found["domains"])) == (scores["confusion"], list(scores["domains"]))
    assert as_json("adapt", model, "--labels", "sheet.csv", "--out", "adapted")["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("names", [("1", "1.0"), ("a", "A"), ("cafe", "café"), ("golden cat", "goldencat")])
def test_names_that_may_be_one_are_refused_by_name(names, cli, check, tmp_path):
    rows = rows_for(tmp_path, domains="e", count=2)
    sheet = write_sheet([[path, site, names[label == "dog"]] for path, site, label in rows])
    code, said, _ = cli("data", "check", sheet)
    assert code == 1 and " and ".join(sorted(names)) in said
    assert set(check(sheet, *advice_in(said))[0]["e"]) == set(names)


@pytest.mark.parametrize("names", [("HER2+", "HER2-"), ("-ve", "+ve"), ("c", "c++"), ("1.5", "15"), ("<5", ">5")])
def test_signs_tell_classes_apart(names, check, tmp_path):
    rows = rows_for(tmp_path, domains="e", count=2)
    assert set(check(write_sheet([[path, site, names[label == "dog"]] for path, site, label in rows]))[0]["e"]) == set(
        names
    )


@pytest.mark.parametrize("cell", ["dog house", "dog|house", "dog, house", "['dog', 'house']"])
def test_a_cell_with_two_labels_is_refused(cell, cli, tmp_path):
    rows = rows_for(tmp_path, domains="e", classes=["dog", "house", "hot dog"], count=2)
    assert cli("data", "check", write_sheet(rows))[0] == 0
    rows[0][2] = cell
    code, _, errors = cli("data", "check", write_sheet(rows))
    assert code == 1 and f"Some labels join other classes: {cell!r}. An image takes one label" in errors


def test_the_paths_of_another_machine_are_found(check, tmp_path):
    write_files(tmp_path / "upload/1", {f"{index}.png": picture(index) for index in range(4)})
    sheet = write_sheet([[f"/data/upload/1/{index}.png", "e", "ab"[index % 2]] for index in range(4)])
    assert check(sheet)[0] == {"e": {"a": 2, "b": 2}}


def test_predict_reads_an_archive_and_a_sheet(cli, model, tmp_path):
    rows = rows_for(tmp_path / "new", domains="e", count=2)
    names = [name for name, *_ in rows]
    expected = cli("predict", model, "new")[1]
    shutil.make_archive("new", "zip", "new")
    assert cli("predict", model, "new.zip")[1] == expected.replace("new/", "new.zip/")
    Path("new/bare.txt").write_text("\n".join(names))
    for sheet in (
        write_sheet(rows, file="new/a.csv"),
        write_sheet([[n] for n in names], ["filename"], "new/b.csv"),
        "new/bare.txt",
    ):
        assert cli("predict", model, sheet)[1] == expected


@pytest.mark.parametrize(("source", "label"), [("data/e/cat", None), ("data/e", "cat"), ("data/sheet.csv", None)])
def test_embed_reads_images_without_labels_or_of_one_class(source, label, cli, vit, tmp_path):
    rows = rows_for(tmp_path / "data", domains="e", classes=["cat"], count=3)
    write_sheet([row[:1] for row in rows], ["path"], "data/sheet.csv")
    table = mdsdi.embed(source, backbone=vit)
    assert [Path(name).name for name in table.path] == ["0.png", "1.png", "2.png"]
    assert table.label.fillna("").tolist() == [label or ""] * 3 and np.stack(table.features).shape == (3, 16)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a file's name is Unicode")
def test_a_latin_1_name_is_text_in_every_file_and_leads_back_to_its_picture(cli, model, tmp_path):
    write_files(tmp_path / "site", {os.fsdecode(b"caf\xe9.png"): picture(0)})
    assert cli("inspect", model, "site", "--pick", 1, "--out", "out")[0] == 0
    for name in ("report.html", "images.csv", "to_label.csv"):
        assert "café.png" in Path("out", name).read_text("utf-8")
    json.dumps(json.loads(Path("out/inspection.json").read_text()), ensure_ascii=False).encode()
    Path("out/to_label.csv").write_text(Path("out/to_label.csv").read_text("utf-8").rstrip() + "cat\n", "utf-8")
    assert cli("adapt", model, "--labels", "out/to_label.csv", "--out", "adapted")[0] == 0


def test_adapts_advice_on_a_sheet_of_ids_can_be_followed(cli, as_json, model, tmp_path):
    make_folder(tmp_path / "site", domains="e", count=2)
    command = ["adapt", model, "--labels", write_sheet([[0, "cat"], [1, "cat"]], ["path", "label"]), "--out", "adapted"]
    code, _, errors = cli(*command)
    assert code == 1 and as_json(*command, *advice_in(errors))["labelled"] == 2


@pytest.mark.parametrize("command", [["inspect"], ["predict"], ["adapt", "--out", "adapted"]])
def test_the_advice_on_a_large_picture_can_be_followed(command, cli, model, tmp_path):
    write_files(tmp_path / "site", {"large.jpg": jpeg(scene(0))})
    command = [command[0], model, "site", *command[1:], "-S", "data.max_megapixels=0.001"]
    code, _, errors = cli(*command)
    assert code == 1 and "above the limit" in errors
    assert cli(*command, *advice_in(errors))[0] == 0


def test_lists_that_number_their_classes_differently_are_refused(cli, tmp_path):
    for site, first in (("e", 0), ("f", 1)):
        write_files(tmp_path / "data", {f"{site}{index}.png": picture(site, index) for index in range(2)})
        (tmp_path / f"data/{site}.txt").write_text(f"{site}0.png {first}\n{site}1.png {first + 1}\n")
    code, _, errors = cli("data", "check", "data")
    assert code == 1 and "one number would name two classes" in errors
