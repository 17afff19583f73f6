"""Train GENIE: a target UNet that attends to a reference UNet's features through SAM, ARSM and PAF."""

from dataclasses import replace

from .arguments import apply_common_arguments, build_common_parser, make_range_parser, override_fields, run_script
from .config import GENIE_MODULES, GENIE_NETWORKS, TrainingConfig
from .presets import GENIE_PRESETS


def parse_arguments(argv: list[str] | None = None) -> tuple[TrainingConfig, bool]:
    """The configuration, and whether a dry run is requested."""
    parser = build_common_parser(__doc__, GENIE_PRESETS)
    add = parser.add_argument
    add("--train", nargs="+", choices=list(GENIE_NETWORKS), help="networks to train (default: target; mini: all)")
    add("--without", nargs="+", choices=GENIE_MODULES, default=[], help="modules to omit, as in the paper's Table 2")
    add("--dropout", type=make_range_parser(float, 0, 1), help="fraction of examples without a reference")
    add("--shape-control", action="store_true", help="pass the photo's depth to a model that has depth channels")
    arguments = parser.parse_args(argv)
    config = apply_common_arguments(parser, arguments, GENIE_PRESETS[arguments.preset])
    if arguments.shape_control and not arguments.init:
        parser.error("--shape-control requires weights with depth channels, such as --init mimicbrush")

    model = replace(
        config.model,
        genie=override_fields(config.model.genie, **dict.fromkeys(arguments.without, False)),
        inference=replace(config.model.inference, shape_control=arguments.shape_control),
    )
    config = override_fields(
        config,
        model=model,
        augmentation=override_fields(config.augmentation, reference_dropout=arguments.dropout),
        trained_networks=arguments.train and tuple(arguments.train),
    )
    return config, arguments.dry_run


def main(argv: list[str] | None = None) -> None:
    config, dry_run = parse_arguments(argv)
    run_script(config, dry_run=dry_run)


if __name__ == "__main__":
    main()
