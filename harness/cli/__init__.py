"""Command lines: flagfiles, old spellings, shared flags, errors and exit codes."""
