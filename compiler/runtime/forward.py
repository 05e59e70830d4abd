"""One call of the model, on whichever of a bundle's programs serve it."""

from collections.abc import Mapping
from typing import Any

from compiler.errors import InputError
from compiler.runtime.buckets import run_bucketed
from compiler.runtime.session import Arrays, Session


def run_forward(session: Session, inputs: Mapping[str, Any]) -> Arrays:
    programs = session.programs
    forward = programs.with_role("forward")
    if hosts := programs.with_role("host"):
        return session.call_after_host(hosts[0], forward[0], inputs)
    if forward and programs.spec.model.buckets is not None:
        return run_bucketed(session, programs.spec.model.buckets, inputs)
    if len(programs.specs) == 1:
        return session.call(programs.spec.programs[0].name, inputs)
    remedy = "`generate`, or `program(name)`" if programs.with_role("decode") else "`program(name)`"
    raise InputError(f"this bundle has the programs {', '.join(programs.specs)}. Use {remedy}.")
