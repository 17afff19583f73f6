"""Input and output definitions that several nodes share."""

from typing import Any

from comfy_api.latest import io

from ..imaging.masks import MASK_POLARITIES
from ..samplers.schedules import MAX_STEPS

EDIT_CATEGORY = "CrimEdit"
PARTS_CATEGORY = "CrimEdit/parts"
GENIE_PARTS_CATEGORY = "CrimEdit/GENIE parts"
WEIGHTS_CATEGORY = "CrimEdit/weights"

WindowsType = io.Custom("CRIMEDIT_WINDOWS")
ReferenceType = io.Custom("GENIE_REFERENCE")
InpainterType = io.Custom("CRIMEDIT_INPAINTER")
SettingsType = io.Custom("CRIMEDIT_SETTINGS")

AUTO = -1  # a number widget cannot display a word
AUTO_TOOLTIP = "Auto takes the weights' own value."
SWITCH_VALUES = {"auto": None, "on": True, "off": False}
MAX_OFFSET = 32768
MAX_SEED = 2**64 - 1


def auto_to_none(value: Any) -> Any:
    """None for "auto" or a negative number, otherwise `value`."""
    is_auto = value == "auto" if isinstance(value, str) else value < 0
    return None if is_auto else value


def _get_auto_arguments(name: str) -> dict[str, Any]:
    # web/auto_values.js recognises these widgets by their minimum and default.
    return {"id": name, "display_name": f"{name} (-1 = auto)", "default": AUTO, "min": AUTO, "optional": True}


def define_auto_float(
    name: str,
    tooltip: str,
    *,
    maximum: float = 10,
    step: float = 0.1,
    advanced: bool = False,
    auto_tooltip: str = AUTO_TOOLTIP,
) -> io.Input:
    return io.Float.Input(
        max=maximum, step=step, advanced=advanced, tooltip=f"{tooltip} {auto_tooltip}", **_get_auto_arguments(name)
    )


def define_auto_int(
    name: str, tooltip: str, *, maximum: int, advanced: bool = False, auto_tooltip: str = AUTO_TOOLTIP
) -> io.Input:
    return io.Int.Input(
        max=maximum, advanced=advanced, tooltip=f"{tooltip} {auto_tooltip}", **_get_auto_arguments(name)
    )


def define_advanced_combo(name: str, options: list[str], tooltip: str) -> io.Input:
    return io.Combo.Input(name, options, optional=True, advanced=True, tooltip=tooltip)


def define_advanced_boolean(name: str, tooltip: str, *, default: bool) -> io.Input:
    return io.Boolean.Input(name, default=default, optional=True, advanced=True, tooltip=tooltip)


def define_model_inputs(kind: str) -> list[io.Input]:
    return [
        io.Model.Input("model", tooltip=f"From the {kind} loader, with any LoRAs."),
        io.Vae.Input("vae", tooltip="From the same loader."),
    ]


def define_image_input() -> io.Input:
    return io.Image.Input("image", tooltip="The photo, at any size. An alpha channel is edited with the colours.")


def define_steps_input(*, advanced: bool = False) -> io.Input:
    return define_auto_int("steps", "Sampling steps.", maximum=MAX_STEPS, advanced=advanced)


def define_fast_input() -> io.Input:
    tooltip = "For full-size weights: several times quicker than their authors' recipe, and not exactly its result."
    return io.Boolean.Input("fast", default=False, optional=True, tooltip=tooltip)


def define_protect_input() -> io.Input:
    tooltip = "White areas never change, so what they cover stays in front of a placed object."
    return io.Mask.Input("protect", optional=True, tooltip=tooltip)


def define_sampling_inputs() -> list[io.Input]:
    """`seed`, `steps` and `fast`."""
    seed = io.Int.Input(
        "seed",
        default=0,
        min=0,
        max=MAX_SEED,
        optional=True,
        control_after_generate=False,
        tooltip="The same seed gives the same result.",
    )
    return [seed, define_steps_input(advanced=True), define_fast_input()]


def define_placement_inputs(x_name: str, y_name: str, meaning: str) -> list[io.Input]:
    offset_range = {"default": 0, "min": -MAX_OFFSET, "max": MAX_OFFSET}
    return [
        io.Int.Input(x_name, tooltip=f"{meaning}, in pixels to the right.", **offset_range),
        io.Int.Input(y_name, tooltip=f"{meaning}, in pixels down.", **offset_range),
        io.Float.Input(
            "scale", default=1, min=0.01, max=20, step=0.01, optional=True, tooltip="About the object's centre."
        ),
        io.Float.Input(
            "rotation", default=0, min=-360, max=360, step=0.5, optional=True, tooltip="Degrees, clockwise."
        ),
    ]


def define_flip_input() -> io.Input:
    return io.Boolean.Input("flip", default=False, optional=True, tooltip="Mirror the object left to right.")


def define_cutout_polarity_input(mask_name: str) -> io.Input:
    tooltip = (
        f"What is white in {mask_name}. Load Image's mask marks the background, and a segmenter's marks the object. "
        "Auto decides from the image and the mask, and gives a notice if that is ambiguous."
    )
    return define_advanced_combo("mask_marks", list(MASK_POLARITIES), tooltip)


def define_object_mask_options() -> list[io.Input]:
    """`merge_masks` and `mask_marks`, for the mask of an object in the photo."""
    tooltip = "What is white in mask. Auto takes it to be the object, and refuses a mask that looks inverted."
    return [define_merge_masks_input(), define_advanced_combo("mask_marks", list(MASK_POLARITIES), tooltip)]


def define_merge_masks_input() -> io.Input:
    tooltip = "On: a batch of masks marks several objects in one photo. Off: each mask gives its own result."
    return io.Boolean.Input("merge_masks", default=False, optional=True, tooltip=tooltip)


def define_reference_inputs() -> list[io.Input]:
    return [
        io.Image.Input("reference", tooltip="An image of what to paint, of any aspect ratio."),
        io.Mask.Input("reference_mask", optional=True, tooltip="Selects the object in the reference."),
        define_cutout_polarity_input("reference_mask"),
        define_advanced_boolean("sam", "Align the reference with the Spatial Alignment Module.", default=True),
    ]


def define_shape_control_input() -> io.Input:
    tooltip = (
        "Keep the shape of what is repainted, by conditioning on the photo's depth. "
        "Only for weights that take depth. Auto takes the weights' own choice."
    )
    return define_advanced_combo("shape_control", list(SWITCH_VALUES), tooltip)


def define_edit_outputs() -> list[io.Output]:
    return [
        io.Image.Output("edited", display_name="image", tooltip="The edited photo, at its own size."),
        io.Mask.Output("effect_mask", display_name="effect_mask", tooltip="What changed. All else is bit-exact."),
    ]
