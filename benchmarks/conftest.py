def pytest_terminal_summary(terminalreporter):
    """pytest-benchmark's table has no memory column."""
    terminalreporter.section("peak memory")
    for report in terminalreporter.stats.get("passed", []):
        if (peak := dict(report.user_properties).get("peak_bytes")) is not None:
            terminalreporter.line(
                f"{peak / 2**20:8.0f} MiB  {report.nodeid.partition('[')[2][:-1]}"
            )
