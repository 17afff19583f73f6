"""Finds a public model's upstream files among the files and directories that the user names."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from .registry import PRETRAINED_MODELS
from .spec import PretrainedModelSpec, Source
from .state_dict import read_state_dict

SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", "")  # in order of preference among copies


def _search_directories(source: Source, paths: Sequence[Path]) -> Path | None:
    def is_match(file: Path) -> bool:
        stem = file.with_suffix("").as_posix().lower().removesuffix(".fp16")
        return file.suffix in SUFFIXES and PurePosixPath(stem).match(source.local_pattern) and file.is_file()

    matches = {file for path in paths if path.is_dir() for file in path.absolute().rglob("*") if is_match(file)}
    directories = sorted({str(file.parent) for file in matches})
    if len(directories) > 1:
        raise ValueError(f"{source.path} could be in {' or in '.join(directories)}. Name a more specific directory.")
    return min(matches, key=lambda file: (SUFFIXES.index(file.suffix), len(file.name)), default=None)


def _get_named_file(paths: Sequence[Path]) -> Path | None:
    """A file among `paths` is the main checkpoint, whatever its name."""
    if missing := [path for path in paths if not path.exists()]:
        raise ValueError(f"There is no file or directory at {missing[0]}.")
    files = [path for path in paths if path.is_file()]
    if len(files) > 1:
        raise ValueError("Name one file, the family's own checkpoint, and directories for its other files.")
    return files[0] if files else None


def _match_checkpoint(file: Path) -> list[PretrainedModelSpec]:
    keys = read_state_dict(file).tensors
    return [spec for spec in PRETRAINED_MODELS.values() if any(re.search(spec.key_pattern, key) for key in keys)]


def identify_model(paths: Sequence[Path]) -> PretrainedModelSpec:
    """Return the one model whose main checkpoint is among `paths`."""
    file = _get_named_file(paths)
    if file:
        specs = _match_checkpoint(file)
    else:
        specs = [
            spec for spec in PRETRAINED_MODELS.values() if _search_directories(spec.sources[spec.main_role], paths)
        ]
    if not specs:
        raise ValueError(
            f"No checkpoint of {', '.join(PRETRAINED_MODELS)} is at {file or paths[0]}. Name the checkpoint itself."
        )
    if len(specs) > 1:
        raise ValueError(f"This could be {' or '.join(spec.name for spec in specs)}. Say which with --family.")
    return specs[0]


def find_local_files(spec: PretrainedModelSpec, paths: Sequence[Path]) -> dict[str, Path]:
    """Return the files by role. Another model's checkpoint is refused here, before any download."""
    file = _get_named_file(paths)
    files = {
        role: file if file and role == spec.main_role else _search_directories(source, paths)
        for role, source in spec.sources.items()
    }
    if checkpoint := files[spec.main_role]:
        names = [match.name for match in _match_checkpoint(checkpoint)]
        if spec.name not in names:
            hint = f"It looks like one of {' or '.join(names)}: use that name." if names else "Check the file."
            raise ValueError(f"{checkpoint} is not a checkpoint of {spec.name}. {hint}")
    return {role: path for role, path in files.items() if path}
