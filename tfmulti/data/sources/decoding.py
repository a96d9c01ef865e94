"""An image file's bytes as RGB pixels.

TensorFlow decodes JPEG and PNG without holding Python's lock. Pillow decodes the rest, since
TensorFlow takes a BMP's palette for shades of grey and refuses many other BMP, GIF and WebP files.
"""

import io
from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

_FOR_TENSORFLOW = (b"\xff\xd8\xff", b"\x89PN")
_FOR_PILLOW = ("BMP", "GIF", "WEBP")
# What Pillow's readers raise for a file that is damaged, or too large to be an honest image.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


def rgb(data: tf.Tensor) -> tf.Tensor:
    """The uint8 pixels of the first frame, without alpha. The op fails if there are none."""
    image = tf.cond(
        tf.reduce_any(tf.strings.substr(data, 0, 3) == _FOR_TENSORFLOW),
        lambda: _by_tensorflow(data),
        # NumPy's strings lose the zeros at their end.
        lambda: tf.numpy_function(_or_nothing, [tf.io.decode_raw(data, tf.uint8)], tf.uint8, False),
    )
    return tf.ensure_shape(image, [None, None, 3])


def fault(path: Path) -> str | None:
    """Why a file cannot be decoded, if it cannot."""
    try:
        data = path.read_bytes()
        (_by_tensorflow if data.startswith(_FOR_TENSORFLOW) else _by_pillow)(data)
    except tf.errors.OpError as error:
        return str(error.message.rpartition("}} ")[2])
    except UnidentifiedImageError:
        return "It does not start as a JPEG, PNG, BMP, GIF or WebP file does."
    except _DAMAGE as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _by_tensorflow(data: tf.Tensor | bytes) -> tf.Tensor:
    return tf.io.decode_image(data, channels=3, expand_animations=False)


def _by_pillow(data: bytes) -> NDArray[np.uint8]:
    with Image.open(io.BytesIO(data), formats=_FOR_PILLOW) as image:
        return np.asarray(image.convert("RGB"))


def _or_nothing(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """TensorFlow would log a traceback for an exception, before the error that names the file."""
    try:
        return _by_pillow(data.tobytes())
    except _DAMAGE:
        return np.zeros(0, np.uint8)
