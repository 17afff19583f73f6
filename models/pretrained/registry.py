"""The public models that can be installed. Each inference config reproduces its authors' code."""

import math
from dataclasses import replace
from typing import Any

from ..config import (
    SD15_INPAINTING,
    SD_VAE,
    SDXL_INPAINTING,
    SDXL_VAE,
    DepthConfig,
    GenieConfig,
    InferenceConfig,
    ModelConfig,
    Task,
    VitConfig,
)
from ..noise_schedule import SIGMAS, make_sigmas
from .convert_genie import convert_genie, convert_mimicbrush, convert_stock_sd15
from .convert_sdxl import convert_osor, convert_pipeline
from .spec import PretrainedModelSpec, Source
from .text_encoders import Prompt


def _get_leading_timesteps(step_count: int) -> list[int]:
    """diffusers' "leading" timestep spacing, with an offset of one."""
    return [1 + step * (1000 // step_count) for step in reversed(range(step_count))]


def get_img2img_fields(timesteps: list[int]) -> dict[str, Any]:
    """Return the `InferenceConfig` fields for Euler steps that start from the noised image."""
    sigmas = make_sigmas(timesteps)
    return {"sigmas": sigmas, "noise_scale": sigmas[0], "start_from_image": True}


def get_ddim_fields(step_count: int) -> dict[str, Any]:
    """Return the `InferenceConfig` fields for DDIM from pure noise, which ends at timestep 0 and not at sigma 0."""
    sigmas = tuple(SIGMAS[[*_get_leading_timesteps(step_count), 0]].tolist())
    return {"sigmas": sigmas, "noise_scale": math.sqrt(1 + sigmas[0] ** 2)}


def _list_pipeline_sources(*, repository: str, revision: str, variant: str, directory: str) -> dict[str, Source]:
    files = {
        "unet": ("diffusion_pytorch_model", 5.14),
        "vae": ("diffusion_pytorch_model", 0.17),
        "text_encoder": ("model", 0.25),
        "text_encoder_2": ("model", 1.39),
    }
    return {
        role: Source(
            repository=repository,
            path=f"{role}/{stem}{variant}.safetensors",
            gigabytes=gigabytes,
            local_pattern=f"{directory}/{role}/*model",
            revision=revision,
        )
        for role, (stem, gigabytes) in files.items()
    }


_SDXL_SOURCES = _list_pipeline_sources(
    repository="diffusers/stable-diffusion-xl-1.0-inpainting-0.1",
    revision="115134f363124c53c7d878647567d04daf26e41e",
    variant=".fp16",
    directory="*xl*inpaint*",
)
_SD_UNET_PATH = "unet/diffusion_pytorch_model.fp16.safetensors"
_SD_VAE_SOURCE = Source(
    repository="stabilityai/sd-vae-ft-mse",
    path="diffusion_pytorch_model.safetensors",
    gigabytes=0.33,
    local_pattern="*sd-vae-ft-mse*/*model",
)
_STOCK_SOURCES = {
    "reference_unet": Source(
        repository="stable-diffusion-v1-5/stable-diffusion-v1-5",
        path=_SD_UNET_PATH,
        gigabytes=1.72,
        local_pattern="*v1-5/unet/*model",
    ),
    "image_encoder": Source(
        repository="h94/IP-Adapter",
        path="models/image_encoder/model.safetensors",
        gigabytes=2.53,
        local_pattern="image_encoder/*model",
    ),
    "vae": _SD_VAE_SOURCE,
}
_DEPTH_SOURCE = Source(
    repository="xichenhku/MimicBrush",
    path="depth_model/depth_anything_vitb14.pth",
    gigabytes=0.39,
    local_pattern="depth_anything_vitb14",
)

_RAIL = "CreativeML Open RAIL-M"
_RAIL_PLUS = "CreativeML Open RAIL++-M"
_SD15_WITH_DEPTH = replace(SD15_INPAINTING, in_channels=13)
_CLIP_H = VitConfig(eight_bit=True)
_MIMICBRUSH_MODULES = GenieConfig(image_encoder=_CLIP_H, sam=False, arsm=False, paf=False)
_GRAY = 0.5
_BLACK = 0.0
_ROREM_PROMPT = Prompt(
    "4K, high quality, masterpiece, Highly detailed, Sharp focus, Professional, photorealistic, realistic",
    (275, 330, 267, 1400, 3027, 267, 12066, 267, 5302, 12609, 267, 8157, 4353, 267, 4774, 267, 1153, 16157, 267, 16157),
)

OSOR = PretrainedModelSpec(
    name="osor",
    summary="removes an object with its shadows and reflections, in one step",
    config=ModelConfig(
        unet=replace(SDXL_INPAINTING, out_channels=5),
        inference=InferenceConfig(
            size=512,
            scales={"remove": 0.0},
            licence=_RAIL_PLUS,
            origin="OSOR, SDXL, phase 2",
            **get_img2img_fields([400]),
        ),
        vae=SDXL_VAE,
    ),
    sources={
        "lora": Source(
            repository="QinmingZhou/OSOR",
            path="osor-sdxlinpainting/weights/sdxlinpainting_phase2.pth",
            gigabytes=3.11,
            local_pattern="sdxlinpainting_phase2",
            revision="9288156766b1df44e5f50fb697876a6f2fd8c062",
        ),
        **_SDXL_SOURCES,
    },
    key_pattern=r"up_blocks\..*\.lora_A\.",
    converter=convert_osor,
    prompts={"remove": Prompt("Remove the instance of object", (9709, 518, 34572, 539, 14115))},
)

ROREM = PretrainedModelSpec(
    name="rorem",
    summary="removes what is inside the mask, so mask the shadow too",
    config=ModelConfig(
        unet=SDXL_INPAINTING,
        inference=InferenceConfig(
            size=512,
            scales={"remove": 0.0},
            licence=f"Apache-2.0, on a base under {_RAIL_PLUS}",
            origin="RORem",
            mask_fill_value=_GRAY,
            dilation=10,
            mask_downsample_mode="corner",
            **get_img2img_fields(_get_leading_timesteps(50)[1:]),  # a strength of 0.99 drops the first step
        ),
        vae=SDXL_VAE,
    ),
    sources=_list_pipeline_sources(
        repository="LetsThink/RORem",
        revision="22d02de974c8dc92c717cd3431f8b0fe0eeecc3b",
        variant="",
        directory="*rorem*",
    ),
    key_pattern=r"^add_embedding\.",
    converter=convert_pipeline,
    prompts={"remove": _ROREM_PROMPT},
)

SDXL = PretrainedModelSpec(
    name="sdxl-inpainting",
    summary="only repaints the inside of the mask, and is the start for training CrimEdit",
    config=ModelConfig(
        unet=SDXL_INPAINTING,
        inference=InferenceConfig(
            size=1024,
            scales={"remove": 7.0, "insert": 7.0},  # classifier-free guidance of 8 is w = 7
            licence=_RAIL_PLUS,
            origin="SDXL-inpainting 0.1",
            mask_fill_value=_GRAY,
            mask_downsample_mode="corner",
            guide_inserted_object=True,
            **get_img2img_fields(_get_leading_timesteps(20)[1:]),
        ),
        vae=SDXL_VAE,
    ),
    sources=_SDXL_SOURCES,
    key_pattern=r"^add_embedding\.",
    converter=convert_pipeline,
    prompts={
        "remove": Prompt("empty background, nothing there", (7893, 5994, 267, 2586, 997)),
        "insert": Prompt("an object with its shadow", (550, 14115, 593, 902, 7068)),
    },
)

MIMICBRUSH = PretrainedModelSpec(
    name="mimicbrush",
    summary="repaints the mask from a reference image",
    config=ModelConfig(
        unet=_SD15_WITH_DEPTH,
        inference=InferenceConfig(
            size=512,
            scales={"replace": 5.0},
            licence=f"Apache-2.0, on a base under {_RAIL}",
            origin="MimicBrush",
            mask_fill_value=_BLACK,
            mask_downsample_mode="corner",
            **get_ddim_fields(50),
        ),
        vae=SD_VAE,
        genie=_MIMICBRUSH_MODULES,
        depth=DepthConfig(),
    ),
    sources={
        "checkpoint": Source(
            repository="xichenhku/MimicBrush",
            path="mimicbrush/mimicbrush.bin",
            gigabytes=9.4,  # computed from its networks in float32
            local_pattern="mimicbrush",
        ),
        "depth": _DEPTH_SOURCE,
        "vae": _SD_VAE_SOURCE,
    },
    key_pattern=r"^referencenet\.",
    converter=convert_mimicbrush,
)

GENIE = PretrainedModelSpec(
    name="genie",
    summary="repaints the mask from a reference image, with the paper's released model",
    config=ModelConfig(
        unet=_SD15_WITH_DEPTH,
        inference=InferenceConfig(
            size=512,
            scales={"replace": 5.0},
            licence=f"none given by its authors, on a base under {_RAIL}",
            origin="GENIE's released checkpoint",
            mask_fill_value=_GRAY,
            mask_downsample_mode="corner",
            shape_control=True,
            **get_ddim_fields(50),
        ),
        vae=SD_VAE,
        genie=GenieConfig(image_encoder=_CLIP_H),
        depth=DepthConfig(),
    ),
    sources={
        "checkpoint": Source(
            repository=None,
            path="https://drive.google.com/file/d/19c7GQa0Swsq15boys4j39eOcsoaCuC2m",
            local_pattern="genie",
        ),
        **_STOCK_SOURCES,
        "depth": _DEPTH_SOURCE,
    },
    key_pattern=r"^module\.unet\..*\.new_cross_attn\.",
    converter=convert_genie,
)

SD15_START = PretrainedModelSpec(
    name="sd15-start",
    summary="cannot edit: stock SD1.5 networks as a start for training GENIE",
    config=ModelConfig(
        unet=SD15_INPAINTING,
        inference=InferenceConfig(
            size=512,
            scales={"replace": 5.0},
            licence=_RAIL,
            origin="SD1.5 and SD1.5-inpainting",
            mask_fill_value=_GRAY,
            **get_ddim_fields(50),
        ),
        vae=SD_VAE,
        genie=_MIMICBRUSH_MODULES,
    ),
    sources={
        "unet": Source(
            repository="stable-diffusion-v1-5/stable-diffusion-inpainting",
            path=_SD_UNET_PATH,
            gigabytes=1.72,
            local_pattern="*stable-diffusion-inpainting/unet/*model",
            revision="8a4288a76071f7280aedbdb3253bdb9e9d5d84bb",
        ),
        **_STOCK_SOURCES,
    },
    key_pattern=r"^down_blocks\.3\.",
    converter=convert_stock_sd15,
    trained=False,
)

# The first model that supports a task is the recommended one.
PRETRAINED_MODELS = {spec.name: spec for spec in (OSOR, ROREM, SDXL, MIMICBRUSH, GENIE, SD15_START)}


def find_models_for_task(task: Task) -> list[PretrainedModelSpec]:
    return [spec for spec in PRETRAINED_MODELS.values() if spec.trained and task in spec.config.inference.scales]


def format_download_hint(kind: str) -> str:
    """Tell users of the bundled weights of `kind` where to get full-size ones."""
    spec = find_models_for_task("replace" if kind == "GENIE" else "remove")[0]
    return (
        f"The bundled {kind} weights are small. At full size, {spec.name} {spec.summary}: "
        f"get it with the Get Weights node or `crimedit weights get {spec.name}`."
    )
