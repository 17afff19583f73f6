"""The typed configuration of a training run. `presets.py` has complete instances, and `loop.train` runs one."""

from dataclasses import dataclass, field
from pathlib import Path

from ..models.config import ModelConfig
from .optimizers import OptimizerConfig
from .schedule import Schedule

# GENIE's Table 3 chooses among the first three. Only a run from scratch has to train the image encoder.
GENIE_NETWORKS = {
    "target": "unet",
    "reference": "reference_unet",
    "adapter": "reference_encoder.projection",
    "encoder": "reference_encoder.image_encoder",
}
GENIE_MODULES = ("sam", "arsm", "paf")


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig:
    """Applies to examples made from pairs. The on-device scene renderer has its own augmentation."""

    color_error_std: float = 0.15  # of the color transform applied to a pasted object
    shadow_probability: float = 0.5  # of CrimEdit's Eq. 2
    max_dilation: int = 10  # of a removal mask, in pixels
    second_object_probability: float = 0.0  # of masking two objects, as both branches see them in a move
    loose_mask_probability: float = 0.0  # of a removal mask that imitates a wide brush
    simulate_camera: bool = False  # see `apply_camera_augmentation`
    reference_dropout: float = 0.1  # fraction of GENIE's examples that train the unconditional branch


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """How `DenoisingLoss` departs from the papers' Eq. 1, which the defaults give. `PixelLoss` has no options."""

    high_noise_bias: float = 1.0  # above 1, favors high noise levels, at which shadows and layout are decided
    low_noise_fraction: float = 0.0  # of examples reserved for low noise levels, which long schedules visit
    use_sqrt_loss: bool = False  # see `compute_sqrt_loss`


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    preset_name: str  # part of the output file's name
    model: ModelConfig  # with `initial_weights`, the networks are those of that file
    schedule: Schedule
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    loss: LossConfig = LossConfig()
    augmentation: AugmentationConfig = AugmentationConfig()

    output_directory: Path = Path("run")
    resume: bool = False
    seed: int = 0
    initial_weights: str | Path | None = None  # a path, a name from `crimedit weights list`, or "bundled"

    dataset_directory: Path | None = None  # None selects generated scenes
    photo_directory: Path | None = None  # backgrounds and materials for generated scenes
    epochs: float | None = None  # with a dataset, replaces `schedule.steps`
    image_size: int | None = None  # replaces the model's working size
    worker_count: int | None = None  # data loader processes; by default up to 8 on a GPU and none on a CPU

    lora_rank: int = 0  # above 0, only adapters of this rank train in the target UNet
    trained_networks: tuple[str, ...] = ("target",)  # keys of GENIE_NETWORKS; CrimEdit ignores this

    precision: str | None = None  # "fp32", "bf16" or "fp16"; see `DistributedContext` for the default
    gradient_checkpointing: bool | None = None  # by default on for models with a VAE
    compile_modules: bool = False  # takes effect on CUDA only

    save_every_steps: int | None = 500
    save_every_minutes: float | None = None
    preview_count: int = 6  # examples sampled at each checkpoint
    quantize: bool = False  # store large matrices as int8 and not as float16

    @property
    def output_path(self) -> Path:
        return self.output_directory / f"{self.model.kind.lower()}-{self.preset_name}.safetensors"
