"""A bundle's files, and its programs on a runtime. Nothing here changes from call to call: that is `Session`'s part."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from compiler.errors import InputError
from compiler.files import read_object, sha256
from compiler.runtime.runners import Buffer, OpenProgram, open_program, runner_of
from compiler.spec.manifest import MANIFEST, Manifest, ProgramSpec, Role

_SETTINGS = (".json", ".jinja", ".txt", ".model", ".spm")


class Programs:
    """Each program is opened when it is first asked for, on its target's own runtime or as its file for `device`."""

    def __init__(self, path: Path, spec: Manifest, device: str | None = None) -> None:
        if device and device not in (deployed := spec.programs[0].deployed):
            has = f"only {', '.join(deployed)}" if deployed else "nor any other"
            raise InputError(f"{path} has no file for {device!r}, {has}. Convert it with the key `deploy`.")
        self.path, self.spec, self.device, self.runner = path, spec, device, runner_of(device or spec.target)
        self.specs = {program.name: program for program in spec.programs}
        self._runtimes: dict[str, OpenProgram] = {}
        self._weights: dict[str, Buffer] = {}
        self._intact: set[str] = set()
        self._opening = threading.Lock()

    def with_role(self, role: Role) -> list[ProgramSpec]:
        return [program for program in self.spec.programs if program.role == role]

    def runtime(self, name: str) -> OpenProgram:
        if name not in self.specs:
            raise InputError(f"this bundle has no program {name!r}, only {', '.join(self.specs)}")
        with self._opening:
            if name not in self._runtimes:
                program, placed = self.specs[name], dict(self._weights)
                with self.reading(program.deployed[self.device].files if self.device else program.needed_files):
                    opened = open_program(self.path, self.spec, program, self.runner, placed)
                self._runtimes[name], self._weights = opened, placed
            return self._runtimes[name]

    @contextmanager
    def reading(self, names: Sequence[str], *, may_be_edited: bool = False) -> Iterator[None]:
        """Raises unless the files that the block reads are those of the bundle that was loaded."""
        self._require_same_bundle(names)
        hashed = [] if may_be_edited else names
        # Weights are only mapped, and their hash takes as long as starting a runtime, so the two go side by side.
        weights = [name for name in hashed if name.endswith(".safetensors")]
        self._require_intact([name for name in hashed if name not in weights])
        with ThreadPoolExecutor(1) as pool:
            checked = pool.submit(self._require_intact, weights)
            try:
                yield
            finally:
                checked.result()
        self._require_same_bundle(names)

    def reading_settings(self) -> AbstractContextManager[None]:
        """Like `reading`, for the tokenizer's, the processor's and the model's settings, which their user may edit."""
        names = [name for name in self.spec.files if name.endswith(_SETTINGS)]
        return self.reading(names, may_be_edited=True)

    def _require_same_bundle(self, names: Sequence[str]) -> None:
        now = read_object(self.path / MANIFEST).get("files")
        if not isinstance(now, dict) or any(now.get(name) != self.spec.files.get(name) for name in names):
            raise InputError(f"{self.path} was converted again, moved or removed since it was loaded. Load it again.")

    def _require_intact(self, names: Sequence[str]) -> None:
        """A damaged program or weight would run, and give wrong values. Each file is read for this once."""
        for name in (name for name in names if name not in self._intact):
            if not (self.path / name).is_file() or sha256(self.path / name) != self.spec.files.get(name):
                raise InputError(
                    f"{self.path / name} is damaged: it does not have the hash that the manifest gives. "
                    "Copy the bundle again, or convert the model again."
                )
            self._intact.add(name)
