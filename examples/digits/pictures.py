"""Write the test digits as PNG files, in one folder for each class. Needs Pillow."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

table = np.loadtxt(Path(__file__).with_name("test.csv"), np.uint8, delimiter=",", skiprows=1)
for number, row in enumerate(table):
    folder = Path(sys.argv[1], str(row[-1]))
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(row[:-1].reshape(8, 8) * 15).save(folder / f"{number}.png")
