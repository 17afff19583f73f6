"""Removes an object through ComfyUI's API: python docs/api_example.py PHOTO MASK OUTPUT [URL]"""

import json
import sys
import time
from pathlib import Path

import requests

TIMEOUT_SECONDS = 60
photo_path, mask_path, output_path = map(Path, sys.argv[1:4])
url = sys.argv[4] if len(sys.argv) > 4 else "http://127.0.0.1:8188"


def upload_image(path: Path) -> str:
    files = {"image": (path.name, path.read_bytes())}
    response = requests.post(f"{url}/upload/image", files=files, timeout=TIMEOUT_SECONDS)
    response.raise_for_status()
    return response.json()["name"]


# Start from a template's first four nodes: the loader, the example, Remove and Save Image.
template = json.loads((Path(__file__).parents[1] / "workflows" / "api" / "remove.json").read_text())
graph = {node_id: template[node_id] for node_id in ("1", "2", "3", "4")}
graph["2"] = {"class_type": "LoadImage", "inputs": {"image": upload_image(photo_path)}}
graph["5"] = {"class_type": "LoadImageMask", "inputs": {"image": upload_image(mask_path), "channel": "red"}}
graph["3"]["inputs"]["mask"] = ["5", 0]

response = requests.post(f"{url}/prompt", json={"prompt": graph}, timeout=TIMEOUT_SECONDS)
if not response.ok:
    sys.exit(response.text)
prompt_id = response.json()["prompt_id"]
while not (history := requests.get(f"{url}/history/{prompt_id}", timeout=TIMEOUT_SECONDS).json()):
    time.sleep(0.1)
status = history[prompt_id]["status"]
if status["status_str"] != "success":
    sys.exit(status["messages"][-1][1].get("exception_message", "Cancelled."))
saved_image = history[prompt_id]["outputs"]["4"]["images"][0]
output_path.write_bytes(requests.get(f"{url}/view", saved_image, timeout=TIMEOUT_SECONDS).content)
