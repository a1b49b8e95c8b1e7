import collections
import csv
import functools
import itertools
import pathlib

import numpy as np
import pytest
import seqio
from hypothesis import given
from hypothesis import strategies as st

import tasks
from tasks import Mixture, rates
from tasks.mixing import formulas, schedule
from tests import helpers
from tests.helpers import text_task, texts

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
LETTERS = {"a": "a", "b": "é", "c": "語"}
TABLE_8 = helpers.ROOT.parent / "shared/unimax_table8.csv"
KEEP_ALL = lambda dataset: dataset.filter(lambda example: True)  # noqa: E731


def three_languages(tool, **arguments):
    """Their lengths and bytes to a character differ, so shares of examples, tokens and characters do."""
    lengths = np.random.default_rng(0).lognormal(0, 0.8, 1500)
    for (name, letter), mean, count in zip(
        LETTERS.items(), (60, 6, 12), (1500, 900, 100), strict=True
    ):
        text_task(
            name, [letter * int(1 + mean * length) for length in lengths[:count]], **arguments
        )
    tool("--enable_char_counts")


def delivered(mixture, lengths, unit):
    """Counts a long stream by the first byte of each character, or by every byte."""
    batches = itertools.islice(
        tasks.Loader(
            mixture, lengths, use_cached=True, shuffle=True, num_epochs=None, batch_size=1000
        ),
        40,
    )
    ids = np.concatenate([batch[name].ravel() for batch in batches for name in lengths])
    counts = np.bincount(ids[(ids >= 3) & (ids < 259)] - 3, minlength=256)
    totals = {
        name: counts[list(letter.encode())[: 1 if unit == "characters" else 3]].sum()
        for name, letter in LETTERS.items()
    }
    return {name: total / sum(totals.values()) for name, total in totals.items()}


@pytest.mark.parametrize(
    ("steps", "lengths"),
    [
        (None, {"targets": 48}),
        ([P.tokenize, CACHE, P.append_eos_after_trim], {"targets": 49}),
        (
            [P.tokenize, CACHE, tasks.preprocessors.span_corruption, P.append_eos],
            {"inputs": 32, "targets": 16},
        ),
        (
            [P.tokenize, CACHE, seqio.map_over_dataset(lambda x: {"targets": x["targets"][:24]})],
            {"targets": 48},
        ),
    ],
)
def test_characters_are_delivered_in_their_shares(tool, steps, lengths):
    three_languages(tool, preprocessors=steps, vocabulary=tasks.vocabulary("bytes", 10))
    mixture = Mixture("m", ["[abc]"], rates.Characters(temperature=3))
    roots = {name: helpers.stats(name)["targets_source_chars"] ** (1 / 3) for name in LETTERS}
    assert mixture.shares() == pytest.approx(
        {name: root / sum(roots.values()) for name, root in roots.items()}
    )
    assert delivered(mixture, lengths, "characters") == pytest.approx(mixture.shares(), rel=0.02)


def test_fixed_shares_of_tokens_in_nested_mixtures(tool):
    three_languages(tool, preprocessors=[P.tokenize, CACHE])
    mixture = Mixture(
        "m",
        [("a", 0.7), (Mixture("rest", [("b", 1), ("c", 2)], unit="tokens"), 0.3)],
        unit="tokens",
    )
    assert mixture.shares() == pytest.approx({"a": 0.7, "b": 0.1, "c": 0.2})
    assert delivered(mixture, {"targets": 30}, "tokens") == pytest.approx(
        mixture.shares(), rel=0.02
    )


def test_numbers_and_seqios_rates_share_examples_as_in_seqio(tool):
    three_languages(tool)
    by_characters = functools.partial(
        seqio.mixing_rate_num_characters, char_count_name="targets_chars", temperature=2
    )
    for rate in (3, seqio.mixing_rate_num_examples, by_characters, rates.Examples(2, 1000, 3)):
        plain = seqio.Mixture("plain", list(LETTERS), rate)
        expected = {task.name: plain.get_rate(task) / plain.total_rate for task in plain.tasks}
        mixture = Mixture("m", list(LETTERS), rate)
        assert mixture.shares() == pytest.approx(expected)
        assert mixture.get_rate(plain.tasks[0]) == pytest.approx(plain.get_rate(plain.tasks[0]))
    drawn = collections.Counter(
        text[0] for text in texts(mixture.get_dataset(None, use_cached=True).take(1000))
    )
    assert {name: drawn[letter] / 1000 for name, letter in LETTERS.items()} == pytest.approx(
        expected, abs=0.005
    )
    assert (
        rates.Tokens(temperature=2)(plain.tasks[0]) == helpers.stats("a")["targets_tokens"] ** 0.5
    )
    nested = Mixture("top", ["a", Mixture("bc", ["b", "c"], 1)], seqio.mixing_rate_num_examples)
    assert nested.shares() == pytest.approx({"a": 0.6, "b": 0.2, "c": 0.2})


