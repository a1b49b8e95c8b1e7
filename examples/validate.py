"""Prints the validation loss of each task of a mixture, on any number of processes.

torchrun --nproc-per-node=2 examples/validate.py --data=pretrain
"""

import argparse

import seqio
import torch
import torch.distributed as dist
from tiny_model import tiny_model

import tasks

parser = argparse.ArgumentParser()
parser.add_argument("--definitions", default="my_tasks.py")
parser.add_argument("--data", required=True, help="a task or mixture")
parser.add_argument("--vocabulary", default="bytes")
parser.add_argument("--checkpoint", default="checkpoint.pt")
arguments = parser.parse_args()

dist.init_process_group("gloo")
tasks.load(modules=arguments.definitions)
loader = tasks.Loader(
    arguments.data,
    {"targets": 128},
    tasks.CausalLM(pack=True),
    "validation",
    use_cached=True,
    shuffle=False,
    num_epochs=1,
    global_batch_size=12,
    shard_info=seqio.ShardInfo(dist.get_rank(), dist.get_world_size()),
    task_ids=True,
)
model = tiny_model(arguments.vocabulary).eval().requires_grad_(False)
model.load_state_dict(torch.load(arguments.checkpoint)["model"])

# Sums, and not each batch's mean: a process's last batch may be empty, and its mean is NaN.
totals = torch.zeros(len(loader.task_names), 2, dtype=torch.float64)
for batch in loader.as_torch():
    logits = model(batch["input_ids"], position_ids=batch["position_ids"]).logits[:, :-1]
    labels, task_ids = batch["labels"][:, 1:], batch["task_ids"][:, 1:]
    has_label = labels != -100
    losses = torch.nn.functional.cross_entropy(
        logits[has_label], labels[has_label], reduction="none"
    )
    counted = torch.stack([losses, torch.ones_like(losses)], dim=1)
    totals.index_add_(0, task_ids[has_label], counted.double())
dist.all_reduce(totals)

if dist.get_rank() == 0:
    for name, (loss, count) in zip(loader.task_names, totals.tolist(), strict=True):
        print(f"{name}: loss {loss / count:.5f} on {count:.0f} tokens")
dist.destroy_process_group()
