"""From a recipe to its examples, and to a stamp that tells when the files behind it changed."""

from pathlib import Path

from mdsdi.data import mnist, photos
from mdsdi.data.archives import is_archive, unpack
from mdsdi.data.digits import BUILDERS
from mdsdi.data.example import Source
from mdsdi.data.folder import folder_stamp, read_folder, stamp
from mdsdi.data.hub import HUB_PREFIX, download_repository, read_repository
from mdsdi.data.manifest import read_manifest
from mdsdi.data.recipe import Recipe
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.data_config import OwnDataset
from mdsdi.spec.paths import user_path
from mdsdi.util.errors import UserError, listed
from mdsdi.util.files import remove


def open_source(recipe: Recipe, work: Path) -> Source:
    """`work` takes downloads and unpacked files, and must outlive the reading of the examples."""
    if recipe.own:
        return _open_own(recipe.own, work, recipe.max_unpacked_gb)
    if not recipe.digits:
        return photos.open_benchmark(recipe.name, recipe.root_path, work, recipe.max_unpacked_gb)
    use_full = recipe.digits == "full" or (recipe.digits == "auto" and mnist.held_files(recipe.root_path))
    # The three digit datasets share one download.
    digits = mnist.full(recipe.root_path, work.parent / "mnist") if use_full else mnist.sample()
    return Source(digits.origin, BUILDERS[recipe.name][0](digits), notes=digits.notes)


def source_stamp(recipe: Recipe) -> str:
    if recipe.own:
        return _own_stamp(recipe.own)
    if recipe.digits:
        return stamp(mnist.held_files(recipe.root_path) or [])
    folder = photos.held_folder(recipe.name, recipe.root_path)
    return stamp(photos.held_files(recipe.name, recipe.root_path).values()) + (folder_stamp(folder) if folder else "")


def _local_path(entry: OwnDataset) -> Path:
    path = user_path(entry.source)
    if not path.exists():
        raise UserError(
            f"There is no file or folder {entry.source}. Give a folder of <domain>/<class>/<image>, an archive of "
            f"one, a manifest, {HUB_PREFIX}OWNER/NAME, or one of {listed(CATALOGUE)}."
        )
    return path


def _holds_parquet(folder: Path) -> bool:
    return any(folder.glob("*.parquet")) or any(folder.glob("*/*.parquet"))


def _open_own(entry: OwnDataset, work: Path, max_gb: float) -> Source:
    if entry.source.startswith(HUB_PREFIX):
        repository = entry.source.removeprefix(HUB_PREFIX)
        folder = download_repository(repository, entry.revision, work / "hub")
        return read_repository(folder, entry, f"{repository} on the Hub")
    path = _local_path(entry)
    if path.is_dir():
        return read_repository(path, entry, "Parquet files") if _holds_parquet(path) else read_folder(path, "a folder")
    if is_archive(path):
        remove(work / "unpacked")
        unpack(path, work / "unpacked", max_gb)
        (work / "unpacked").mkdir(parents=True, exist_ok=True)
        return read_folder(work / "unpacked", "an archive")
    return read_manifest(path, entry)


def _own_stamp(entry: OwnDataset) -> str:
    if entry.source.startswith(HUB_PREFIX):
        return ""
    path = _local_path(entry)
    if path.is_dir():
        return folder_stamp(path, images_only=not _holds_parquet(path))
    if is_archive(path):
        return stamp([path])
    return stamp(
        [path, *(example.image for example in read_manifest(path, entry).examples if isinstance(example.image, Path))]
    )
