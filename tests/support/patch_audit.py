"""Applies every permanent patch in a process of its own, and prints what that changed.

It compares the attributes of all foreign modules and their classes before and after. The arguments
are Python statements to run along with the patches, as bad examples.
"""

import importlib
import json
import os
import pkgutil
import sys
import types

from harness import doctor, patching
from harness.legacy import old_keras
from harness.legacy.options import Options

# What the patches import. Changes to a module that is not yet imported would go unseen.
LIBRARIES = """
    PIL.Image PIL.ImageFont fractions numpy.random scipy.integrate scipy.ndimage scipy.signal
    scipy.sparse yaml tensorflow tf_keras
""".split()  # noqa: SIM905
ABSENT = object()
# `six` rewrites its own attributes as they are read.
IGNORED = ("harness", "__main__", "six")


def snapshot():
    """Returns the name and a copy of the attributes of each foreign module and class, by `id`."""
    found = {id(sys.modules): ("sys.modules", sys.modules, dict(sys.modules))}
    for name, module in list(sys.modules.items()):
        if isinstance(module, types.ModuleType) and not name.startswith(IGNORED):
            found[id(module)] = (name, module, dict(vars(module)))
            for member, kind in found[id(module)][2].items():
                if issubclass(type(kind), type) and id(kind) not in found:
                    found[id(kind)] = (f"{name}.{member}", kind, dict(vars(kind)))
    return found


def changes(before):
    """Returns the name of each attribute that differs from a snapshot, by owner's `id` and key."""
    changed = {}
    for name, owner, old in before.values():
        new = owner if owner is sys.modules else vars(owner)
        if "_estimator_api_names" in new.keys() - old.keys():
            continue  # Estimator marks the classes of TensorFlow that it exports as deprecated.
        for key in old.keys() | new.keys():
            value = new.get(key, ABSENT)
            if value is not old.get(key, ABSENT) and not is_import(key, old, value):
                changed[id(owner), key] = f"{name}.{key}"
    return changed


def is_import(key, old, value):
    """Whether a change only comes from importing a module, under its own name or lazily."""
    if type(old.get(key)).__name__.endswith("LazyLoader"):
        return True
    is_module = isinstance(value, types.ModuleType) and vars(value).get("__spec__")
    return key not in old and is_module and f".{value.__name__}".endswith(f".{key}")


def import_compat():
    importlib.import_module("harness.compat")


def stub_tpu_modules():
    from harness.legacy.tf1 import tpu

    tpu.load_estimator_api(1), tpu.load_estimator_api(2)


def prepare():
    """Does, unobserved, what libraries do to themselves when they are first used."""
    from harness.compat import tf

    importlib.import_module("horovod.tensorflow")
    tf.disable_v2_behavior()
    tf.keras.layers.Dense, tf.layers.Layer, tf.nn.rnn_cell.RNNCell  # noqa: B018
    pkgutil.resolve_name("os.path")


def apply_all():
    from harness.legacy import activation, ranks

    patching.declared()
    activation.activate_for_script()
    activation.patch_tensorflow_for_script(Options(throughput_log="log.json"))
    ranks.prepare(sys.modules["horovod.tensorflow"])
    old_keras.module("keras.models", version=1)
    for statement in sys.argv[1:]:
        exec(statement)


def main():
    os.environ.update(Options().as_environment() | old_keras.environment())
    for name in LIBRARIES:
        importlib.import_module(name)
    changed = {}
    for stage in (import_compat, stub_tpu_modules, prepare, apply_all):
        before = snapshot()
        stage()
        changed |= {} if stage is prepare else changes(before)
    before, hooks = snapshot(), list(sys.meta_path)
    apply_all()
    again = [*changes(before).values(), *["sys.meta_path"] * (hooks != sys.meta_path)]
    registered = {place for patch in patching.declared() for place in patch.originals}
    report = {
        "outside": sorted(name for place, name in changed.items() if place not in registered),
        "inside": sorted(name for place, name in changed.items() if place in registered),
        "twice": sorted(again),
        "gone": [x.state for x in doctor.patch_findings(has_keras_2=True) if x.remedy],
    }
    print("audit", json.dumps(report))


if __name__ == "__main__":
    main()
