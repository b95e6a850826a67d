import io

import numpy as np
import pytest

from nbkit import DataError
from nbkit.core.maps import map_npy


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("array", [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros(0, np.uint32)])
def test_an_array_is_mapped_as_it_was_saved(tmp_path, array):
    (tmp_path / "a.npy").write_bytes(saved(array))
    np.testing.assert_array_equal(map_npy(tmp_path / "a.npy"), array, strict=True)


WHOLE = saved(np.arange(9))


@pytest.mark.parametrize(
    "data", [b"", WHOLE[:40], WHOLE[:-1], WHOLE * 2, saved(np.array([{}]))], ids=range(5)
)
def test_damage_and_pickles_are_refused_by_name(tmp_path, data):
    (tmp_path / "a.npy").write_bytes(data)
    with pytest.raises(DataError, match=r"a\.npy: .*Write it again"):
        map_npy(tmp_path / "a.npy")
