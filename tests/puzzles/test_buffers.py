import torch

from nbkit.puzzles.buffers import Buffers


def test_memory_comes_back_only_when_its_last_view_is_gone():
    buffers = Buffers()
    view = torch.from_numpy(buffers.floats(100)[10:].reshape(9, 10))[3]
    address = view.data_ptr() - 4 * 40
    other = buffers.floats(100)
    assert other.ctypes.data != address
    del view
    assert buffers.floats(100).ctypes.data == address
