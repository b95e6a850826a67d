import torch

from nbkit import TokenBatch


def test_position_ids_need_neither_cummax_nor_values_from_the_device(monkeypatch):
    for owner in (torch, torch.Tensor):
        monkeypatch.setattr(owner, "cummax", None)
    doc = torch.tensor([[0, 0, 1, 2, 2, 2], [7, 7, 7, 7, 9, 9]])
    assert TokenBatch(doc, doc, doc).position_ids.tolist() == [[0, 1, 0, 0, 1, 2], [0, 1, 2, 3, 0, 1]]
    empty = doc.to("meta")  # has no values, so whatever would wait for them raises
    assert TokenBatch(empty, empty, empty).position_ids.shape == (2, 6)
