import dataclasses
import threading
import time

import datasets
import pytest
from huggingface_hub import constants

from jaxrl import UsageError
from jaxrl.errors import TransientError
from jaxrl.models.pretrained import PretrainedModel
from tests.support.data_files import read_rows
from tests.support.hub_server import HubServer

REPOSITORY = "owner/name"
WEIGHTS = "model.safetensors"


@pytest.fixture
def delays(monkeypatch):
    monkeypatch.setattr(time, "sleep", (recorded := []).append)
    return recorded


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    PretrainedModel.from_name("tiny").save(directory := tmp_path_factory.mktemp("model"))
    return directory


@pytest.fixture
def hub(monkeypatch, tmp_path, delays, model_directory):
    with HubServer() as server:
        server.files = {path.name: path.read_bytes() for path in model_directory.iterdir()}
        server.add_commit(server.files | {WEIGHTS: b"first weights"})
        file_url = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read_weights(model):
    return (model.download_weights() / WEIGHTS).read_bytes()


def read_dataset():
    return read_rows(REPOSITORY)


def test_model_keeps_revision_when_main_moves(hub, model_directory):
    model = PretrainedModel.from_name(REPOSITORY)
    assert model.revision == hub.main_commit
    hub.add_commit(hub.files | {WEIGHTS: b"second weights"})
    local = PretrainedModel.from_name(str(model_directory))
    assert local.revision == PretrainedModel.from_name("tiny").revision == ""

    assert read_weights(model) == b"first weights"
    assert read_weights(PretrainedModel.from_name(REPOSITORY)) == b"second weights"
    assert read_weights(PretrainedModel.from_name(REPOSITORY, model.revision)) == b"first weights"
    restored = dataclasses.replace(local, name=REPOSITORY, revision=model.revision)
    assert read_weights(restored) == b"first weights"


def test_model_retries_after_rate_limit_and_outage(hub, delays):
    hub.failures["api"] = [429, 503]
    assert PretrainedModel.from_name(REPOSITORY).revision == hub.main_commit
    assert delays == [7, 2]


@pytest.mark.parametrize(
    ("kind", "failure"), [("api", 429), ("api", 503), ("HEAD", 503), ("GET", 503)]
)
def test_model_raises_transient_error_when_failure_persists(hub, kind, failure):
    hub.failures[kind] = [failure] * 1000
    with pytest.raises(TransientError, match=rf"model\.name: .*{failure}"):
        PretrainedModel.from_name(REPOSITORY)


def test_weights_download_is_retried_when_truncated(hub):
    model = PretrainedModel.from_name(REPOSITORY)
    hub.failures["GET"] = ["truncated"] * 1000
    with pytest.raises(TransientError, match=r"model\.name"):
        read_weights(model)
    hub.failures["GET"] = ["truncated"] * 8  # more than huggingface_hub's own retries
    assert read_weights(model) == b"first weights"


@pytest.mark.parametrize("load", [lambda: PretrainedModel.from_name(REPOSITORY), read_dataset])
def test_hub_error_explains_gated_repository_without_retry(hub, delays, load):
    hub.failures["HEAD"] = ["gated"] * 1000
    with pytest.raises(UsageError, match=r"gated.*(Accept the license|must be authenticated)"):
        load()
    assert delays == []


def test_model_raises_usage_error_when_offline_or_revision_is_unknown(hub, delays, monkeypatch):
    with pytest.raises(UsageError, match="Revision Not Found"):
        PretrainedModel.from_name(REPOSITORY, "f" * 40)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="HF_HUB_OFFLINE"):
        PretrainedModel.from_name(REPOSITORY)
    assert delays == []


@pytest.mark.parametrize(("kind", "failure"), [("HEAD", 503), ("api", 429), ("GET", "truncated")])
def test_dataset_raises_transient_error_until_hub_recovers(hub, kind, failure):
    hub.add_commit({"README.md": b"A dataset.", "train.jsonl": b'{"prompt": "Hi"}\n'})
    hub.failures[kind] = [failure] * 1000
    with pytest.raises(TransientError, match=r"data\.train: cannot load the dataset"):
        read_dataset()
    hub.failures[kind] = [failure] * 2
    assert [row["prompt"] for row in read_dataset()] == ["Hi"]
