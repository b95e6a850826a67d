"""A stand-in for your trainer, for notebook 08, and a run for notebook 09 to read when you have none."""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import nbkit

STEPS, ACCUMULATION = 230, 2
MOST_TOKENS = 2048  # at a time, since the logits of a real run's batch would not fit in memory
BAR = {"delay": 2, "leave": False, "file": sys.stdout}


class ToyTrainer:
    """A tiny transformer that learns from `loader`. Of a large batch it takes only the first rows."""

    def __init__(self, loader: nbkit.MixtureLoader) -> None:
        torch.manual_seed(0)
        self.loader, self.rows = loader, min(max(MOST_TOKENS // loader.T, 1), loader.B)
        self.model = nbkit.TinyTransformer(loader.corpus.vocab_size, loader.T).to(loader.device)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=5e-3)
        self.losses: list[float] = []  # by step

    def train(self, steps: int) -> pd.DataFrame:
        """Returns each source's loss by step."""
        log = []
        for _ in tqdm(range(max(steps, 1)), "Training", **BAR):
            whole = self.loader.next()
            batch = {key: getattr(whole, key)[: self.rows] for key in ("inp", "tgt", "loss_mask", "source")}
            logits, targets = self.model(batch["inp"]), batch["tgt"].where(batch["loss_mask"], -100)
            loss = cross_entropy(logits.flatten(0, 1), targets.flatten())
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
            self.losses.append(loss.item())
            by_source = nbkit.SourceLosses(self.loader.sources)
            by_source.add(batch, logits)
            log.append(by_source.means("train"))
        # Every source has a column, even with no weight, so that each keeps its colour in a plot.
        names = {f"train_{name}_loss": name for name in self.loader.corpus.folders}
        return pd.DataFrame(log, columns=list(names)).rename(columns=names)

    @torch.no_grad()
    def validate(self, mixture: dict) -> pd.DataFrame | None:
        """The loss on all the val split of the mixture's data, and on each source's part of it."""
        held_out = self.loader.corpus.validation()
        if held_out is None or not held_out.sizes:
            print('There is no validation text. For some, raise TOKENIZE["val_fraction"].')
            return None
        every_source = mixture | {"phases": [{"weights": held_out.sizes}]}
        with nbkit.MixtureLoader("val", every_source, B=self.rows) as val:
            losses = nbkit.SourceLosses(val.sources)
            for batch in tqdm(val.eval_batches(), "Validating", **BAR):
                losses.add(batch, self.model(batch.inp))
        return pd.Series(losses.means("val")).to_frame("loss").round(3)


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
            losses = [cross_entropy(model(inp).flatten(0, 1), tgt.flatten()) for inp, tgt, _ in batches]
            loss = torch.stack(losses).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            lines.append(f"{step},{loss.item():.4f}")
    (folder / "losses.csv").write_text("\n".join(lines) + "\n")
    return folder / "losses.csv", make_loader(), ACCUMULATION
