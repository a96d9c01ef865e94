"""What the ranks of `mpirun` make of each other's hosts. tests/multiworker runs the real thing."""

import pytest

from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters import cluster, mpi
from tfmulti.hardware.clusters.mpi import Rank

pytestmark = pytest.mark.core

DOCKER = "172.17.0.1/16"
SECOND = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}


@pytest.mark.parametrize(
    ("first", "second", "addresses"),
    [
        ([DOCKER, "10.0.0.1/24"], [DOCKER, "10.0.0.2/24"], ("10.0.0.1:1", "10.0.0.2:2")),
        (["10.9.0.1/24", "10.0.0.1/24"], ["10.0.0.2/24"], ("10.0.0.1:1", "10.0.0.2:2")),
        (["10.1.0.1/32"], ["10.2.0.1/32"], ("10.1.0.1:1", "10.2.0.1:2")),
        (["fd00::1/64"], ["fd00::2/64"], ("[fd00::1]:1", "[fd00::2]:2")),
        ([DOCKER], [DOCKER], ("a:1", "b:2")),
    ],
)
def test_hosts_meet_on_a_subnet_that_they_share(first, second, addresses):
    ranks = [Rank("a", first, 1), Rank("b", second, 2)]
    assert mpi.addresses(ranks) == addresses
    assert set(mpi.sources(ranks)) == {e.split("/")[0] for e in first + second if e != DOCKER}


def test_ranks_share_the_gpus_that_they_are_all_shown():
    views = [("a", None), ("b", "0"), ("a", None), ("b", "1")]
    ranks = [Rank(host, [], port, visible) for port, (host, visible) in enumerate(views)]
    assert [mpi.sharers(ranks, rank) for rank in range(4)] == [(0, 2), (0, 1), (1, 2), (0, 1)]


def test_named_hosts_take_the_rank_as_their_index():
    assert cluster.find(Settings(worker_hosts=("a:1", "b:1")), SECOND).worker == 1


def test_ranks_that_train_alone():
    assert cluster.find(Settings(distribution_strategy="mirrored"), SECOND) is None
    assert cluster.find(Settings(), cluster.alone(SECOND)) is None
    only = {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0", "SLURM_STEP_NUM_TASKS": "2"}
    assert cluster.find(Settings(), only) is None


@pytest.mark.parametrize("rank", ["", "2", "-1", "x"])
def test_a_broken_rank_is_named(rank):
    with pytest.raises(RequestError, match=f"OMPI_COMM_WORLD_RANK is '{rank}'"):
        cluster.find(Settings(), {**SECOND, "OMPI_COMM_WORLD_RANK": rank})


def test_the_ranks_of_another_mpi_are_noticed_unless_something_joins_them():
    assert cluster.is_unknown_rank(Settings(), {"PMI_SIZE": "2"})
    assert not cluster.is_unknown_rank(Settings(worker_hosts=("a:1", "b:1")), {"PMI_SIZE": "2"})
