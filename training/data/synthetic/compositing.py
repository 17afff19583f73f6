"""Turns lit scenes into training examples for both tasks, with masks as users draw them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .camera import develop_images
from .image_ops import BatchRandom, blur_binomial, dilate_square, get_screen_grid, sample_image
from .lighting import LitScene


def _sample_user_mask(random: BatchRandom, tight: Tensor, effects: Tensor) -> Tensor:
    """A segmenter's mask, which is a little loose or tight, or a brushed one, which may cover the effects too."""
    margin = blur_binomial(dilate_square(tight, 2)) * 0.6 + blur_binomial(tight) * 0.4
    threshold = (random.sample_uniform(0.02, 0.85) + 0.12 * random.sample_field(24)).clamp(0.02, 0.97)
    segmented = torch.maximum((margin > threshold).float(), tight * random.sample_bernoulli(0.85))
    covers_effects = random.sample_bernoulli(0.04)
    coarse = blur_binomial(F.max_pool2d(torch.maximum(tight, effects * covers_effects), 8))
    coarse = F.interpolate(coarse, tight.shape[2:], mode="bilinear")
    brush_threshold = (random.sample_uniform(0.08, 0.6) + 0.05 * random.sample_field(12)).clamp(min=0.03)
    brushed = torch.maximum((coarse > brush_threshold).float(), (margin > 0.3).float())
    return segmented.lerp(brushed, torch.maximum(random.sample_bernoulli(0.16), covers_effects))


def _sample_extra_holes(random: BatchRandom, hole_rate: Tensor) -> Tensor:
    """Strokes and blobs. Only masked pixels teach inpainting, and an object covers few."""
    strokes = (random.sample_field(4).abs() < random.sample_uniform(0.01, 0.08)) & (random.sample_field(3) > 0)
    blobs = random.sample_field(7) > random.sample_uniform(0.6, 1.4)
    return torch.maximum(strokes * random.sample_bernoulli(0.05), blobs * random.sample_bernoulli(hole_rate))


def _pad_overhang(random: BatchRandom, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """A window that overhangs the photo repeats the photo's edge, and has no mask there."""
    screen = get_screen_grid(random.size, images.device)
    overhang = random.sample_bernoulli(0.25) * random.sample_uniform(-0.7, 0.55, 4).clamp(min=0)
    limits = 1 - ((overhang * random.size / 2).floor() * 2 + 1) / random.size
    clamped = screen.clamp(-limits[:, :2], limits[:, 2:])
    is_inside = (screen - clamped).abs().amax(1, keepdim=True) < 0.5 / random.size
    return sample_image(images, clamped, "nearest"), mask * is_inside


def compose_examples(lit: LitScene, decoy: Tensor, is_insertion: Tensor, hole_rate: Tensor) -> dict[str, Tensor]:
    """The model's input `image`, its `truth` and `mask`. `is_insertion` and `hole_rate` are [B, 1, 1, 1].

    `decoy` is an unrelated uint8 image. It fills extra holes and some margins, as masked pixels must not be trusted.
    """
    random = BatchRandom(lit.alpha)
    # In a move, and under guidance, the insertion branch also sees objects that already have their effects.
    other = lit.without_target.lerp(lit.pasted.lerp(lit.with_target, random.sample_bernoulli(0.05)), is_insertion)
    developed = develop_images(torch.cat([lit.with_target, other], 1), 0.4 - 0.3 * is_insertion)
    with_target, other = developed.chunk(2, 1)
    tight = (lit.alpha > 0.3).float()
    effects = ((with_target - other).abs().amax(1, keepdim=True) > 0.06).float()
    user_mask = _sample_user_mask(random, tight, effects)
    holes = _sample_extra_holes(random, hole_rate)
    covered = torch.maximum(holes, user_mask * (1 - tight) * random.sample_bernoulli(0.2))
    decoy = F.interpolate(decoy.float() / 255, tight.shape[2:])
    image = with_target.lerp(decoy, covered).lerp(other, is_insertion)
    truth = other.lerp(with_target, is_insertion)
    mask = torch.maximum(user_mask, holes).lerp((lit.alpha > 0).float(), is_insertion)
    images, mask = _pad_overhang(random, torch.cat([image, truth], 1), mask)
    return {"image": images[:, :3].contiguous(), "truth": images[:, 3:].contiguous(), "mask": mask}
