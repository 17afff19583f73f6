"""Nodes that load weights and example images."""

import logging
from typing import Any

from comfy_api.latest import io

from ..backends.comfyui.loader import load_model_file
from ..backends.comfyui.model_paths import BUNDLED_NAME, list_weights_names, resolve_weights_path
from ..imaging.examples import EXAMPLE_NAMES, load_example
from ..models.config import Kind
from ..models.pretrained.install import MODEL_DIRECTORY_NAME
from ..models.pretrained.registry import format_download_hint
from .batches import stack_outputs
from .schema_helpers import EDIT_CATEGORY, WEIGHTS_CATEGORY

logger = logging.getLogger(__name__)


class WeightsLoader(io.ComfyNode):
    KIND: Kind

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = f"The bundled weights, or a file in models/{MODEL_DIRECTORY_NAME}. {format_download_hint(cls.KIND)}"
        return io.Schema(
            node_id=cls.__name__,
            display_name=f"Load {cls.KIND} Weights",
            category=WEIGHTS_CATEGORY,
            description=f"Loads a {cls.KIND} weight file. It holds all that the model needs, with its recipe.",
            inputs=[io.Combo.Input("weights", list_weights_names(cls.KIND), tooltip=tooltip)],
            outputs=[
                io.Model.Output(tooltip="An ordinary MODEL, with its tasks and recipe attached."),
                io.Vae.Output(tooltip="The model's VAE."),
            ],
        )

    @classmethod
    def validate_inputs(cls, weights: str | None) -> bool | str:
        """Replaces the host's check, whose message names neither the search paths nor the download."""
        if weights is None:  # the input is linked, so its value is not known yet
            return True
        try:
            resolve_weights_path(weights, cls.KIND)
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, weights: str | None) -> Any:
        """Reload when the file is replaced, as a training run does."""
        return weights and resolve_weights_path(weights, cls.KIND).stat().st_mtime_ns

    @classmethod
    def execute(cls, weights: str) -> io.NodeOutput:
        if weights == BUNDLED_NAME:
            logger.info("%s", format_download_hint(cls.KIND))
        return io.NodeOutput(*load_model_file(resolve_weights_path(weights, cls.KIND), cls.KIND))


class CrimEditLoader(WeightsLoader):
    KIND = "CrimEdit"


class GenieLoader(WeightsLoader):
    KIND = "GENIE"


class CrimEditExample(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="CrimEditExample",
            display_name="CrimEdit Example Picture",
            category=EDIT_CATEGORY,
            description="An image to try the nodes on. Replace it with Load Image to use your own.",
            inputs=[io.Combo.Input("picture", list(EXAMPLE_NAMES), tooltip="Which of the bundled images.")],
            outputs=[io.Image.Output(tooltip="The image."), io.Mask.Output(tooltip="White on its object.")],
        )

    @classmethod
    def execute(cls, picture: str) -> io.NodeOutput:
        return io.NodeOutput(*stack_outputs([load_example(picture)]))
