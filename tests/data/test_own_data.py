"""Folders, manifests and the images in them, as users bring them."""

import io
import json
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile

from mdsdi.data import images
from mdsdi.data.images import UnreadableImageError, decode
from mdsdi.data.loading import step_rows
from mdsdi.errors import UserError
from tests.harness import ROOT, make_job, stored, train
from tests.pictures import layout, make_folder, picture, saved, write_files
from tests.stand_ins import parquet, zipped


def test_a_class_missing_from_a_domain_keeps_its_index_and_is_reported(tmp_path):
    files = layout(["A"], ("cat", "dog", "fox"), 2) | layout(["B"], ("cat", "fox"), 2)
    dataset = stored(tmp_path / "store", write_files(tmp_path / "data", files))
    assert dataset.info.classes == ["cat", "dog", "fox"]
    assert dataset.labels[dataset.rows_of("b")].tolist() == [0, 0, 2, 2]
    assert dataset.info.notes == ["Domain B has no image of: dog."]


def test_clutter_changes_nothing_and_bytes_are_kept(photos, tmp_path):
    clutter = [
        ".ipynb_checkpoints/x/0.png",
        "__MACOSX/a/0.png",
        "a/.ipynb_checkpoints/0.png",
        "a/cat/._0.png",
        ".DS_Store",
    ]
    files = (
        layout()
        | dict.fromkeys(clutter, picture("clutter"))
        | dict.fromkeys(["notes.txt", "a/cat/notes.txt", "a/x/notes.txt"], b"hi")
    )
    dataset = stored(tmp_path, write_files(tmp_path / "data", files))
    assert dataset.info == stored(tmp_path, photos).info
    assert dataset.content(0) == files["a/cat/0.png"]


def test_datasets_opens_what_is_stored(photos, tmp_path):
    import datasets

    table = datasets.Dataset.from_file(str(stored(tmp_path, photos).folder / "images.arrow"))
    assert (len(table), table[0]["label"], table.cast_column("image", datasets.Image())[0]["image"].size) == (
        88,
        "cat",
        (12, 12),
    )


def test_an_archive_with_a_top_folder_and_parquet_files_give_the_same_dataset(photos, tmp_path):
    files = dict(sorted(layout().items()))
    write_files(tmp_path, {"data.zip": zipped(files, "top/"), "hub/train.parquet": parquet(files)})
    fingerprints = {
        stored(tmp_path, source).info.fingerprint for source in (photos, tmp_path / "data.zip", tmp_path / "hub")
    }
    assert len(fingerprints) == 1


ORANGE = Image.new("RGB", (8, 8), (200, 100, 50))


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("L", (8, 8), 90), "JPEG"), (90, 90, 90)),
        (saved(ORANGE.convert("CMYK"), "JPEG", quality=100), (200, 100, 50)),
        (saved(ORANGE.convert("RGBA"), "PNG"), (200, 100, 50)),
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (saved(ORANGE.quantize(), "GIF"), (200, 100, 50)),
        (saved(Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)), "PNG"), (128, 128, 128)),
        (saved(Image.fromarray(np.full((8, 8), 0.5, np.float32)), "TIFF"), (128, 128, 128)),
    ],
    ids=["grey", "cmyk", "rgba", "transparent", "palette", "16-bit", "float"],
)
def test_every_kind_of_image_is_the_right_rgb_picture(content, colour):
    assert np.asarray(decode(content)).reshape(-1, 3).tolist() == [pytest.approx(colour, abs=2)] * 64


def test_exif_rotation_truncation_and_capital_suffix(tmp_path):
    sideways = Image.new("RGB", (32, 16))
    sideways.paste("white", (0, 0, 16, 16))
    (exif := Image.Exif())[0x0112] = 6
    upright = np.asarray(decode(saved(sideways, "JPEG", exif=exif)))
    assert upright.shape == (32, 16, 3) and upright[:12].min() > 240 and upright[20:].max() < 15
    whole = picture("big", size=64, format="JPEG")
    dataset = stored(tmp_path, write_files(tmp_path / "data", layout() | {"a/cat/CUT.JPG": whole[:-2]}))
    assert dataset.info.sizes["a"] == 23
    assert np.array_equal(np.asarray(decode(dataset.content(11)))[:8], np.asarray(decode(whole))[:8])


