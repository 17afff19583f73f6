"""Downloads from a loopback server that stalls, ignores ranges and returns errors."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from crimedit.models.pretrained import download
from crimedit.models.pretrained.download import download_file
from crimedit.models.pretrained.spec import Source
from hub_server import serve_hub

CHUNK_BYTES = 1024
CONTENT = random.Random(0).randbytes(10 * CHUNK_BYTES + 7)
SOURCE = Source(repository="owner/model", path="weights.bin")


class CancelledByUser(BaseException):
    pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "CHUNK_BYTES", CHUNK_BYTES)
    with serve_hub(tmp_path, monkeypatch) as state:
        state.overrides[SOURCE.path] = CONTENT
        yield state


def get_starts(hub):
    return [start for _, start in hub.downloads]


def make_partial_file(directory):
    def cancel_download(done, total):
        if done >= 2 * CHUNK_BYTES:
            raise CancelledByUser

    with pytest.raises(CancelledByUser):
        download_file(SOURCE, directory, cancel_download)
    [path] = directory.glob("*.download")
    assert path.read_bytes() == CONTENT[: 2 * CHUNK_BYTES]
    return path


def test_download_reports_progress_and_is_not_repeated(hub, tmp_path):
    reports = []
    path = download_file(SOURCE, tmp_path, lambda *report: reports.append(report))
    assert path.read_bytes() == CONTENT
    assert reports[-1] == (len(CONTENT), len(CONTENT))
    assert download_file(SOURCE, tmp_path) == path
    assert get_starts(hub) == [0]


@pytest.mark.parametrize(
    ("range_mode", "expected_starts"),
    [("honor", [0, 2048]), ("ignore", [0, 2048]), ("refuse", [0, 2048, 0]), ("misplace", [0, 2048, 0])],
)
@pytest.mark.parametrize("etag", [None, '"opaque"'])
def test_canceled_download_completes(hub, tmp_path, range_mode, expected_starts, etag):
    hub.range_mode = range_mode
    hub.etag = etag
    make_partial_file(tmp_path)
    assert download_file(SOURCE, tmp_path).read_bytes() == CONTENT
    assert get_starts(hub) == expected_starts


@pytest.mark.parametrize("content", [CONTENT * 2, b"damaged", bytes(len(CONTENT))], ids=["long", "short", "equal"])
@pytest.mark.parametrize("etag", [None, f'"{hashlib.sha256(CONTENT).hexdigest()}"'], ids=["hub", "mirror"])
def test_invalid_partial_file_is_replaced_in_the_same_call(hub, tmp_path, content, etag):
    hub.etag = etag
    make_partial_file(tmp_path).write_bytes(content)
    assert download_file(SOURCE, tmp_path).read_bytes() == CONTENT


def test_partial_file_of_another_version_is_not_resumed(hub, tmp_path):
    hub.etag = '"first"'
    make_partial_file(tmp_path)
    hub.etag = '"second"'
    hub.overrides[SOURCE.path] = CONTENT[::-1]
    assert download_file(SOURCE, tmp_path).read_bytes() == CONTENT[::-1]


@pytest.mark.parametrize("etag", [f'"{"a" * 32}"', f'"{"a" * 64}"', 'W/"5f-18c"', '"../../outside"'])
def test_mirror_etag_is_not_taken_for_a_checksum(hub, tmp_path, etag):
    hub.etag = etag
    path = download_file(SOURCE, tmp_path)
    assert (path.parent, path.read_bytes()) == (tmp_path, CONTENT)


def test_checksum_mismatch_deletes_the_file(hub, tmp_path):
    hub.corrupts = True
    with pytest.raises(OSError, match="arrived damaged"):
        download_file(SOURCE, tmp_path)
    assert not [path for path in tmp_path.iterdir() if path.stat().st_size > CHUNK_BYTES]


def test_dropped_connections_are_resumed(hub, tmp_path):
    hub.body_limit = 4 * CHUNK_BYTES
    hub.disconnects = True
    assert download_file(SOURCE, tmp_path).read_bytes() == CONTENT
    assert get_starts(hub) == [0, 4096, 8192]


STALLS = [("stall_method", "HEAD"), ("stall_method", "GET"), ("body_limit", 10)]


@pytest.mark.parametrize(("fault", "value"), STALLS)
def test_stalled_server_times_out(hub, tmp_path, monkeypatch, fault, value):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    setattr(hub, fault, value)
    with pytest.raises(OSError, match=r"timed out after 0\.2 s"):
        download_file(SOURCE, tmp_path)


@pytest.mark.parametrize(("fault", "value"), STALLS)
def test_cancel_works_while_the_server_stalls(hub, tmp_path, fault, value):
    def cancel_when_stalled(done, total):
        if hub.is_stalled.is_set():
            raise CancelledByUser

    setattr(hub, fault, value)
    with pytest.raises(CancelledByUser):
        download_file(SOURCE, tmp_path, cancel_when_stalled)
    setattr(hub, fault, None)
    assert download_file(SOURCE, tmp_path).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("status", "reason", "suggests_retry"),
    [(401, "gated.*HF_TOKEN", False), (403, "denied", False), (404, "no such file", False), (503, "Unavailable", True)],
)
def test_http_error_gives_its_reason(hub, tmp_path, status, reason, suggests_retry):
    hub.status = status
    with pytest.raises(OSError, match=f"weights.bin: HTTP {status}, .*{reason}") as error:
        download_file(SOURCE, tmp_path)
    assert ("Run this again" in str(error.value)) == suggests_retry


def test_concurrent_downloads_share_one_transfer(hub, tmp_path):
    with ThreadPoolExecutor(3) as executor:
        paths = list(executor.map(download_file, [SOURCE] * 3, [tmp_path] * 3))
    assert [path.read_bytes() for path in paths] == [CONTENT] * 3
    assert get_starts(hub) == [0]


def test_offline_mode_sends_no_request(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="HF_HUB_OFFLINE"):
        download_file(SOURCE, tmp_path)
    assert not hub.downloads
