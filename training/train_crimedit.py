"""Train CrimEdit: one denoiser with two fixed task embeddings, for removal and insertion."""

from dataclasses import replace
from pathlib import Path

from .arguments import apply_common_arguments, build_common_parser, run_script
from .config import TrainingConfig
from .presets import CRIMEDIT_PRESETS


def parse_arguments(argv: list[str] | None = None) -> tuple[TrainingConfig, bool]:
    """The configuration, and whether a dry run is requested."""
    parser = build_common_parser(__doc__, CRIMEDIT_PRESETS)
    parser.add_argument("--photos", type=Path, metavar="DIR", help="backgrounds and materials for generated scenes")
    parser.add_argument("--no-light-augmentation", action="store_true", help="omit Eq. 2, as in the paper's Table 5")
    arguments = parser.parse_args(argv)
    config = apply_common_arguments(parser, arguments, CRIMEDIT_PRESETS[arguments.preset])
    if arguments.photos and config.dataset_directory:
        parser.error("--photos applies to generated scenes, and cannot be combined with a dataset in --data")
    if arguments.no_light_augmentation:
        config = replace(config, augmentation=replace(config.augmentation, shadow_probability=0.0))
    return replace(config, photo_directory=arguments.photos), arguments.dry_run


def main(argv: list[str] | None = None) -> None:
    config, dry_run = parse_arguments(argv)
    run_script(config, dry_run=dry_run)


if __name__ == "__main__":
    main()
