import itertools
import json
import os
import threading
import time

import numpy as np
import pytest
import seqio
import tensorflow as tf
from seqio.utils import trim_and_pack_dataset

import tasks
from tasks import Loader
from tasks.cache.build import Build
from tasks.preprocessors import concatenate, span_corruption
from tests import helpers
from tests.helpers import decode, prose, text_task

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
LM, TRAIN, ONCE = (
    seqio.LMFeatureConverter,
    {"shuffle": True, "num_epochs": None},
    {"shuffle": True, "num_epochs": 1},
)


def segments(batches):
    for batch in batches:
        for tokens, ids in zip(
            batch["decoder_target_tokens"], batch["decoder_segment_ids"], strict=True
        ):
            yield from (decode(tokens[ids == segment]) for segment in range(1, ids.max() + 1))


def take(loader, count):
    return [
        {name: array.tolist() for name, array in batch.items()}
        for batch in itertools.islice(loader, count)
    ]


def test_packing_fills_rows_and_loses_nothing():
    lines = prose(3000)
    text_task("t", lines)
    loader = Loader("t", {"targets": 512}, LM(), batch_size=7, **ONCE)
    batches = list(loader)
    assert sorted(segments(batches)) == sorted(lines)
    weights = np.concatenate([batch["decoder_loss_weights"] for batch in batches])
    assert len(weights) % 7 == 0
    assert weights[weights.any(axis=1)].mean() > 0.985
    assert loader.counts() == {
        "t": {"examples": len(lines), "tokens": weights.sum(), "trimmed_tokens": 0}
    }


def test_id_0_is_a_token():
    source = seqio.FunctionDataSource(
        lambda split, shuffle_files: tf.data.Dataset.from_tensors({"targets": [0, 7, 0, 8]}).repeat(
            2
        ),
        ["train"],
    )
    task = seqio.Task(
        "t", source, {"targets": seqio.Feature(seqio.PassThroughVocabulary(9), add_eos=False)}
    )
    (row,) = Loader(task, {"targets": 9}, LM(), **ONCE)
    assert row["decoder_segment_ids"].tolist() == [1, 1, 1, 1, 2, 2, 2, 2, 0]
    assert row["decoder_loss_weights"].tolist() == [1] * 8 + [0]


@pytest.mark.parametrize("count", [2, 500])
@pytest.mark.parametrize("batching", [{"batch_size": 3}, {"max_tokens": 400}])
def test_on_a_finite_pass_hosts_take_equal_steps_and_share_everything(
    small_groups, count, batching
):
    text_task("t", prose(count))
    converter = LM(pack="batch_size" in batching)
    hosts = [
        list(
            Loader(
                "t",
                {"targets": 200},
                converter,
                seed=h,
                shard_info=seqio.ShardInfo(h, 4),
                **batching,
                **ONCE,
            )
        )
        for h in range(4)
    ]
    assert len({len(batches) for batches in hosts}) == 1
    tokens = np.concatenate(
        [
            b["decoder_target_tokens"][b["decoder_loss_weights"] == 1]
            for batches in hosts
            for b in batches
        ]
    )
    assert sorted(
        decode(line) for line in np.split(tokens, np.flatnonzero(tokens == 1)[:-1])
    ) == sorted(prose(count))


@seqio.map_over_dataset(num_seeds=1)
def random_cut(example, seed):
    return {"targets": example["targets"][tf.random.stateless_uniform([], seed, 0, 5, tf.int32) :]}


class OwnConverter(LM):
    pass


