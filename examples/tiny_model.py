"""A Llama small enough to train on a laptop, for the other examples."""

import torch
import transformers

import tasks


def tiny_model(vocabulary: str) -> transformers.PreTrainedModel:
    """For a real run, use `AutoModelForCausalLM.from_pretrained`, and set `use_cache` likewise."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=tasks.vocabulary(vocabulary).vocab_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,  # With a cache, attention would cross from one document to the next.
    )
    return transformers.LlamaForCausalLM(config)
