"""What a weight file says about itself: its networks' shapes and the recipe for running them."""

from dataclasses import dataclass
from typing import Literal

Task = Literal["remove", "insert", "replace"]
Rule = Literal["nearer mask", "time switch", "larger change"]  # which task gets a move's unmasked pixels
NewEffects = Literal["carried", "painted"]  # a moved object takes its own effects along, or the model makes them
Region = Literal["everywhere", "effects", "object"]  # "effects" is all but the masks, "object" only the masks


@dataclass(frozen=True)
class UNetConfig:
    """A Stable Diffusion UNet, in terms that both ComfyUI and diffusers can build."""

    in_channels: int
    out_channels: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]  # transformer blocks per attention layer at each level; 0 for none
    layers: int  # residual blocks per level
    context_dim: int
    heads: int = 0  # a fixed head count (SD1.5), or
    head_dim: int = 0  # a fixed head width (SDXL)
    linear_projection: bool = False
    pooled_dim: int = 0  # SDXL's pooled text vector, which brings the size conditioning with it
    patch: int = 0  # above 0, the UNet works on pixels in patches of this size: see pixels.py
    geometry: bool = False  # such a UNet also gets the shadows and mirror image that its mask implies
    light: bool = False  # and the shadow that a light reader expects: see light.py
    skip: bool = False  # it takes over from the noisy image what that shows beyond doubt
    mirrored: bool = False  # when it is not learning, its answer is averaged with that for the mirrored picture
    retouched: bool = False  # a second network corrects its picture: see retouch.py

    def __post_init__(self) -> None:
        if self.widths[0] % 32 or any(width % self.widths[0] for width in self.widths):
            raise ValueError(f"Widths must be multiples of the first, and that of 32, not {self.widths}.")
        if len(self.depths) != len(self.widths):
            raise ValueError(f"Give one depth per width, not {self.depths} for {self.widths}.")
        if bool(self.heads) == bool(self.head_dim):
            raise ValueError(f"Set either heads or head_dim, not {self.heads} and {self.head_dim}.")

    def heads_at(self, width: int) -> int:
        return self.heads or width // self.head_dim

    @property
    def middle_depth(self) -> int:
        return max(self.depths[-1], 1)


@dataclass(frozen=True)
class VaeConfig:
    scale: float
    widths: tuple[int, ...] = (128, 256, 512, 512)
    layers: int = 2


@dataclass(frozen=True)
class VitConfig:
    """A vision transformer. The defaults are CLIP ViT-H/14 without its last layer, whose output is never used."""

    size: int = 224
    patch: int = 14
    width: int = 1280
    layers: int = 31
    heads: int = 16
    hidden: int = 5120
    eight_bit: bool = False  # resize its pictures as CLIP's own processor does: in 8 bits, with Pillow


@dataclass(frozen=True)
class DepthConfig:
    """The depth estimator of a 13-channel model. The defaults are Depth Anything v1 with ViT-B/14."""

    encoder: VitConfig = VitConfig(518, 14, 768, 12, 12, 3072)
    widths: tuple[int, ...] = (96, 192, 384, 768)
    features: int = 128
    grid: int = 64  # the side of the constant channels


@dataclass(frozen=True)
class GenieConfig:
    """Which of GENIE's parts a model has. With all three off it is MimicBrush."""

    image_encoder: VitConfig
    sam: bool = True
    arsm: bool = True
    paf: bool = True


@dataclass(frozen=True)
class Recipe:
    """How a model is fed and sampled."""

    size: int
    scales: dict[Task, float]  # the tasks that it can do, each with its default guidance scale
    sigmas: tuple[float, ...]
    noise_scale: float  # of the starting noise
    licence: str
    origin: str
    prediction: Literal["epsilon", "sample"] = "epsilon"
    sampler: Literal["euler", "dpmpp_2m"] = "euler"
    hole: float | None = None  # what replaces masked pixels in the conditioning image (0..1); None keeps them
    start_from_image: bool = False  # add the starting noise to the photo's latent, not to zero
    dilation: int = 0  # of a removal mask, in working pixels
    guided: Region = "everywhere"  # where cross-task guidance applies
    cell_mask: Literal["any", "corner"] = "any"  # a latent cell is masked if any of its pixels is, or its top left one
    shape_control: bool = False  # take the depth channels from the photo, and not the constant ones
    guided_until: int = 0  # the timestep below which it stops
    rule: Rule = "nearer mask"
    new_effects: NewEffects = "painted"


@dataclass(frozen=True)
class Card:
    """All of a weight file but its tensors."""

    unet: UNetConfig
    recipe: Recipe
    vae: VaeConfig | None = None
    genie: GenieConfig | None = None
    depth: DepthConfig | None = None

    @property
    def kind(self) -> str:
        return "GENIE" if self.genie else "CrimEdit"

    @property
    def latent_channels(self) -> int:
        return 4 if self.vae else 3

    @property
    def downscale(self) -> int:
        """Pixels per latent cell."""
        return 2 ** (len(self.vae.widths) - 1) if self.vae else 1


SDXL_INPAINTING = UNetConfig(
    9, 4, (320, 640, 1280), (0, 2, 10), 2, 2048, head_dim=64, linear_projection=True, pooled_dim=1280
)
SD15_INPAINTING = UNetConfig(9, 4, (320, 640, 1280, 1280), (1, 1, 1, 0), 2, 768, heads=8)
SDXL_VAE = VaeConfig(0.13025)
SD_VAE = VaeConfig(0.18215)
