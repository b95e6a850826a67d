"""`output="transformers"` in a real model, against the same documents run one at a time."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import nbkit
from tests.mixture.test_chats import write_chats

pytestmark = pytest.mark.slow
VOCABULARY = 1024


@pytest.fixture(params=["sdpa", "eager"])
def llama(request):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=VOCABULARY, initializer_range=0.5, attn_implementation=request.param, **sizes
    )
    return LlamaForCausalLM(config).requires_grad_(False)


@pytest.fixture(params=["windows", "documents"])
def batches(request):
    """One batch, as a TokenBatch and as the model takes it."""
    options = {"T": 256, "B": 8, "sampling": "exact", "packing": request.param, "device": "cpu"}
    with (
        nbkit.MixtureLoader("train", "stable", **options) as plain,
        nbkit.MixtureLoader("train", "stable", **options, output="transformers") as keyed,
    ):
        return plain.next(), keyed.next()


def test_a_documents_logits_do_not_depend_on_its_neighbour(llama, batches):
    plain, batch = batches
    later = plain.doc > 0
    assert later.any()
    changed = torch.where(later, plain.inp, (plain.inp + 1) % VOCABULARY)

    logits = llama(**batch).logits
    torch.testing.assert_close(llama(**batch | {"input_ids": changed}).logits[later], logits[later])
    # Given the ids alone, the same model does look across.
    assert not torch.allclose(llama(changed).logits[later], llama(plain.inp).logits[later], atol=0.01)


def test_the_loss_is_that_of_each_document_alone_on_tgt_under_loss_mask(llama, batches):
    plain, batch = batches
    logits = torch.cat(
        [
            llama(inp[doc == number].unsqueeze(0)).logits[0]
            for inp, doc in zip(plain.inp, plain.doc, strict=True)
            for number in doc.unique()
        ]
    )
    trained = plain.loss_mask.flatten()
    assert not trained.all()
    wanted = cross_entropy(logits[trained], plain.tgt.flatten()[trained])
    torch.testing.assert_close(llama(**batch).loss, wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize("split", ["training", "evaluation"])
def test_the_loss_on_packed_chats_is_the_loss_on_them_one_at_a_time(llama, tmp_path, split):
    chats = write_chats(tmp_path, "chat", [5, 9, 14, 7, 22, 11, 30, 6])
    total = 0
    for tokens, flags in (map(torch.tensor, chat) for chat in chats):
        total += llama(tokens[None], labels=tokens.where(flags, -100)[None]).loss * flags.sum()
    wanted = total / sum(sum(flags) for _, flags in chats)
    options = {"data_dir": tmp_path, "output": "transformers", "device": "cpu"}
    with nbkit.MixtureLoader("train", {"chat": 1}, 60, 2, **options) as loader:
        [batch] = [loader.next()] if split == "training" else loader.eval_batches()
    torch.testing.assert_close(llama(**batch).loss, wanted, rtol=0, atol=2e-5)
    del batch["shift_labels"]  # as for a model that knows only `labels`
    torch.testing.assert_close(llama(**batch).loss, wanted, rtol=0, atol=2e-5)