@pytest.mark.parametrize(
    ("steps", "converter", "options", "replays"),
    [
        ([P.append_eos], LM(), {"batch_size": 5}, False),
        (
            [P.append_eos],
            LM(),
            {"batch_size": 2, "num_epochs": 2, "shard_info": seqio.ShardInfo(1, 2)},
            False,
        ),
        ([P.append_eos], LM(pack=False), {"max_tokens": 300}, False),
        ([P.append_eos, concatenate], LM(), {"batch_size": 5}, False),
        ([span_corruption, P.append_eos], seqio.EncDecFeatureConverter(), {"batch_size": 5}, False),
        ([random_cut], LM(), {"batch_size": 5}, False),
        ([P.append_eos], None, {"batch_size": 9, "use_cached": False}, True),
        ([random_cut, lambda dataset: dataset.skip(1)], LM(), {"batch_size": 5}, True),
        ([P.append_eos], OwnConverter(), {"batch_size": 5}, True),
    ],
)
def test_a_restored_loader_gives_the_batches_of_an_unbroken_one(
    tool, small_groups, steps, converter, options, replays
):
    for name, lines in (("a", prose(400)), ("b", prose(600)[-30:])):
        text_task(
            name,
            lines,
            preprocessors=[P.tokenize, CACHE, *steps],
            vocabulary=tasks.vocabulary("bytes", 10),
            shuffle_buffer_size=20,
        )
    tool()
    lengths = dict.fromkeys(converter.TASK_FEATURES if converter else ["targets"], 80)
    mixture = tasks.Mixture("m", [("a", 3), ("b", 1)])
    unbroken, restored = (
        Loader(mixture, lengths, converter, **{"use_cached": True, **TRAIN, **options})
        for _ in range(2)
    )
    states, batches = [], []
    for _ in range(120):
        states.append(json.dumps(unbroken.get_state()))
        batches += take(unbroken, 1)
    assert restored.resumes_by_replay == replays
    assert len(states[-1]) < 3500
    for start in (0, 41, 97):
        restored.set_state(json.loads(states[start]))
        assert take(restored, 120 - start) == batches[start:]
        assert restored.get_state() == unbroken.get_state()


def test_an_uncached_task_resumes_in_a_late_window(small_groups, sizes):
    sizes(piece_bytes=1000)
    text_task("t", prose(1500))
    saving, restored = (Loader("t", {"targets": 128}, batch_size=100, **ONCE) for _ in range(2))
    take(saving, 12)
    restored.set_state(saving.get_state())
    assert take(restored, 99) == take(saving, 99) != []


def test_a_batch_that_is_interrupted_comes_again(small_groups, monkeypatch):
    def interrupt(parts):
        raise KeyboardInterrupt

    text_task("t", prose(200))
    unbroken, loader = (Loader("t", {"targets": 128}, LM(), batch_size=7, **ONCE) for _ in range(2))
    first = take(loader, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tasks.batching.padding.joined_rows", interrupt)
        next(loader)
    assert first + take(loader, 99) == take(unbroken, 99)
    assert loader.counts() == unbroken.counts()


def test_a_state_works_in_a_new_process(tool):
    helpers.write("a.txt", prose(300))
    helpers.write_code(
        "run.py",
        """
        import seqio, tasks

        @tasks.provider({"targets": tasks.input_types.text()})
        def lines(settings, name):
            yield from open(name)

        tasks.register(tasks.Task("a", tasks.Provider(lines, "a.txt"), vocabulary="bytes"))
        loader = tasks.Loader("a", {"targets": 64}, seqio.LMFeatureConverter(), shuffle=True, num_epochs=None, batch_size=8)
    """,
    )
    loader = __import__("run").loader
    take(loader, 400)
    code = f"from run import *; loader.set_state({loader.get_state()!r}); print(next(loader)['decoder_target_tokens'].tolist())"
    out, err = helpers.python("-c", code)
    assert json.loads(out) == next(loader)["decoder_target_tokens"].tolist()
    assert "resumes by replay" in err


def test_resuming_late_reads_no_more_than_resuming_early(tool, small_groups, monkeypatch):
    text_task("t", prose(3000), shuffle_buffer_size=20)
    tool()
    loader = Loader("t", {"targets": 80}, LM(), use_cached=True, batch_size=8, **TRAIN)
    take(loader, 1500)
    state = loader.get_state()
    loader.close()
    blocks, read = [], Build.blocks
    monkeypatch.setattr(
        Build, "blocks", lambda *arguments: blocks.extend(arguments[2]) or read(*arguments)
    )
    loader.set_state(state)
    next(loader)
    assert 0 < len(blocks) < 50


def test_a_state_from_something_else_is_refused(tool):
    task = text_task("t", ["x", "y"])
    tool()

    def make(task=task, **changes):
        return Loader(
            task,
            {"targets": 8},
            **{"feature_converter": LM(), "use_cached": True, **TRAIN, **changes},
        )

    state = make().get_state()
    for loader, reason in (
        (make(seed=1), "seed=0"),
        (make(shard_info=seqio.ShardInfo(0, 2)), "num_shards=1"),
        (make(feature_converter=LM(pack=False)), "feature converter"),
        (make(task.replace(preprocessors=task.preprocessors[:-1])), "preprocessors"),
    ):
        with pytest.raises(tasks.TaskcacheError, match=reason):
            loader.set_state(state)
    with pytest.raises(tasks.TaskcacheError, match="Upgrade"):
        make().set_state({**state, "version": 3})
    helpers.write("t.txt", ["x", "z"])
    tool()
    tool("clean", "--delete")
    with pytest.raises(tasks.TaskcacheError, match="the data"):
        make().set_state(state)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"shard_info": seqio.ShardInfo(1, 2)}, "shard_index=0"),
        ({"batch_size": 3}, "batch_size=2"),
        ({"task_feature_lengths": {"targets": 9}}, "task_feature_lengths="),
        ({"shuffle": False}, "shuffle=True"),
        ({"rate": 2}, "the rates"),
        ({"lines": ["x", "y", "z"]}, "the data"),
    ],
)
def test_a_state_of_another_host_shape_rate_or_source_is_refused(changes, reason):
    text_task("a", ["x"])
    text_task("b", ["x"])

    def make(rate=1, lines=("x", "y"), **changes):
        helpers.write("a.txt", list(lines))
        options = {"task_feature_lengths": {"targets": 8}, "batch_size": 2, **TRAIN}
        options |= {"shard_info": seqio.ShardInfo(0, 2), **changes}
        return Loader(tasks.Mixture("m", [("a", rate), ("b", 1)]), **options)

    state = make().get_state()
    make().set_state(state)
    with pytest.raises(tasks.TaskcacheError, match=reason):
        make(**changes).set_state(state)


