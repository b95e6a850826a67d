from nbkit import SAMPLES, PuzzleDataset


def test_memory_comes_back_only_when_its_last_view_is_gone():
    batches = iter(PuzzleDataset(SAMPLES / "puzzles", global_batch_size=2))
    view = next(batches).train_in[0, 0]
    address = view.data_ptr()
    others = [next(batches) for _ in range(3)]
    assert address not in [batch.train_in.data_ptr() for batch in others]
    del view
    assert next(batches).train_in.data_ptr() == address
