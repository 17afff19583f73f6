"""The nodes' public names. Saved workflows store widget values by position, and API graphs link outputs by index."""

import re

import pytest
from comfyui_server import PACK_NAME, ROOT, TEMPLATE_NAMES

LIGHTING = "shadow_angle shadow_length shadow_softness shadow_opacity reflection camera_elevation"
OBJECT_OUTPUTS = "IMAGE MASK IMAGE IMAGE MASK LAYERS"
# Required inputs, optional inputs and output types, each in order.
EXPECTED_NODES = {
    "CrimEditRemove": (
        "model vae image mask",
        "guidance protect seed steps fast merge_masks mask_marks inpainter",
        "IMAGE MASK",
    ),
    "CrimEditInsert": (
        "model vae image cutout x y",
        f"cutout_mask scale rotation effects mask_marks protect seed steps fast {LIGHTING} match_shadow harmonize flip "
        "fit anchor settings new_effects",
        OBJECT_OUTPUTS,
    ),
    "CrimEditMove": (
        "model vae image mask dx dy",
        "scale rotation effects guidance remover remover_vae protect seed steps fast new_effects merge_masks "
        f"mask_marks inpainter {LIGHTING} match_shadow harmonize flip",
        OBJECT_OUTPUTS,
    ),
    "GenieReplace": (
        "model vae image mask reference",
        "reference_mask mask_marks sam cfg shape_control protect seed steps fast merge_masks inpainter alignment "
        "keep_shading material_scale",
        "IMAGE MASK",
    ),
    "CrimEditSelect": (
        "image",
        "positive_coords negative_coords box segmenter download",
        "MASK STRING STRING BOUNDING_BOX",
    ),
    "CrimEditEffectMask": ("model vae image mask", "merge_masks mask_marks", "MASK MASK"),
    "CrimEditInpainter": ("model clip vae", "kind prompt negative_prompt steps cfg size", "CRIMEDIT_INPAINTER"),
    "CrimEditLoadCatalog": ("path", "output_directory", "IMAGE CRIMEDIT_SETTINGS STRING"),
    "CrimEditLoader": ("weights", "", "MODEL VAE"),
    "GenieLoader": ("weights", "", "MODEL VAE"),
    "CrimEditLamaLoader": ("weights", "", "CRIMEDIT_INPAINTER"),
    "CrimEditGetWeights": ("family download", "local_path", "STRING"),
    "CrimEditExample": ("picture", "", "IMAGE MASK"),
    "CrimEditPlace": ("image x y", "cutout mask scale rotation mask_marks flip", "IMAGE MASK"),
    "CrimEditCrop": ("image", "model mask insert_mask size fill merge_masks", "CRIMEDIT_WINDOWS IMAGE MASK MASK"),
    "CrimEditStitch": ("windows image", "protect effects reference register", "IMAGE MASK"),
    "CrimEditConditioning": ("model vae image", "remove_mask insert_mask", "CONDITIONING CONDITIONING LATENT"),
    "CrimEditGuider": (
        "model removal insertion",
        "remove_mask insert_mask remove_scale insert_scale rule switch region",
        "GUIDER IMAGE",
    ),
    "CrimEditSchedule": ("model", "steps fast", "SAMPLER SIGMAS"),
    "GenieReferenceEncoder": ("model vae reference", "reference_mask mask_marks sam target", "GENIE_REFERENCE IMAGE"),
    "GenieConditioning": ("model vae reference image mask", "shape_control", "CONDITIONING CONDITIONING LATENT"),
    "GenieApplyPAF": ("model reference", "strength start end arsm paf", "MODEL"),
    "GenieScaleMap": ("model positive samples", "", "IMAGE"),
}
# By input name. The first is the default. `weights` lists the user's files.
EXPECTED_OPTIONS = {
    "mask_marks": "auto, object, background",
    "alignment": "auto, object, garment, label, material, model",
    "keep_shading": "auto, on, off",
    "anchor": "corner, foot, center",
    "new_effects": "auto, carried, painted",
    "shape_control": "auto, on, off",
    "rule": "auto, nearer mask, time switch, larger change",
    "region": "auto, everywhere, effects, object",
    "segmenter": "sam2.1-hiera-tiny, none",
    "kind": "auto, sd15-inpainting, sdxl-inpainting, flux-fill, flux-kontext, flux2-klein, flux2-dev, qwen-image-edit, "
    "qwen-image-edit-2511",
    "family": "osor, rorem, sdxl-inpainting, mimicbrush, genie, sd15-start",
    "picture": "hens, piglet, fig, wine, drum, pail, teacup, spray-bottle, bottle, kingfisher, "
    "still-life, glossy-floor, cutout, "
    "reference",
}


@pytest.fixture(scope="module")
def node_definitions(server):
    definitions = server.get("/object_info").json()
    return {node_id: node for node_id, node in definitions.items() if node["category"].startswith("CrimEdit")}


def get_input_options(node):
    inputs = node["input"]["required"] | node["input"].get("optional", {})
    return {name: options for name, (_, options) in inputs.items()}


def test_node_ids_inputs_and_outputs(node_definitions):
    actual = {
        node_id: (
            " ".join(node["input_order"]["required"]),
            " ".join(node["input_order"].get("optional", [])),
            " ".join(node["output"]),
        )
        for node_id, node in node_definitions.items()
    }
    assert actual == EXPECTED_NODES


def test_option_values(node_definitions):
    actual = {
        (name, ", ".join(options["options"]))
        for node in node_definitions.values()
        for name, options in get_input_options(node).items()
        if "options" in options and name != "weights"
    }
    assert actual == {*EXPECTED_OPTIONS.items(), ("new_effects", "auto, painted")}  # Insert has no effects to carry


def test_every_node_has_tooltips_and_help_page(server, node_definitions):
    for node_id, node in node_definitions.items():
        assert all(options.get("tooltip") for options in get_input_options(node).values()), node_id
        assert all(node["output_tooltips"]), node_id
        assert server.get(f"/extensions/{PACK_NAME}/docs/{node_id}.md").text


def test_manual_lists_every_node_and_template():
    manual = (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    assert set(re.findall(r"web/docs/(\w+)\.md", manual)) == EXPECTED_NODES.keys()
    assert [name for name in TEMPLATE_NAMES if f"`{name}`" not in manual] == []
