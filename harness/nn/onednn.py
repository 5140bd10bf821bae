"""Moved."""

from harness.graph_edits.onednn import remove_workarounds as remove_detours
from harness.graph_edits.rules import work_around_onednn as add_detours

__all__ = ["add_detours", "remove_detours"]
