"""Every download path, against a loopback server that holds stand-ins."""

import gzip
import hashlib
import io
import logging
import re
import tarfile
import time
import zipfile
from dataclasses import replace

import pytest

from mdsdi.data import fetch
from mdsdi.data.archives import unpack
from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.data.stored import read_info
from mdsdi.errors import UserError
from mdsdi.planning.params import parse_config
from mdsdi.spec import catalogue
from mdsdi.spec.catalogue import CATALOGUE, Remote
from mdsdi.store import Store
from tests import stand_ins
from tests.harness import stored
from tests.pictures import layout, write_files

CONTENT = bytes(range(256)) * 2048


def served(server, name, content, mirrors=("",)):
    server.files |= {f"{mirror}/{name}": content for mirror in mirrors}
    urls = tuple(f"{server.url}{mirror}/{name}" for mirror in mirrors)
    return Remote(name, urls, f"md5:{hashlib.md5(content).hexdigest()}")


def serve_originals(server, monkeypatch, name):
    files = stand_ins.original_files(name)
    remotes = tuple(served(server, remote.name, files[remote.name]) for remote in CATALOGUE[name].files)
    monkeypatch.setitem(CATALOGUE, name, replace(CATALOGUE[name], files=remotes))


def prepared(tmp_path, name, **values):
    return read_info(ensure_dataset(Store(tmp_path / "store"), recipe_for(parse_config(values), name)))


def assert_whole(info, name):
    assert info.sizes == dict.fromkeys(CATALOGUE[name].domains, 6)
    assert info.classes == ["bird", "dog"]
    assert not info.as_published


