"""Trains with torchrun, and resumes on any number of processes.

torchrun --nproc-per-node=2 examples/pretrain.py --data=pretrain --steps=100
"""

import argparse
import os

import seqio
import torch
import torch.distributed as dist
from tiny_model import tiny_model

import tasks

parser = argparse.ArgumentParser()
parser.add_argument("--definitions", default="my_tasks.py")
parser.add_argument("--data", required=True, help="a task or mixture")
parser.add_argument("--vocabulary", default="bytes")
parser.add_argument("--steps", type=int, required=True, help="the step to stop at")
parser.add_argument("--checkpoint", default="checkpoint.pt")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
tasks.load(modules=arguments.definitions)
dataset = tasks.Loader(
    arguments.data,
    {"targets": 128},
    tasks.CausalLM(pack=True),
    use_cached=True,
    shuffle=True,
    num_epochs=None,
    global_batch_size=12,
    shard_info=seqio.ShardInfo(rank, world_size),
).as_torch()
model = tiny_model(arguments.vocabulary)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
parts = {"model": model, "optimizer": optimizer, "data": dataset}
first_step = 0
if os.path.exists(arguments.checkpoint):
    saved = torch.load(arguments.checkpoint)
    first_step = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

parallel = torch.nn.parallel.DistributedDataParallel(model)
# The range comes first, so that no batch is taken after the last step.
for step, batch in zip(range(first_step, arguments.steps), dataset, strict=False):
    # Dividing by the labels of all processes makes the loss the same on any number of them.
    labels = (batch["labels"] != -100).sum()
    dist.all_reduce(labels)
    loss = parallel(**batch, num_items_in_batch=labels).loss
    (loss * world_size).backward()  # DistributedDataParallel averages the gradients.
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach())
    if rank == 0:
        print(f"step {step + 1}: loss {loss:.5f}")

if rank == 0:  # Every process has the same state.
    states = {name: part.state_dict() for name, part in parts.items()}
    torch.save({"step": max(first_step, arguments.steps), **states}, arguments.checkpoint)
dist.destroy_process_group()
