"""The arguments of every subcommand. This module imports only the standard library, so `--help` is instant."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path
from typing import Any

METRIC_NAMES = ("psnr", "ssim", "lpips", "clip", "dino", "dreamsim", "fid")
DEFAULT_SCENE_COUNT = 100
PAPER_IMAGE_SIZE = 512
RULES = ("nearer mask", "larger change", "time switch")
LIGHTING_OPTIONS = {
    "shadow_angle": ("DEGREES", "where the shadow falls: 0 away from the camera, 90 right, 180 towards it, 270 left"),
    "shadow_length": ("HEIGHTS", "in object heights"),
    "shadow_softness": ("0..1", "0 is sunlight, 1 is a large softbox"),
    "shadow_opacity": ("0..1", "how dark the shadow is"),
    "reflection": ("0..1", "0 is a matt floor, 1 is a mirror"),
    "camera_elevation": ("DEGREES", "the camera's height: 0 is level with the floor, 90 is overhead"),
}

_WEIGHTS_HELP = "a weight file, or a name from `crimedit weights list` (default: bundled)"
_DIRECTORY_EPILOG = (
    "PHOTO may be a directory. Then OUT is a directory, and each other input is one file or a directory paired by name."
)
_CATALOG_EPILOG = "With one PHOTO, CUTOUT may be a directory of cut-outs or a CSV file of settings."


def _make_number_parser(number_type: type, minimum: float = -math.inf, maximum: float = math.inf) -> Callable[..., Any]:
    def parse_number(text: str) -> float:
        try:
            value = number_type(text)
        except ValueError:
            raise ArgumentTypeError(
                f"expected {'an integer' if number_type is int else 'a number'}, got {text!r}"
            ) from None
        if not (math.isfinite(value) and minimum <= value <= maximum):
            raise ArgumentTypeError(f"must be a finite number in [{minimum}, {maximum}], got {text}")
        return value

    return parse_number


_parse_float = _make_number_parser(float)


def _parse_float_or_auto(text: str) -> float | None:
    return None if text.lower() == "auto" else _parse_float(text)


def _make_coordinates_parser(count: int) -> Callable[[str], tuple[float, ...]]:
    def parse_coordinates(text: str) -> tuple[float, ...]:
        if text.count(",") != count - 1:
            raise ArgumentTypeError(f"expected {count} numbers separated by commas, got {text!r}")
        return tuple(_parse_float(part) for part in text.split(","))

    return parse_coordinates


def _add_rule_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--rule",
        type=lambda text: text.replace("-", " "),
        choices=RULES,
        metavar="RULE",
        help="how a move chooses between removal and insertion: nearer-mask, larger-change or the paper's time-switch",
    )


def _add_file_command(commands: Any, name: str, summary: str) -> ArgumentParser:
    """Add a subcommand that reads a photo or a directory of photos, and writes one result for each."""
    parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", epilog=_DIRECTORY_EPILOG)
    parser.set_defaults(module="edit")
    parser.add_argument("photo", type=Path, metavar="PHOTO")
    parser.add_argument("-o", "--out", type=Path, required=True, help="the output; its suffix selects the format")
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs in a directory")
    parser.add_argument("--weights", help=_WEIGHTS_HELP)
    parser.add_argument(
        "--precision",
        choices=["float32", "float16", "bfloat16"],
        help="default: float16 for full-size weights on a GPU",
    )
    return parser


def _add_edit_command(commands: Any, name: str, summary: str) -> ArgumentParser:
    parser = _add_file_command(commands, name, summary)
    parser.add_argument(
        "--quality",
        type=_make_number_parser(int, 1, 100),
        metavar="1..100",
        help="for JPEG and WebP (default: the input's)",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="default: the weights' own")
    parser.add_argument("--fast", action="store_true", help="full-size weights: quicker, and not their exact recipe")
    parser.add_argument("--protect", type=Path, metavar="MASK", help="white areas never change")
    parser.add_argument("--effect-mask", type=Path, metavar="OUT", help="also write a mask of what changed")
    return parser


def _add_object_mask(parser: ArgumentParser) -> None:
    parser.add_argument("mask", type=Path, nargs="+", metavar="MASK", help="white on the object; several are merged")
    parser.add_argument(
        "--mask-marks",
        choices=["auto", "object", "background"],
        help="what is white in MASK (default: the object, and a mask that looks inverted is refused)",
    )


def _add_removal_options(parser: ArgumentParser) -> None:
    parser.add_argument("--guidance", type=float, metavar="W", help="how hard to push the old effects out, from 0")
    parser.add_argument("--inpainter", type=Path, metavar="FILE", help="LaMa's weights, to fill the hole")


def _add_placement_options(parser: ArgumentParser) -> None:
    parser.add_argument("--scale", type=_parse_float, help="about the object's center")
    parser.add_argument("--rotation", type=_parse_float, help="degrees, clockwise")
    parser.add_argument("--flip", action="store_true", help="mirror the object horizontally")
    parser.add_argument("--effects", type=float, metavar="W", help="how strong the new shadows are, from 0")
    parser.add_argument("--layers", type=Path, metavar="OUT", help="also write layers: a .psd file or a directory")
    parser.add_argument("--layers-format", choices=["png", "psd"], help="for a directory of results (default: png)")
    group = parser.add_argument_group("lighting", "Each is read from the scene unless it is given.")
    for name, (metavar, description) in LIGHTING_OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=_parse_float_or_auto, metavar=metavar, help=description)
    group.add_argument("--match-shadow", type=Path, metavar="MASK", help="another object, whose shadow to match")
    parser.add_argument(
        "--harmonize",
        type=_parse_float,
        metavar="0..1",
        help="match the object's color, focus and grain to the scene (default: 0, exact pixels)",
    )


def _add_edit_commands(commands: Any) -> None:
    remove = _add_edit_command(commands, "remove", "remove an object and its effects")
    _add_object_mask(remove)
    _add_removal_options(remove)

    insert = _add_edit_command(commands, "insert", "insert a cut-out and give it effects")
    insert.epilog = f"{_DIRECTORY_EPILOG} {_CATALOG_EPILOG}"
    insert.add_argument("cutout", type=Path, metavar="CUTOUT", help="with transparency")
    insert.add_argument("--x", type=_parse_float, help="where the anchor lands, in pixels to the right")
    insert.add_argument("--y", type=_parse_float, help="where the anchor lands, in pixels down")
    insert.add_argument(
        "--anchor",
        choices=["corner", "foot", "center"],
        help="the cut-out's top left corner (default), the object's foot, or its center relative to the photo's",
    )
    insert.add_argument(
        "--fit",
        type=_parse_float,
        metavar="SHARE",
        help="scale the object to this share of the frame; without a position, it is centered and fitted",
    )
    _add_placement_options(insert)
    insert.add_argument("--new-effects", choices=["painted"], help="use the model's own shadow, and do not cast one")

    move = _add_edit_command(commands, "move", "move an object and its effects")
    _add_object_mask(move)
    move.add_argument("--dx", type=_parse_float, required=True, help="in pixels to the right")
    move.add_argument("--dy", type=_parse_float, required=True, help="in pixels down")
    _add_placement_options(move)
    _add_removal_options(move)
    _add_rule_option(move)
    move.add_argument("--remover", metavar="WEIGHTS", help="a second model, which clears the old position")
    move.add_argument("--new-effects", choices=["carried", "painted"], help="move the object's own, or generate them")

    replace = _add_edit_command(commands, "replace", "repaint a region from a reference")
    replace.add_argument("mask", type=Path, nargs="+", metavar="MASK", help="white where to repaint")
    replace.add_argument("reference", type=Path, metavar="REFERENCE", help="what to paint; its alpha is its mask")
    replace.add_argument(
        "--alignment",
        choices=["auto", "object", "garment", "label", "material", "model"],
        help="what the reference is (default: auto)",
    )
    replace.add_argument("--keep-shading", action=BooleanOptionalAction, help="keep the old folds and highlights")
    replace.add_argument(
        "--material-scale",
        type=_parse_float,
        metavar="SHARE",
        help="tile the reference; a tile's width as a share of the region's",
    )
    replace.add_argument("--cfg", type=float, help="classifier-free guidance; 1 is none")
    replace.add_argument("--no-sam", dest="sam", action="store_false", help="do not align the reference")
    replace.add_argument("--shape-control", action=BooleanOptionalAction, help="keep the old shape, by depth")

    effect_mask = _add_file_command(commands, "effect-mask", "write a mask of an object's shadows and reflections")
    _add_object_mask(effect_mask)
    effect_mask.add_argument("--combined", type=Path, metavar="OUT", help="also write it joined with the object's mask")


def _add_select_command(commands: Any) -> None:
    parser = commands.add_parser("select", help="make a mask from clicks or a box", description="Select with SAM 2.1.")
    parser.set_defaults(module="select")
    parser.add_argument("photo", type=Path, metavar="PHOTO")
    point_options: dict[str, Any] = {"type": _make_coordinates_parser(2), "action": "append", "metavar": "X,Y"}
    parser.add_argument("--point", default=[], help="a pixel of the object; repeatable", **point_options)
    parser.add_argument("--exclude", default=[], help="a pixel that is not the object; repeatable", **point_options)
    parser.add_argument("--box", type=_make_coordinates_parser(4), metavar="X0,Y0,X1,Y1", help="around the object")
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="MASK")
    parser.add_argument("--download", action="store_true", help="download SAM 2.1 if it is not installed")


def _add_weights_command(commands: Any) -> None:
    parser = commands.add_parser("weights", help="list, download and convert public weights")
    parser.set_defaults(module="weights")
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    list_action = actions.add_parser("list", help="show what exists and what is installed")
    get_action = actions.add_parser("get", help="download weights from Hugging Face and convert them")
    convert_action = actions.add_parser("convert", help="convert local files, and download nothing")
    path_options: dict[str, Any] = {
        "type": Path,
        "nargs": "+",
        "metavar": "PATH",
        "help": "the authors' checkpoint, or directories of their files",
    }
    get_action.add_argument("family", metavar="NAME")
    get_action.add_argument("--from", dest="paths", action="extend", default=[], **path_options)
    convert_action.add_argument("paths", **path_options)
    convert_action.add_argument("--family", metavar="NAME", help="default: identified from the checkpoint")
    for action in (get_action, convert_action):
        action.add_argument("--float32", action="store_true", help="store in float32, at twice the size")
    for action in (list_action, get_action, convert_action):
        action.add_argument(
            "--folder",
            dest="directory",
            type=Path,
            metavar="DIR",
            help="where weights are kept; `list` shows the default",
        )


def _add_eval_command(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="measure weights on scenes or a dataset",
        description="Score edits against their ground truth. See docs/evaluation.md.",
    )
    parser.set_defaults(module="evaluate")
    parse_count = _make_number_parser(int, 1)
    add = parser.add_argument
    add("job", choices=["remove", "insert", "move", "replace"])
    add("-o", "--out", type=Path, required=True, metavar="DIR", help="for results.json, results.md and sheet.jpg")
    add("--data", type=Path, metavar="DIR", help="a dataset (default: held-out generated scenes)")
    add("--split", choices=["held-out", "all"], default="held-out", help="all: for pairs that were not trained on")
    add("--weights", help=_WEIGHTS_HELP)
    add("--seeds", type=parse_count, default=3, metavar="N", help="default: 3; CrimEdit's paper uses 10")
    add(
        "--limit", type=parse_count, metavar="N", help=f"the case count (default: all, or {DEFAULT_SCENE_COUNT} scenes)"
    )
    add(
        "--size",
        type=_make_number_parser(int, 0),
        help=f"the shorter side, 0 to keep it (default: {PAPER_IMAGE_SIZE}; for scenes, the model's size)",
    )
    add(
        "--guidance",
        type=_make_number_parser(float, 0),
        metavar="W",
        help="the scale of CTG, or of CFG for replace (default: the weights' own)",
    )
    add("--steps", type=parse_count, help="default: the weights' own")
    _add_rule_option(parser)
    add("--metrics", nargs="+", choices=METRIC_NAMES, default=METRIC_NAMES, help="default: all")
    add("--clip", metavar="NAME", help="another CLIP model: a Hugging Face name or a directory")
    add("--dino", metavar="NAME", help="another DINO model, likewise")
    add("--overwrite", action="store_true", help="replace the results in DIR")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="crimedit", description="Edit objects together with their shadows.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="run every job on the example photos")
    demo.add_argument("-o", "--out", type=Path, required=True, metavar="DIR")
    demo.set_defaults(module="demo")
    _add_edit_commands(commands)
    _add_select_command(commands)
    _add_weights_command(commands)
    _add_eval_command(commands)
    return parser
