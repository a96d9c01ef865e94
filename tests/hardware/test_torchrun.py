import pytest

import tfmulti
from tests.hardware.test_cluster import STEP, config
from tfmulti.config import device_lists
from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters import cluster

pytestmark = pytest.mark.core

NODE = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN["TORCHELASTIC_RUN_ID"] = "none"
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}
LISTED = Settings(worker_hosts=("a:1", "a:2", "b:1", "b:2"))


@pytest.mark.parametrize("variables", [NODE, TORCHRUN, TORCHRUN | STEP, TORCHRUN | MPIRUN])
def test_ranks_that_would_train_alone_are_refused(variables):
    with pytest.raises(RequestError, match=r"torchrun.*TFMULTI_WORKER_HOSTS=a:2222"):
        cluster.find(Settings(), variables)


def test_no_rank_is_told_that_it_is_the_chief(monkeypatch):
    for name, value in NODE.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RequestError, match="process 1 of 2"):
        tfmulti.is_chief()


@pytest.mark.parametrize("outer", [{}, STEP, MPIRUN])
def test_listed_ranks_take_their_place_and_their_part_of_the_gpus(outer):
    found = cluster.find(LISTED, TORCHRUN | outer)
    assert found.worker == 3
    assert cluster.with_given_gpus(found, LISTED, 4, {}).devices == device_lists.parse("2,3")


def test_a_list_of_another_length_is_refused():
    with pytest.raises(RequestError, match="lists 4 workers, and torchrun started 2"):
        cluster.find(LISTED, NODE)


def test_a_source_that_knows_every_process_still_counts():
    assert cluster.find(Settings(), NODE | STEP).source == "Slurm"
    assert cluster.find(Settings(), TORCHRUN | {"TF_CONFIG": config()}).source == "TF_CONFIG"


def test_processes_that_train_alone():
    assert cluster.find(Settings(), {"RANK": "0", "WORLD_SIZE": "1"}) is None
    assert cluster.find(Settings(distribution_strategy="mirrored"), TORCHRUN) is None
    assert cluster.find(Settings(), cluster.alone(TORCHRUN)) is None
