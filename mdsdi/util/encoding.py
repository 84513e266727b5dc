"""Text that survives a locale which cannot hold it."""

import codecs
import io
import os
import re
import sys


def as_text(name: str) -> str:
    """A file's name that any UTF-8 file can hold: its bytes that are not UTF-8 are read as Latin-1."""
    return re.sub("[\udc80-\udcff]", lambda found: chr(ord(found[0]) - 0xDC00), name)


def restart_in_utf8() -> None:
    """Under an ASCII locale, run the program again in Python's UTF-8 mode, which only a new process can enter.

    Else a folder named in another script would give another class name than it does everywhere else.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "PYTHONUTF8": "1"})


def make_streams_safe() -> None:
    """Files and pipes get UTF-8, on Windows too. A terminal gets escapes for what it cannot show."""
    for stream in (sys.stdout, sys.stderr):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        encoding = codecs.lookup(stream.encoding).name
        is_chosen = bool(os.environ.get("PYTHONIOENCODING"))
        if not is_chosen and (encoding == "ascii" or not stream.isatty()):
            encoding = "utf-8"
        # In UTF-8, `surrogateescape` gives back the bytes of any file's name.
        keeps_names = encoding == "utf-8" and stream.errors == "surrogateescape"
        stream.reconfigure(encoding=encoding, errors="surrogateescape" if keeps_names else "backslashreplace")
