"""Every op against PyTorch's own samples, on both real runtimes. `make ops` runs the whole of it."""

import re
from collections import Counter

import pytest
import torch

from compiler.graph.torch_internals import aten
from tests.lowering import table
from tests.lowering.harness import PASSED, REFUSED, WRONG, Case, outcomes_of
from tests.lowering.samples import WHOLE, cases_of

ENTRIES = [*table.CORE_ENTRIES, *table.OTHERS]
COUNTED_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)


def faults(name, outcomes):
    allowed = table.REFUSALS.get(name)
    return [
        f"{case.name} is {status} on {target}: {why}"
        for case, by_target in outcomes.items()
        for target, (status, why) in by_target.items()
        if (status == WRONG and (name, case.dtype) not in table.DIFFERENCES)
        or (status == REFUSED and not (allowed and re.search(allowed, why)))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTRIES)
def test_samples_match_or_are_refused(name, record_property):
    outcomes = outcomes_of(cases_of(name, WHOLE))
    counts = Counter(
        f"{'Core ATen' if name in table.CORE_ENTRIES and case.dtype in COUNTED_TYPES else 'other'}, {target}:{status}"
        for case, by_target in outcomes.items()
        for target, (status, _) in by_target.items()
    )
    record_property("opinfo", dict(counts))
    assert not faults(name, outcomes)
    found = [outcome for by_target in outcomes.values() for outcome in by_target.values()]
    assert (PASSED, "") in found
    if name in table.REFUSALS:
        assert any(re.search(table.REFUSALS[name], why) for _, why in found), "it is no longer refused"
    for dtype in (dtype for entry, dtype in table.DIFFERENCES if entry == name):
        assert any(case.dtype == dtype and o["tosa"][0] == WRONG for case, o in outcomes.items()), "it now matches"


def test_one_sample_of_every_core_op():
    cases = {
        name: cases_of(name, {torch.float32: 1}) or cases_of(name, {torch.int64: 1}) for name in table.CORE_ENTRIES
    }
    outcomes = outcomes_of([case for some in cases.values() for case in some])
    assert all(cases.values())
    assert not [fault for name, some in cases.items() for fault in faults(name, {c: outcomes[c] for c in some})]


def test_the_table_accounts_for_every_core_op():
    names = {
        name[len("aten::") :].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    }
    families = {name: getattr(aten, name) for name in names}
    core = {
        name for name, ops in families.items() if any(torch.Tag.core in getattr(ops, o).tags for o in ops.overloads())
    }
    assert core == set(table.CORE) | set(table.CORE_LEFT_OUT)


def test_the_harness_notices_one_wrong_element():
    cases = [Case(name, torch.neg, (torch.arange(1.0, 100),)) for name in ("right", "off", "NaN")]
    cases[1].expected[0][50] *= 1.001
    cases[2].expected[0][0] = torch.nan
    statuses = [by_target["tosa"][0] for by_target in outcomes_of(cases, ["tosa"]).values()]
    assert statuses == [PASSED, WRONG, WRONG]
