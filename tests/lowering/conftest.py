from collections import Counter, defaultdict


def pytest_terminal_summary(terminalreporter):
    """The share of OpInfo samples that pass, which docs/ops.md quotes."""
    totals = defaultdict(Counter)
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        for key, count in dict(report.user_properties).get("opinfo", {}).items():
            group, _, status = key.partition(":")
            totals[group][status] += count
    for group, counts in sorted(totals.items()):
        shares = ", ".join(f"{counts[status]} {status}" for status in ("passed", "refused", "wrong"))
        terminalreporter.write_line(f"OpInfo, {group}: {shares} ({counts['passed'] / counts.total():.1%} pass)")