def test_a_download_retries_and_resumes(server, tmp_path):
    remote = served(server, "file", CONTENT)
    server.faults["/file"] = [503, "drop", "drop"]
    assert fetch.fetch(remote, tmp_path).read_bytes() == CONTENT
    assert [start for _, start in server.requests] == [0, 0, len(CONTENT) // 2, len(CONTENT) * 3 // 4]


def test_an_outage_loses_none_of_a_download(server, tmp_path):
    remote = served(server, "file", CONTENT)
    server.faults["/file"] = ["drop", *[503] * fetch.ATTEMPTS]
    with pytest.raises(UserError, match="could not be downloaded"):
        fetch.fetch(remote, tmp_path)
    assert fetch.fetch(remote, tmp_path).read_bytes() == CONTENT
    assert server.requests[-1] == ("/file", len(CONTENT) // 2)


def test_part_of_another_file_from_a_dead_mirror_does_not_spoil_the_next(server, tmp_path):
    remote = served(server, "file", CONTENT, ("/first", "/second"))
    server.files["/first/file"], server.faults["/first/file"] = CONTENT[::-1], ["drop", 404]
    assert fetch.fetch(remote, tmp_path).read_bytes() == CONTENT
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_a_server_without_ranges_starts_over(server, tmp_path):
    server.faults["/file"] = ["drop", "no ranges"]
    assert fetch.fetch(served(server, "file", CONTENT), tmp_path).read_bytes() == CONTENT


@pytest.mark.parametrize("fault", ["html", "short", 404])
def test_a_bad_source_gives_way_to_the_next(fault, server, tmp_path):
    remote = served(server, "file", CONTENT, ("/first", "/second"))
    server.files["/first/file"], server.faults["/first/file"] = CONTENT[:1000], [fault]
    assert fetch.fetch(remote, tmp_path).read_bytes() == CONTENT
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_when_no_source_serves_nothing_is_kept_and_the_message_says_where_to_put_it(server, monkeypatch, tmp_path):
    serve_originals(server, monkeypatch, "vlcs")
    server.files["/VLCS.tar.gz"] = server.files["/VLCS.tar.gz"][:500]
    with pytest.raises(UserError, match="wrong checksum.*Get VLCS.tar.gz by hand.*data.root"):
        prepared(tmp_path, "vlcs")
    assert [file.name for file in tmp_path.rglob("*") if file.is_file() and file.name != "lock"] == []


@pytest.mark.parametrize("name", stand_ins.FOLDERS)
def test_from_the_original_addresses(name, server, monkeypatch, tmp_path):
    serve_originals(server, monkeypatch, name)
    assert_whole(prepared(tmp_path, name), name)
    assert server.requests[0][0].startswith("/api/") == bool(CATALOGUE[name].hub)
    assert not list(tmp_path.glob("store/downloads/*"))
    server.requests.clear()
    prepared(tmp_path, name)
    assert server.requests == []


@pytest.mark.parametrize("name", ["pacs", "office_home", "domain_net"])
def test_from_the_hub_at_the_pinned_revision(name, server, tmp_path):
    server.add_repository(CATALOGUE[name].hub, CATALOGUE[name].revision, stand_ins.hub_files(name))
    info = prepared(tmp_path, name)
    assert_whole(info, name)
    assert info.origin.endswith("on the Hub")


def test_a_hub_file_with_the_wrong_checksum_is_refused(server, monkeypatch, tmp_path):
    serve_originals(server, monkeypatch, "pacs")
    del server.files["/PACS.zip"]
    server.add_repository("flwrlabs/pacs", CATALOGUE["pacs"].revision, stand_ins.hub_files("pacs"))
    server.files |= {path: content[::-1] for path, content in server.files.items() if path.endswith(".parquet")}
    with pytest.raises(UserError, match="wrong checksum.*Get PACS.zip by hand"):
        prepared(tmp_path, "pacs")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", stand_ins.FOLDERS)
def test_from_what_the_user_holds(name, packed, tmp_path):
    root = (
        write_files(tmp_path / "root", stand_ins.original_files(name))
        if packed
        else stand_ins.domainbed_root(tmp_path / "root")
    )
    held = sorted(root.rglob("*"))
    assert_whole(prepared(tmp_path, name, data={"root": str(root)}), name)
    assert sorted(root.rglob("*")) == held


def test_two_of_four_domains_fail_with_what_was_found(tmp_path):
    write_files(tmp_path / "PACS", layout(["photo", "sketch"]))
    with pytest.raises(UserError, match="lacks art_painting, cartoon. Found: photo, sketch"):
        prepared(tmp_path, "pacs", data={"root": str(tmp_path)})


def test_one_image_fewer_than_published_warns_with_both_counts(monkeypatch, tmp_path, capsys):
    small = replace(CATALOGUE["pacs"], classes=2, domains=dict.fromkeys(CATALOGUE["pacs"].domains, 6))
    monkeypatch.setitem(CATALOGUE, "pacs", small)
    root = write_files(tmp_path / "PACS", stand_ins.images("pacs"))
    assert prepared(tmp_path, "pacs", data={"root": str(tmp_path)}).as_published
    (root / "photo/dog/0.png").unlink()
    info = prepared(tmp_path, "pacs", data={"root": str(tmp_path)})
    assert not info.as_published
    assert info.notes == ["PACS has 23 images here, and 24 as published (photo: 5, not 6)."]
    assert info.notes[0] in capsys.readouterr().err


def test_mnist_is_downloaded_once_for_all_three_datasets(server, monkeypatch, tmp_path):
    remotes = tuple(served(server, name, content) for name, content in stand_ins.mnist_files().items())
    monkeypatch.setattr(catalogue, "MNIST_FILES", remotes)
    assert prepared(tmp_path, "rotated_mnist", grid={"digits": "full"}).sizes["rot75"] == 20
    sizes = prepared(tmp_path, "background_colored_mnist", grid={"digits": "full"}).sizes
    assert sizes == {"red": 90, "green": 90, "blue": 90, "orange": 30}
    assert len(server.requests) == 4


def test_a_users_hub_dataset_with_named_columns(server, tmp_path):
    files = {"train.parquet": stand_ins.parquet(layout(), columns=("img", "site", "kind"))}
    server.add_repository("lab/scans", None, files)
    with pytest.raises(UserError, match="no column 'image'. Did you mean 'img'.*image_column: COLUMN"):
        stored(tmp_path, "hub:lab/scans")
    columns = {"image_column": "img", "domain_column": "site", "label_column": "kind"}
    dataset = stored(tmp_path, "hub:lab/scans", own_datasets={"own": columns})
    assert (dataset.info.sizes["d"], dataset.info.classes[dataset.labels[0]]) == (22, "cat")


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.mark.parametrize("request_kind", ["/revision/", "/tree/", "/resolve/"])
def test_the_hubs_retry_after_is_obeyed_and_said(request_kind, server, waits, tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    server.add_repository("flwrlabs/pacs", CATALOGUE["pacs"].revision, stand_ins.hub_files("pacs"))
    server.retry_after, server.faults = "60", {path: [429, 429] for path in server.files if request_kind in path}
    assert_whole(prepared(tmp_path, "pacs"), "pacs")
    assert {seconds for seconds in waits if seconds > 10} in ({60}, {61})
    assert re.search(r"(?s)429.*6[01](\.0)? ?s", capsys.readouterr().err + caplog.text)


def test_a_hub_that_keeps_refusing_gives_its_status(server, waits, tmp_path):
    server.add_repository("lab/scans", None, {})
    server.retry_after, server.faults = "60", {path: [429] * 100 for path in server.files}
    with pytest.raises(UserError, match="HTTP 429"):
        stored(tmp_path, "hub:lab/scans")


def test_a_mirrors_retry_after_is_obeyed_up_to_a_limit(server, waits, tmp_path, capsys):
    remote = served(server, "file", CONTENT)
    server.retry_after, server.faults["/file"] = "7200", [429, 429]
    with pytest.raises(UserError, match="HTTP 429, and asks for a wait of 7,200 s"):
        fetch.fetch(remote, tmp_path)
    server.retry_after = "60"
    assert fetch.fetch(remote, tmp_path).read_bytes() == CONTENT
    assert waits == [60] and "wait of 60 s. Waiting" in capsys.readouterr().err


def test_a_tar_that_ends_in_a_zip_is_a_tar(tmp_path):
    files = layout(count=1) | {"z.xlsx": stand_ins.zipped({"sheet.xml": b"<a/>"})}
    (archive := tmp_path / "data.tar").write_bytes(gzip.decompress(stand_ins.tarred(files)))
    assert zipfile.is_zipfile(archive)
    assert sum(stored(tmp_path, archive).info.sizes.values()) == 8


def test_a_link_within_a_tar_becomes_a_copy(tmp_path):
    (archive := tmp_path / "data.tar").write_bytes(tar_with_link(tarfile.SYMTYPE, "../b/file"))
    with tarfile.open(archive, "a") as opened:
        opened.add(write_files(tmp_path, {"file": b"content"}) / "file", "b/file")
    unpack(archive, tmp_path / "out", 1)
    assert (tmp_path / "out/a/link").read_bytes() == b"content" and not (tmp_path / "out/a/link").is_symlink()


def tar_with_link(kind, target):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        link = tarfile.TarInfo("a/link")
        link.type, link.linkname = kind, target
        archive.addfile(link)
    return file.getvalue()


def zip_with_link(target):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        link = zipfile.ZipInfo("a/link")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, target)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        stand_ins.zipped({"../escaped": b"x"}),
        stand_ins.zipped({"..\\escaped": b"x"}),
        stand_ins.tarred({"a/../../escaped": b"x"}),
        tar_with_link(tarfile.SYMTYPE, "../../archive"),
        tar_with_link(tarfile.LNKTYPE, "../archive"),
        zip_with_link("../../archive"),
    ],
    ids=["zip", "backslash", "tar", "symlink", "hard link", "zip link"],
)
def test_an_archive_that_reaches_outside_is_refused(content, tmp_path):
    (tmp_path / "archive").write_bytes(content)
    with pytest.raises(UserError, match="reaches outside"):
        unpack(tmp_path / "archive", tmp_path / "out", 1)
    assert [file.name for file in tmp_path.rglob("*") if not file.is_dir()] == ["archive"]


