"""The run's copy of the model's config and tokenizer, which makes the run self-contained."""

from pathlib import Path

from jaxrl.errors import TrainingError, UsageError
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.run import fingerprints, storage

DIRECTORY_NAME = "model_files"


def save_model_files(run_dir: storage.AnyPath, model: PretrainedModel) -> dict[str, str]:
    """Writes the files, and returns their checksums."""
    staging = storage.StagingDirectory(run_dir / DIRECTORY_NAME)
    try:
        model.save(staging.local_path)
    except Exception as error:  # tokenizers raises a plain Exception for I/O errors.
        raise TrainingError(f"Cannot write to {run_dir}: {error!s:.300}.") from error
    staging.upload_files()
    return _compute_checksums(staging.local_path)


def download_model_files(run_dir: storage.AnyPath) -> tuple[Path, dict[str, str]]:
    """Returns a local directory that has the files, and their checksums."""
    directory = storage.StagingDirectory(run_dir / DIRECTORY_NAME).download_files()
    if not directory.is_dir():  # `from_name` would treat the path as a hub id.
        raise UsageError(f"{run_dir / DIRECTORY_NAME} is missing. Restore it from a backup.")
    return directory, _compute_checksums(directory)


def load_model_files(run_dir: storage.AnyPath, expected: dict[str, str]) -> PretrainedModel:
    directory, actual = download_model_files(run_dir)
    if names := [name for name, checksum in expected.items() if actual.get(name) != checksum]:
        raise UsageError(
            f"{run_dir / DIRECTORY_NAME} has missing or modified files: {', '.join(names)}. "
            "Restore them from a backup, or from another run of the same model."
        )
    return PretrainedModel.from_name(str(directory))


def _compute_checksums(directory: Path) -> dict[str, str]:
    with storage.wrap_io_errors(directory, f"Cannot read {directory}"):
        return {
            file.relative_to(directory).as_posix(): fingerprints.hash_file(file)
            for file in sorted(filter(Path.is_file, directory.rglob("*")))
        }
