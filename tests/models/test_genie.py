"""GENIE's modules against a direct computation of its equations.

Eq. 3 concatenates the target first, as the released code does. The paper's order only permutes learned channels.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.backends.diffusers.networks import Networks
from crimedit.models.config import SD15_INPAINTING
from crimedit.models.genie.sites import get_token_grid, list_fusion_sites
from crimedit.models.genie.spatial_alignment import SpatialAlignment, warp_affine
from crimedit.samplers.reference_attention import crop_reference, letterbox_images
from crop_predictions import predict_crop
from tiny_models import SD15_GENIE, make_random_weights, make_scene


def compute_plain_attention(layer, queries, keys):
    projections = [layer.to_q(queries), layer.to_k(keys), layer.to_v(keys)]
    heads = zip(*(x.chunk(layer.heads, -1) for x in projections), strict=True)
    return layer.to_out[0](torch.cat([(q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v for q, k, v in heads], -1))


@pytest.mark.parametrize("arsm", [True, False])
@pytest.mark.parametrize("paf", [True, False])
@torch.no_grad()
def test_fusion_is_eq_3_and_4(arsm, paf):
    networks = Networks.from_weights(make_random_weights(SD15_GENIE))
    block = networks.fusion[0]
    self_attention = networks.unet.get_submodule(list_fusion_sites(SD15_GENIE.unet)[0].path).attn1
    block.mix.copy_(torch.tensor([0.2, 0.5, 0.3]))
    f_t, f_r = torch.randn(2, 2, 15, 64)

    x = torch.cat([f_t, f_r], -1).mT.reshape(2, 128, 3, 5)
    first, second, last = block.arsm.spatial_convs
    alpha = torch.tanh(last(F.gelu(second(F.gelu(first(x)))))).reshape(2, 15, 1)
    f_cat = torch.cat([f_t, (1 + alpha) * f_r if arsm else f_r], 1)
    a_stru = compute_plain_attention(self_attention, f_t, f_t)
    a_syn = compute_plain_attention(self_attention, f_cat, f_cat)[:, :15]
    a_app = compute_plain_attention(block.appearance, f_t, f_cat)
    expected = 0.2 * a_stru + 0.5 * a_syn + 0.3 * a_app if paf else 0.5 * a_stru + 0.5 * a_syn

    fused, _ = block(f_t, self_attention(f_t), f_r, (3, 5), self_attention, arsm=arsm, paf=paf)
    torch.testing.assert_close(fused, expected)


def test_sam_starts_as_the_identity_and_warps_any_shape():
    sam = SpatialAlignment(4)
    latent = torch.randn(2, 4, 9, 21)
    sam.reset_to_identity()
    torch.testing.assert_close(warp_affine(latent, sam(latent)), latent, atol=1e-4, rtol=0)
    shift_by_one_column = torch.tensor([[1, 0, 2 / 20], [0, 1, 0]]).expand(2, 2, 3)
    torch.testing.assert_close(warp_affine(latent, shift_by_one_column)[..., :-1], latent[..., 1:], atol=1e-4, rtol=0)


def test_sd15_has_ten_sites_in_the_middle_and_up_blocks():
    expected = [("middle", 0, 0)] + [("output", block, 0) for block in range(3, 12)]
    assert [site.block for site in list_fusion_sites(SD15_INPAINTING)] == expected
    assert get_token_grid(5 * 3, (37, 21), 1) == (5, 3)


def test_the_reference_unet_runs_one_row_a_step_and_stops_at_its_last_site():
    networks = Networks.from_weights(make_random_weights(SD15_GENIE))
    calls = []
    unet = networks.reference_unet
    last = unet.get_submodule(list_fusion_sites(SD15_GENIE.unet)[-1].path)
    for name, layer in (("norm1", last.norm1), ("norm2", last.norm2), ("out", unet.conv_out)):
        layer.register_forward_hook(lambda _, inputs, output, name=name: calls.append((name, len(output))))
    image, mask, _ = make_scene()
    predict_crop(DiffusersBackend(networks), image, mask, reference=image)
    assert calls == [("norm1", 1)] * 3


def test_a_reference_is_letterboxed_and_cut_out_on_white():
    framed = letterbox_images(torch.zeros(1, 3, 10, 40), (32, 32))[0, 0]
    assert (framed == 0).nonzero()[[0, -1]].tolist() == [[12, 0], [19, 31]]
    image, mask, _ = make_scene(120, 160)
    cropped = crop_reference(image, mask)[0].movedim(0, -1)
    torch.testing.assert_close(cropped[3:-3, 3:-3], image[40:60, 20:40])
    assert (cropped[:3] == 1).all()
    with pytest.raises(ValueError, match="fully masked or transparent"):
        crop_reference(torch.zeros(8, 8, 4))