@pytest.mark.skipif(not TABLE_8.exists(), reason="The paper's table is not part of the project.")
def test_table_8_of_the_unimax_paper():
    _, *table = csv.reader(TABLE_8.read_text().splitlines())
    sizes, by_temperature, by_unimax = np.array([row[1:] for row in table], float).T
    for weights, expected in (
        (formulas.unimax(sizes, 4653.056), by_unimax),
        (formulas.tempered(sizes, 3.33, None, 1), by_temperature),
    ):
        assert np.abs(100 * weights / weights.sum() - expected).max() <= 0.02


@given(st.lists(st.floats(1, 1e6), min_size=1), st.floats(0.01, 1))
def test_unimax_fills_to_one_level(caps, fraction):
    spent = formulas.unimax(np.array(caps), fraction * sum(caps))
    assert spent.sum() == pytest.approx(fraction * sum(caps))
    assert spent == pytest.approx(np.minimum(caps, spent.max()))


def test_unimax_caps_what_is_delivered(tool):
    three_languages(tool, preprocessors=[P.tokenize, CACHE])
    mixture = Mixture("m", list(LETTERS), rates.UniMax(9000, max_epochs=2))
    kept = sum(min(len(line), 10) for line in pathlib.Path("c.txt").read_text().split())
    assert mixture.shares(sequence_length={"targets": 30})["c"] == pytest.approx(2 * kept / 9000)
    assert delivered(mixture, {"targets": 30}, "characters")["c"] == pytest.approx(
        2 * kept / 9000, rel=0.02
    )
    total = sum(helpers.stats(name)["targets_chars"] for name in LETTERS)
    with pytest.raises(tasks.TaskcacheError, match=f"at most {total:,} "):
        Mixture("m", list(LETTERS), rates.UniMax(1e9)).shares()
    with pytest.raises(tasks.TaskcacheError, match="Use tasks.Mixture"):
        seqio.Mixture("plain", list(LETTERS), rates.UniMax(10)).get_dataset()


@given(st.lists(st.floats(1e-5, 1), min_size=1, max_size=9), st.integers(0, 99))
def test_the_schedule_holds_every_rate(weights, seed):
    shares = np.array(weights) / sum(weights)
    planned, rounds = schedule.Schedule([], 1, seed), []
    for number in range(6):
        drawn = planned.draw(dict(enumerate(shares)), 4096)
        counts = np.array([drawn.get(task, 0) for task in range(len(shares))])
        order = np.argsort(schedule.times(counts, counts, seed, number))
        rounds.append(np.repeat(np.arange(len(shares)), counts)[order])
    draws = np.concatenate(rounds)
    assert np.abs(np.bincount(draws, minlength=len(shares)) - shares * 6 * 4096).max() <= 1
    middle = np.bincount(draws[3000:5000], minlength=len(shares))
    assert np.abs(middle - shares * 2000).max() <= 3 + len(shares)


def test_phases_switch_at_their_points_and_tasks_read_on():
    text_task("a", [f"a{n:03}" for n in range(400)])
    text_task("b", ["bbbb"])
    tasks.load(
        gin_bindings=[
            "both/Mixture.tasks = [('a', 1), ('b', 1)]",
            "run/Phases.starts = {0: 'a', 1000: 'both', 3000: 'b'}",
        ]
    )
    seen = texts(seqio.get_mixture_or_task("run").get_dataset({"targets": 9}, seed=0).take(900))
    assert [
        sum(text[0] == "a" for text in part) for part in (seen[:200], seen[200:600], seen[600:])
    ] == [200, 200, 0]
    assert len(set(seen)) == 401
    assert seqio.get_mixture_or_task("run").shares(at=2000) == {"a": 0.5, "b": 0.5}
    assert tasks.report("run", {"targets": 9}, 4000).tasks[0].token_share == pytest.approx(0.5)


@pytest.mark.parametrize("steps", [None, [P.tokenize, CACHE, KEEP_ALL]])
def test_endings(tool, steps):
    text_task("few", ["a", "b"], preprocessors=steps)
    text_task("many", [str(n) for n in range(20)], preprocessors=steps)
    tool()
    read = {"sequence_length": None, "use_cached": True, "num_epochs": 1}
    assert len(set(texts(Mixture("m", [("few", 1), ("many", 1e-9)]).get_dataset(**read)))) == 22
    assert (
        4
        <= len(texts(Mixture("m", ["few", "many"], 1, stop_on_empty=True).get_dataset(**read)))
        <= 6
    )


