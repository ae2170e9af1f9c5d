"""Writes the test digits as PNG files, in one folder for each class.

Run ``python pictures.py FOLDER``. It needs ``numpy`` and ``pillow``.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

# The table's pixels run from 0 to 16, and a PNG's to 255.
BRIGHTNESS = 15

table = np.loadtxt(Path(__file__).with_name("test.csv"), np.uint8, delimiter=",", skiprows=1)
for number, row in enumerate(table):
    pixels = row[:-1].reshape(8, 8)
    label = row[-1]
    folder = Path(sys.argv[1], str(label))
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels * BRIGHTNESS).save(folder / f"{number}.png")
