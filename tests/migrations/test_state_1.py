"""The archive has states and checkpoints that release 0.1.0 saved. It must never be written again."""

import importlib
import itertools
import json
import pathlib
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tasks
from tests import helpers

EXAMPLES = 4500


@pytest.fixture
def runs(project, sizes):
    sizes(group_tokens=1, group_slots=32)  # Packing reorders examples within a group.
    for name in ("format_1_large", "state_1"):
        shutil.unpack_archive(helpers.ROOT / f"tests/migrations/{name}.tar.xz", filter="data")
    return importlib.import_module("runs")


def saved(name):
    """For each host: its state, the tokens that it had delivered, and how often each example."""
    return json.loads(pathlib.Path("states.json").read_text())[name]


def resumed(runs, name, host=0):
    """Through the state that this release makes of it."""
    first, second = runs.loader(name, host), runs.loader(name, host)
    first.set_state(saved(name)[host]["state"])
    second.set_state(json.loads(json.dumps(first.get_state())))
    return second


def tokens_of(batch):
    return batch.get("decoder_target_tokens", batch.get("targets"))


def examples_in(batches):
    rows = (row for batch in batches for row in tokens_of(batch))
    texts = (bytes((row[row > 0].clip(3) - 3).astype(np.uint8)) for row in rows)
    starts = (start for text in texts for start in re.findall(rb"(?:^|\0)(\d) (\d+) [lL]", text))
    return (int(file) * 1500 + int(line) for file, line in starts)


def before(name, host=0):
    return np.array(list(map(int, saved(name)[host]["seen"])))


@pytest.mark.parametrize(
    ("name", "most_again", "logged"),
    [
        ("in order", 1100, "about 1,048,576 tokens, 1,0"),
        ("uncached", 2000, "an epoch of 'large'"),
        ("replayed", 2700, "2,069 examples of 'plain'"),
        ("own converter", 3000, "167 rows and 2,833 examples"),
    ],
)
def test_a_finite_run_skips_nothing_and_says_what_comes_again(
    runs, caplog, name, most_again, logged
):
    counts = before(name) + np.bincount([*examples_in(resumed(runs, name))], minlength=EXAMPLES)
    assert counts.min() == 2 and counts.sum() <= 2 * EXAMPLES + most_again
    assert logged in caplog.text


def test_joined_documents_lose_no_token(runs):
    total = 2 * sum(len(text) + 1 for part in range(3) for text in runs.large.texts(part))
    later = sum(np.count_nonzero(tokens_of(batch)) for batch in resumed(runs, "joined"))
    assert 0 <= saved("joined")[0]["tokens"] + later - total < 2_500_000


def test_an_endless_run_finishes_its_epoch_first(runs):
    unseen = set(np.flatnonzero(before("cached") == 0))
    assert unseen <= set(itertools.islice(examples_in(resumed(runs, "cached")), len(unseen) + 1300))


@pytest.mark.parametrize("name", ["hosts", "uncached hosts"])
def test_hosts_in_different_epochs_keep_their_parts(runs, name):
    """Host 0 is in its first epoch, and host 1 in its second. Each has half of an epoch."""
    first = list(itertools.islice(examples_in(resumed(runs, name, 0)), EXAMPLES + 300))
    second = list(itertools.islice(examples_in(resumed(runs, name, 1)), EXAMPLES // 2 + 300))
    later = np.bincount(first + second, minlength=EXAMPLES)
    assert (before(name, 0) + before(name, 1) + later).min() >= 2


def test_hosts_that_share_a_finite_pass_start_it_again_together(runs, caplog):
    hosts = [list(resumed(runs, "finite hosts", host)) for host in range(2)]
    assert len(hosts[0]) == len(hosts[1]) and "all of the pass so far" in caplog.text
    assert sorted(examples_in(hosts[0] + hosts[1])) == list(range(EXAMPLES))


def test_a_run_stays_in_its_phase(runs):
    loader = resumed(runs, "phases")
    before = loader.counts()["wiki_de"]["examples"]
    next(loader)
    assert loader.counts()["wiki_de"]["examples"] > before > 0


def test_other_arguments_and_a_holdout_that_has_moved_are_refused(runs):
    with pytest.raises(tasks.TaskcacheError, match="seed=1"):
        runs.loader("hosts", 0).set_state(saved("hosts")[1]["state"])
    with pytest.raises(tasks.TaskcacheError, match="holdout_key="):
        resumed(runs, "holdout")
    task = runs.held_out()
    runs.held_out = lambda: task.replace(source=task.source.replace(holdout_key=["targets", "id"]))
    assert list(resumed(runs, "holdout"))


@pytest.mark.parametrize("name", ["wiki_de", "mix"])
def test_a_checkpoint_of_an_iterator_fails_and_lands_nowhere_else(runs, name):
    iterator = iter(runs.dataset(name))
    tf.train.Checkpoint(it=iterator).read(f"checkpoints/{name}")
    with pytest.raises(tf.errors.OpError, match="checkpoint is from a release"):
        list(itertools.islice(iterator, 20_000))
