"""Sets of pictures with a few that do not belong."""

import numpy as np
import skimage.data
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image


def windows(photos, count, size, seed=0):
    """Windows at random places, which cover half to three quarters of a photo's width."""
    random, photos = np.random.default_rng(seed), [Image.fromarray(photo) for photo in photos]
    for number in range(count):
        photo = photos[number % len(photos)]
        width = random.uniform(0.5, 0.75) * photo.width
        height = width * size[1] / size[0]
        left, top = random.uniform(0, photo.width - width), random.uniform(0, photo.height - height)
        yield photo.resize(size, box=(left, top, left + width, top + height), reducing_gap=2)


def photos_and_strays(count=300, size=(64, 48), seed=0):
    """The ordinary pictures, and the strays by name."""
    strays = {
        "chessboard": Image.fromarray(skimage.data.checkerboard()),
        "invoice": Image.fromarray(skimage.data.page()),
        "blue screen": Image.new("RGB", size, (0, 60, 220)),
        "magenta": Image.new("RGB", size, "magenta"),
        "landscape": Image.fromarray(load_sample_image("china.jpg")),
    }
    ordinary = windows([skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()], count, size, seed)
    return list(ordinary), {name: stray.convert("RGB").resize(size) for name, stray in strays.items()}


def digits_and_photos(count=200, size=(28, 28)):
    digits = [Image.fromarray((digit * 15.9).astype(np.uint8)).resize(size) for digit in load_digits().images[:count]]
    photos = {name: Image.fromarray(getattr(skimage.data, name)()) for name in ("camera", "chelsea", "coffee")}
    return digits, {name: photo.convert("L").resize(size) for name, photo in photos.items()}
