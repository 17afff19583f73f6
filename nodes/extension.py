"""Registers the nodes, the model directories and the HTTP routes."""

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from ..backends.comfyui.model_paths import register_model_directories
from . import catalog, cropping, download, editing, genie, inpainters, loaders, placement, sampling, selection
from .routes import register_routes

NODES = [
    editing.CrimEditRemove,
    placement.CrimEditInsert,
    placement.CrimEditMove,
    editing.GenieReplace,
    selection.CrimEditSelect,
    editing.CrimEditEffectMask,
    inpainters.CrimEditInpainter,
    catalog.CrimEditLoadCatalog,
    loaders.CrimEditLoader,
    loaders.GenieLoader,
    inpainters.CrimEditLamaLoader,
    download.CrimEditGetWeights,
    loaders.CrimEditExample,
    cropping.CrimEditPlace,
    cropping.CrimEditCrop,
    cropping.CrimEditStitch,
    sampling.CrimEditConditioning,
    sampling.CrimEditGuider,
    sampling.CrimEditSchedule,
    genie.GenieReferenceEncoder,
    genie.GenieConditioning,
    genie.GenieApplyPAF,
    genie.GenieScaleMap,
]


class CrimEditExtension(ComfyExtension):
    async def on_load(self) -> None:
        register_model_directories()
        register_routes(PromptServer.instance.routes)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES
