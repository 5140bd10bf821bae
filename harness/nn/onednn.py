"""Moved."""

from harness.graph_edits.onednn import remove_workarounds as remove_detours  # noqa: F401
from harness.graph_edits.rules import work_around_onednn as add_detours  # noqa: F401
