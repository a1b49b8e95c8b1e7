import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
# Cloud clients and TFDS would otherwise look for credentials and public copies.
os.environ.update(
    NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1"
)
# gcsfs would ask a second service what kind of bucket it has.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"

import dataclasses
import gc
import sys

import hypothesis
import pytest
import sentencepiece
import seqio
import tensorflow_datasets as tfds

from tasks.reading import sizes as order_sizes
from tests import helpers

# The collector would scan the libraries' objects again and again.
gc.freeze()
gc.set_threshold(20_000)
tfds.core.utils.gcs_utils._is_gcs_disabled = True
hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=hypothesis.HealthCheck,
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Each test works in an empty folder, with empty registries and a default cache folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("TASKCACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path
    helpers.forget_definitions(tmp_path)
    seqio.set_tfds_data_dir_override(None)


@pytest.fixture
def sizes(monkeypatch):
    """Changes the sizes that new readers take, and those of a new cache's blocks."""

    def change(block_bytes=1024, **changes):
        monkeypatch.setattr(
            order_sizes, "DEFAULT", dataclasses.replace(order_sizes.DEFAULT, **changes)
        )
        monkeypatch.setattr("cache_tool.building.pass_two._BLOCK_BYTES", block_bytes)

    return change


@pytest.fixture
def small_windows(sizes):
    sizes(window_tokens=2000, least_window_tokens=2000, pooled_bytes=0, kept_bytes=1000)


@pytest.fixture
def small_groups(sizes, small_windows):
    sizes(first_group_tokens=2000, group_tokens=2000, first_group_slots=8, group_slots=8)


@pytest.fixture
def tool():
    """Runs the tool in this process, on what is registered. It must succeed unless `fails` says what it prints."""

    def run(*arguments, fails=None):
        if (
            not any(a.startswith(("--gin_file", "--module_import")) for a in arguments)
            and seqio.TaskRegistry.names()
        ):
            arguments = (*arguments, "--module_import=tasks")
        result = helpers.run_tool(*arguments)
        if fails is None:
            assert result.status == 0, result.err
        else:
            assert result.status != 0
            assert fails in result.err
            assert "Traceback" not in result.err
        return result

    return run


@pytest.fixture(scope="session")
def sentence_model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("model") / "unigram.model")


@pytest.fixture(scope="session")
def fallback_model(tmp_path_factory):
    return train_model(
        tmp_path_factory.mktemp("model") / "bpe.model", model_type="bpe", byte_fallback=True
    )


def train_model(path, **options):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(helpers.prose(2000)),
            model_writer=file,
            vocab_size=600,
            minloglevel=2,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            **options,
        )
    return str(path)
