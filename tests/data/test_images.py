import numpy as np
import pytest
import tensorflow as tf

import tfmulti
from tests.data.kit import flat
from tfmulti.data.sharding import for_worker

# Each image is one shade, which names it.
FILES = {
    "big dog/a.JPG": (10, 3),
    "big dog/b c.jpeg": (40, 1),
    "big dog/more/d.png": (70, 4),
    "猫/小.PNG": (100, 1),
    "猫/really a png.jpg": (130, 2),
}
ROWS = [(10, 0), (40, 0), (70, 0), (130, 1), (100, 1)]


@pytest.fixture
def folder(tmp_path):
    for name, (shade, channels) in FILES.items():
        pixels = np.full((shade // 5 + 5, 9, channels), shade, np.uint8)
        encode = tf.io.encode_png if "png" in name.lower() else tf.io.encode_jpeg
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encode(pixels).numpy())
    for clutter in ".DS_Store", "猫/._小.PNG", "猫/Thumbs.db", ".ipynb_checkpoints/a.jpg":
        (tmp_path / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / clutter).write_bytes(b"\0\5\26\7")
    return tmp_path


def rows(data):
    return [(int(image[0, 0, 0]), int(label)) for image, label in data.unbatch()]


@pytest.mark.core
def test_a_folder_as_people_have_it(folder, caplog):
    data = tfmulti.dataset(folder, batch_size=2, image_size=(6, 4))
    assert data.class_names == ["big dog", "猫"] and len(data) == 3
    assert data.element_spec[0] == tf.TensorSpec([None, 6, 4, 3], tf.uint8)
    assert rows(data) == ROWS
    assert not caplog.records


def test_workers_see_each_image_once(folder):
    def make():
        return tfmulti.dataset(str(folder), batch_size=3, image_size=4, shuffle=True)

    assert sorted(flat(rows(for_worker(make(), index, 2)) for index in range(2))) == sorted(ROWS)


def test_what_is_left_out_is_named(folder, caplog):
    (folder / "猫/notes.txt").write_text("hello")
    (folder / "empty").mkdir()
    assert tfmulti.dataset(folder, batch_size=2, image_size=4).class_names[1] == "empty"
    assert "notes.txt" in caplog.text and "label but no image" in caplog.text


@pytest.mark.parametrize(
    ("name", "keep"), [("big dog/a.JPG", -9), ("猫/小.PNG", 50), ("猫/小.PNG", 0)]
)
def test_a_damaged_image_stops_the_epoch_and_is_named(folder, name, keep):
    (folder / name).write_bytes((folder / name).read_bytes()[:keep])
    with pytest.raises(tf.errors.OpError, match=f"Cannot decode .*{name}"):
        rows(tfmulti.dataset(folder, batch_size=2, image_size=4))


def test_folders_that_cannot_work_are_named(folder):
    (folder / "猫/scan.tiff").write_bytes(b"II*")
    for source, message in [
        (folder / "none", "none: No such file"),
        (folder / "猫", "has no subfolder with images"),
        (folder, "cannot decode .*scan.tiff"),
    ]:
        with pytest.raises(tfmulti.Error, match=message):
            tfmulti.dataset(source, batch_size=2, image_size=4)
