"""Locates ComfyUI: $COMFYUI_DIR, else the installation that contains the pack, else comfy-cli's default.

Run as a script, it prints that directory, or an empty line if there is none.
"""

import os
from pathlib import Path


def list_candidate_directories():
    if configured := os.environ.get("COMFYUI_DIR"):
        return [Path(configured).absolute()]
    candidates = [Path.home() / "comfy" / "ComfyUI"]
    pack_parent = Path(__file__).absolute().parents[3]
    if pack_parent.name == "custom_nodes":
        candidates.insert(0, pack_parent.parent)
    return candidates


CANDIDATE_DIRECTORIES = list_candidate_directories()
COMFYUI_DIRECTORY = next((path for path in CANDIDATE_DIRECTORIES if (path / "main.py").is_file()), None)

if __name__ == "__main__":
    print(COMFYUI_DIRECTORY or "")
