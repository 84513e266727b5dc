"""List files, metadata.csv and the configs of Hub datasets."""

import pytest

from tests import stand_ins
from tests.data.test_layouts import PLAIN, each
from tests.harness import stored
from tests.pictures import layout, picture, write_files


def lines(domain, path="{}", first=1, files=PLAIN):
    names = [name for name in files if name.startswith(f"{domain}/")]
    return "".join(f"{path.format(name, name.partition('/')[2])} {first + ('dog' in name)}\n" for name in names)


def lists(name="{}.txt", path="{}", firsts=(1, 1)):
    return {name.format(d): lines(d, path, first).encode() for d, first in zip("ab", firsts, strict=True)}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


DASSL = under("images", PLAIN) | lists("splits/{}_train_kfold.txt") | lists("splits/{}_test_kfold.txt")
ARRANGED = {
    "from 1": (PLAIN | lists(), ""),
    "from 0 and from 1": (PLAIN | lists(firsts=(0, 1)), ""),
    "within each domain": (PLAIN | lists("{}/list.txt", "{1}"), ""),
    "from another machine": (PLAIN | lists("{}_list.txt", "/home/them/data/{}"), ""),
    "splits beside images": (DASSL, ""),
    "the folder of lists": (DASSL, "splits"),
    "one list for all": (PLAIN | {"mine.txt": (lines("a") + lines("b")).encode()}, "mine.txt"),
}


@pytest.mark.parametrize("form", ARRANGED)
def test_lists_give_the_dataset_that_the_folders_give(form, tmp_path):
    files, source = ARRANGED[form]
    info = stored(tmp_path, write_files(tmp_path / "data", files) / source).info
    assert info.fingerprint == stored(tmp_path, write_files(tmp_path / "plain", PLAIN)).info.fingerprint
    assert "list(s) of `path label`" in info.notes[0]


