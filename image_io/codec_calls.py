"""Calling the codec libraries so that they fail in one line and can be interrupted."""

import logging
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pyvips

# libvips logs many warnings about a damaged file before it fails.
logging.getLogger("pyvips").setLevel(logging.ERROR)


class CodecError(Exception):
    """A codec rejected the data. The message is one line."""


def call_codec[Result](function: Callable[[], Result]) -> Result:
    """Run `function` and return its result. Raises CodecError for any error that has no `errno`.

    It runs in a worker thread. In the main thread, KeyboardInterrupt could be raised inside libvips's logging
    callback, where cffi discards it.
    """
    try:
        with ThreadPoolExecutor(max_workers=1) as executor:
            return executor.submit(function).result()
    except pyvips.Error as error:
        raise CodecError((error.detail.strip() or error.message).splitlines()[0]) from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        if getattr(error, "errno", None):
            raise
        raise CodecError(str(error).strip().partition("\n")[0]) from error
