"""Converts a `ModelConfig` to and from the JSON metadata of a weight file, in every format version."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from .architectures import ARCHITECTURES
from .config import DepthConfig, GenieConfig, InferenceConfig, ModelConfig, VaeConfig

FORMAT_VERSION = 5

# The fields whose key in the file differs from their name.
_FILE_KEYS = {
    "inference": "recipe",
    "mask_fill_value": "hole",
    "guidance_region": "guided",
    "mask_downsample_mode": "cell_mask",
    "patch_size": "patch",
    "use_geometry": "geometry",
    "use_light_estimator": "light",
    "use_wiener_skip": "skip",
    "flip_average": "mirrored",
    "use_refiner": "retouched",
}
_PATCH_UNET_KEYS = ("patch", "geometry", "light", "skip", "mirrored", "retouched")


class NewerFormatError(ValueError):
    """The metadata was written by a later release."""


def _encode_value(value: Any) -> Any:
    if not is_dataclass(value):
        return value
    return {
        _FILE_KEYS.get(field.name, field.name): _encode_value(getattr(value, field.name)) for field in fields(value)
    }


def _decode_dataclass(config_type: Any, values: Mapping[str, Any], key: str) -> Any:
    fields_by_key = {_FILE_KEYS.get(field.name, field.name): field for field in fields(config_type)}
    if unknown := sorted(values.keys() - fields_by_key.keys()):
        raise ValueError(f"{key} has the unknown key {unknown[0]!r:.40}")
    arguments = {}
    for name, field in fields_by_key.items():
        if name in values:
            arguments[field.name] = _decode_value(field.type, values[name], f"{key}.{name}")
        elif field.default is MISSING:
            raise ValueError(f"{key}.{name} is missing")
    try:
        return config_type(**arguments)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error


def _decode_value(annotation: Any, value: Any, key: str) -> Any:
    """Convert a JSON value to the annotated type, or raise a ValueError that names `key`."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is UnionType and arguments[1] is NoneType:
        return None if value is None else _decode_value(arguments[0], value, key)
    if origin is Literal:
        if value in arguments:
            return value
        expected = f"one of {list(arguments)}"
    elif origin is tuple:
        has_any_length = arguments[-1] is Ellipsis
        if isinstance(value, list | tuple) and (has_any_length or len(value) == len(arguments)):
            return tuple(_decode_value(arguments[0], element, key) for element in value)
        expected = "a list" if has_any_length else f"a list of {len(arguments)}"
    elif origin is dict or is_dataclass(annotation):
        if isinstance(value, dict) and origin is dict:
            key_type, value_type = arguments
            return {_decode_value(key_type, name, key): _decode_value(value_type, value[name], key) for name in value}
        if isinstance(value, dict):
            return _decode_dataclass(annotation, value, key)
        expected = "an object"
    elif annotation is float:
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            return value
        expected = "a finite number"
    else:
        if type(value) is annotation:
            return value
        expected = f"of type {annotation.__name__}"
    raise ValueError(f"{key} must be {expected}, got {value!r:.40}")


def upgrade_metadata(metadata: Any) -> dict[str, Any]:
    """Return metadata of any known format in the current one.

    A field that formats 2 to 4 added needs no step here: its default is the earlier behavior.
    """
    if not isinstance(metadata, dict):
        raise ValueError(f"the metadata must be an object, got {metadata!r:.40}")
    version = _decode_value(int, metadata.get("format"), "format")
    if version > FORMAT_VERSION:
        raise NewerFormatError(f"is in weight format {version}, and this version reads formats 1 to {FORMAT_VERSION}")
    if version == FORMAT_VERSION:
        return metadata
    unet = metadata.get("unet")
    recipe = metadata.get("recipe")
    has_patches = isinstance(unet, dict) and unet.get("patch")
    if isinstance(unet, dict) and not has_patches:
        unet = {key: value for key, value in unet.items() if key not in _PATCH_UNET_KEYS}
    if isinstance(recipe, dict):
        # Only a model that does not see the inserted object was guided on it.
        recipe = recipe | {"guide_inserted_object": recipe.get("hole") is not None}
    architecture = "patch_unet" if has_patches else "latent_unet"
    return metadata | {"format": FORMAT_VERSION, "architecture": architecture, "unet": unet, "recipe": recipe}


def config_to_dict(config: ModelConfig) -> dict[str, Any]:
    return {"format": FORMAT_VERSION, "architecture": config.architecture, **_encode_value(config)}


def config_from_dict(metadata: Any) -> ModelConfig:
    """Validate the metadata of any known format. Raises a ValueError that names the first invalid key."""
    metadata = upgrade_metadata(metadata)
    architecture = _decode_value(str, metadata.get("architecture"), "architecture")
    if architecture not in ARCHITECTURES:
        raise NewerFormatError(f"has the architecture {architecture!r:.40}, and this version has {list(ARCHITECTURES)}")
    return ModelConfig(
        unet=_decode_value(ARCHITECTURES[architecture].config_type, metadata.get("unet"), "unet"),
        inference=_decode_value(InferenceConfig, metadata.get("recipe"), "recipe"),
        vae=_decode_value(VaeConfig | None, metadata.get("vae"), "vae"),
        genie=_decode_value(GenieConfig | None, metadata.get("genie"), "genie"),
        depth=_decode_value(DepthConfig | None, metadata.get("depth"), "depth"),
    )
