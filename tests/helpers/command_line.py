"""Running the `crimedit` command in the test's process, on small files."""

import numpy as np
import pytest
import skimage.data
from crimedit.cli.main import main
from PIL import Image, ImageOps


def run_crimedit(command, *arguments):
    """Return the exit status. `command` is split at spaces, and `arguments` are not."""
    return main([*command.split(), *map(str, arguments)])


def read_pixels(path):
    return np.asarray(ImageOps.exif_transpose(Image.open(path))).astype(int)


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    """The working directory, with a real photograph at an odd size, a mask and a cut-out."""
    monkeypatch.chdir(tmp_path)
    photo = skimage.data.coffee()[:333, :517]
    mask = np.zeros((333, 517), np.uint8)
    mask[230:320, 320:400] = 255
    Image.fromarray(photo).save("photo.png")
    Image.fromarray(mask).save("mask.png")
    Image.fromarray(np.dstack([photo, mask])[220:330, 310:410]).save("cutout.png")
    return tmp_path
