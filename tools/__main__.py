"""Writes the references of flags and patches, and the snapshot of the public interface."""

from tools import flag_reference, interface, patch_reference

for tool in (flag_reference, patch_reference, interface):
    tool.PATH.write_text(tool.text())
    print(f"Wrote {tool.PATH}")
