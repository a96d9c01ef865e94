import pytest

from tests.diagnosis.kit import fit, net, repeated, scope

pytestmark = pytest.mark.core


def test_a_model_built_outside_the_scope_is_warned_of_once(caplog):
    outside = net(8)
    with scope(2):
        inside = net(8)
        fit(inside, repeated(4, 1))
        assert "built outside" not in caplog.text
        fit(outside, repeated(4, 1))
    fit(outside, repeated(4, 1))
    assert caplog.text.count(f"{outside.name} was built outside") == 1
    assert "tfmulti.mirror(model)" in caplog.text
