"""A pipeline project outside this checkout, made from the files that the package carries."""

import contextlib
from itertools import count
from pathlib import Path

from mdsdi.errors import UserError, warn
from mdsdi.pipeline.paper_ref import IDENTITY, git, write_paper_ref
from mdsdi.planning.params import load_config
from mdsdi.spec.code_digest import PACKAGE
from mdsdi.spec.identity import UNEDITED
from mdsdi.spec.paths import PARAMS, RECORDS
from mdsdi.util.files import digest, file_digest, write_file
from mdsdi.util.version import __version__

FILES = ("params.yaml", "dvc.yaml", ".dvc/config", ".dvc/.gitignore", ".dvcignore", ".gitignore", ".gitattributes")
FOLDERS = ("stages/*.py", "data/README.md", "data/inputs/README.md", "data/inputs/stages.yaml")
# It takes the package's place among the dependencies of `plan`.
STAMP_FILE = "mdsdi.version"
# The SHA-256 of dvc.yaml as earlier releases wrote it. One that the user never edited is ours to replace.
EARLIER_PIPELINES = {
    "87061b1c4cb91bbcdc5187953a7ca2519793e2ad2f32eb956dc0758a5bd1a965",
    "86aa17043d2604986b7dd735411c55dcf0988b2d77cc5ed4d26517e6b4f250f0",
    "28c739320f7ffb5027bf4eb96f713c21d9a106e00e98fe91116b128fed4eed10",
    "dc2c8e4007a88806ae1adff495b23e8d4b83302bd4c12d08172395de0f611bb2",
}
README = """# A domain-generalization project

    dvc repro                  # trains the grid of params.yaml and writes metrics/
    dvc metrics diff paper     # published against measured
    mdsdi --help

After upgrading mdsdi, run `mdsdi init .` so that the pipeline notices.
"""
RECORDS_README = """`mdsdi runs export` writes finished runs here, without their weights. The report opens with them.
Keep this folder: the stage `records` depends on it.
"""


def template() -> Path:
    """A wheel carries copies of the checkout's files; a checkout has the files themselves."""
    packaged = PACKAGE / "template"
    return packaged if packaged.is_dir() else PACKAGE.parent


def make_project(directory: Path) -> None:
    """Write whichever files are missing. Only the stamp and an unedited dvc.yaml are ever replaced."""
    in_use = directory.is_file() or any((directory / name).exists() for name in (*FILES, "stages"))
    if in_use and not (directory / STAMP_FILE).exists():
        raise UserError(f"{directory} is in use, and is no project of `mdsdi init`. Give a new or empty folder.")
    code = digest([file_digest(file) for file in sorted([*PACKAGE.rglob("*.py"), UNEDITED])])
    write_file(directory / STAMP_FILE, f"mdsdi {__version__} {code}\n")
    source = template()
    files = [
        *(source / name for name in FILES),
        *(file for pattern in FOLDERS for file in sorted(source.glob(pattern))),
    ]
    contents = {str(file.relative_to(source)): file.read_text() for file in files}
    contents |= {"README.md": README, f"{RECORDS}/README.md": RECORDS_README}
    contents["dvc.yaml"] = contents["dvc.yaml"].replace("      - mdsdi\n", f"      - {STAMP_FILE}\n")
    for name, content in contents.items():
        file = directory / name
        if not file.exists() or (name == "dvc.yaml" and file_digest(file) in EARLIER_PIPELINES):
            write_file(file, content)
        elif name == "dvc.yaml" and file.read_bytes() != content.encode():
            spares = (directory / f"dvc.yaml.new{number or ''}" for number in count())
            spare = next(spare for spare in spares if not spare.exists() or spare.read_bytes() == content.encode())
            write_file(spare, content)
            warn(f"Your dvc.yaml differs from this version's, which is in {spare.name}. Yours was kept.")
    with contextlib.chdir(directory):
        if not Path(".git").exists():
            git("init", "--quiet")
        if not git("rev-list", "--max-count=1", "--ignore-missing", "HEAD"):
            git("add", STAMP_FILE, *contents)
            # `dvc exp run` needs a first commit, also where git has no identity yet.
            has_identity = git("config", "--default", "", "user.email") and git("config", "--default", "", "user.name")
            fallback = {key: value for key, value in IDENTITY.items() if not key.endswith("DATE")}
            only_ours = ["--only", "--", STAMP_FILE, *contents]
            git(
                "commit",
                "--quiet",
                "-m",
                "Start an mdsdi project",
                *only_ours,
                environment={} if has_identity else fallback,
            )
        write_paper_ref(load_config(PARAMS))
