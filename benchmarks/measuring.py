"""A process's memory (Linux only), and access to the real ComfyUI."""

import re
import sys
from pathlib import Path


def read_memory_bytes(field: str, process_id: int | str = "self") -> int:
    """Read "VmRSS", the resident memory, or "VmHWM", its peak. A process that has exited gives 0."""
    status = Path(f"/proc/{process_id}/status").read_text()
    return 1024 * sum(map(int, re.findall(rf"{field}:\s*(\d+)", status)))


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def add_comfyui_to_path() -> Path:
    """Make ComfyUI and the tests' helpers importable, and return ComfyUI's directory."""
    import torch

    sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
    from comfyui_path import COMFYUI_DIRECTORY

    if not COMFYUI_DIRECTORY:
        sys.exit("This benchmark needs ComfyUI. Set COMFYUI_DIR to its directory.")
    sys.path.insert(0, str(COMFYUI_DIRECTORY))
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    return COMFYUI_DIRECTORY
