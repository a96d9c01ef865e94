import gzip
import itertools
import os
import zlib

import pytest
import tensorflow as tf

import tfmulti
from tests.data.kit import epoch, flat, parse_number, worker_epochs, write_records
from tfmulti.data.builders import for_worker


def write_files(folder, lengths, suffix=".tfrecord"):
    starts = itertools.accumulate(lengths, initial=0)
    return [
        write_records(folder / f"部分 {at}{suffix}", range(start, start + length))
        for at, (start, length) in enumerate(zip(starts, lengths, strict=False))
    ]


def numbers(source, **options):
    return tfmulti.dataset(source, **{"batch_size": 7, "parse": parse_number, **options})


@pytest.mark.core
def test_a_path_a_glob_and_a_list_give_the_records_in_order(tmp_path):
    paths = write_files(tmp_path, [40, 0, 3])
    packed = write_records(tmp_path / "部分 9[1].gz", range(43, 50))
    (tmp_path / "._部分 0.tfrecord").write_bytes(b"left by a Mac")
    assert flat(epoch(numbers(paths[0]))) == [*range(40)]
    assert flat(epoch(numbers(f"{tmp_path}/*"))) == [*range(50)]
    assert flat(epoch(numbers([*map(str, paths), packed]))) == [*range(50)]


def test_order_is_new_each_epoch_and_repeats_for_a_seed(tmp_path):
    paths = write_files(tmp_path, [40, 9, 3])
    one = numbers(paths, shuffle=True, seed=2)
    tf.random.set_seed(0)  # the one global seed with which `shuffle` refuses a tensor for a seed
    other = numbers(paths, shuffle=True, seed=2)
    first, second = flat(epoch(one)), flat(epoch(one))
    assert first != second and sorted(first) == sorted(second) == [*range(52)]
    iter(other)
    assert flat(epoch(other)) == second


@pytest.mark.parametrize("lengths", [[50], [41, 2], [35, 1, 0, 9, 4]])
@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_see_each_record_once(tmp_path, lengths, shuffle):
    paths = write_files(tmp_path, lengths)
    parts = worker_epochs(lambda: numbers(paths, shuffle=shuffle), 3)
    assert sorted(flat(flat(parts))) == [*range(sum(lengths))]
    assert [len(part[0]) for part in parts] == [3, 2, 2]


def test_no_file_goes_to_a_worker_that_has_no_row_in_a_batch(tmp_path):
    paths = write_files(tmp_path, [3, 3, 3])
    parts = worker_epochs(lambda: numbers(paths, batch_size=2), 3)
    assert sorted(flat(flat(parts))) == [*range(9)] and not parts[2]


def test_with_enough_files_a_worker_reads_only_its_own(tmp_path):
    first, second = write_files(tmp_path, [9, 5])
    first.write_bytes(b"x" * first.stat().st_size)
    mine = for_worker(numbers([first, second], shuffle=True), 1, 2)
    assert sorted(flat(epoch(mine))) == [*range(9, 14)]


def test_joined_gzip_files_are_read_whole(tmp_path):
    joined = tmp_path / "joined.gz"
    joined.write_bytes(b"".join(path.read_bytes() for path in write_files(tmp_path, [4, 5], ".gz")))
    assert flat(epoch(numbers(joined))) == [*range(9)]


