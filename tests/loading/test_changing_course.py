"""`set_state(allow=)`. The exact order through changes is held against the model in test_order.py."""

import collections
import itertools
import json
import re
import shutil

import pytest
import seqio

import tasks
from tasks import Mixture, rates
from tests import helpers
from tests.helpers import decode, write

pytestmark = pytest.mark.usefixtures("small_groups")


def add_lines(name, part, count):
    lines = [f"{name}{part}.{n:04}" + "x" * (n % 20) for n in range(count)]
    write(f"{name}/{part}.txt", lines)
    return lines


@pytest.fixture
def lines(tool, small_groups):
    for name in "abc":
        source = tasks.Text(f"{name}/*.txt")
        tasks.register(tasks.Task(name, source, vocabulary="bytes", shuffle_buffer_size=10))
    made = {name: add_lines(name, 0, 1000) for name in "abc"}
    tool()
    return made


def loader(members, state=None, allow=(), **changes):
    options = {"use_cached": True, "shuffle": True, "num_epochs": None, "global_batch_size": 4}
    mixture = Mixture("m", members) if isinstance(members, list) else members
    made = tasks.Loader(mixture, {"targets": 64}, seqio.LMFeatureConverter(), **options | changes)
    if state:
        made.set_state(json.loads(json.dumps(state, sort_keys=True)), allow)
    return made


def read(loader, steps=None):
    return [
        decode(tokens[ids == segment])
        for batch in itertools.islice(loader, steps)
        for tokens, ids in zip(
            batch["decoder_target_tokens"], batch["decoder_segment_ids"], strict=True
        )
        for segment in range(1, ids.max() + 1)
    ]


AB = [("a", 3), ("b", 1)]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("a", 6), ("b", 2)], []),
        ([("a", 1), ("b", 1)], ["rates"]),
        (Mixture("m", AB, unit="tokens"), ["rates"]),
        (tasks.Phases("p", {0: Mixture("m", AB), 9999: "b"}), ["rates"]),
        ([*AB, ("c", 5)], ["tasks"]),
        ([("a", 3), ("b", 0)], ["tasks"]),
        ([("a", 1), ("b", 1), ("c", 1)], ["rates", "tasks"]),
    ],
)
def test_a_change_is_refused_with_the_words_that_allow_it(lines, members, words):
    state = loader(AB).get_state()
    loader(members, state, words)
    for missing in words:
        with pytest.raises(tasks.TaskcacheError, match=re.escape(f"allow={words}")):
            loader(members, state, [word for word in words if word != missing])


def test_a_run_keeps_its_builds_until_it_is_allowed_the_new_data(tool, lines, caplog):
    by_size = [(name, rates.Tokens()) for name in "ab"]
    unbroken = loader(by_size, num_epochs=1)
    seen, state = read(unbroken, 40), unbroken.get_state()
    rest = read(unbroken)
    new = add_lines("a", 1, 500)
    stale = loader(by_size, num_epochs=1)
    with pytest.raises(tasks.TaskcacheError, match="'1.txt' is new"):
        next(stale)
    stale.set_state(state)
    assert read(stale) == rest and "goes on with its own builds" in caplog.text
    tool()
    assert read(loader(by_size, state, num_epochs=1)) == rest
    tool("clean", "--delete")
    with pytest.raises(tasks.TaskcacheError, match=r"appended to 'a'.*\n.*allow=\['data'\]"):
        loader(by_size, state, num_epochs=1)
    with pytest.raises(tasks.TaskcacheError, match="the rates have changed"):
        loader([(name, rates.Tokens(2)) for name in "ab"], state, ["data"], num_epochs=1)
    later = read(loader(by_size, state, ["data"], num_epochs=1))
    assert sorted(seen + later) == sorted(lines["a"] + lines["b"] + new)
    quarter = len(later) // 4
    for part in (later[quarter * n :][:quarter] for n in range(4)):
        assert 70 < sum(text.startswith("a1") for text in part) < 180


@pytest.mark.parametrize("steps", [0, 30, 100, 400])
def test_hosts_with_their_own_parts_lose_nothing_to_an_append(tool, lines, steps):
    """One host is an epoch ahead of the other."""
    hosts = [
        {
            "global_batch_size": None,
            "batch_size": 1,
            "shard_info": seqio.ShardInfo(host, 2),
            "seed": host,
        }
        for host in range(2)
    ]
    saving = [loader("a", **host) for host in hosts]
    seen = [read(each, count) for each, count in zip(saving, (steps, steps + 170), strict=True)]
    new = add_lines("a", 1, 301)
    tool()
    for texts, each, host in zip(seen, saving, hosts, strict=True):
        texts += read(loader("a", each.get_state(), ["data"], **host), 1500)
    counts = collections.Counter(text for texts in seen for text in texts)
    assert max(counts[text] for text in lines["a"]) - min(counts[text] for text in lines["a"]) <= 2
    assert min(counts[text] for text in new) >= 4


