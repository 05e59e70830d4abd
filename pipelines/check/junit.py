"""Check's results as JUnit XML, which CI servers show."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from compiler.files import without_folders
from pipelines.check.cases import Case

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_text(cases: Sequence[Case], runner: str) -> str:
    counts = Counter(case.result for case in cases)
    totals = {"tests": len(cases), "failures": counts["failed"], "errors": 0, "skipped": counts["skipped"]}
    seconds = f"{sum(case.seconds for case in cases):.3f}"
    root = _add(None, "testsuites", **totals, time=seconds)
    suite = _add(root, "testsuite", name=f"hf2mlir on {runner}", **totals, time=seconds)
    for case in cases:
        element = _add(
            suite, "testcase", classname=case.bundle, name=case.program or "bundle", time=f"{case.seconds:.3f}"
        )
        figures = {"sqnr_db": case.sqnr_db, "compile_seconds": case.compile_seconds, "run_seconds": case.run_seconds}
        if measured := {name: value for name, value in figures.items() if value is not None}:
            properties = _add(element, "properties")
            for name, value in measured.items():
                _add(properties, "property", name=name, value=f"{value:.4g}")
        if case.result == "skipped":
            _add(element, "skipped", message=case.reason)
        elif case.result == "failed":
            failure = _add(element, "failure", message=case.reason)
            failure.text = _passed_on("\n\n".join(filter(None, [case.reason, case.located, case.log])))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _add(parent: ElementTree.Element | None, tag: str, /, **attributes: object) -> ElementTree.Element:
    texts = {key: _passed_on(str(value)) for key, value in attributes.items()}
    return ElementTree.Element(tag, texts) if parent is None else ElementTree.SubElement(parent, tag, texts)


def _passed_on(text: str) -> str:
    return _NOT_IN_XML.sub("?", without_folders(text))
