import pytest

from tests.fuzz.problems import UNFIT, Problem, Setting

SETTINGS = {
    "plain": ("cpu", Setting(2)),
    "rehearsal": ("rehearsal", Setting()),
    "xla": ("rehearsal", Setting(2, xla=True)),
    "optimizer": ("cpu", Setting(shard="optimizer")),
    "weights": ("rehearsal", Setting(shard="weights")),
    "mesh": ("rehearsal", Setting(4, model_axis=2)),
}
PROGRAMS = 6


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_random_programs_match_one_device(name, monkeypatch):
    path, setting = SETTINGS[name]
    monkeypatch.setenv("TFMULTI_REHEARSE", str(path == "rehearsal"))
    first, unfit = PROGRAMS * list(SETTINGS).index(name), 0
    for seed in range(first, first + PROGRAMS):
        problem = Problem(seed, setting)
        fault = problem.fault()
        assert fault in (None, UNFIT), f"{problem}\n{fault}"
        unfit += fault == UNFIT
    assert unfit < PROGRAMS
