"""A backup finds its fit by these digests, so they stay what released versions have stored."""

from tfmulti import digests


def test_a_value_has_the_digest_that_backups_hold():
    assert digests.of(["Dense(relu)", 3]) == "e4dfa6516b1f3e1d"


def test_pieces_count_as_their_concatenation():
    assert digests.of_bytes([b"ab", b"", b"c"]) == digests.of_bytes([b"abc"]) == "d8bb14d833d59559"
