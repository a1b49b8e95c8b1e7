"""The steps that a reader adds, so that each document has its converter's BOS, and only once."""

from tasks.core import chunks
from tasks.core.chunks import LOSS_MASK, Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.preprocessors.steps import chunk_step


@chunk_step
@stable_name("drop_bos")
def drop_bos(chunk: Chunk, feature: str, bos_id: int) -> Chunk:
    """Drops the BOS that a document came with, for a feature converter that adds one."""
    # A later step may cut `inputs` from the start of `targets`.
    name = feature if feature in chunk.schema.names else "targets"
    if name not in chunk.schema.names or not chunks.is_tokens(chunk.column(name).type):
        return chunk
    column = chunk.column(name)
    has_bos = chunks.starts_with(column, bos_id) & (chunks.lengths(column) > 1)
    names = {name, LOSS_MASK} & set(chunk.schema.names) if name == "targets" else {name}
    return chunks.with_columns(chunk, {n: chunks.without_first(chunk[n], has_bos) for n in names})


@chunk_step
@stable_name("add_bos")
def add_bos(chunk: Chunk, bos_id: int, may_have_it: bool) -> Chunk:
    """Starts the prompt with a BOS, or the document if there is none."""
    name = "inputs" if "inputs" in chunk.schema.names else "targets"
    if name not in chunk.schema.names or not chunks.is_tokens(chunk.column(name).type):
        raise TaskcacheError(f"CausalLM needs '{name}' as ids before any EOS is appended.")
    lacks = ~chunks.starts_with(chunk.column(name), bos_id) if may_have_it else None
    return chunks.with_columns(chunk, {name: chunks.prepended(chunk.column(name), bos_id, lacks)})


@chunk_step
@stable_name("join_to_prompt")
def join_to_prompt(chunk: Chunk, bos_id: int | None, eos_id: int | None) -> Chunk:
    """Drops an EOS at the end of `inputs`, and a BOS at the start of `targets`."""
    if not {"inputs", "targets"} <= set(chunk.schema.names):
        return chunk
    prompts, answers = chunk.column("inputs"), chunk.column("targets")
    if eos_id is not None:
        prompts = chunks.without_last(prompts, eos_id)
    if bos_id is not None:
        answers = chunks.without_first(answers, chunks.starts_with(answers, bos_id))
    return chunks.with_columns(chunk, {"inputs": prompts, "targets": answers})
