import pytest

import tfmulti
from tfmulti.jobs import job_list

CLEAN = "# a sweep\ntrain --lr 1 # fast\n\necho 'é\u2028[b]'\n"


def commands(tmp_path, content):
    (tmp_path / "jobs.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [job.command for job in job_list.read(str(tmp_path / "jobs.txt"))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n  "),
        CLEAN.replace("echo", "\ufeffecho"),
        CLEAN.replace("train ", "train \\\r\n"),
        "#!/bin/sh \\\n" + CLEAN,
    ],
    ids=repr,
)
def test_lists_as_people_save_them(tmp_path, content):
    assert commands(tmp_path, content) == ["train --lr 1 # fast", "echo 'é\u2028[b]'"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (b"a\n".decode().encode("utf-16-le"), "Save it as UTF-8"),
        (b"true\necho caf\xe9\n", "line 2: this is not UTF-8"),
        ("true\ntrain & # soon\n", "line 2: with `&`"),
        ("A=1 CUDA_VISIBLE_DEVICES=0 train", "sets CUDA_VISIBLE_DEVICES"),
        ("cd x && export CUDA_VISIBLE_DEVICES='1'; train", "sets CUDA_VISIBLE_DEVICES"),
        ("echo " + "x" * 100_000, "Put it in a script"),
        ("", "is empty"),
    ],
    ids=range(8),
)
def test_what_would_go_wrong_is_refused(tmp_path, content, cause):
    with pytest.raises(tfmulti.Error, match=cause):
        commands(tmp_path, content)


@pytest.mark.parametrize(
    "command",
    [
        "a & b & wait",
        "a 2>&1",
        "echo '&'",
        "echo \\&",
        "echo \\\\",
        "echo CUDA_VISIBLE_DEVICES=0",
        "CUDA_VISIBLE_DEVICES= prepare",
        "echo 'unclosed &",
    ],
)
def test_look_alikes_are_left_to_the_shell(tmp_path, command):
    assert commands(tmp_path, command) == [command]


def test_a_job_keeps_its_key_when_lines_move_and_repeats_differ():
    before, after = job_list.parse("a\nb\na", "jobs"), job_list.parse("c\na\n\na\nb", "jobs")
    assert len({job.key for job in before}) == 3
    assert [job.key for job in before] == [after[i].key for i in (1, 3, 2)]
