import sys

import numpy as np
import pytest

from nbkit.mixture.reader import MappedShards
from nbkit.mixture.shards import Shard


@pytest.mark.parametrize("dtypes", [["<u2"], ["u1"], [">u4"], ["<u2", "<i8", ">i4"]])
def test_scattered_pieces_are_the_slices_and_leave_the_gaps_alone(tmp_path, dtypes):
    rng, size = np.random.default_rng(0), 4096  # whole pages, so that nothing can be read past the end
    contents = [rng.integers(0, 256, size).astype(dtype) for dtype in dtypes]
    shards = []
    for number, tokens in enumerate(contents):
        tokens.tofile(tmp_path / str(number))
        shards.append(Shard(str(tmp_path / str(number)), "raw", tokens.dtype, size))
    lengths = rng.permutation([*range(1, 1100), size] * 3)
    numbers = rng.integers(len(shards), size=lengths.size)
    offsets = (rng.uniform(-1, 2, lengths.size).clip(0, 1) * (size - lengths)).astype(int)  # many at an end
    expected = [
        contents[n][at : at + length] for n, at, length in zip(numbers, offsets, lengths, strict=True)
    ]
    mapped = MappedShards(shards)
    out = np.zeros(lengths.sum() + lengths.size, mapped.dtype)
    mapped.scatter(numbers, offsets, lengths, out, (lengths + 1).cumsum() - lengths - 1)
    assert out.tolist() == [token for piece in expected for token in (*piece.tolist(), 0)]


@pytest.mark.skipif(sys.platform == "win32", reason="the files would not be sparse")
@pytest.mark.parametrize("dtypes", [["<u2", "<u4"], ["<u4", "<u4"]])
def test_long_windows_far_apart(tmp_path, dtypes):
    """A view of every window between these two would pass NumPy's limit of 2**63 bytes."""
    length, size = 2**21 + 1, 2**40
    windows, shards = np.random.default_rng(0).integers(0, 2**16, (2, length)), []
    for window, dtype in zip(windows, map(np.dtype, dtypes), strict=True):
        path = tmp_path / f"{len(shards)}.bin"
        with path.open("wb") as file:
            file.write(window.astype(dtype).tobytes())
            file.truncate(size)
        shards.append(Shard(str(path), "raw", dtype, size // dtype.itemsize))
    # Whichever way the maps lie, a window at the start of one is far from that at the end of the other.
    last = [shard.tokens - length for shard in shards]
    rows = MappedShards(shards).gather(np.array([0, 1, 0, 1]), np.array([0, 0, *last]), length)
    assert np.array_equal(rows[:2], windows) and not rows[2:].any()
