"""Downloads that resume, retry and are checked."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from mdsdi.errors import UserError, warn
from mdsdi.spec.catalogue import Remote
from mdsdi.util.files import digest, file_digest
from mdsdi.util.progress import Bars

ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 900
TIMEOUT_SECONDS = 60
CHUNK_BYTES = 1 << 16


class UnavailableError(UserError):
    """This source failed; another may serve."""


def matches(file: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    algorithm, expected = checksum.split(":")
    return file_digest(file, algorithm) == expected


def fetch(remote: Remote, folder: Path, headers: Mapping[str, str] | None = None) -> Path:
    """Download from the first address that gives the right file. The next call resumes one that failed."""
    destination = folder / remote.name
    if destination.exists() and matches(destination, remote.checksum):
        return destination
    destination.parent.mkdir(parents=True, exist_ok=True)
    # One part for each address, so that a bad mirror's bytes cannot spoil a good one's.
    parts = {url: destination.with_name(f".{destination.name}.{digest(url)}.part") for url in remote.urls}
    failures = []
    for url, part in parts.items():
        try:
            _download_with_retries(url, part, remote.name, headers or {})
            if not matches(part, remote.checksum):
                part.unlink()
                raise UnavailableError("wrong checksum")
        except UnavailableError as error:
            failures.append(f"{url}: {error}")
            warn(f"Could not use {failures[-1]}")
        else:
            part.replace(destination)
            for other in parts.values():
                other.unlink(missing_ok=True)
            return destination
    raise UnavailableError(f"{remote.name} could not be downloaded ({'; '.join(failures) or 'no address is known'})")


def describe(error: Exception) -> str:
    response = getattr(error, "response", None)
    return type(error).__name__ if response is None else f"HTTP {response.status_code}"


def wait_as_told(response: Any, name: str) -> bool:
    """Wait for as long as the answer's Retry-After asks. False if it has none."""
    if response is None or "Retry-After" not in response.headers:
        return False
    try:
        seconds = Retry().parse_retry_after(response.headers["Retry-After"])
    except InvalidHeader:
        return False
    request = f"HTTP {response.status_code}, and asks for a wait of {seconds:,.0f} s"
    if seconds > LONGEST_WAIT_SECONDS:
        raise UnavailableError(f"the server answers {request}; repeat the command after that")
    warn(f"The server of {name} answers {request}. Waiting.")
    time.sleep(seconds)
    return True


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _download_with_retries(url: str, part: Path, name: str, headers: Mapping[str, str]) -> None:
    fruitless = 0
    furthest = _size(part)
    while True:
        try:
            return _download(url, part, name, headers)
        except requests.RequestException as error:
            # A long download may drop many times; only attempts that get no further count against it.
            fruitless = 0 if _size(part) > furthest else fruitless + 1
            furthest = max(furthest, _size(part))
            if fruitless >= ATTEMPTS:
                raise UnavailableError(f"{describe(error)} on {ATTEMPTS} attempts") from error
            if not wait_as_told(error.response, name):
                time.sleep(FIRST_PAUSE_SECONDS * 2**fruitless / 2)


def _download(url: str, part: Path, name: str, headers: Mapping[str, str]) -> None:
    done = _size(part)
    request = {**headers, "Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with requests.get(url, headers=request, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == 416:  # nothing lies beyond what we hold; the checksum decides
            return
        if 400 <= response.status_code < 500 and response.status_code not in (408, 429):
            raise UnavailableError(f"HTTP {response.status_code}")
        response.raise_for_status()
        if "text/html" in response.headers.get("Content-Type", ""):
            raise UnavailableError("it gave a web page, which fails the checksum")
        if response.status_code != 206:
            done = 0
        length = response.headers.get("Content-Length")
        total = (done + int(length)) >> 20 if length else None
        with part.open("ab" if done else "wb") as stream, Bars() as bars:
            for chunk in response.iter_content(CHUNK_BYTES):
                done += stream.write(chunk)
                bars.show(f"{name} (MB)", done >> 20, total)