def test_token_budgets():
    text_task("t", prose(3000))
    batches = [
        b["decoder_loss_weights"]
        for b in Loader("t", {"targets": 128}, LM(pack=False), max_tokens=1024, **ONCE)
    ]
    widths = [batch.shape[1] for batch in batches]
    assert max(batch.size for batch in batches) <= 1024
    assert sum(batch.sum() for batch in batches) > 0.95 * sum(batch.size for batch in batches)
    assert widths[:20] not in (sorted(widths[:20]), sorted(widths[:20])[::-1])
    rounded = Loader(
        "t", {"targets": 128}, LM(pack=False), max_tokens=1024, round_shapes=True, **ONCE
    )
    assert {batch["decoder_loss_weights"].shape for batch in rounded} <= {
        (1024 // width, width) for width in (8, 16, 32, 64, 128)
    }


def test_trimmed_tokens_are_counted():
    text_task("t", ["abcdefgh", "ab"], preprocessors=[P.tokenize, P.append_eos_after_trim])
    loader = Loader("t", {"targets": 4}, LM(), **ONCE)
    list(loader)
    assert loader.counts() == {"t": {"examples": 2, "tokens": 7, "trimmed_tokens": 5}}


def test_an_untrimmed_example_over_its_length_is_refused():
    text_task("t", ["abcdefgh"], preprocessors=[P.tokenize])
    with pytest.raises(tasks.TaskcacheError, match="has 8 tokens, over its length of 4"):
        next(Loader("t", {"targets": 4}, LM(), trim_output_features=False, **ONCE))


def test_an_error_never_passes_for_the_end_and_threads_stop():
    tasks.register(
        tasks.Task("bad", tasks.Text(helpers.write("bad.txt", b"ok\n\xff\n")), vocabulary="bytes")
    )
    text_task("t", ["x"])
    before = set(threading.enumerate())
    loader = Loader("bad", {"targets": 4}, LM(), **ONCE)
    for _ in range(2):
        with pytest.raises(tasks.TaskcacheError, match="line 2"):
            next(loader)
    with Loader("t", {"targets": 4096}, LM(pack=False), **TRAIN) as loader:
        next(loader)
    assert set(threading.enumerate()) <= before


def test_as_dataset_gives_the_same_batches():
    text_task("t", prose(50))
    loader = Loader("t", {"targets": 128}, LM(), batch_size=4, **ONCE)
    next(loader)
    dataset = loader.as_dataset()
    assert dataset.element_spec["decoder_positions"] == tf.TensorSpec([4, 128], tf.int32)
    # The second pass comes after the loader has moved on.
    assert helpers.plain(dataset) == take(loader, 99) == helpers.plain(dataset)


@pytest.mark.parametrize(
    ("converter", "options"),
    [
        (LM(), {"batch_size": 256}),
        (LM(pack=False), {"max_tokens": 256}),
        (None, {"batch_size": 3}),
        (None, {}),
    ],
)
def test_as_dataset_with_large_varying_and_single_rows(converter, options):
    text_task("t", prose(600))
    loader = Loader("t", {"targets": 128}, converter, **options, **ONCE)
    assert helpers.plain(loader.as_dataset()) == take(loader, 9999)


def test_the_pieces_of_a_tiny_task_come_in_a_new_order_each_epoch():
    text_task("t", ["abcdefghijklmnopqrstuvw"])
    pieces = [decode(row["targets"]) for row in take(Loader("t", {"targets": 2}, **TRAIN), 24)]
    assert sorted(pieces[:12]) == sorted(pieces[12:])
    assert pieces[:12] != pieces[12:]


def test_tiny_epochs_keep_their_order_and_resume_anywhere(tool):
    text_task("t", prose(13))
    tool()

    def make(host):
        return Loader(
            "t", {"targets": 128}, use_cached=True, shard_info=seqio.ShardInfo(host, 4), **TRAIN
        )

    # Parts of 3, 3, 3 and 4 examples rotate, so that four epochs give a host all of them.
    texts = [decode(row["targets"]) for row in take(make(1), 130)]
    assert all(
        sorted(texts[start : start + 13]) == sorted(prose(13)) for start in range(0, 130, 13)
    )
    assert len({decode(row["targets"]) for host in range(4) for row in take(make(host), 3)}) == 12
    saving, restored = make(2), make(2)
    take(saving, 3001)
    restored.set_state(saving.get_state())
    assert take(restored, 100) == take(saving, 100)


@pytest.mark.parametrize("count", [5, 1000])
def test_joining_documents_after_a_map_loses_nothing_and_fills_every_window(count):
    steps = [seqio.map_over_dataset(lambda example: example), P.tokenize, P.append_eos, concatenate]
    task = text_task("t", ["0123456789"] * count, preprocessors=steps)
    expected = [2048] * (count * 11 // 2048) + [count * 11 % 2048]
    assert [
        int(row["targets_lengths"]) for row in Loader(task, {"targets": 2048}, **ONCE)
    ] == expected
    assert [len(example["targets"]) for example in task.get_dataset({"targets": 2048})] == expected


def test_a_state_saved_after_a_resume_resumes_too(tool, small_groups):
    text_task(
        "t", prose(900), preprocessors=[P.tokenize, CACHE, concatenate], shuffle_buffer_size=20
    )
    tool()
    loaders = [
        Loader("t", {"targets": 80}, LM(), use_cached=True, batch_size=5, **TRAIN) for _ in range(3)
    ]
    take(loaders[0], 70)
    for saving, restored in itertools.pairwise(loaders):
        restored.set_state(saving.get_state())
        assert take(restored, 1) == take(saving, 1)
    assert (
        helpers.plain(loaders[2].as_dataset().take(30))
        == take(loaders[2], 30)
        == take(loaders[0], 31)[1:]
    )


def test_another_converter_sees_every_feature_and_its_empty_batches_keep_their_shape():
    class Watching(LM):
        def _convert_features(self, dataset, lengths):
            assert "targets_pretokenized" in dataset.element_spec
            return super()._convert_features(dataset, lengths)

    text_task("t", ["x"])
    (batch,) = Loader(
        "t", {"targets": 16}, Watching(), batch_size=8, shard_info=seqio.ShardInfo(1, 2), **ONCE
    )
    assert batch["decoder_loss_weights"].tolist() == [[0] * 16] * 8


def test_closing_does_not_wait_for_the_next_group():
    """The first group is about 1,300 of these examples, and the second 2,600."""
    lines = itertools.count()

    def endless():
        for line in lines:
            time.sleep(0.003 * (line > 1600))
            yield {"targets": [5] * 100}

    def read(split, shuffle_files):
        return tf.data.Dataset.from_generator(
            endless, output_signature={"targets": tf.TensorSpec([None], tf.int32)}
        )

    features = {"targets": seqio.Feature(seqio.PassThroughVocabulary(256), add_eos=False)}
    task = tasks.Task("t", seqio.FunctionDataSource(read, ["train"]), features, [])
    with Loader(task, {"targets": 100}, LM(), shuffle=False, num_epochs=1) as loader:
        next(loader)
    assert next(lines) < 3200


def ids_task(examples, **features):
    signature = {name: tf.TensorSpec([None], tf.int32) for name in examples[0]}
    source = seqio.FunctionDataSource(
        lambda split, shuffle_files: tf.data.Dataset.from_generator(
            examples.__iter__, output_signature=signature
        ),
        ["train"],
    )
    feature = seqio.Feature(seqio.PassThroughVocabulary(99), add_eos=False)
    return seqio.Task("ids", source, dict.fromkeys(signature, feature) | features)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    "example",
    [
        ([5, 6], []),
        ([], [7]),
        ([5, 6, 5, 6, 5], [7]),
        ([5], [7] * 6),
        ([5] * 9, [7]),
        ([5] * 4, [7] * 9),
    ],
)
def test_prefix_lm_is_seqios_on_empty_and_overlong_features(example, pack):
    task = ids_task([dict(zip(["inputs", "targets"], example, strict=True))])
    converter = seqio.PrefixLMFeatureConverter(pack=pack, apply_length_check=False)
    arguments = task, {"inputs": 3, "targets": 4}, converter
    options = {"shuffle": False, "num_epochs": 1, "trim_output_features": False}
    (expected,) = helpers.plain(seqio.get_dataset(*arguments, **options))
    if pack and not example[1]:  # There seqio puts loss on padding.
        assert expected["decoder_loss_weights"] == [0, 0, 1, 0, 0, 0, 0]
        expected |= {"decoder_loss_weights": [0] * 7, "decoder_causal_attention": [1, 1] + [0] * 5}
    assert take(Loader(*arguments, **options), 9) == [expected]


@pytest.mark.parametrize("converter", [LM(), OwnConverter(), seqio.DecoderFeatureConverter()])
def test_a_converter_that_would_drop_the_prompts_is_refused(converter):
    task = ids_task([{"inputs": [5], "targets": [6]}])
    with pytest.raises(tasks.TaskcacheError, match="PrefixLMFeatureConverter"):
        Loader(task, {"targets": 4}, converter, **ONCE)


@pytest.mark.parametrize("shift", [0, 1])
def test_seqios_packer_is_refused_a_feature_with_real_zeros(shift):
    class Masked(LM):
        def _convert_features(self, dataset, lengths):
            masked = dataset.map(
                lambda x: {**x, "mask": tf.cast(x["targets"] < 7, tf.int32) + shift}
            )
            packed = trim_and_pack_dataset(masked, dict.fromkeys(["targets", "mask"], 6))
            return packed.map(
                lambda x: {
                    **self._convert_example(x),
                    "decoder_loss_weights": tf.maximum(x["mask"] - shift, 0),
                }
            )

    loader = Loader(ids_task([{"targets": [5, 8]}] * 2), {"targets": 6}, Masked(), **ONCE)
    if shift:
        assert next(loader)["decoder_loss_weights"].tolist() == [1, 0, 1, 0, 0, 0]
    else:
        with pytest.raises(tasks.TaskcacheError, match="^Masked packs .* 'mask' holds a real 0"):
            next(loader)


@pytest.mark.parametrize("kind", [tasks.Text, seqio.TextLineDataSource])
def test_an_uncached_state_is_refused_for_other_files_of_the_same_size(kind):
    def make(name, lines):
        task = tasks.Task("t", kind({"train": helpers.write(name, lines)}), vocabulary="bytes")
        return Loader(task, {"targets": 8}, **TRAIN)

    state = make("a.txt", ["x", "y"]).get_state()
    make("moved.txt", ["x", "y"]).set_state(state)
    with pytest.raises(tasks.TaskcacheError, match="files"):
        make("b.txt", ["y", "z"]).set_state(state)


def test_a_started_loader_is_an_error_in_a_forked_child():
    loader = Loader(text_task("t", ["x"]), {"targets": 8}, **TRAIN)
    next(loader)
    if not (child := os.fork()):
        try:
            next(loader)
        except tasks.TaskcacheError as error:
            os._exit(int("forked" not in str(error)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
