"""Reads the model config that was saved with a job's checkpoint, without TensorFlow."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoints import assets, hub_cache
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.manifest import CheckpointState, Manifest, Unreadable
from harness.cli.flagset import Flags, spelling
from harness.storage.run_files import prefix_of


class SavedConfig:
    """Looks up the config, flags and assets saved with the checkpoints that a job may start from.

    It looks in the output directory first, and then at --init_checkpoint.
    """

    def __init__(self, flags: Flags) -> None:
        self._output_dir = flags.output_dir if "output_dir" in flags else None
        self._init = flags.init_checkpoint
        self._init_flag = spelling(flags, "init_checkpoint")

    @property
    def has_run(self) -> bool:
        """Whether the output directory holds any checkpoint, even one from another program."""
        return self._run is not None

    def recorded_flag(self, name: str) -> Any:
        """Returns the value that the flag `name` had in the earlier run in the output directory.

        It is the value at that run's last save, or None if there is no such run or no such flag.
        """
        manifest = self.resumed()
        return manifest.flags.get(name) if manifest else None

    def resumed(self) -> Manifest | None:
        """Returns the saved model, config and flags of the run in the output directory, or None.

        That is the run which this job would resume. --init_checkpoint is not consulted.
        """
        return _manifest(self._run) if self._run else None

    def manifests(self) -> Iterator[Manifest]:
        """Yields the manifests of the output directory and --init_checkpoint, if they exist."""
        return filter(None, map(_manifest, self._places()))

    def stated(self, key: str) -> Any:
        """Returns the value of `key` in the model config that was saved with a checkpoint, or None.

        The output directory's config is tried first, and then that of --init_checkpoint.
        """
        return next((m.config[key] for m in self.manifests() if key in m.config), None)

    def file(self, *names: str) -> Path | None:
        """Returns the path of a file saved with a checkpoint, such as a vocabulary, or None.

        `names` are alternative file names, in order of preference. The output directory is searched
        first, and then the directory of --init_checkpoint.
        """
        directories = (place if place.is_dir() else place.parent for place in self._places())
        found = (assets.find(directory, name) for directory in directories for name in names)
        return next(filter(None, found), None)

    @functools.cached_property
    def _run(self) -> Path | None:
        directory = Path(self._output_dir or "").expanduser()
        return directory if self._output_dir and CheckpointDir(directory).steps() else None

    @functools.cached_property
    def _source(self) -> Path:
        return Path(hub_cache.resolve(self._init, self._init_flag)).expanduser()

    def _places(self) -> Iterator[Path]:
        if self._run:
            yield self._run
        if self._init:
            yield self._source


def _manifest(place: Path) -> Manifest | None:
    """Returns the newest readable manifest of a directory or a checkpoint prefix, or None.

    Damaged files are skipped here, and are reported later, when the checkpoint is verified.
    """
    store = CheckpointDir(place)
    prefixes = map(store.prefix, reversed(store.steps())) if place.is_dir() else [prefix_of(place)]
    for prefix in prefixes:
        with contextlib.suppress(Unreadable):
            if state := CheckpointState.read(prefix):
                return state.manifest
    with contextlib.suppress(Unreadable):
        return Manifest.read(place if place.is_dir() else place.parent)
    return None
