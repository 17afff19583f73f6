"""The node that downloads and converts public weights."""

from typing import Any

from comfy_api.latest import io

from ..backends.comfyui.model_paths import DownloadRequiredError, install_weights
from ..models.pretrained.install import MODEL_DIRECTORY_NAME
from ..models.pretrained.registry import PRETRAINED_MODELS
from .schema_helpers import WEIGHTS_CATEGORY


class CrimEditGetWeights(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        family_tooltip = "\n".join(
            f"{spec.name}: {spec.summary}. {spec.gigabytes:.1f} GB. Licence: {spec.config.inference.licence}."
            for spec in PRETRAINED_MODELS.values()
        )
        download_tooltip = "Allow the download from Hugging Face. While off, the node only reports what it would fetch."
        path_tooltip = "A checkpoint or directory that you have, relative to ComfyUI's models. GENIE needs one."
        return io.Schema(
            node_id="CrimEditGetWeights",
            display_name="CrimEdit Get Weights",
            category=WEIGHTS_CATEGORY,
            description=f"Downloads public weights and converts them to a file in models/{MODEL_DIRECTORY_NAME}.",
            inputs=[
                io.Combo.Input("family", list(PRETRAINED_MODELS), tooltip=family_tooltip),
                io.Boolean.Input("download", default=False, tooltip=download_tooltip),
                io.String.Input("local_path", default="", optional=True, tooltip=path_tooltip),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="What was installed, or would be downloaded.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        """Never cached, since the file may have been deleted."""
        return float("nan")

    @classmethod
    def execute(cls, family: str, download: bool, local_path: str = "") -> io.NodeOutput:
        spec = PRETRAINED_MODELS[family]
        try:
            path = install_weights(spec, download, local_path.strip())
        except DownloadRequiredError as error:
            report = str(error)
        else:
            licence = spec.config.inference.licence
            report = f"{path} is ready. Licence: {licence}. Press R to refresh the loaders, and choose {path.name}."
        return io.NodeOutput(report, ui={"text": [report]})
