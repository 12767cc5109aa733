import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtail.common.errors import UserError
from longtail.common.work_shard import parse_work_shard


@given(st.integers(0, 50), st.integers(1, 9))
def test_the_shares_cover_the_work_once_and_evenly(total, count):
    shares = [parse_work_shard(f"{number}/{count}") for number in range(count)]
    assert [piece for share in shares for piece in share.of(total)] == list(range(total))
    assert max(len(share.of(total)) for share in shares) - min(len(share.of(total)) for share in shares) <= 1
    assert all(sum(share.takes(piece) for share in shares) == 1 for piece in range(total))


@pytest.mark.parametrize("written", ["4/4", "1/0", "-1/2", "2", "", 0.5])
def test_what_is_no_share_is_refused(written):
    with pytest.raises(UserError, match="0/4 to 3/4"):
        parse_work_shard(written)
