"""The entry point of the `crimedit` command. PyTorch is not imported until a subcommand runs."""

import atexit
import gc
import logging
import os
import sys
from importlib import import_module
from types import ModuleType

from .arguments import build_parser

EXIT_FAILURE = 1
EXIT_INTERRUPTED = 130


def _hide_optional_packages() -> None:
    """Make packages that editing never uses look absent. diffusers imports each one that is installed, in seconds."""
    for name in ("transformers", "peft", "accelerate", "torchvision", "comfy_kitchen", "kernels"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def _import_command(module_name: str) -> ModuleType:
    """Import a subcommand with garbage collection off: scanning the libraries' long-lived objects takes seconds."""
    gc.disable()
    try:
        return import_module(f".{module_name}", __package__)
    finally:
        gc.freeze()
        gc.enable()


def main(argv: list[str] | None = None, *, owns_process: bool = False) -> int:
    """Call the subcommand module's `run_command(arguments)` and return the exit status.

    With `owns_process`, no other code runs in this process, and start-up is shortened in ways that would affect it.
    """
    arguments = build_parser().parse_args(argv)
    # spandrel, which loads LaMa, needs torchvision.
    if owns_process and arguments.module in ("edit", "demo") and not getattr(arguments, "inpainter", None):
        _hide_optional_packages()
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__name__.split(".")[0]).setLevel(logging.INFO)
    try:
        return _import_command(arguments.module).run_command(arguments)
    except ModuleNotFoundError as error:
        message = f"{error}. In the pack's directory, run: pip install '.[cli]' (or '.[train]')"
    except (ValueError, OSError) as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        # PyTorch's allocators raise RuntimeError.
        if isinstance(error, RuntimeError) and not any(text in str(error) for text in ("allocate", "out of memory")):
            raise
        message = "Out of memory. Close other programs, or use a smaller photo or model."
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    print(f"crimedit: {message}", file=sys.stderr)
    return EXIT_FAILURE


def program() -> None:
    """Run `main` and exit without module teardown, which takes over a second and makes Triton report leaks."""
    status = EXIT_FAILURE

    @atexit.register  # registered first, so that it runs after the libraries' own handlers
    def exit_process() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    try:
        status = main(owns_process=True)
    except SystemExit as error:  # argparse has printed help or an error
        status = int(error.code or 0)
