"""The Python API and ComfyUI's entry point. Importing the package imports neither torch nor ComfyUI."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .pipelines import EditOptions, EditPipeline, EditResult, EffectMasks

__all__ = ["EditOptions", "EditPipeline", "EditResult", "EffectMasks"]

WEB_DIRECTORY = "./nodes/web"


def comfy_entrypoint() -> object:
    from .nodes.extension import CrimEditExtension

    return CrimEditExtension()


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".pipelines", __name__), name)
