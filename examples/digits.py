"""Data-parallel training on scikit-learn's handwritten digits that survives preemption.

    trainshed run --nodes 2 -- torchrun examples/digits.py

Each step's batch depends on the step's number alone, so a run that is stopped and resumed ends with the very same
weights as one that is not.
"""

import argparse
import hashlib
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainshed import training

BATCH = 64
HELD_OUT = 297


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--pause", type=float, default=0, help="seconds to idle in each step, to act a larger model")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    checkpoint, first = training.checkpoint_dir() / "digits.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    parallel = DistributedDataParallel(model)

    def say(text: str) -> None:
        if rank == 0:
            print(text)

    def save(step: int) -> None:
        if rank == 0:
            # Renaming is atomic, so being killed halfway leaves the last checkpoint whole.
            draft = checkpoint.with_suffix(".new")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
            draft.replace(checkpoint)
            training.checkpoint_saved()

    say(f"{'resuming' if first else 'starting'} at step {first} on {ranks} ranks")
    for step in range(first, options.steps):
        if training.should_stop():
            save(step)
            say(f"told to stop; saved a checkpoint at step {step}")
            break
        order = torch.randperm(len(images) - HELD_OUT, generator=torch.Generator().manual_seed(step))
        mine = order[:BATCH][rank::ranks]
        loss = nn.functional.cross_entropy(parallel(images[mine]), labels[mine])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(options.pause)
        if rank == 0 and (step + 1) % 50 == 0:
            say(f"step {step + 1}: loss {loss.item():.3f}")
            training.report_progress(step + 1, options.steps, loss=f"{loss.item():.3f}")
    else:
        save(options.steps)
        accuracy = (model(images[-HELD_OUT:]).argmax(1) == labels[-HELD_OUT:]).float().mean().item()
        weights = hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes())
        say(f"done: {accuracy:.1%} of held-out digits right; weights {weights.hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