@pytest.mark.parametrize("kind", ["cached", "uncached", "foreign"])
def test_a_tiny_task_never_ends_on_many_hosts(tool, kind):
    path = helpers.write("a.txt", list(range(13)))
    tasks.register(
        tasks.Task(
            "a",
            seqio.TextLineDataSource({"train": path}) if kind == "foreign" else tasks.Text(path),
            vocabulary="bytes",
            shuffle_buffer_size=2,
        )
    )
    tool()
    for host in (0, 15):
        dataset = Mixture("m", ["a"], 1).get_dataset(
            None, use_cached=kind == "cached", shard_info=seqio.ShardInfo(host, 16)
        )
        assert len(texts(dataset.take(40))) == 40


@pytest.mark.parametrize("declared", [False, True])
def test_a_task_that_a_filter_empties_is_an_error(tool, declared):
    def nothing(dataset):
        return dataset.filter(lambda example: False)

    text_task(
        "a",
        helpers.prose(500),
        preprocessors=[
            P.tokenize,
            CACHE,
            tasks.preprocessors.per_example(nothing) if declared else nothing,
        ],
    )
    tool()
    with pytest.raises(tasks.TaskcacheError, match="'a': It gives no examples"):
        Mixture("m", ["a"], 1).get_dataset(None, use_cached=True)
    with pytest.raises(tasks.TaskcacheError, match="'a': It gives no examples"):
        next(tasks.Loader("a", {"targets": 9}, use_cached=True, shuffle=True, num_epochs=None))


def test_hosts_that_share_a_seed_draw_differently():
    for name in "ab":
        text_task(name, [name] * 4)
    first, second = (
        texts(
            Mixture("m", ["a", "b"], 1)
            .get_dataset(None, seed=0, shard_info=seqio.ShardInfo(h, 2))
            .take(60)
        )
        for h in (0, 1)
    )
    assert first != second


def test_rates_without_a_cache(tool):
    text_task("unknown", ["x"])
    for name, size in (("a", 1), ("b", 3)):
        tasks.register(
            tasks.Task(
                name,
                seqio.TextLineDataSource({"train": "none"}, num_input_examples={"train": size}),
                vocabulary="bytes",
            )
        )
    assert Mixture("m", ["a", "b", ("unknown", 0)], rates.Examples()).shares() == {
        "a": 0.25,
        "b": 0.75,
    }
    with pytest.raises(tasks.TaskcacheError, match="python -m cache_tool --tasks=unknown"):
        Mixture("m", ["a", "unknown"], rates.Examples()).shares()


@pytest.mark.parametrize("steps", [None, [P.tokenize, KEEP_ALL, P.append_eos]])
def test_targets_only_mixes_with_pairs(steps):
    text_task("lm", ["x"], preprocessors=steps)
    tasks.register(
        tasks.Task(
            "qa",
            tasks.Table(helpers.write("a.csv", ["inputs,targets", "q,a"]), ["inputs", "targets"]),
            vocabulary="bytes",
        )
    )
    examples = helpers.plain(Mixture("m", ["lm", "qa"], 1).get_dataset(None, seed=0).take(2))
    assert sorted((example["inputs"], example["targets"]) for example in examples) == [
        ([1], [123, 1]),
        ([116, 1], [100, 1]),
    ]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a", -1)], "'a' the rate -1"),
        ([("a", lambda task: float("nan"))], "'a' the rate nan"),
        ([("a", 0)], "the rate 0: a"),
        ([("a", 1), ("a.*", 2)], "'a' twice"),
        ([("loop", 1)], "m -> loop -> m"),
        ([("a", 1), ("words", 1)], "'words' and 'a' have different vocabularies"),
        ([("a", 1), ("words", rates.Tokens())], "cannot be compared"),
        ([("wrds", 1)], "Did you mean 'words'"),
    ],
)
def test_mistakes_name_the_mixture_and_the_member(sentence_model, members, message):
    text_task("a", ["x"])
    text_task("words", ["x"], vocabulary=sentence_model)
    with pytest.raises(tasks.TaskcacheError, match=f"'m'.*{message}"):
        tasks.register(Mixture("loop", ["m"], 1), Mixture("m", members))
        seqio.get_mixture_or_task("m").get_dataset()
