"""The alignment of an output that is shifted, zoomed and recolored as a whole."""

import pytest
import torch
from crimedit.imaging import plan_windows, stitch
from crimedit.imaging.filters import gaussian_blur, make_identity_grid, sample_grid
from stitch_scenes import GRADIENT, OBJECT, SHADOW, SHAPE, WALL, compute_rms, generate_noise, stitch_removal

SIZE = 256
FLOOR = WALL + 0.5 * gaussian_blur(generate_noise(*SHAPE, 3), 2.5) + gaussian_blur(generate_noise(*SHAPE, 1, seed=1), 9)


def recolor_image(image):
    return image**1.15 * torch.tensor([0.95, 1, 1.04]) + 0.02


@pytest.mark.parametrize(("dx", "dy", "zoom"), [(12, 0, 1), (-7.5, 12, 1.03), (3.3, -12, 0.97), (0, 0, 1)])
def test_registration_undoes_shift_zoom_and_recoloring(dx, dy, zoom):
    def distort_prediction(prediction):
        grid = make_identity_grid(prediction) * zoom + torch.tensor([dx, dy]) * 2 / SIZE
        return recolor_image(sample_grid(prediction, grid, "bicubic", "border"))

    result = stitch_removal(FLOOR, "latent", SIZE, distort_prediction, register=True)
    assert compute_rms((result.image - FLOOR)[OBJECT]) < 1.5 / 255
    assert compute_rms((result.image - FLOOR)[SHADOW]) < 2.5 / 255
    assert not result.effect_mask[:110].any()


def test_registration_invents_no_shift_on_a_plain_backdrop():
    result = stitch_removal(GRADIENT, "latent", SIZE, recolor_image, register=True)
    assert (result.image - GRADIENT).abs().max() < 3 / 255


def test_shadow_that_the_shift_moves_out_of_view_is_removed_too():
    floor = FLOOR[:SIZE, :SIZE]
    mask = torch.zeros(SIZE, SIZE)
    mask[90:200, 100:150] = 1
    photo = floor.clone()
    photo[200:, 100:150] *= 0.5  # the shadow reaches the photo's bottom edge
    photo[mask > 0] = 0.1
    (window,) = plan_windows(mask, SIZE)
    shifted_down = floor[(torch.arange(SIZE) - 10).clamp(min=0)]
    result = stitch(photo, mask, window, shifted_down, method="latent", register=True)
    # The strip's own texture is lost, so only its brightness is compared. The shadow lowered that by 0.3.
    assert (result.image - floor)[-10:, 100:150].mean().abs() < 0.03
