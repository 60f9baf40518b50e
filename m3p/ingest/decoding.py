"""Decoding photos into upright RGB images, in parallel and with bounded memory."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from PIL import Image, ImageOps, UnidentifiedImageError

from m3p.data.storage.lines import chunks
from m3p.data.storage.regions import photo_hash
from m3p.ingest.limits import MOST_PIXELS
from m3p.ingest.prefetch import Budget, prefetch
from m3p.utils.cores import usable_cores
from m3p.utils.errors import first_line

K = TypeVar("K")
PhotoFile = Path | BinaryIO

# How many decoded pixels the workers may hold together: two photos of 48 megapixels, or eight of 12.
PIXELS_AT_ONCE = 100_000_000
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
# Pillow would otherwise go by the content, and hand a PostScript file named .jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS is lower


class Loaded(NamedTuple):
    """A photo that has been decoded and prepared."""

    value: Any  # what `prepare` made of it
    size: tuple[int, int]  # width and height, once upright
    file_hash: int  # 0 for a PIL image


def open_photo(file: PhotoFile) -> Image.Image:
    """Decode a photo, upright and in RGB."""
    with _open_header(file) as stored:
        return _decode(stored)


def photo_or_error(file: PhotoFile) -> Image.Image | str:
    """The decoded photo, or why it cannot be read."""
    try:
        return open_photo(file)
    except _UNREADABLE as error:
        return _describe(error)


def hash_file(file: PhotoFile) -> int:
    """The identity of a photo's bytes."""
    if isinstance(file, Path):
        return photo_hash(file.read_bytes())
    file.seek(0)
    return photo_hash(file.read())


def load_batches(
    photos: Iterable[tuple[K, PhotoFile | Image.Image]], prepare: Callable[[Image.Image], Any], size: int
) -> Iterator[tuple[list[tuple[K, Loaded]], dict[K, str]]]:
    """For each `size` keyed photos: the valid ones, and the error of each other one.

    Threads decode and `prepare` the next batch while this one is in use. Pillow and NumPy release the GIL for that
    work. A photo at its full size is dropped as soon as it has been prepared.
    """
    workers = usable_cores()
    load = partial(_load, prepare=prepare, pixels=Budget(PIXELS_AT_ONCE))
    loaded = prefetch(lambda keyed: (keyed[0], load(keyed[1])), photos, workers, ahead=size + workers)
    for batch in map(list, chunks(loaded, size)):
        yield (
            [(key, photo) for key, photo in batch if isinstance(photo, Loaded)],
            {key: error for key, error in batch if isinstance(error, str)},
        )


def _load(source: PhotoFile | Image.Image, prepare: Callable[[Image.Image], Any], pixels: Budget) -> Loaded | str:
    if isinstance(source, Image.Image):
        with pixels.take(source.width * source.height):
            photo = _rgb(ImageOps.exif_transpose(source))
            return Loaded(prepare(photo), photo.size, 0)
    try:
        with _open_header(source) as stored, pixels.take(stored.width * stored.height):
            photo = _decode(stored)
            return Loaded(prepare(photo), photo.size, hash_file(source))
    except _UNREADABLE as error:
        return _describe(error)


def _open_header(file: PhotoFile) -> Image.Image:
    stored = Image.open(file, formats=_FORMATS)
    if stored.width * stored.height > MOST_PIXELS:
        stored.close()
        raise ValueError(f"{stored.width} x {stored.height} is past the limit of {MOST_PIXELS:,} pixels")
    return stored


def _decode(stored: Image.Image) -> Image.Image:
    stored.load()
    ImageOps.exif_transpose(stored, in_place=True)  # spares a copy of a large photo
    return _rgb(stored)


def _rgb(photo: Image.Image) -> Image.Image:
    """The photo in RGB, with anything transparent laid on white."""
    if photo.mode.startswith("I;16"):
        # A plain conversion would clip 16-bit grey to white.
        photo = photo.point(lambda value: value / 257)
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def _describe(error: Exception) -> str:
    return "it is not a photo in a known format" if isinstance(error, UnidentifiedImageError) else first_line(error)
