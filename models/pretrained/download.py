"""Resumable, cancelable downloads from the Hugging Face Hub.

`hf_hub_download` discards a partial file, and cannot be canceled while the server is silent.
"""

import hashlib
import queue
import re
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import filelock
import requests
from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers
from tqdm.auto import tqdm

from .spec import Source

type ProgressCallback = Callable[[int, int], None]  # (bytes done, bytes in total); it may raise to cancel

TIMEOUT_SECONDS = max(20.0, constants.HF_HUB_DOWNLOAD_TIMEOUT)  # to connect, and between two reads
POLL_SECONDS = 0.1  # the longest interval between two calls of the progress callback
CHUNK_BYTES = 1 << 20
MAX_ATTEMPTS = 20  # a transfer is only repeated if it added bytes to the file

_ACCESS_HINT = "Accept the model's terms on its Hugging Face page, and log in with `hf auth login` or set HF_TOKEN."
_STATUS_REASONS = {
    401: f"the repository is gated, private or deleted, or the token is invalid. {_ACCESS_HINT}",
    403: f"access is denied. {_ACCESS_HINT}",
    404: "the server has no such file. Check HF_ENDPOINT, or download the file yourself and give its directory.",
}
_RETRY_HINT = "Run this again to resume, or download the file yourself and give its directory."


@dataclass(frozen=True)
class _RemoteFile:
    size: int  # 0 if the server does not report it
    etag: str
    sha256: str | None  # Git LFS's checksum


def find_cached_file(source: Source) -> Path | None:
    """Return the copy that another program has left in the Hugging Face cache."""
    path = source.repository and try_to_load_from_cache(source.repository, source.path, revision=source.revision)
    return Path(path) if isinstance(path, str) else None