SPACED = {name.replace("0.png", "é 0.png"): content for name, content in PLAIN.items()}
CLEAN = lines("a", files=SPACED) + lines("b", files=SPACED)
SAVED = {
    "windows": ("\ufeff" + CLEAN.replace("/", "\\").replace("\n", "\r\n")).encode(),
    "utf-16 tabs": CLEAN.replace(".png ", ".png\t").encode("utf-16"),
    "header and blanks": ("My images\npath label\n" + CLEAN.replace("\n", "  \n\n") + "# the end").encode("cp1252"),
    "quoted": "\n".join(f'"{line[:-2]}";{line[-1]}' for line in CLEAN.splitlines()[::-1]).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_list_is_the_same_however_it_was_saved(form, tmp_path):
    folder = write_files(tmp_path / "data", SPACED | {"clean.txt": CLEAN.encode(), "saved.txt": SAVED[form]})
    assert len({stored(tmp_path, folder / name).info.fingerprint for name in ("clean.txt", "saved.txt")}) == 1


def flat(firsts):
    files = {f"images/{number}.png": picture(number) for number in range(4)}
    for index, first in enumerate(firsts):
        files[f"{'ab'[index]}.txt"] = f"{2 * index}.png {first}\n{2 * index + 1}.png {first + 1}\n".encode()
    return files


def test_labels_stay_numbers_where_paths_name_no_class(check, tmp_path):
    counts, said = check(write_files(tmp_path / "data", flat((1, 1))))
    assert counts == each(1, classes="12") and "named by their labels" in said


def test_a_changed_list_is_read_again_and_unlisted_images_are_named(tmp_path):
    folder = write_files(tmp_path / "data", PLAIN | lists())
    assert stored(tmp_path, folder).info.sizes == {"a": 4, "b": 4}
    (folder / "a.txt").write_text(lines("a").partition("\n")[2])
    info = stored(tmp_path, folder).info
    assert info.sizes == {"a": 3, "b": 4} and info.notes[0] == "Left out 1 image(s) that no list names: a/cat/0.png."


def test_lists_that_lack_a_domain_are_ambiguous(readings, tmp_path):
    assert readings(write_files(tmp_path / "data", PLAIN | {"a.txt": lines("a").encode()})) == [each(2), each(2, "a")]


def test_notes_are_no_lists_and_stale_lists_are_named(check, tmp_path):
    texts = {"notes.txt": b"a/cat/0.png blurry\n", "old.txt": b"gone/9.png 1\n"}
    counts, said = check(write_files(tmp_path / "data", PLAIN | texts))
    assert (counts, said) == (each(2), "Not used, since the images that they name are not here: old.txt.")


@pytest.mark.parametrize(
    ("line", "message"),
    [("a/cat/0.png", "a.txt, line 5, is not `path label`"), ("a/cat/0.png 2", "gives a/cat/0.png a second label")],
)
def test_a_faulty_list_names_the_cause(line, message, cli, tmp_path):
    folder = write_files(tmp_path / "data", PLAIN | lists() | {"a.txt": (lines("a") + line).encode()})
    code, _, errors = cli("data", "check", folder)
    assert code == 1 and message in errors and "-S own_datasets.data.layout=folders" in errors


def test_data_root_takes_lists(check, tmp_path):
    domains = stand_ins.FOLDERS["pacs"]
    files = {f"pacs/images/{d}{label}.png": picture(d, label) for d in domains for label in "12"}
    files |= {f"pacs/splits/{d}_train.txt": f"{d}1.png 1\n{d}2.png 2".encode() for d in domains}
    assert check("pacs", "-S", f"data.root={write_files(tmp_path / 'root', files)}")[0] == each(1, domains, "12")


def wilds(domains="ab"):
    rows = [(f"{number // 2}", domains[number // 2], "01"[number % 2]) for number in range(2 * len(domains))]
    table = ",patient,center,tumor\n" + "".join(f"{index},{','.join(row)}\n" for index, row in enumerate(rows))
    images = {f"patches/patient_00{patient}/{tumor}.png": picture(patient, tumor) for patient, _, tumor in rows}
    return images | {"metadata.csv": table.encode()}


COLUMNS = {"domain_column": "center", "label_column": "tumor"}
PATTERN = "patches/patient_{patient:03}/{tumor}.png"


@pytest.mark.parametrize("source", ["data", "data/metadata.csv", "data.zip"])
def test_options_map_a_tables_columns_and_build_the_path(source, cli, check, tmp_path):
    write_files(tmp_path, under("data", wilds()) | {"data.zip": stand_ins.zipped(wilds(), "top/")})
    code, _, errors = cli("data", "check", source, "-S", "own_datasets.data.label_column=tumor")
    assert code == 1 and "lacks the column(s) path, domain. Its header has: patient, center, tumor" in errors
    assert "-S own_datasets.data.path_pattern=" in errors and "label_column" not in errors
    assert check(source, **COLUMNS, path_pattern=PATTERN) == (each(1, classes="01"), "")


def test_a_table_beside_folders_is_never_passed_over_silently(cli, check, tmp_path):
    code, _, errors = cli("data", "check", write_files(tmp_path / "wilds", wilds()))
    assert code == 1 and "lacks the column(s) path, domain, label" in errors
    counts, said = check(write_files(tmp_path / "data", PLAIN | {"metadata.csv": b"a,b"}))
    assert counts == each(2) and "metadata.csv was not used" in said


def test_a_pattern_may_start_with_a_column(check, tmp_path):
    write_files(tmp_path, {"1.png": picture(1), "2.png": picture(2), "metadata.csv": b"ID,domain,label\n1,a,x\n2,a,y"})
    assert check("metadata.csv", path_pattern="{ID}.png")[0] == each(1, "a", "xy")


def test_data_root_takes_a_table_with_named_columns(check, tmp_path):
    write_files(tmp_path / "root/PACS", wilds(stand_ins.FOLDERS["pacs"]))
    options = [f"data.reading.pacs.{key}={value}" for key, value in (COLUMNS | {"path_pattern": PATTERN}).items()]
    counts, _ = check("pacs", "-S", "data.root=root", *(word for option in options for word in ("-S", option)))
    assert counts == each(1, stand_ins.FOLDERS["pacs"], "01")


def with_configs(domains_by_config, domain_column="domain"):
    card = "".join(f"- config_name: {name}\n  data_files: {name}/*.parquet\n" for name in domains_by_config)
    return {"README.md": f"---\nconfigs:\n{card}  default: true\n---\n".encode()} | {
        f"{name}/train.parquet": stand_ins.parquet(layout(domains, count=2), columns=("image", domain_column, "label"))
        for name, domains in domains_by_config.items()
    }


@pytest.mark.parametrize(("column", "remark"), [("domain", "Pooled the configs: a, b."), ("x", "is a domain: a, b.")])
def test_every_config_of_a_hub_dataset_is_read(column, remark, server, check):
    server.add_repository("lab/scans", None, with_configs({"a": "a", "b": "b"}, column))
    counts, said = check("hub:lab/scans")
    assert counts == each(2) and remark in said


def test_configs_that_overlap_must_be_named_and_the_rest_is_said(readings, check, tmp_path):
    folder = write_files(tmp_path / "data", with_configs({"all": "ab", "b": "b"}))
    assert readings(folder) == [each(2), each(2, "a") | each(4, "b")]
    assert "Left out the config(s) b" in check(folder, configs="[all]")[1]


def test_splits_may_be_domains_and_a_file_of_no_split_is_named(check, tmp_path):
    files = {f"{name}.parquet": stand_ins.parquet(layout([name], count=2)) for name in ("train", "test", "extra")}
    counts, said = check(write_files(tmp_path / "data", files), domain_column="split")
    assert counts == each(2, ("test", "train")) and "belong to no split: extra.parquet" in said
