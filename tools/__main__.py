"""Writes the flag reference and the snapshot of the public interface."""

from tools import flag_reference, interface

for tool in (flag_reference, interface):
    tool.PATH.write_text(tool.text())
    print(f"Wrote {tool.PATH}")