@pytest.mark.core
@pytest.mark.parametrize("shuffle", [False, True])
def test_compression_is_told_by_content_whatever_the_name(tmp_path, shuffle):
    kinds = [("", None), ("GZIP", None), *(("ZLIB", level) for level in (0, 1, 5, 6, 9))]
    files = [*itertools.product(kinds, (".tfrecord", ".gz"), (0, 3))]
    for at, ((kind, level), suffix, count) in enumerate(files):
        options = tf.io.TFRecordOptions(kind, compression_level=level)
        with tf.io.TFRecordWriter(f"{tmp_path}/{at:02}{suffix}", options) as writer:
            for number in range(count):
                writer.write(b"%d" % (at // 2 * 3 + number))
    assert sorted(flat(epoch(numbers(f"{tmp_path}/*", shuffle=shuffle)))) == [*range(42)]


def test_a_plain_file_whose_first_length_looks_like_a_header_is_plain(tmp_path):
    lengths = [int.from_bytes(head, "little") for head in (b"x\x01", b"x\x9c", b"\x1f\x8b\x08")]
    for at, length in enumerate(lengths):
        with tf.io.TFRecordWriter(f"{tmp_path}/{at}") as writer:
            writer.write(b"a" * length)
    assert flat(epoch(numbers(f"{tmp_path}/*", parse=tf.strings.length))) == lengths


def test_a_glob_through_a_loop_of_links_reads_each_file_once(tmp_path):
    write_files(tmp_path, [3, 2])
    (tmp_path / "again").symlink_to(tmp_path)
    assert flat(epoch(numbers(f"{tmp_path}/**/*.tfrecord"))) == [*range(5)]


def test_a_name_that_is_not_utf_8_is_read_and_shown(tmp_path):
    (good,) = write_files(tmp_path, [4])
    odd = good.rename(tmp_path / os.fsdecode(b"caf\xe9.tfrecord"))
    assert flat(epoch(numbers(f"{tmp_path}/*", shuffle=False))) == [*range(4)]
    odd.write_bytes(odd.read_bytes()[:-3])
    data = numbers(odd, shuffle=True)
    with pytest.raises(tf.errors.OpError, match=r"caf\\xe9.tfrecord is truncated"):
        epoch(data)
    odd.unlink()
    with pytest.raises(tf.errors.OpError, match=r"caf\\xe9.tfrecord"):
        epoch(data)


def flip_a_byte(data):
    return data[:60] + bytes([data[60] ^ 1]) + data[61:]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("in a record", lambda data: data[:-5], "truncated or corrupt.*after 39 records"),
        ("in a header", lambda data: data[:-20], "truncated or corrupt.*after 39 records"),
        ("flipped", flip_a_byte, "truncated or corrupt.*after 2 records"),
        ("文本", lambda data: b"a,b\n1,2\n" * 9, "truncated, corrupt or not a TFRecord file"),
        ("cut.gz", lambda data: gzip.compress(data)[:-30], "truncated or is not valid gzip"),
        ("cut inside.gz", lambda data: gzip.compress(data[:-20]), "truncated or corrupt"),
        ("cut.zz", lambda data: zlib.compress(data)[:-30], "truncated or is not valid zlib"),
        ("no end.zz", lambda data: zlib.compress(data)[:-4], "truncated or is not valid zlib"),
        ("cut inside.zz", lambda data: zlib.compress(data[:-20]), "truncated or corrupt"),
        ("joined.zz", lambda data: zlib.compress(data) * 2, "truncated or is not valid zlib"),
    ],
)
def test_a_damaged_file_stops_the_epoch_and_is_named(tmp_path, name, damage, cause):
    (good,) = write_files(tmp_path, [40])
    (tmp_path / name).write_bytes(damage(good.read_bytes()))
    with pytest.raises(tf.errors.OpError, match=f"{name} is {cause}"):
        epoch(numbers([good, tmp_path / name], shuffle=True))


def test_a_file_that_has_gone_is_named(tmp_path):
    (path,) = write_files(tmp_path, [4])
    data = numbers(path)
    path.unlink()
    with pytest.raises(tf.errors.OpError, match=path.name):
        epoch(data)


def test_paths_that_are_not_files_are_named(tmp_path):
    (path,) = write_files(tmp_path, [4])
    for source, message in [
        ([path, f"{tmp_path}/val-*"], r"No file matches .*val-\*"),
        (tmp_path, "is a folder.*image_size"),
        ([path, f"{tmp_path}/*"], "listed 2 times"),
    ]:
        with pytest.raises(tfmulti.Error, match=message):
            numbers(source)


def test_an_iterator_of_paths_is_read_in_the_order_of_their_names(tmp_path):
    for name in "bca":
        with tf.io.TFRecordWriter(str(tmp_path / f"{name}.tfrecord")) as writer:
            writer.write(name.encode())
    [batch] = tfmulti.dataset(tmp_path.glob("*.tfrecord"), batch_size=3)
    assert batch.numpy().tolist() == [b"a", b"b", b"c"]
    with pytest.raises(tfmulti.Error, match="is empty"):
        tfmulti.dataset(tmp_path.glob("*.none"), batch_size=3)
