"""Builds the `InputError` that models raise when a checkpoint's JSON manifest is damaged."""

from harness.errors import InputError

MANIFEST = "the checkpoint's manifest"


def invalid_manifest(part: str, where: str = MANIFEST) -> InputError:
    """Returns the error for a manifest in which `part` is missing or malformed.

    Args:
        part: What could not be read, such as "backbone".
        where: How the message names the manifest.
    """
    return InputError(
        f"{where} has no valid {part}. The manifest is stored in the model.ckpt-STEP.json file "
        "beside the checkpoint. Restore that file from a backup, or use another checkpoint."
    )
