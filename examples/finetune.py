"""Trains for one epoch with transformers' Trainer, on any number of processes.

torchrun --nproc-per-node=2 examples/finetune.py --data=chat
"""

import argparse

import torch
import transformers
from tiny_model import tiny_model

import tasks

parser = argparse.ArgumentParser()
parser.add_argument("--definitions", default="my_tasks.py")
parser.add_argument("--data", required=True, help="a task or mixture")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tiny", action="store_true", help="train a tiny new model in its place")
arguments = parser.parse_args()

tasks.load(modules=arguments.definitions)
settings = transformers.TrainingArguments(
    "trained",
    per_device_train_batch_size=2,
    use_cpu=not torch.cuda.is_available(),
    report_to=[],
    logging_steps=1,
    save_strategy="no",
    ddp_find_unused_parameters=False,
)
rows_per_device = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
# No shard_info: Trainer reads on one process, and hands the rows out itself.
dataset = tasks.Loader(
    arguments.data,
    {"targets": 256},
    tasks.CausalLM(pack=True),
    use_cached=True,
    shuffle=True,
    num_epochs=1,
    global_batch_size=rows_per_device * settings.world_size,
).as_torch(rows=True)
# One pass counts the steps of an epoch. The next loop over the dataset starts again.
settings.max_steps = sum(1 for _ in dataset) // (rows_per_device * settings.world_size)

load = tiny_model if arguments.tiny else transformers.AutoModelForCausalLM.from_pretrained
trainer = transformers.Trainer(
    load(arguments.model),
    settings,
    train_dataset=dataset,
    processing_class=transformers.AutoTokenizer.from_pretrained(arguments.model),
    data_collator=transformers.default_data_collator,  # The rows are padded already.
)
trainer.train()
trainer.save_model()
