from pathlib import Path

import pytest

import jaxrl
from jaxrl.config.loader import read_config
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.run import history
from tests.support.runs import RUN_DIR, run_job


def test_recorded_revision_is_used_by_resume_branch_and_export(monkeypatch):
    run_job([1.0], revision="abc123")
    assert history.load_run_model(RUN_DIR).revision == "abc123"
    assert history.load_run_model(RUN_DIR, "tiny").revision == "abc123"
    assert history.load_run_model(RUN_DIR, "other/repository").revision == ""
    other_model = read_config("tiny", {"branch_from": "run", "model.name": "tiny-vl"})
    assert history.find_model_revision(other_model) is None

    def raise_lookup_error(name, revision=None):
        raise LookupError(f"{name}@{revision}")

    monkeypatch.setattr(PretrainedModel, "from_name", raise_lookup_error)
    for settings in ({"run_dir": "run"}, {"run_dir": "branch", "branch_from": "run@1"}):
        with pytest.raises(LookupError, match="tiny@abc123"):
            jaxrl.Trainer(jaxrl.load_config("tiny", settings))


def test_load_run_model_rejects_modified_model_file():
    run_job([])
    (RUN_DIR / "model_files/chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(jaxrl.UsageError, match=r"modified files: chat_template\.jinja"):
        history.load_run_model(RUN_DIR)


def test_find_checkpoint_rejects_step_that_is_not_saved():
    run_job([{"reward/mean": 0.0}] * 2)
    assert history.find_checkpoint(RUN_DIR, "last").step == 2
    for step_name, message in [("4", r"steps \[1, 2\], not 4"), ("best", "has no best step")]:
        with pytest.raises(jaxrl.UsageError, match=message):
            history.find_checkpoint(RUN_DIR, step_name)


@pytest.mark.parametrize(
    "line",
    [b"\xff\xfe", b"[1]", b'{"step": "2"}', b'{"step": 2, "eval/reward": "x"}', b"[" * 10**6],
    ids=["encoding", "list", "step", "value", "nesting"],
)
def test_read_metrics_names_invalid_line(line):
    Path("metrics.jsonl").write_bytes(b'{"step": 1}\n' + line)
    assert list(history.read_metrics(Path())) == [1]  # An interrupted write leaves no newline.
    Path("metrics.jsonl").write_bytes(b'{"step": 1}\n' + line + b"\n")
    with pytest.raises(jaxrl.UsageError, match=r"metrics\.jsonl, line 2"):
        history.read_metrics(Path())


@pytest.mark.parametrize(
    "content", [b"\xff", b"[]", b'{"format": "2"}', b'{"format": 0}', b'{"format": 2}']
)
def test_read_manifest_rejects_invalid_content(content):
    Path("run.json").write_bytes(content)
    with pytest.raises(jaxrl.UsageError, match=r"run\.json .* Restore it"):
        history.read_manifest(Path())
