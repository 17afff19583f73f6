"""The real ComfyUI, in this process and as a server."""

import sys

import pytest
import torch
from comfyui_path import COMFYUI_DIRECTORY
from comfyui_server import start_server

if COMFYUI_DIRECTORY:
    sys.path.insert(0, str(COMFYUI_DIRECTORY))
    from comfy.cli_args import args

    args.cpu = True
else:
    collect_ignore_glob = ["test_*.py", "*/test_*.py"]


@pytest.fixture(autouse=True)
def inference_mode():
    """ComfyUI executes nodes in this mode."""
    with torch.inference_mode():
        yield


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with start_server(COMFYUI_DIRECTORY, tmp_path_factory.mktemp("comfyui")) as running_server:
        yield running_server