def test_unreadable_images_are_named_and_skipped_only_on_request(tmp_path):
    folder = write_files(tmp_path / "data", layout() | {"a/cat/empty.jpg": b"", "b/dog/text.png": b"hello"})
    with pytest.raises(UserError, match="a/cat/empty.jpg is empty. b/dog/text.png cannot be decoded.*skip_unreadable"):
        stored(tmp_path, folder)
    assert not list(tmp_path.glob("datasets/*/*/*"))
    info = stored(tmp_path, folder, data={"skip_unreadable": True}).info
    assert sum(info.sizes.values()) == 88
    assert info.notes[0].startswith("Skipped 2 unreadable")


def test_importing_and_decoding_leave_pillows_settings_alone():
    script = (
        "from PIL import Image, ImageFile; now = lambda: (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES); "
        "before = now(); from mdsdi.data.images import decode; decode(b'P5 2 2 255 a'); print(now() == before)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"True\n"


def test_threads_that_overlap_decode_alike_and_put_the_users_settings_back(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    cut, inside, first_is_done = picture("big", size=64, format="JPEG")[:-400], threading.Barrier(2), threading.Event()
    expected, open_image = decode(cut, as_published=True).tobytes(), images._open

    def meeting(content):
        inside.wait(60)
        if content == cut:
            first_is_done.wait(60)
        return open_image(content)

    monkeypatch.setattr(images, "_open", meeting)
    with ThreadPoolExecutor(2) as pool:
        failing, late = (pool.submit(decode, content, as_published=True) for content in (b"no image", cut))
        assert isinstance(failing.exception(), UnreadableImageError)
        first_is_done.set()
        assert late.result().tobytes() == expected
    assert (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == (100, False)


def heic(image, **options):
    import pillow_heif

    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


def test_heic_photos_are_read_upright_and_within_the_limit(tmp_path):
    sideways = Image.new("RGB", (128, 64))
    sideways.paste("white", (0, 0, 64, 64))
    (exif := Image.Exif())[0x0112] = 6
    content = heic(sideways, exif=exif.tobytes())
    dataset = stored(tmp_path, write_files(tmp_path / "data", layout(count=1) | {"a/cat/IMG_1.HEIC": content}))
    upright = np.asarray(decode(dataset.content(1)))
    assert upright.shape == (128, 64, 3) and upright[:56].min() > 240 and upright[72:].max() < 15
    with pytest.raises(UnreadableImageError, match="data.max_megapixels"):
        decode(content, max_megapixels=0.001)
    with pytest.raises(UnreadableImageError, match="cannot be decoded"):
        decode(content[:100])
    assert "HEIF" not in Image.OPEN


def test_without_the_extra_a_heic_photo_gives_the_install_command(tmp_path, monkeypatch):
    folder = write_files(tmp_path / "data", layout(count=1) | {"a/cat/1.heic": heic(ORANGE)})
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="a/cat/1.heic is a HEIC photo.*pip install pillow-heif"):
        stored(tmp_path, folder, data={"skip_unreadable": True})


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    header = b"IHDR" + struct.pack(">2I5B", 60_000, 60_000, 8, 2, 0, 0, 0)
    small = picture("small")
    bomb = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    with pytest.raises(UserError, match="60000 x 60000 pixels.*data.max_megapixels"):
        stored(tmp_path, write_files(tmp_path / "data", layout() | {"a/cat/bomb.png": bomb}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b""}, "It has no image files"),
        ({"0.png": picture(0), "1.png": picture(1)}, "lie too high, such as 0.png"),
        (layout(classes=("cat",)), "Two classes or more"),
        (layout(["A+", "A&"]), "share the id a_"),
    ],
)
def test_a_folder_that_is_no_dataset(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        stored(tmp_path, write_files(tmp_path / "data", files))


ROWS = [("my pics/é 1.png", "A", "007"), ("2.png", "A", "NA"), ("3.png", "B", "007"), ("4.png", "B", "NA")]
CLEAN = "path,domain,label\n" + "".join(",".join(row) + "\n" for row in ROWS)
MANIFESTS = {
    "spreadsheet": ("\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n")).encode(),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": ("sep=,\n" + CLEAN.replace("/", "\\")).encode("cp1252"),
    "title and blanks": ("My images, 2024\n\n" + CLEAN.replace("\n", "\n,,\n\n")).encode(),
    "header case and spaces": CLEAN.replace("path,domain,label", " Path ,DOMAIN,Label").replace(",", ", ").encode(),
    "quoted, reordered": (
        "label,note,path,domain\n" + "".join(f'"{c}","x,y","{p}",{d}\n' for p, d, c in ROWS[::-1])
    ).encode(),
    "json lines": "\n\n".join(
        json.dumps(dict(zip(("Path", "domain", "label"), row, strict=True))) for row in ROWS
    ).encode(),
}