@contextmanager
def hold_file_lock(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Exclude other threads and processes, calling `on_wait` until the lock is free."""
    lock = filelock.FileLock(path)
    while not lock.is_locked:
        on_wait()
        with suppress(filelock.Timeout):
            lock.acquire(timeout=POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


def _iterate_in_thread[T](items: Generator[T], on_wait: Callable[[], None]) -> Generator[T]:
    """Run a blocking generator in a daemon thread, so that `on_wait` can cancel it while a socket blocks."""
    results: queue.Queue[Any] = queue.Queue(maxsize=4)
    is_canceled = threading.Event()

    def put_result(result: Any) -> bool:
        while not is_canceled.is_set():
            with suppress(queue.Full):
                results.put(result, timeout=POLL_SECONDS)
                return True
        return False

    def produce_items() -> None:
        try:
            with closing(items):
                all(map(put_result, items))
            put_result(StopIteration())
        except Exception as error:
            put_result(error)

    threading.Thread(target=produce_items, daemon=True).start()
    try:
        while True:
            on_wait()
            try:
                result = results.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(result, StopIteration):
                return
            if isinstance(result, Exception):
                raise result
            yield result
    finally:
        is_canceled.set()


def _send_request(method: str, url: str, start: int = 0) -> requests.Response:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    return requests.request(method, url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)


def _parse_sha256(header: str) -> str | None:
    match = re.search(r"\b[0-9a-f]{64}\b", header)
    return match[0] if match else None


def _fetch_metadata(url: str) -> Generator[_RemoteFile]:
    with _send_request("HEAD", url) as response:
        response.raise_for_status()
        # The hub describes an LFS file in its redirect to the storage server.
        linked_etags = [hop.headers.get("X-Linked-Etag", "") for hop in (*response.history, response)]
        size = response.headers.get("Content-Length", "")
        yield _RemoteFile(
            size=int(size) if size.isdecimal() else 0,
            etag=response.headers.get("ETag", ""),
            sha256=_parse_sha256(" ".join(linked_etags)),
        )


def _fetch_chunks(url: str, start: int) -> Generator[tuple[int, bytes]]:
    """Yield (offset, data) from `start`, or from 0 if the server ignores or refuses the range."""
    with _send_request("GET", url, start) as response:
        is_partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
        has_other_range = is_partial and not response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        if start and (response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or has_other_range):
            yield from _fetch_chunks(url, 0)
            return
        response.raise_for_status()
        offset = start if is_partial else 0
        for chunk in response.iter_content(CHUNK_BYTES):
            yield offset, chunk
            offset += len(chunk)


def _transfer_file(url: str, path: Path, size: int, progress: ProgressCallback) -> None:
    """Complete the partial file at `path`, reconnecting as long as each connection adds bytes."""
    with path.open("r+b") as file:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            start = file.seek(0, 2)
            if size and start == size:
                return
            try:
                chunks = _iterate_in_thread(_fetch_chunks(url, start), lambda: progress(file.tell(), size))
                with closing(chunks):
                    for offset, chunk in chunks:
                        if offset != file.tell():
                            file.truncate(file.seek(offset))
                        file.write(chunk)
                return
            except requests.RequestException:
                if file.tell() <= start or attempt == MAX_ATTEMPTS:
                    raise


def _is_intact(path: Path, remote: _RemoteFile, is_resumed: bool) -> bool:
    """A mirror's ETag may only look like a SHA-256, so it can reject a resumed file but not a fresh one."""
    if remote.size and path.stat().st_size != remote.size:
        return False
    expected = remote.sha256 or (_parse_sha256(remote.etag) if is_resumed else None)
    with path.open("rb") as file:
        return not expected or hashlib.file_digest(file, "sha256").hexdigest() == expected


def _download_url(url: str, directory: Path, progress: ProgressCallback) -> Path:
    [remote] = _iterate_in_thread(_fetch_metadata(url), partial(progress, 0, 0))
    # The name changes with the remote file, so that two versions are never joined.
    version = hashlib.sha256(f"{url} {remote.sha256 or remote.etag} {remote.size}".encode()).hexdigest()[:16]
    path = directory / f"{version}-{url.rsplit('/', 1)[-1]}"
    partial_path = directory / f"{version}.download"
    directory.mkdir(parents=True, exist_ok=True)
    with hold_file_lock(directory / f"{version}.lock", partial(progress, 0, remote.size)):
        while not path.is_file():
            partial_path.touch()
            is_resumed = partial_path.stat().st_size > 0
            if partial_path.stat().st_size <= remote.size:
                _transfer_file(url, partial_path, remote.size, progress)
                if _is_intact(partial_path, remote, is_resumed):
                    return partial_path.replace(path)
            partial_path.unlink()
            if not is_resumed:
                raise OSError(f"{url} arrived damaged: its size or SHA-256 is not the server's. Run this again.")
    return path


def download_file(source: Source, directory: Path, progress: ProgressCallback | None = None) -> Path:
    """Download `source` into `directory`, resuming an earlier attempt, and return its path. Raises OSError."""
    assert source.repository
    url = hf_hub_url(source.repository, source.path, revision=source.revision)
    if constants.HF_HUB_OFFLINE:
        raise OSError(f"Could not download {url}: HF_HUB_OFFLINE is set.")
    with tqdm(desc=f"{source.repository}: {source.path}", unit="B", unit_scale=True, disable=None) as bar:

        def report_progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)
            if progress:
                progress(done, max(total, done, 1))

        try:
            return _download_url(url, directory, report_progress)
        except requests.HTTPError as error:
            assert error.response is not None
            status = error.response.status_code
            reason = _STATUS_REASONS.get(status, f"{error.response.reason}. {_RETRY_HINT}")
            raise OSError(f"Could not download {url}: HTTP {status}, {reason}") from error
        except requests.RequestException as error:
            # requests reports a timeout in the body as a ConnectionError.
            has_timed_out = isinstance(error, requests.Timeout) or "timed out" in str(error)
            reason = f"timed out after {TIMEOUT_SECONDS:g} s without data" if has_timed_out else type(error).__name__
            raise OSError(f"Could not download {url}: {reason}. {_RETRY_HINT}") from error
