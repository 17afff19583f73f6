"""Atomic file writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    with TemporaryDirectory(prefix=".partial-", dir=path.parent) as directory:
        temporary_path = Path(directory) / "partial"
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # safetensors creates files with mode 0600
        yield temporary_path
        temporary_path.chmod(default_mode)
        temporary_path.replace(path)
