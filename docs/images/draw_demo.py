"""Draw demo.png from the demo's output: python docs/images/draw_demo.py out/demo"""

import json
import sys
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image, ImageDraw, ImageFont

import cubemap

SIDE, GAP, TOP, BOTTOM = 400, 12, 34, 40
INK, FONT = "#1d2a25", ImageFont.load_default(15)
# Eight greys keep the file small, and show speckle as well as more would.
GREYS = 8


def radar(output: Path) -> Image.Image:
    decibels = cubemap.open_cube(output, "s1", level="observed")["vh"].isel(time=12).to_numpy()
    levels = np.interp(decibels, (-27, -11), (0, GREYS - 1)).round()
    return Image.fromarray(np.uint8(levels * 255 / (GREYS - 1)))


def classes(path: Path) -> Image.Image:
    with rasterio.open(path) as raster:
        return Image.fromarray(np.uint8(list(raster.colormap(1).values()))[raster.read(1)])


def draw(output: Path) -> Image.Image:
    summary = json.loads((output / "summary.json").read_bytes())
    right = summary["pixel_vs_parcel"]
    panels = {
        "Simulated radar: one date of a year": radar(output),
        f"Classes of pixels: {right['pixel_overall']:.0%} right": classes(output / "pixel_map.tif"),
        f"Classes of parcels: {right['parcel_overall']:.0%} right": classes(output / "map.tif"),
    }
    picture = Image.new("RGB", (GAP + len(panels) * (SIDE + GAP), TOP + SIDE + BOTTOM), "white")
    pen = ImageDraw.Draw(picture)
    for index, (title, panel) in enumerate(panels.items()):
        left = GAP + index * (SIDE + GAP)
        pen.text((left, TOP / 2), title, INK, FONT, "lm")
        picture.paste(panel.resize((SIDE, SIDE), Image.Resampling.NEAREST), (left, TOP))
    left, middle = GAP + SIDE + GAP, TOP + SIDE + BOTTOM / 2
    pen.text((GAP, middle), "Made by cubemap demo. No real place.", INK, FONT, "lm")
    for name, colour in summary["colours"].items():
        pen.rectangle((left, middle - 6, left + 12, middle + 6), colour)
        pen.text((left + 18, middle), name, INK, FONT, "lm")
        left += 34 + FONT.getlength(name)
    return picture.quantize(64, dither=Image.Dither.NONE)


if __name__ == "__main__":
    draw(Path(sys.argv[1])).save(Path(__file__).with_name("demo.png"), optimize=True)
