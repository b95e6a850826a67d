"""Train a small network on ARC-like tasks, carry on after an interruption, vote, and write a submission.

    python examples/train_puzzles.py runs/puzzles      # stop it at any time, and run it again to resume

As in TRM, the network is shown no demos. It learns an embedding for each variant of each task, and those of
held-out tasks from their demos alone. Notebook 07 opens the submission.
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import nbkit

PUZZLES = nbkit.SAMPLES / "puzzles"  # training/, and evaluation/, which is held out
SIDE = 18  # the samples' largest grid; ARC's is 30
SETTINGS = {"augment": 3, "img_size": SIDE, "output_mode": "sequence"}  # so an id is the same in both splits


class Solver(nn.Module):
    """Residual convolutions. A puzzle's embedding scales and shifts each, and picks the output's colours."""

    def __init__(self, tokens: int, puzzles: int, width: int = 32, depth: int = 3) -> None:
        super().__init__()
        self.cells = nn.Embedding(tokens, width)
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(depth))
        self.head = nn.Linear(width, tokens)
        self.gates = nn.Parameter(torch.zeros(puzzles, depth, 2, width, 1, 1))
        self.palettes = nn.Parameter(torch.zeros(puzzles, width, tokens))

    def forward(self, inputs: torch.Tensor, puzzle_id: torch.Tensor) -> torch.Tensor:
        """Logits [B, cells, tokens]."""
        x = self.cells(inputs.view(-1, SIDE, SIDE)).permute(0, 3, 1, 2)
        for convolution, gate in zip(self.convolutions, self.gates[puzzle_id].unbind(1), strict=True):
            scale, shift = gate.unbind(1)
            x = x + functional.relu(convolution(x) * (1 + scale) + shift)
        x = x.flatten(2).mT
        return self.head(x) + 0.1 * x @ self.palettes[puzzle_id]


def train(model: Solver, loader: nbkit.PuzzleDataset, steps: int, checkpoint: Path) -> None:
    shared = [*model.cells.parameters(), *model.convolutions.parameters(), *model.head.parameters()]
    # A puzzle's own weights are seldom in a batch, so they take larger steps.
    groups = [{"params": shared, "lr": 5e-3}, {"params": [model.gates, model.palettes], "lr": 5e-2}]
    optimiser = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    parts = {"model": model, "optimiser": optimiser, "schedule": schedule, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, "cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
        print(f"resuming after step {schedule.last_epoch}")

    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # each iteration is a new epoch
    for step in range(schedule.last_epoch + 1, steps + 1):
        batch = next(batches)
        loss = functional.cross_entropy(model(batch["inputs"], batch["puzzle_id"]).mT, batch["labels"])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0 or step == steps:
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.tmp")
            os.replace(f"{checkpoint}.tmp", checkpoint)
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def evaluate(model: Solver, device: str, submission: Path) -> None:
    with nbkit.PuzzleDataset(PUZZLES, "test", device=device, **SETTINGS) as tests:
        nbkit.vote(lambda batch: model(batch["inputs"], batch["puzzle_id"]), tests).save(submission)
    print(f"Solved {nbkit.score(submission, PUZZLES).solved:.0%} of the held-out tasks.")
    print(f"To see the misses, open notebook 07 and set SUBMISSION = {str(submission.resolve())!r}")
    print('and PUZZLES = nbkit.SAMPLES / "puzzles"')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the checkpoint and the submission")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="such as cuda, xpu or mps")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # more threads gain little here, and stall on a busy machine
    drawing = {"seed": args.seed, "global_batch_size": 16, "epochs_per_iter": 100}
    with nbkit.PuzzleDataset(PUZZLES, device=args.device, **drawing, **SETTINGS) as loader:
        model = Solver(loader.metadata["vocab_size"], loader.metadata["num_puzzle_identifiers"])
        train(model.to(args.device), loader, args.steps, args.out / "checkpoint.pt")
    evaluate(model, args.device, args.out / "submission.json")


if __name__ == "__main__":
    main()
