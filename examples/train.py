"""Train a tiny model on a mixture, on one process or many, and carry on after a crash.

    torchrun --standalone --nproc-per-node 2 examples/train.py runs/demo
    python examples/train.py runs/demo      # resumes on one rank, with the same global batches

Each rank logs a checksum of every row it trains on, so two runs can be compared.
"""

import argparse
import json
import os
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import nbkit

MIXTURE = {"phases": [{"weights": "stable"}], "loader": {"T": 64, "global_batch": 16}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the checkpoint and logs")
    parser.add_argument("--mixture", default=MIXTURE, help="a file that the tuner saved")
    parser.add_argument("--data-dir", help="made by `nbkit tokenize` (default: the file's, or the samples)")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or xpu")
    args = parser.parse_args()

    if args.device != "cpu":
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group(dist.get_default_backend_for_device(args.device))

    # The loader takes its rank from torch.distributed, and its share of the mixture's global batch.
    with nbkit.MixtureLoader("train", args.mixture, data_dir=args.data_dir, device=args.device) as loader:
        train(loader, args)
    if dist.is_initialized():
        dist.destroy_process_group()


def train(loader: nbkit.MixtureLoader, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = nbkit.TinyTransformer(loader.corpus.vocab_size, loader.T).to(loader.device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimiser": optimiser, "loader": loader}
    checkpoint = args.out / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
    forward = DistributedDataParallel(model) if dist.is_initialized() else model

    args.out.mkdir(parents=True, exist_ok=True)
    with open(args.out / f"rank{loader.rank}-of-{loader.world_size}.jsonl", "a", buffering=1) as log:
        for step in range(loader.step, args.steps):
            batch = loader.next()
            losses = functional.cross_entropy(forward(batch.inp).transpose(1, 2), batch.tgt, reduction="none")
            loss = (losses * batch.loss_mask).mean()  # over all places, so the ranks' mean is the batch's
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

            checksums = [zlib.crc32(row) for row in batch.inp.cpu().numpy()]
            print(json.dumps({"step": step, "loss": loss.item(), "rows": checksums}), file=log)
            if loader.rank == 0 and (loader.step % args.save_every == 0 or loader.step == args.steps):
                # Every rank's loader state is the same, so one copy serves any number of ranks.
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.tmp")
                os.replace(f"{checkpoint}.tmp", checkpoint)
                print(f"step {loader.step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