def manifest(tmp_path, name, content):
    return write_files(tmp_path, {row[0]: picture(row[0]) for row in ROWS} | {name: content}) / name


@pytest.mark.parametrize("form", MANIFESTS)
def test_a_manifest_is_the_same_however_it_was_saved(form, tmp_path):
    info = stored(tmp_path, manifest(tmp_path, "saved.csv", MANIFESTS[form])).info
    assert info == stored(tmp_path, manifest(tmp_path, "clean.csv", CLEAN.encode())).info
    assert (info.classes, info.sizes) == (["007", "NA"], {"a": 2, "b": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("label", "class"), r"lacks the column\(s\) label. Its header has: path, domain, class"),
        (CLEAN.replace("3.png,B", "3.png,"), "line 4, has no domain"),
        (CLEAN.replace("3.png", "3,b.png"), "line 4, has more cells"),
        (CLEAN.replace("3.png", "gone.png"), "gone.png cannot be opened"),
        ("path,domain,label\n", "lists no image"),
        ("\n", "is empty"),
        ('{"path": "2.png",\n', "line 1, is not JSON"),
    ],
)
def test_a_faulty_manifest_names_the_cause(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        stored(tmp_path, manifest(tmp_path, "faulty.csv", text.encode()))


@pytest.mark.parametrize("typed", ["B.", "Ｂ"])
def test_a_mistyped_domain_is_the_right_one(typed, tmp_path):
    info = stored(tmp_path, manifest(tmp_path, "typed.csv", CLEAN.replace("4.png,B", f"4.png,{typed}").encode())).info
    assert list(info.domains.values()) == ["A", "B"] and f"Spellings taken as one site: {typed} = B." in info.notes


def test_data_check_reports_a_leak_and_every_problem(cli, tmp_path):
    files = layout(count=2)
    folder = write_files(tmp_path / "data", files | {"b/cat/copy.png": files["a/cat/0.png"], "c/cat/x.dng": b"x"})
    code, output, _ = cli("data", "check", folder, "--json")
    report = json.loads(output)
    assert (code, report["domains"], report["classes"], report["images"]) == (0, list("abcd"), ["cat", "dog"], 17)
    assert "c/cat/x.dng" in report["problems"][0]
    assert "at several sites" in report["problems"][1] and "a/cat/0.png = b/cat/copy.png" in report["problems"][1]
    (folder / "d/dog/0.png").write_bytes(b"")
    code, output, _ = cli("data", "check", folder)
    assert code == 1 and "Error: d/dog/0.png is empty." in output and "-S data.skip_unreadable=true" in output


def test_unequal_and_small_domains_fill_every_batch(tmp_path):
    sources = [np.arange(42), np.arange(100, 180), np.arange(200, 210)]
    for step in range(5):
        drawn = step_rows(sources, 32, 0, step).reshape(3, 32)
        assert all(np.isin(rows, source).all() for rows, source in zip(drawn, sources, strict=True))
    for domain, count in (("a", 1), ("b", 21), ("c", 40), ("d", 5)):
        make_folder(tmp_path / "data", domains=[domain], count=count)
    assert train(make_job(tmp_path, tmp_path / "data", convnet={"batch_size": 32})).history[-1].step == 4
