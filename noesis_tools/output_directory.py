"""A run's directory: one writer at a time, and no model lost until its replacement is finished."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from noesis_tools import checkpoint
from noesis_tools.checkpoint import MODEL_FILE, Run
from noesis_tools.console import InputError, as_input_error, escape_text
from noesis_tools.flags import Flags

REPLACEMENT_FILE = "unfinished.pt"
METRICS_FILE = "metrics.json"
CURVES_FILE = "curves.png"
LOCK_FILE = ".lock"


@contextmanager
def lock(flags: Flags) -> Iterator[Path]:
    """Lock the directory that `flags` select, and yield the path that the run is saved to."""
    is_text = "data" in flags or "generator" in flags
    default_name = "text" if is_text else "quick" if "quick" in flags else "default"
    directory = flags.get("out", Path("runs", default_name))
    if "from" in flags and directory.resolve() in (
        flags["from"].resolve(),
        flags["from"].resolve().parent,
    ):
        raise InputError("--from never writes to its model, so choose another directory with --out")
    is_new = not directory.exists()
    file_lock = FileLock(directory / LOCK_FILE)
    with as_input_error(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            file_lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is writing to {directory}") from None
    try:
        yield choose_checkpoint_path(directory, "resume" in flags, "overwrite" in flags)
    finally:
        file_lock.release()
        if is_new and all(path.name == LOCK_FILE for path in directory.iterdir()):  # never started
            shutil.rmtree(directory, ignore_errors=True)


def choose_checkpoint_path(directory: Path, resume: bool, overwrite: bool) -> Path:
    """A model that is being replaced stays where it is until the new one is finished."""
    names = REPLACEMENT_FILE, MODEL_FILE, METRICS_FILE, CURVES_FILE
    existing = [directory / name for name in names if (directory / name).exists()]
    has_checkpoint = any(path.suffix == ".pt" for path in existing)
    if resume and not has_checkpoint:
        raise InputError(f"there is no run to resume: {directory / MODEL_FILE} does not exist")
    if resume:
        return existing[0]
    if existing and not overwrite:
        raise InputError(f"{existing[0]} exists: pass --resume, --overwrite or another --out")
    return directory / (REPLACEMENT_FILE if has_checkpoint else MODEL_FILE)


def publish(run: Run, directory: Path) -> None:
    """The model is written last, so that a run that is marked as finished has all of its files."""
    from noesis_tools import plots  # matplotlib is slow to import

    metrics = json.dumps({"settings": run.get_settings(), "phases": run.metrics}, indent=1)
    checkpoint.write_atomically(directory / METRICS_FILE, metrics.encode())
    checkpoint.write_atomically(directory / CURVES_FILE, plots.render_curves(run.metrics))
    run.finished = True
    run.optimisers = []
    if checkpoint.save(run, directory / MODEL_FILE):
        (directory / REPLACEMENT_FILE).unlink(missing_ok=True)
        print(f"The finished run is in {escape_text(str(directory))}")
    else:
        print("Close the program that has the model open, and --resume will put it in place.")
