"""Pictures with the kinds of content that the defaults must get right."""

import numpy as np
from PIL import Image, ImageDraw

from mdsdi.util.seeds import stream
from tests.pictures import saved


def scene(*names, size=96):
    """Shapes on a cloudy ground. As in a photo, its detail outlasts resizing."""
    random = stream("scene", *names)
    image = Image.fromarray(random.randint(256, size=(5, 5, 3), dtype=np.uint8)).resize((4 * size, 4 * size))
    draw = ImageDraw.Draw(image)
    for _ in range(25):
        x, y = random.randint(4 * size, size=2).tolist()
        draw.regular_polygon((x, y, random.randint(10, 70)), 3, random.randint(360), tuple(random.randint(256, size=3)))
    return image.reduce(4)


def jpeg(image, scale=1.0, quality=90):
    return saved(image.resize((round(image.width * scale), round(image.height * scale))), "JPEG", quality=quality)


def on_noise(random, width, height):
    image = Image.fromarray(random.normal(170, 12, (height, width, 3)).clip(0, 255).astype(np.uint8))
    return image, ImageDraw.Draw(image)


def shape(label, *names):
    """A triangle that points `left`, `right`, `up` or `down`, or a `red` or `green` disc."""
    random = stream("shape", label, *names)
    image, draw = on_noise(random, 48, 48)
    x, y = random.randint(18, 30, 2).tolist()
    reach = random.randint(9, 15)
    if label in ("red", "green"):
        draw.circle((x, y), reach, (200, 40, 40) if label == "red" else (40, 200, 40))
    else:
        turn = {"up": 0, "left": 90, "down": 180, "right": 270}[label]
        draw.regular_polygon((x, y, reach), 3, turn, (20, 20, 20))
    return saved(image, "PNG")


def shapes(labels, sites="abc", count=20):
    return {
        f"{site}/{label}/{index}.png": shape(label, site, index)
        for site in sites
        for label in labels
        for index in range(count)
    }


def strip(label, *names):
    """192 × 48. A `defect` lies in an outer quarter."""
    random = stream("strip", label, *names)
    image, draw = on_noise(random, 192, 48)
    if label == "defect":
        draw.circle((random.randint(20, 36) + 136 * random.randint(2), random.randint(16, 32)), 12, "black")
    return saved(image, "PNG")
