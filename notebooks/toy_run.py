"""A run for notebook 09 to read when you have none: a tiny model, on text with one bad document in it."""

import json
import tempfile
from pathlib import Path

import torch

import nbkit

STEPS, ACCUMULATION = 230, 2


def toy_run() -> tuple[Path, nbkit.MixtureLoader, int]:
    """Train for a few seconds. Returns the run's log, a loader like its own, and its accumulation."""
    folder = Path(tempfile.mkdtemp(prefix="toy_run_"))
    samples = nbkit.Corpus(sources=["english"])
    tokens = samples.read("english", 0, samples.sizes["english"]).tolist()
    texts = samples.load_tokenizer().decode(tokens).split("<|endoftext|>")[:-1]
    texts.insert(len(texts) // 2, "Great offer!" + " BUY NOW >>>" * 60)
    web = folder / "web.jsonl"
    web.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    nbkit.tokenize({"web": web}, folder / "data", tokenizer=samples.tokenizer, val_fraction=0)

    def make_loader() -> nbkit.MixtureLoader:
        return nbkit.MixtureLoader("train", {"web": 1}, 128, 4, data_dir=folder / "data", device="cpu")

    torch.manual_seed(0)
    size = samples.vocab_size
    model = torch.nn.Sequential(torch.nn.Embedding(size, 16), torch.nn.Linear(16, size))
    optimiser, lines = torch.optim.Adam(model.parameters(), 0.02), ["step,loss"]
    with make_loader() as loader:
        for step in range(1, STEPS + 1):
            batches = [loader.next() for _ in range(ACCUMULATION)]
            losses = [
                torch.nn.functional.cross_entropy(model(inp).flatten(0, 1), tgt.flatten())
                for inp, tgt, _ in batches
            ]
            loss = torch.stack(losses).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            lines.append(f"{step},{loss.item():.4f}")
    (folder / "losses.csv").write_text("\n".join(lines) + "\n")
    return folder / "losses.csv", make_loader(), ACCUMULATION
