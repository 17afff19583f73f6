"""ComfyUI's own model and VAE classes at a small width, with random weights, and a node that loads them.

This file is also copied into the test server's custom_nodes, so it imports nothing from the pack or the tests.
"""

import math
import zlib

import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan.vae import WanVAE

CONTEXT_DIM = 32
POOLED_DIM = 16
SD_UNET = {
    "image_size": 32,
    "in_channels": 9,
    "out_channels": 4,
    "model_channels": 32,
    "channel_mult": [1, 2],
    "num_res_blocks": [1, 1],
    "transformer_depth": [0, 1],
    "transformer_depth_output": [0, 0, 1, 1],
    "transformer_depth_middle": 1,
    "context_dim": CONTEXT_DIM,
    "use_spatial_transformer": True,
    "legacy": False,
}
SDXL_UNET = SD_UNET | {"num_classes": "sequential", "adm_in_channels": POOLED_DIM + 6 * 256}
FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": POOLED_DIM,
    "context_in_dim": CONTEXT_DIM,
    "hidden_size": 128,
    "mlp_ratio": 2.0,
    "num_heads": 1,
    "depth": 1,
    "depth_single_blocks": 1,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "patch_size": 2,
    "qkv_bias": True,
    "guidance_embed": True,
    "txt_ids_dims": [],
}
FLUX2 = FLUX | {
    "image_model": "flux2",
    "in_channels": 128,
    "out_channels": 128,
    "vec_in_dim": None,
    "axes_dim": [32, 32, 32, 32],
    "patch_size": 1,
    "qkv_bias": False,
    "guidance_embed": False,
    "txt_ids_dims": [3],
    "global_modulation": True,
    "mlp_silu_act": True,
    "ops_bias": False,
    "default_ref_method": "index",
    "ref_index_scale": 10.0,
}
QWEN = {"image_model": "qwen_image", "num_layers": 1, "num_attention_heads": 1, "joint_attention_dim": CONTEXT_DIM}
MODEL_CONFIGS = {
    "sd15-inpainting": (comfy.supported_models.SD15, SD_UNET),
    "sdxl-inpainting": (comfy.supported_models.SDXL, SDXL_UNET),
    "flux-fill": (comfy.supported_models.FluxInpaint, FLUX | {"in_channels": 96}),
    "flux-kontext": (comfy.supported_models.Flux, FLUX),
    "flux2-klein": (comfy.supported_models.Flux2, FLUX2),
    "flux2-dev": (comfy.supported_models.Flux2, FLUX2 | {"guidance_embed": True}),
    "qwen-image-edit": (comfy.supported_models.QwenImage, QWEN),
    "qwen-image-edit-2511": (comfy.supported_models.QwenImage, QWEN | {"default_ref_method": "index_timestep_zero"}),
    "sd15-text-to-image": (comfy.supported_models.SD15, SD_UNET | {"in_channels": 4}),
}


class HashTextEncoder:
    """Has a CLIP object's interface. Its random embeddings depend on the text and on any images."""

    def __init__(self, width=CONTEXT_DIM):
        self.width = width
        self.encoded_texts = []

    def tokenize(self, text, images=(), **options):
        return text, images

    def encode_from_tokens_scheduled(self, tokens):
        text, images = tokens
        self.encoded_texts.append(text)
        generator = torch.Generator().manual_seed(zlib.crc32(text.encode()))
        context = torch.randn(1, 6, self.width, generator=generator) + sum(float(image.mean()) for image in images)
        return [[context, {"pooled_output": torch.randn(1, POOLED_DIM, generator=generator)}]]


def randomize_parameters(module):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1 and not name.endswith("gamma"):
            parameter.data = values / math.sqrt(parameter[0].numel())
        else:
            parameter.data = 0.1 * values + (0 if name.endswith("bias") else 1)
    return module


def create_tiny_vae(latent_format):
    if latent_format.latent_dimensions == 3:
        network = WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True])
        return comfy.sd.VAE(randomize_parameters(network).state_dict(), dtype=torch.float32)
    is_flux2 = latent_format.latent_channels == 128
    channels = 32 if is_flux2 else latent_format.latent_channels
    layout = {
        "double_z": True,
        "z_channels": channels,
        "resolution": 64,
        "in_channels": 3,
        "out_ch": 3,
        "ch": 32,
        "ch_mult": [1, 1, 1, 1],
        "num_res_blocks": 1,
        "attn_resolutions": [],
        "batch_norm_latent": is_flux2,
    }
    arguments = {"ddconfig": layout, "embed_dim": channels}
    tensors = randomize_parameters(AutoencoderKL(**arguments)).state_dict()
    vae = comfy.sd.VAE(tensors, config={"params": arguments}, dtype=torch.float32)
    # The host detects these only at the stock width.
    vae.latent_channels = latent_format.latent_channels
    vae.downscale_ratio = vae.upscale_ratio = latent_format.spacial_downscale_ratio
    return vae


def create_tiny_model(kind):
    """Return a MODEL, a CLIP and a VAE."""
    config_type, unet_config = MODEL_CONFIGS[kind]
    config = config_type(dict(unet_config))
    config.set_inference_dtype(torch.float32, None)
    model = randomize_parameters(config.get_model({}))
    manager = comfy.model_management
    patcher = comfy.model_patcher.ModelPatcher(model, manager.get_torch_device(), manager.unet_offload_device())
    return patcher, HashTextEncoder(), create_tiny_vae(model.latent_format)


class TinyHostModel:
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")
    FUNCTION = "load_model"
    CATEGORY = "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"kind": (list(MODEL_CONFIGS),)}}

    def load_model(self, kind):
        return create_tiny_model(kind)


NODE_CLASS_MAPPINGS = {"TinyHostModel": TinyHostModel}
