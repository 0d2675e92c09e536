"""One HTML page about one or more runs, made from their files alone."""

from rlhf.tracking.report.page import write_report

__all__ = ["write_report"]
