"""The steps that a request runs: the task's own, and those that its converter and mask need."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import seqio

from tasks.bridge.descriptions import TaskDescription
from tasks.errors import TaskcacheError
from tasks.preprocessors import objectives, starts, steps, tokens
from tasks.preprocessors.loss_masks import fit_turns, has_mask
from tasks.preprocessors.running import Steps
from tasks.preprocessors.steps import Preprocessor, Trait
from tasks.reading.request import Request
from tasks.vocabularies import markers

_BARE_TOKENIZERS = (tokens.tokenize_text, seqio.preprocessors.tokenize)
_CUTTING = (tokens.split_long, objectives.concatenate, objectives.prefix_lm)


def features_of(task: TaskDescription, request: Request) -> Mapping[str, seqio.Feature]:
    """The output features as the steps are to see them."""
    features = task.output_features
    if not request.is_causal or "inputs" not in features:
        return features
    return {**features, "inputs": dataclasses.replace(features["inputs"], add_eos=False)}


def steps_of(
    task: TaskDescription, request: Request
) -> tuple[list[Preprocessor], list[Preprocessor]]:
    """Those before the cache, and those after it."""
    before, after = list(task.steps_before_cache), list(task.steps_after_cache)
    if request.is_preview:
        before = list(Steps(before, {}).without_build_steps().steps)
    if request.stops_at_tokenizer:
        kept = [*itertools.takewhile(lambda step: not steps.is_tokenizer(step), before + after)]
        return kept[: len(before)], kept[len(before) :]
    if request.added_bos and _may_have_own_bos(task, request.added_bos[1]):
        feature, bos_id = request.added_bos
        drop = functools.partial(starts.drop_bos, feature=feature, bos_id=bos_id)
        after.insert(_after_tokenizer(after), drop)
    if has_mask(task.output_features):
        _check_keep_mask(task, after)
        after += [] if after[-1:] == [tokens.append_eos_and_fit] else [fit_turns]
    elif request.is_causal and "targets" in task.output_features:
        after = _for_causal_lm(task, before, after)
    if request.trim and request.sequence_length:
        after.append(tokens.trim)
    return before, after


def _after_tokenizer(some: Sequence[Preprocessor]) -> int:
    return max((n + 1 for n, step in enumerate(some) if steps.is_tokenizer(step)), default=0)


def _cuts(step: Preprocessor) -> bool:
    return steps.function_and_keywords(step)[0] in _CUTTING or objectives.makes_inputs(step)


def _may_have_own_bos(task: TaskDescription, bos_id: int) -> bool:
    """Whole documents only: a window of joined ones may start with any token."""
    vocabularies = (feature.vocabulary for feature in task.output_features.values())
    may_start = any(markers.may_start_with(vocabulary, bos_id) for vocabulary in vocabularies)
    may_start = may_start or has_mask(task.output_features)
    return may_start and not any(map(objectives.joins_documents, task.steps_after_cache))


def _check_keep_mask(task: TaskDescription, after: Sequence[Preprocessor]) -> None:
    for step in after:
        is_default = steps.function_and_keywords(step)[0] is tokens.append_eos_and_fit
        if _cuts(step) or (steps.has_trait(step, Trait.APPENDS_EOS) and not is_default):
            raise TaskcacheError(
                f"The step '{steps.name_of(step)}' would part its tokens from their loss mask.",
                remedy="End the steps with tasks.preprocessors.append_eos_and_fit.",
                task=task.name,
            )


def _for_causal_lm(
    task: TaskDescription, before: list[Preprocessor], after: list[Preprocessor]
) -> list[Preprocessor]:
    """The BOS comes before documents are cut to length, so that only their first piece has it."""
    vocabulary = task.output_features["targets"].vocabulary
    place = _after_tokenizer(after)
    while place < len(after) and not (
        _cuts(after[place]) or steps.has_trait(after[place], Trait.APPENDS_EOS)
    ):
        place += 1
    earlier = before + after[:place]
    # Where only our tokenizer made the ids, no look at them is needed, and lengths suffice.
    function, keywords = steps.function_and_keywords(earlier[-1] if earlier else None)
    are_bare = function in _BARE_TOKENIZERS and not keywords.get("with_eos")
    may_have_own = not are_bare or markers.matches_special_tokens(vocabulary)
    bos_id, added = markers.added_start_id(vocabulary), []
    if bos_id is not None:
        added.append(functools.partial(starts.add_bos, bos_id=bos_id, may_have_it=may_have_own))
    if "inputs" in task.output_features and not are_bare:
        ends = {"bos_id": bos_id, "eos_id": vocabulary.eos_id}
        added.append(functools.partial(starts.join_to_prompt, **ends))
    has_own_way = task.has_own_get_dataset or task.has_own_reading
    if has_own_way and (added or "inputs" in task.output_features):
        raise TaskcacheError(
            "Its class reads in its own way, so CausalLM cannot place its BOS and EOS.",
            remedy="Give its get_dataset to CausalLM(vocabulary=...) yourself.",
            task=task.name,
        )
    return [*after[:place], *added, *after[place:]]
