"""Read a folder of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import pathlib

import numpy as np

_UNSIGNED_BYTES = b"\0\0\x08"


def load(folder: str) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """((images, labels), (test images, test labels)), as uint8 like Keras's own loaders."""
    path = pathlib.Path(folder).expanduser()
    sets = tuple(
        (_read(path, f"{part}-images"), _read(path, f"{part}-labels")) for part in ("train", "t10k")
    )
    for images, labels in sets:
        if len(images) != len(labels):
            raise ValueError(f"{path} has {len(images)} images for {len(labels)} labels.")
    return sets


def _read(folder: pathlib.Path, stem: str) -> np.ndarray:
    # Archives name them both train-images-idx3-ubyte and train-images.idx3-ubyte.
    found = [
        p for end in ("", ".gz") for p in folder.glob(f"{stem}?idx?-ubyte{end}") if p.is_file()
    ]
    if not found:
        raise ValueError(f"{folder} has no file {stem}-idx*-ubyte, plain or .gz.")
    path = found[0]
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            data = file.read()
    except (OSError, EOFError) as error:
        raise ValueError(f"{path} cannot be read ({error}). Download it again.") from error
    start = 4 + 4 * data[3] if data.startswith(_UNSIGNED_BYTES) and len(data) > 3 else 0
    shape = [int.from_bytes(data[i : i + 4], "big") for i in range(4, start, 4)]
    if not shape or len(data) - start != math.prod(shape):
        raise ValueError(f"{path} is cut short, or is not an IDX file of bytes. Download it again.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