@pytest.mark.parametrize("pack", [stand_ins.zipped, stand_ins.tarred])
def test_an_archive_beyond_the_limit_or_cut_short_is_refused(pack, tmp_path):
    (archive := tmp_path / "archive").write_bytes(content := pack({"zeros": bytes(2_000_000)}))
    with pytest.raises(UserError, match="more than 0.001 GB"):
        unpack(archive, tmp_path / "out", 0.001)
    assert not (tmp_path / "out/zeros").exists()
    archive.write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match="damaged"):
        unpack(archive, tmp_path / "out", 1)


def vlcs_on_its_mirror(server, monkeypatch):
    """Its first address gives a web page, as a dead Google Drive link does. The mirror has other archives too."""
    [remote] = CATALOGUE["vlcs"].files
    dead = replace(remote, urls=(f"{server.url}/drive",))
    monkeypatch.setitem(CATALOGUE, "vlcs", replace(CATALOGUE["vlcs"], files=(dead,)))
    server.files["/drive"], server.faults["/drive"] = b"", ["html"]
    files = {"all/VLCS.tar.gz": stand_ins.original_files("vlcs")["VLCS.tar.gz"], "all/PACS.tar.gz": CONTENT}
    server.add_repository("PTeterwak/DomainBed_OOP", None, files)


def test_vlcs_comes_from_its_mirror_which_need_not_have_the_originals_checksum(server, monkeypatch, tmp_path):
    vlcs_on_its_mirror(server, monkeypatch)
    info = prepared(tmp_path, "vlcs")
    assert_whole(info, "vlcs")
    assert "mirror" in info.origin and not any("PACS" in path for path, _ in server.requests)


def test_a_mirror_that_fails_the_hubs_checksum_is_refused(server, monkeypatch, tmp_path):
    vlcs_on_its_mirror(server, monkeypatch)
    server.files |= {path: content[::-1] for path, content in server.files.items() if path.endswith("VLCS.tar.gz")}
    with pytest.raises(UserError, match="web page.*wrong checksum.*Get VLCS.tar.gz by hand"):
        prepared(tmp_path, "vlcs")


def test_the_features_of_a_hub_dataset_are_not_copied_for_each_row(server, monkeypatch, tmp_path):
    import datasets

    copies, copy = [], datasets.Features.copy
    monkeypatch.setattr(datasets.Features, "copy", lambda features: (copies.append(1), copy(features))[1])
    counts = []
    for images in (2, 20):
        server.add_repository(f"lab/{images}", None, {"train.parquet": stand_ins.parquet(layout(count=images), True)})
        stored(tmp_path, f"hub:lab/{images}")
        counts.append(len(copies))
        copies.clear()
    assert 0 < counts[1] <= counts[0]
