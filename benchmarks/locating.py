"""How often `Check --locate` names the op that a runner gets wrong.

    python -m benchmarks.locating ARTIFACTS [--cases 20]

ARTIFACTS holds TOSA and StableHLO bundles. Each case draws one op of one module, gives it a fault, and runs the
command. It counts if that op is named, and its reproducer fails with the faulty runner and passes with the reference.
"""

import argparse
import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from compiler.runtime.manifests import read_manifest

RUNNER = f"{Path(__file__).parents[1] / 'tests/check/faulty.py'}:runner"
_OP = re.compile(r'= "?(\w+\.\w+)"?.*tensor<[\dx]*x(\w+)> loc\("([^"]+)"\(', re.MULTILINE)


def faults_for(bundle: Path, generator: random.Random) -> Iterator[tuple[str, str, str]]:
    """Each kind of op in turn, so that the rare kinds are tried too."""
    places = defaultdict(list)
    for op, element, module in _OP.findall((bundle / f"{read_manifest(bundle).programs[0].name}.mlir").read_text()):
        if "const" not in op:
            places[op].append((module, element))
    for op in itertools.cycle(generator.sample(sorted(places), len(places))):
        module, element = generator.choice(places[op])
        kinds = {"f32": ["reversed", "scaled", "plus_one"], "i32": ["reversed", "plus_one"]}.get(element, ["reversed"])
        yield op, generator.choice(kinds), module


def check(folder: Path, *flags: object, fault: str = "") -> tuple[int, str]:
    command = [Path(sys.executable).with_name("luigi"), "--module", "pipelines", "Check", "--artifacts-dir", folder]
    command += [*flags, *(["--runner", RUNNER] if fault else [])]
    done = subprocess.run(list(map(str, command)), env=os.environ | {"FAULT": fault}, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def outcome(bundle: Path, op: str, kind: str, module: str) -> str | None:
    """None if the fault does not fail the check, so that there is nothing to locate."""
    fault = f'{op} {kind} "{module}"'
    with tempfile.TemporaryDirectory() as scratch:
        status, output = check(bundle, "--locate", "--reproducers", scratch, fault=fault)
        if status == 0:
            return None
        if not re.search(rf"is wrong is {re.escape(op)} .*?in {re.escape(module)} ", output):
            return f"MISSED\n{output}"
        is_reproduced = check(Path(scratch), fault=fault)[0] == 1 and check(Path(scratch))[0] == 0
        return "found" if is_reproduced else f"NOT REPRODUCED\n{output}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts", type=Path)
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    bundles = sorted(path for target in ("tosa", "stablehlo") for path in given.artifacts.glob(f"*/*/{target}"))
    generator, found = random.Random(given.seed), 0
    faults = {bundle: faults_for(bundle, generator) for bundle in bundles}
    for bundle in itertools.islice(itertools.cycle(bundles), given.cases):
        for fault in faults[bundle]:
            result = outcome(bundle, *fault)
            print(bundle.relative_to(given.artifacts), *fault, result or "has no effect on the outputs", flush=True)
            if result:
                found += result == "found"
                break
    print(f"{found} of {given.cases} faults were named and reproduced")


if __name__ == "__main__":
    main()
