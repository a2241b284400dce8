"""How many copies `nin inspect` finds, how many different pictures it joins, and how its search grows.

Each picture of a set is written as PNG, and beside it one copy of the kind under test. The last column has no copies:
its pictures are all different, and saved in all of those ways in turn.
"""

import argparse
import io
import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import nin
from nin.data.images.copies import find_pictures
from nin.data.images.store import store_files
from nin.data.images.tones import Tones
from nin.data.listing import File

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sets", nargs="*", help="folders of JPEG photos, .npz files, surfaces or forms")
parser.add_argument("--most", type=int, default=2000, help="pictures from each set")
parser.add_argument("--growth", metavar="NPZ", help="time the search on 20,000 to 200,000 images made from these")
arguments = parser.parse_args()
logging.getLogger("nin").setLevel(logging.ERROR)
rng = np.random.default_rng(1)


def halved(image, resampling):
    return image.resize((image.width // 2, image.height // 2), resampling)


COPIES = {
    "JPEG 60": lambda image, path: image.save(f"{path}.jpg", quality=60),
    "WebP 60": lambda image, path: image.save(f"{path}.webp", quality=60),
    "Half, bilinear": lambda image, path: halved(image, Image.Resampling.BILINEAR).save(f"{path}.png"),
    "Half, Lanczos, JPEG 75": lambda image, path: halved(image, Image.Resampling.LANCZOS).save(f"{path}.jpg"),
}


def surface():
    """Blotches of 3 levels under a grain of 2."""
    blotches = Image.fromarray(rng.normal(128, 3, (8, 8)).astype(np.float32)).resize((128, 128))
    return Image.fromarray((np.asarray(blotches) + rng.normal(0, 2, (128, 128))).round().astype(np.uint8))


def form():
    """One printed page, with a word in each of its six boxes."""
    page, font = Image.new("L", (400, 520), 250), ImageFont.load_default(18)
    pen = ImageDraw.Draw(page)
    for top in range(65, 455, 65):
        pen.rectangle((130, top, 390, top + 50), outline=0)
        pen.text((5, top + 5), f"Field {top}", 0, font)
        pen.text(
            (140, top + 5), "".join(rng.choice(list("abcdefghkmnprstuw0123456789"), rng.integers(5, 10))), 30, font
        )
    return page


def pictures(name):
    if name in ("surfaces", "forms"):
        return [surface() if name == "surfaces" else form() for _ in range(arguments.most)]
    if name.endswith(".npz"):
        return [Image.fromarray(pixels.squeeze()) for pixels in np.load(name)["x_train"][-arguments.most :]]
    paths = sorted(path for path in Path(name).rglob("*") if path.suffix.lower() == ".jpg")
    return [Image.fromarray(nin.read_image(path)) for path in paths[: arguments.most]]


def joined(images, write):
    """For each set of copies that is found, which pictures its files show."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NIN_CACHE"] = f"{scratch}/cache"
        (folder := Path(scratch, "data", "all")).mkdir(parents=True)
        for i, image in enumerate(images):
            write(i, image, folder)
        found = nin.inspect(folder.parent, label_pattern="(all)").duplicates
    return [[Path(path).stem.partition("-")[0] for path in paths] for paths in found]


def accuracy(name):
    images, cells = pictures(name), []
    for save in COPIES.values():

        def with_copy(i, image, folder, save=save):
            image.save(folder / f"{i}.png", compress_level=1)
            save(image, folder / f"{i}-copy")

        found = joined(images, with_copy)
        right = sum(len(shown) - len(set(shown)) for shown in found)
        cells.append(f"{right / len(images):.1%}, {sum(len(set(shown)) - 1 for shown in found)}")
    ways = [lambda image, path: image.save(f"{path}.png", compress_level=1), *COPIES.values()]
    mixed = joined(images, lambda i, image, folder: ways[i % len(ways)](image, folder / str(i)))
    print(f"| {Path(name).stem}, {len(images):,} |", " | ".join(cells), f"| {sum(len(shown) - 1 for shown in mixed)} |")


def growth(path):
    """The clock covers the search and the comparison of files. A tenth of the files are JPEG copies of others."""
    source, contents = np.load(path)["x_train"], []
    for i in range(180_000):
        image = Image.fromarray(np.rot90(source[i % len(source)].squeeze(), i // len(source)))
        for kind in ("PNG", "JPEG") if i % 9 == 0 else ("PNG",):
            image.save(buffer := io.BytesIO(), kind, quality=60)
            contents.append(buffer.getvalue())
    size = source.shape[1:3]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NIN_CACHE"] = scratch
        files = [File(str(i), str(i), lambda content=content: content) for i, content in enumerate(contents)]
        facts = store_files(files, "growth", size, Tones()).facts
    print("| Images | Seconds | Microseconds an image | Copies found |\n| --- | --- | --- | --- |")
    find_pictures(facts[:1000], size, Tones(), contents.__getitem__)  # pays for the imports
    for count in (20_000, 50_000, 100_000, 200_000):
        start = time.perf_counter()
        numbers = find_pictures(facts[:count], size, Tones(), contents.__getitem__)
        seconds = time.perf_counter() - start
        found = np.mean(numbers[0::10] == numbers[1::10])
        print(f"| {count:,} | {seconds:.1f} | {1e6 * seconds / count:.0f} | {found:.1%} |")


if arguments.sets:
    print("Each cell: the copies found, and the different pictures joined.")
    print("| Set |", " | ".join(COPIES), "| No copies |\n|", " --- |" * (len(COPIES) + 2))
for name in arguments.sets:
    accuracy(name)
if arguments.growth:
    growth(arguments.growth)
