import io
import os
import warnings

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

import tfmulti
from tests.data.kit import flat
from tfmulti.data.builders import for_worker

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


@pytest.mark.parametrize("kind", ["png", "bmp", "gif", "webp", "gone"])
def test_so_is_one_whose_name_is_not_utf_8(folder, kind):
    path = folder / "猫" / os.fsdecode(b"caf\xe9." + kind.replace("gone", "jpg").encode())
    if kind == "gone":
        path.symlink_to("nowhere")
    else:
        picture("RGB").save(path)
        assert len(rows(tfmulti.dataset(folder, batch_size=2, image_size=4))) == 6
        path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(tf.errors.OpError, match=r"Cannot decode .*caf\\xe9.*image\. \w"):
        rows(tfmulti.dataset(folder, batch_size=2, image_size=4))


def test_links_in_circles_count_each_image_once(folder, tmp_path_factory, caplog):
    outside = tmp_path_factory.mktemp("outside")
    Image.new("L", (3, 3), 200).save(outside / "e.png")
    for link, target in {
        "big dog/self": ".",
        "big dog/more/up": "..",
        "big dog/a cat": "../猫",
        "big dog/a shortcut": "more",
        "猫/a dog": "../big dog",
        "猫/root": "..",
        "猫/above": "../..",
        "猫/貓": outside,
        "all": ".",
        "alias": "猫",
        outside / "back": folder,
    }.items():
        (folder / link).symlink_to(target)
    data = tfmulti.dataset(folder, batch_size=2, image_size=4)
    assert data.class_names == ["big dog", "猫"] and rows(data) == [*ROWS, (200, 1)]
    assert "Left out links" in caplog.text


SIZE = (24, 17)
OPTIONS = {
    "jpeg": [{"progressive": True}, {"subsampling": 0}, {"keep_rgb": True}],
    "png": [{"transparency": 0}, {"transparency": (0, 0, 0)}, {"bits": 2}, {"bits": 4}],
    "bmp": [],
    "gif": [{"transparency": 0}, {"interlace": False}],
    "webp": [{"lossless": True}],
    "tiff": [{"compression": "tiff_lzw"}],
    "ppm": [],
}


def picture(mode, turn=0):
    """Gradients in every channel."""
    y, x = np.mgrid[: SIZE[0], : SIZE[1]]
    planes = np.roll(np.stack([9 * y, 14 * x, 250 - 6 * (x + y), 60 + 8 * y], -1), turn, -1)
    if mode.startswith("I"):
        return Image.fromarray((planes[..., 0] * 257).astype(np.int32)).convert(mode)
    colours = Image.fromarray(planes.astype(np.uint8))
    if mode in ("P", "PA"):
        return colours.convert("RGB").quantize(16).convert(mode)
    return (colours if "A" in mode.upper() else colours.convert("RGB")).convert(mode)


def written(kind):
    """Every file that Pillow agrees to write, still or animated."""
    for mode in Image.MODES:
        if kind in ("tiff", "ppm") and mode in ("F", "I", "LAB"):
            continue
        for number, options in enumerate([{}, {"save_all": True}, *OPTIONS[kind]]):
            with warnings.catch_warnings(), io.BytesIO() as file:
                warnings.simplefilter("ignore")
                try:
                    more = [picture(mode, 1)] if "save_all" in options else []
                    as_kind = "mpo" if more and kind == "jpeg" else kind
                    picture(mode).save(file, as_kind, append_images=more, **options)
                except (OSError, ValueError, TypeError, KeyError):
                    continue
                yield f"{mode} {number}.{kind}", file.getvalue()


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("kind", OPTIONS)
def test_every_pixel_format_is_read_as_pillow_reads_it(tmp_path, kind):
    (tmp_path / "a").mkdir()
    for at, (name, data) in enumerate(written(kind)):
        (tmp_path / "a" / f"{at:03} {name}").write_bytes(data)
    paths = sorted((tmp_path / "a").iterdir())
    assert {"1", "L", "RGB"} <= {path.name.split()[1] for path in paths}
    data = tfmulti.dataset(tmp_path, batch_size=9, image_size=SIZE).unbatch()
    for path, (got, _) in zip(paths, data.as_numpy_iterator(), strict=True):
        with Image.open(path) as image:
            if image.mode.startswith("I"):  # `convert` would make all but the darkest white
                want = np.dstack([np.asarray(image) >> 8] * 3)
            else:
                want = np.asarray(image.convert("RGB"))
        # TensorFlow asks libjpeg for its faster transform.
        np.testing.assert_allclose(got, want, 0, 6 if kind == "jpeg" else 0, err_msg=path.name)


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tif"])
def test_a_photo_is_turned_as_its_tag_says(tmp_path, kind):
    (tmp_path / "a").mkdir()
    for orientation in range(10):
        tags = Image.Exif()
        tags[0x0112] = orientation
        picture("RGB").save(tmp_path / "a" / f"{orientation}.{kind}", exif=tags, quality=95)
    data = tfmulti.dataset(tmp_path, batch_size=10, image_size=(30, 20)).unbatch()
    for path, (got, _) in zip(sorted(tmp_path.glob("a/*")), data, strict=True):
        with Image.open(path) as image:
            want = tf.image.resize(np.asarray(ImageOps.exif_transpose(image)), (30, 20))
        np.testing.assert_allclose(got, want, 0, 7, err_msg=path.name)


def test_values_with_no_fixed_range_are_refused(folder):
    picture("F").save(folder / "猫/depth.tif")
    with pytest.raises(tf.errors.OpError, match=r"depth\.tif.*8 or 16 bits"):
        rows(tfmulti.dataset(folder, batch_size=2, image_size=4))


def test_folders_that_cannot_work_are_named(folder):
    (folder / "猫/scan.heic").write_bytes(b"II*")
    for source, message in [
        (folder / "none", "none: No such file"),
        (folder / "猫", "has no subfolder with images"),
        (folder, "cannot decode .*scan.heic"),
    ]:
        with pytest.raises(tfmulti.Error, match=message):
            tfmulti.dataset(source, batch_size=2, image_size=4)
