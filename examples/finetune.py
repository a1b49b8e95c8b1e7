"""Trains for one epoch with transformers' Trainer, on any number of processes.

torchrun --nproc-per-node=2 examples/finetune.py --gin_file=my.gin --data=chat --vocabulary=MODEL
"""

import argparse

import transformers
from tiny_model import tiny_model

import tasks

parser = argparse.ArgumentParser()
parser.add_argument("--gin_file", required=True)
parser.add_argument("--data", required=True, help="a task or mixture")
parser.add_argument("--vocabulary", default="bytes")
arguments = parser.parse_args()

tasks.load(arguments.gin_file)
settings = transformers.TrainingArguments(
    "trained", per_device_train_batch_size=2, learning_rate=0.01, use_cpu=True, report_to=[]
)
rows_per_device = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
# No shard_info: Trainer reads on one process, and hands the rows out itself.
dataset = tasks.Loader(
    arguments.data,
    {"targets": 128},
    tasks.CausalLM(pack=True),
    use_cached=True,
    shuffle=True,
    num_epochs=1,
    global_batch_size=rows_per_device * settings.world_size,
).as_torch(rows=True)
settings.max_steps = sum(1 for _ in dataset) // (rows_per_device * settings.world_size)

trainer = transformers.Trainer(tiny_model(arguments.vocabulary), settings, train_dataset=dataset)
trainer.train()
trainer.save_model()