def test_other_changes_of_data_or_steps_are_refused_whatever_is_allowed(tool, lines):
    state, everything = loader("a").get_state(), ["rates", "tasks", "data"]
    task = seqio.TaskRegistry.get("a")
    with pytest.raises(tasks.TaskcacheError, match="preprocessors or output features of 'a'"):
        loader(task.replace(preprocessors=task.preprocessors[:-1]), state, everything)
    helpers.edit("a/0.txt", "a0.0001", "changed")
    tool()
    with pytest.raises(tasks.TaskcacheError, match="more has changed than files being appended"):
        loader("a", state, everything)
    with pytest.raises(tasks.TaskcacheError, match="allows no change"):
        loader(
            [("a", 1), ("b", 1)],
            loader(AB, use_cached=False).get_state(),
            everything,
            use_cached=False,
        )
    with pytest.raises(tasks.TaskcacheError, match="allow must be a list"):
        loader("a", state, "data")


def test_a_removed_task_finishes_its_group_and_reads_on_when_it_returns(lines):
    first = loader(AB, num_epochs=1)
    seen = read(first, 11)
    second = loader("a", first.get_state(), ["tasks"], num_epochs=1, task_ids=True)
    assert second.task_names == ["a", "b"]
    seen += read(second, 1)
    third = loader("a", second.get_state(), num_epochs=1)
    seen += (without := read(third, 30))
    assert {text[0] for text in without[:40]} == {"a", "b"} and {t[0] for t in without[-200:]} == {
        "a"
    }
    last = loader(AB, third.get_state(), ["tasks"], num_epochs=1)
    assert sorted(seen + read(last)) == sorted(lines["a"] + lines["b"])
    assert [counts["examples"] for counts in last.counts().values()] == [1000, 1000]


@pytest.mark.parametrize("gone", ["build", "definition"])
def test_a_removed_task_that_is_gone_loses_only_its_part_of_the_group(lines, caplog, gone):
    unbroken = loader([*AB, ("c", 1)], num_epochs=1)
    seen, state = read(unbroken, 11), unbroken.get_state()
    left = state["drawn"][1][0] - state["delivered"][1][0]
    shutil.rmtree("cache/b") if gone == "build" else seqio.TaskRegistry.remove("b")
    members = [("a", 3), ("c", 1)]
    resumed = loader(members, state, ["tasks"], num_epochs=1)
    assert left and f"of 'b' is gone, so its last {left} examples are dropped" in caplog.text
    later = read(resumed, 1)
    again = loader(members, resumed.get_state(), num_epochs=1, global_batch_size=5)
    later += read(again)
    assert later[-len(rest := read(resumed)) :] == rest
    assert sorted([text for text in seen if text[0] != "b"] + later) == sorted(
        lines["a"] + lines["c"]
    )


@pytest.mark.parametrize("early", [0, 2])
def test_a_pass_that_stopped_with_one_task_goes_on_without_it(lines, early):
    stopping = Mixture("m", [("a", 1), ("b", 4)], stop_on_empty=True)
    first = loader(stopping, num_epochs=1)
    seen = read(first, len(list(loader(stopping, num_epochs=1))) - early)
    alone = Mixture("m", [("a", 1)], stop_on_empty=True)
    seen += read(loader(alone, first.get_state(), ["tasks"], num_epochs=1))
    assert sorted(seen) == sorted(lines["a"] + lines["b"])


@pytest.mark.parametrize("unit", ["tokens", "characters"])
def test_a_new_phase_counts_from_the_start_of_the_run(tool, lines, unit):
    tool("--enable_char_counts")
    first = loader("a")
    seen = read(first, 50)
    phases = tasks.Phases("p", {0: "a", 30_000: "b"}, unit)
    seen += read(loader(phases, first.get_state(), ["rates", "tasks"]), 100)
    before = [text for text in seen if text[0] == "a"]
    assert sum(len(text) + (unit == "tokens") for text in before) == pytest.approx(30_000, rel=0.02)
    assert seen[: len(before)] == before
