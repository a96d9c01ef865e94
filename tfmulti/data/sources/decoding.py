"""An image file as RGB pixels, turned as its EXIF orientation says.

TensorFlow decodes JPEG and PNG without holding Python's lock. Pillow decodes the rest, since
TensorFlow takes a BMP's palette for shades of grey and refuses many other BMP, GIF and WebP files.
"""

import io
from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

_FOR_TENSORFLOW = (b"\xff\xd8\xff", b"\x89PN")
# Pillow knows these, but has no decoder for them, or would run the file as a program.
_NO_PIXELS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
# A JPEG or PNG file without one of these marks has no orientation, and so needs no Python.
_MAY_BE_TURNED = r"\C*(Exif|eXIf|exif|tiff:Orientation)\C*"
# A JPEG's metadata comes before its tables, so here there is none: they follow the JFIF header.
_BARE_JPEG = (b"\xff\xd8\xff\xe0\x00\x10", b"\xff\xdb")
# By EXIF orientation: whether the axes are swapped, and which are then reversed.
_TURNS = {
    2: (0, 0, 1),
    3: (0, 1, 1),
    4: (0, 1, 0),
    5: (1, 0, 0),
    6: (1, 0, 1),
    7: (1, 1, 1),
    8: (1, 1, 0),
}
# What Pillow's readers raise for a file that is damaged, or too large to be an honest image.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def suffixes() -> dict[str, str]:
    """The format of each suffix that can be read, with those of any plugin that is registered."""
    known = Image.registered_extensions().items()
    return {suffix: name for suffix, name in known if name in Image.OPEN and name not in _NO_PIXELS}


def resized(data: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """The uint8 pixels of the first frame, without alpha. The op fails if there are none."""

    def turned() -> tf.Tensor:
        """It is turned after resizing, when it is usually far smaller."""
        turn = tf.numpy_function(_turn, [tf.io.decode_raw(data, tf.uint8)], tf.bool, False)
        swaps, reverses = turn[0], turn[1:]
        pixels = _resize(_by_tensorflow(data), tf.where(swaps, size[::-1], size))
        pixels = tf.transpose(pixels, tf.where(swaps, [1, 0, 2], [0, 1, 2]))
        return tf.reverse(pixels, tf.boolean_mask([0, 1], tf.ensure_shape(reverses, [2])))

    def as_stored() -> tf.Tensor:
        return _resize(_by_tensorflow(data), size)

    def by_pillow() -> tf.Tensor:
        given = tf.io.decode_raw(data, tf.uint8)  # NumPy's strings lose the zeros at their end
        return _resize(tf.numpy_function(_or_nothing, [given], tf.uint8, False), size)

    start = tf.strings.substr(data, 0, 22) + 22 * b" "  # for a file that is cut short
    is_common = tf.reduce_any(tf.strings.substr(start, 0, 3) == _FOR_TENSORFLOW)
    is_bare = tf.reduce_all(tf.strings.substr(start, [0, 20], [6, 2]) == _BARE_JPEG)
    searched = tf.strings.substr(data, 0, tf.where(is_bare, 0, -1))
    may_be_turned = tf.cast(tf.strings.regex_full_match(searched, _MAY_BE_TURNED), tf.int32)
    ways = [as_stored, turned, by_pillow]
    return tf.ensure_shape(tf.switch_case(tf.where(is_common, may_be_turned, 2), ways), [*size, 3])


def fault(path: Path) -> str | None:
    """Why a file cannot be decoded, if it cannot."""
    try:
        data = path.read_bytes()
        (_by_tensorflow if data.startswith(_FOR_TENSORFLOW) else _by_pillow)(data)
    except tf.errors.OpError as error:
        return str(error.message.rpartition("}} ")[2])
    except UnidentifiedImageError:
        return "It does not start as any image file that Pillow reads."
    except _DAMAGE as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _resize(pixels: tf.Tensor, size: tf.Tensor | tuple[int, int]) -> tf.Tensor:
    floats = tf.image.resize(tf.ensure_shape(pixels, [None, None, 3]), size)
    return tf.cast(floats + 0.5, tf.uint8)  # rounds, and stays below 256


def _by_tensorflow(data: tf.Tensor | bytes) -> tf.Tensor:
    return tf.io.decode_image(data, channels=3, expand_animations=False)


def _open(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(
        io.BytesIO(data), formats=[name for name in Image.ID if name not in _NO_PIXELS]
    )


def _by_pillow(data: bytes) -> NDArray[np.uint8]:
    with _open(data) as image:
        upright = ImageOps.exif_transpose(image) or image
        # `convert` would make all but the darkest of these white.
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            return np.dstack([(np.asarray(upright) >> 8).astype(np.uint8)] * 3)
        if image.mode in ("F", "I"):
            raise ValueError("Its 32-bit values have no fixed range. Save it with 8 or 16 bits.")
        return np.asarray(upright.convert("RGB"))


def _or_nothing(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """TensorFlow would log a traceback for an exception, before the error that names the file."""
    try:
        return _by_pillow(data.tobytes())
    except _DAMAGE:
        return np.zeros(0, np.uint8)


def _turn(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Viewers show an image with a damaged tag as it is stored."""
    try:
        with _open(data.tobytes()) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except _DAMAGE:
        orientation = 1
    return np.array(_TURNS.get(orientation, (0, 0, 0)), bool)
