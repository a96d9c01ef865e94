import os

import pytest

from tfmulti.errors import Error, RequestError
from tfmulti.hardware.clusters import secret
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.hardware.clusters.key_exchange import KeyPair

PAIR = Cluster(("a:1", "b:1"), 0, "TF_CONFIG")
TEXT = "a long text, with é in it"


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".tfmulti_secret"


def key(cluster=PAIR, **environment):
    return secret.keys(cluster, environment)[0][0]


def test_the_first_worker_makes_a_private_file_and_the_next_reads_it(file):
    assert key() == key(Cluster(PAIR.addresses, 1, "TF_CONFIG"), TFMULTI_SECRET=" ")
    assert file.stat().st_mode & 0o777 == 0o600
    assert key() == key(TFMULTI_SECRET=file.read_text())


def test_the_variable_comes_first_and_may_end_in_a_newline(file, caplog):
    assert key(TFMULTI_SECRET=TEXT) == key(TFMULTI_SECRET=TEXT + "\r\n")
    assert key(TFMULTI_SECRET=TEXT) != key(TFMULTI_SECRET=TEXT + "!")
    assert (file.exists(), caplog.text) == (False, "")


def test_a_short_secret_gets_a_warning_that_does_not_show_it(caplog):
    key(TFMULTI_SECRET="hunter2")
    assert "can be guessed" in caplog.text
    assert "hunter2" not in caplog.text


def test_another_job_of_the_same_user_has_another_key(monkeypatch):
    assert key() != key(Cluster(("a:1", "c:1"), 0, "TF_CONFIG"))
    local = Cluster(("localhost:1", "localhost:2"), 0, "TF_CONFIG")
    here = key(local), key()
    monkeypatch.setattr(secret.Path, "read_text", lambda _: "another machine's boot")
    assert (key(local) == here[0], key() == here[1]) == (False, True)


@pytest.mark.parametrize(
    ("text", "mode", "words"),
    [(TEXT, 0o640, "other users may open it"), ("", 0o600, "fewer than 16 characters")],
)
def test_a_file_that_is_no_secret_is_refused_and_kept(file, monkeypatch, text, mode, words):
    monkeypatch.setattr(secret, "_WRITING", 0)
    file.write_text(text)
    file.chmod(mode)
    with pytest.raises(RequestError, match=f"{words}.*Set TFMULTI_SECRET"):
        key()
    assert file.read_text() == text


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
@pytest.mark.parametrize("is_link", [False, True])
def test_another_users_file_is_refused(file, is_link):
    key()
    if is_link:
        file.symlink_to(file.rename(file.with_name("known")))
    os.lchown(file, 65534, 65534)
    with pytest.raises(RequestError, match="belongs to another user"):
        key()


def test_without_a_home_folder_the_variable_is_needed(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.with_name("missing")))
    with pytest.raises(RequestError, match=r"TFMULTI_SECRET is not set.*ALLOWED_HOSTS=all"):
        key()


def test_two_ranks_agree_on_a_key_that_a_third_lacks():
    a, b, c = KeyPair(), KeyPair(), KeyPair()
    assert a.shared_with(b.public) == b.shared_with(a.public) != c.shared_with(a.public)
    with pytest.raises(Error, match="no valid key"):
        a.shared_with(1)


def test_a_cluster_does_not_show_its_keys():
    assert "hidden" not in repr(Cluster(PAIR.addresses, 0, "mpirun", keys=(b"hidden",)))
