"""Running the `luigi` command for tests."""

import atexit
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import yaml

ROOT = Path(__file__).parents[2]
LUIGI = Path(sys.executable).with_name("luigi")
PATIENCE = 180


@dataclass
class Ended:
    status: int
    output: str


def installed_command(*arguments, cwd, env=None):
    """The command as a user starts it, in a new interpreter."""
    command = [LUIGI, "--module", "pipelines", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    return Ended(done.returncode, done.stdout + done.stderr)


def _luigi(arguments, cwd, log, env, prelude):
    os.setsid()
    os.chdir(cwd)
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    tempfile.tempdir = None
    exec(prelude, {})
    sys.argv = ["luigi", "--module", "pipelines", *arguments]
    import luigi.cmdline

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        luigi.cmdline.luigi_run(sys.argv[1:])
    finally:
        atexit._run_exitfuncs()


class Started:
    """The same command, forked from a process that has imported torch already, which saves ten seconds a run."""

    def __init__(self, arguments, cwd, log, env, prelude):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.pipelines.preloaded"])
        self.log = log
        self.process = context.Process(target=_luigi, args=(list(map(str, arguments)), cwd, log, env, prelude))
        with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
            self.process.start()
        self.pid = self.process.pid

    def family(self):
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]

    def wait(self):
        self.process.join(PATIENCE)
        if self.process.exitcode is None:
            self.process.kill()
            raise AssertionError(f"the command hangs:\n{self.log.read_text()}")
        return Ended(self.process.exitcode, self.log.read_text())


class Project:
    """A user's folder, with a model list, the default cache and the default artifacts directory."""

    def __init__(self, folder):
        self.folder = folder / "project"
        self.scratch = folder / "scratch"
        self.artifacts = self.folder / "artifacts"
        self.cache = self.folder / ".cache" / "hf2mlir"
        self.folder.mkdir(exist_ok=True)
        self.scratch.mkdir(exist_ok=True)

    def write(self, name, text):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def list(self, *models, **defaults):
        self.write("list.yaml", yaml.safe_dump({"defaults": {"targets": "tosa", **defaults}, "models": list(models)}))

    def start(self, *arguments, env=None, prelude=""):
        """`prelude` is Python code that the command's process runs first."""
        log = self.scratch / f"{uuid.uuid4().hex}.log"
        log.touch()
        return Started(arguments, self.folder, log, {"TMPDIR": str(self.scratch), **(env or {})}, prelude)

    def run(self, *arguments, expect=0, **settings):
        ended = self.start(*arguments, **settings).wait()
        assert ended.status == expect, ended.output
        return ended.output

    def convert(self, *arguments, expect=0, **settings):
        return self.run("ConvertAll", "--config", "list.yaml", *arguments, expect=expect, **settings)

    def index(self):
        bundles = json.loads((self.artifacts / "index.json").read_text())["bundles"]
        return {f"{entry['name']}/{entry['quantize']}/{entry['target']}": entry for entry in bundles}


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
