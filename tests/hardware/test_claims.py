import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest

import tfmulti
from tests.null_driver import Gpu
from tfmulti.config.settings import resolve
from tfmulti.hardware import claims
from tfmulti.hardware.reservation import reserve
from tfmulti.hardware.survey import survey

GPU = "GPU-1234"


@pytest.fixture
def folder():
    return Path(os.environ["TFMULTI_LOCK_DIR"])


def take(uuid=GPU, command="train.py"):
    with claims.ledger() as ledger:
        return ledger.take(uuid, command)


def holder(uuid=GPU):
    with claims.ledger() as ledger:
        return ledger.holder(uuid)


@pytest.mark.core
def test_a_claim_names_its_holder_until_it_is_released():
    claim = take()
    assert take() is None
    assert (holder().pid, holder().command) == (os.getpid(), "train.py")
    claim.release()
    assert holder() is None


def test_a_request_gets_all_of_its_gpus_or_none(driver_here):
    first = reserve(resolve(num_gpus=3), survey, "first")
    with pytest.raises(tfmulti.Error, match=r"1 is free: 3\.\n  0  claimed by pid \d+ \(first\)"):
        reserve(resolve(num_gpus=2), survey, "second")
    assert [bool(holder(uuid)) for uuid in driver_here.uuids] == [True, True, True, False]
    first.release()


def test_waiting_shows_for_whom_and_can_give_up(driver_here, caplog):
    driver_here.set(Gpu())
    claim = take(driver_here.uuids[0])
    with pytest.raises(tfmulti.Error, match=r"Gave up after waiting 0\.1 s"):
        reserve(resolve(wait=0.1), survey, "second")
    assert "train.py" in caplog.text
    claim.release()


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("suffix", ["lock", f"{os.getuid()}.holder"], ids=["lock", "note"])
def test_a_planted_link_damages_nothing(folder, tmp_path, link, suffix):
    victim = tmp_path / "thesis.txt"
    victim.write_text("five years")
    victim.chmod(0o600)
    link(victim, folder / f"{GPU}.{suffix}")
    claim = take()
    assert holder().command == "train.py"
    claim.release()
    assert (victim.read_text(), stat.S_IMODE(victim.stat().st_mode)) == ("five years", 0o600)


def test_a_dangling_link_creates_nothing_and_junk_blocks_nothing(folder, tmp_path):
    (folder / f"{GPU}.lock").symlink_to(tmp_path / "made")
    os.mkfifo(folder / f"{GPU}.7001.holder")
    (folder / f"{GPU}.7002.holder").write_text("[1, 2")
    claim = take()
    assert holder().command == "train.py"
    claim.release()
    assert not (tmp_path / "made").exists()


def test_a_gpu_that_cannot_be_locked_is_left_alone(driver_here, folder):
    (folder / f"{driver_here.uuids[0]}.lock").mkdir()
    reservation = reserve(resolve(), survey, "train.py")
    reservation.release()
    assert list(reservation.plan.uuids) == driver_here.uuids[1:]
    assert "cannot be locked" in reservation.plan.reason


def test_the_default_folder_is_never_a_link(tmp_path, monkeypatch):
    (tmp_path / "claims").symlink_to(tmp_path)
    monkeypatch.delenv("TFMULTI_LOCK_DIR")
    monkeypatch.setattr(claims, "DEFAULT_FOLDER", str(tmp_path / "claims"))
    with pytest.raises(tfmulti.Error, match="TFMULTI_LOCK_DIR"):
        take()
    assert os.listdir(tmp_path) == ["claims"]


@pytest.mark.skipif(sys.platform != "linux" or os.getuid(), reason="needs root, to be two users")
def test_claims_hold_between_users_whatever_their_umask(monkeypatch):
    def as_user(uid, action):
        umask = os.umask(0o077)
        os.seteuid(uid)
        try:
            return action()
        finally:
            os.seteuid(0)
            os.umask(umask)

    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        os.chmod(shared, 0o1777)
        monkeypatch.setenv("TFMULTI_LOCK_DIR", f"{shared}/lab/claims")
        for first, second in [(7001, 7002), (7002, 7001)]:
            claim = as_user(first, take)
            assert as_user(second, take) is None
            assert as_user(second, holder).user == f"uid {first}"
            claim.release()
