"""Starts ComfyUI on the loopback address with this pack installed, and calls its HTTP API."""

import io
import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import requests
import torch
from PIL import Image

ROOT = Path(__file__).parents[2]
PACK_NAME = "my-Pack.v2"  # not a valid module name, as users' directory names often are
TEST_NODES_DIRECTORY = Path(__file__).parent / "custom_nodes"
TIMEOUT_SECONDS = 600
POLL_SECONDS = 0.05
# The pack must work with ComfyUI's own requirements alone.
BLOCKED_MODULES = ["diffusers", "accelerate", "peft", "pyvips", "cv2", "crimedit"]
LAUNCH_SCRIPT = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({BLOCKED_MODULES}))
sys.argv[0] = "main.py"
runpy.run_path("main.py", run_name="__main__")
"""
TEMPLATE_NAMES = sorted(path.stem for path in (ROOT / "workflows" / "api").glob("*.json"))


def load_api_workflow(name):
    return json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_text(encoding="utf-8"))


def find_node_id(graph, class_type):
    return next(node_id for node_id, node in graph.items() if node["class_type"] == class_type)


def get_node_inputs(graph, class_type):
    """The mutable inputs of the first node of `class_type`."""
    return graph[find_node_id(graph, class_type)]["inputs"]


def wait_until(get_value, description):
    """Poll `get_value` and return its first true value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
        time.sleep(POLL_SECONDS)
    return value


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def install_pack(base_directory):
    """Copy the pack and the test-only nodes into a new ComfyUI base directory."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests", "build", "runs")
    shutil.copytree(ROOT, base_directory / "custom_nodes" / PACK_NAME, ignore=ignored)
    for path in TEST_NODES_DIRECTORY.glob("*.py"):
        shutil.copy(path, base_directory / "custom_nodes")
    for name in ("models/crimedit", "models/inpaint", "user", "input"):
        (base_directory / name).mkdir(parents=True, exist_ok=True)


@contextmanager
def start_server(comfyui_directory, base_directory, device_arguments=("--cpu",)):
    install_pack(base_directory)
    port = find_free_port()
    server = ComfyServer(port, base_directory)
    arguments = [
        *device_arguments,
        "--disable-api-nodes",
        f"--base-directory={base_directory}",
        f"--port={port}",
        f"--database-url=sqlite:///{base_directory}/comfy.db",
        "--preview-method=latent2rgb",
    ]
    with server.log_path.open("w") as log_file:
        command = [sys.executable, "-c", LAUNCH_SCRIPT, *arguments]
        process = subprocess.Popen(command, cwd=comfyui_directory, stdout=log_file, stderr=log_file)

    def is_listening():
        assert process.poll() is None, server.log_path.read_text()
        try:
            return server.get("/system_stats").ok
        except requests.ConnectionError:
            return False

    try:
        wait_until(is_listening, "ComfyUI to start")
        yield server
    finally:
        process.kill()
        process.wait()


class ComfyServer:
    def __init__(self, port, base_directory):
        self.url = f"http://127.0.0.1:{port}"
        self.base_directory = base_directory
        self.models_directory = base_directory / "models"
        self.log_path = base_directory / "log"

    def get(self, path, **query):
        response = requests.get(self.url + path, query, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        return response

    def post(self, path, **arguments):
        return requests.post(self.url + path, timeout=TIMEOUT_SECONDS, **arguments)

    def upload_image(self, name, pixels):
        """Upload `pixels` ([H,W] or [H,W,C] in 0..1) as a PNG, and return its name for Load Image."""
        encoded = io.BytesIO()
        Image.fromarray((pixels * 255).round().byte().numpy()).save(encoded, "PNG")
        response = self.post("/upload/image", files={"image": (name, encoded.getvalue())}, data={"overwrite": "true"})
        response.raise_for_status()
        return name

    def wait_for_history(self, prompt_id):
        return wait_until(lambda: self.get(f"/history/{prompt_id}").json(), f"prompt {prompt_id}")[prompt_id]

    def execute_graph(self, graph):
        """The history entry of a graph that passes validation."""
        response = self.post("/prompt", json={"prompt": graph})
        assert response.ok, response.text
        return self.wait_for_history(response.json()["prompt_id"])

    def run_graph(self, graph):
        """The UI outputs, by node id, of a graph that must succeed."""
        history = self.execute_graph(graph)
        assert history["status"]["status_str"] == "success", history["status"]["messages"][-1]
        return history["outputs"]

    def run_and_get_error(self, graph):
        """The exception message of a graph that must fail while it runs."""
        status = self.execute_graph(graph)["status"]
        assert status["status_str"] == "error"
        return status["messages"][-1][1]["exception_message"]

    def download_images(self, node_output):
        files = [io.BytesIO(self.get("/view", **image).content) for image in node_output["images"]]
        return [torch.tensor(np.asarray(Image.open(file))) / 255 for file in files]

    def run_and_get_images(self, graph):
        """The images [H,W,C] of the graph's first Save Image node."""
        return self.download_images(self.run_graph(graph)[find_node_id(graph, "SaveImage")])
