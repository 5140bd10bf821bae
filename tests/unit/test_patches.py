"""Every change to another package is declared, has its target, and is applied once.

tests/integration/test_patch_audit.py checks the same in a process that has applied them all. The
last part here tests the private behavior of TensorFlow that harness relies on without patching it.
"""

import ast
import sys
import types

import pytest

from harness import compat, doctor, patching
from harness.compat import tf
from harness.errors import InputError
from harness.legacy.tf1 import sessions
from harness.patching import Patch, When
from tests.support.processes import ROOT
from tools import patch_reference

SOURCES = [
    path
    for folder in ("harness", "models")
    for path in sorted((ROOT / folder).rglob("*.py"))
    # The probe runs beside an old TensorFlow, where harness and its registry are not installed.
    if not {ROOT / "harness/models", ROOT / "harness/verify/probe"} & set(path.parents)
]
# Changes that the search of the source finds, and that are no patches.
EXEMPT = {
    "harness/patching.py": {"sys.meta_path[place:place]"},
    # A loader of one of the declared import hooks, and Python's own search for `sitecustomize`.
    "harness/legacy/importing.py": {"sys.modules[module.__name__]"},
    "harness/legacy/startup/sitecustomize.py": {"sys.modules.pop", "sys.modules.setdefault"},
}
# Settings of the process, which Python means to be changed.
SETTINGS = ("os.environ", "sys.argv", "sys.path")
MUTATORS = {"append", "extend", "insert", "pop", "remove", "setdefault", "update"}


@pytest.fixture
def library(monkeypatch):
    class Base:
        def inherited(self):
            return "inherited"

    class Kind(Base):
        @staticmethod
        def static(x):
            return x

    module = types.ModuleType("some_library")
    vars(module).update(__version__="7.1", Kind=Kind, double=lambda x: 2 * x, table={"a.b": abs})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def plus_one(original, x):
    return original(x) + 1


def test_a_patch_is_applied_once_and_patches_may_share_a_target(library):
    first, second = (Patch(When.LEGACY, "some_library.double", "Adds one.") for _ in range(2))
    assert library.double(5) == 10
    for _ in range(3):
        first.wrap(plus_one)
    assert library.double(5) == 11
    second.wrap(plus_one)
    first.replace(lambda original: None)
    first.assign(library, "double", None)
    assert library.double(5) == 12


def test_a_scoped_patch_restores_what_was_there(library):
    names = patching.within("some_library", "Kind.static Kind.inherited table[a.b]")
    patch, before = Patch(When.TRAINING, names, "Adds to them."), dict(vars(library.Kind))
    for _ in range(2):
        with pytest.raises(KeyError), patch.wrapping(plus_one, lambda *_: "patched", plus_one):
            assert library.Kind().static(1) == library.table["a.b"](-1) == 2
            assert library.Kind().inherited() == "patched"
            raise KeyError
        assert vars(library.Kind) == before and library.table == {"a.b": abs}


def test_a_new_name_can_give_way_to_an_existing_one(library):
    patch = Patch(When.LEGACY, ["some_library.double", "some_library.old"], "Adds.", is_new=True)
    patch.set(1, 2, keep_existing=True)
    assert (library.double(5), library.old) == (10, 2)


@pytest.mark.parametrize(
    ("target", "is_new", "missing"),
    [
        ("Kind.gone", False, "Kind.gone"),
        ("table[gone]", False, "table[gone]"),
        ("Gone.name", True, "Gone"),
        ("gone[*].name", False, "gone"),
    ],
)
def test_a_missing_target_is_named_and_nothing_is_changed(library, target, is_new, missing):
    names = patching.within("some_library", ["double", target])
    patch = Patch(When.LEGACY, names, "Its reason.", is_new)
    for apply in (lambda: patch.set(None), lambda: patch.assign(library, "double", None)):
        with pytest.raises(InputError) as caught:
            apply()
        for phrase in ("some_library 7.1", f"some_library.{missing} ", __name__, "Its reason."):
            assert phrase in str(caught.value)
    assert library.double(5) == 10


def test_the_reference_is_current():
    assert patch_reference.PATH.read_text() == patch_reference.text(), "run 'python -m tools'"


def test_the_doctor_finds_every_target_without_keras_2_and_names_one_that_is_gone(monkeypatch):
    def faults():
        return [x.state for x in doctor.patch_findings(has_keras_2=False) if x.remedy]

    assert faults() == []
    monkeypatch.delattr(patching.resolve("tensorflow.python.ops.array_ops"), "size_internal")
    (fault,) = faults()
    assert "array_ops.size_internal" in fault and tf.__version__ in fault


def root_of(node):
    """Returns the variable that an expression such as `vars(a.b)["c"].d` starts from, or None."""
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "type", "vars"):
            node = node.args[0]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            return "importlib"
        else:
            return None
    return node.id


def changes_in(source):
    """Returns what a source file writes inside other packages, without the registry.

    The audit cannot see a patch that is undone again, or that is applied only during training.
    """
    nodes, foreign, written = list(ast.walk(ast.parse(source))), {"hvd", "importlib"}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            foreign |= {x.asname or x.name.partition(".")[0] for x in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = {x.asname or x.name for x in node.names}
            is_ours = (node.module or "harness").startswith("harness")
            foreign |= names & {"estimator", "tensorflow", "tf"} if is_ours else names
    for node in nodes:
        if isinstance(node, ast.Assign) and root_of(node.value) in foreign:
            foreign |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            written.append(node)
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            if called in ("delattr", "setattr"):
                written.append(node.args[0])
            elif (
                called.startswith("mock.")
                or called.endswith("RegisterGradient")
                or (
                    called.rpartition(".")[2] in MUTATORS
                    and called.count(".") + called.count("(") > 1
                )
            ):
                written.append(node.func)
    found = {ast.unparse(node) for node in written if root_of(node) in foreign}
    return {text for text in found if not text.startswith(SETTINGS)}


def test_no_source_file_changes_another_package_outside_the_registry():
    found = {str(path.relative_to(ROOT)): changes_in(path.read_text()) for path in SOURCES}
    changing = {path: changes for path, changes in found.items() if changes}
    assert changing == EXEMPT, "declare a Patch, as CONTRIBUTING.md describes"


@pytest.mark.parametrize(
    "source",
    [
        "from harness.compat import tf; tf.train.Saver.save = None",
        "from harness.compat import tf; kind = tf.data.Dataset; kind.map = None",
        "import numpy as np; setattr(np.random, 'seed', None)",
        "import numpy; vars(numpy).update(int=int)",
        "import sys; sys.modules['keras'] = None",
        "import sys; sys.meta_path.insert(0, None)",
        "import importlib; importlib.import_module('yaml').load = None",
        "from PIL import Image; del Image.open",
        "from unittest import mock; mock.patch('time.time')",
    ],
)
def test_that_search_notices_a_bad_example(source):
    assert changes_in(source)


def test_every_patch_is_declared_where_the_registry_finds_it():
    declaring = {patch.module for patch in patching.declared()}
    for path in (x for x in SOURCES if "Patch(" in x.read_text()):
        tree = ast.parse(path.read_text())
        functions = [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]
        calls = [x for x in ast.walk(tree) if isinstance(x, ast.Call)]
        if lines := [x.lineno for x in calls if ast.unparse(x.func).split(".")[-1] == "Patch"]:
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("harness.")
            assert f"harness.{name}".removesuffix(".__init__") in declaring, path
            assert not [x for x in functions for n in lines if x.lineno <= n <= x.end_lineno], path


def test_private_modules_are_imported_only_in_compat_and_all_exist():
    for path in (x for x in SOURCES if "tensorflow.python" in x.read_text()):
        for node in ast.walk(ast.parse(path.read_text())):
            is_import = isinstance(node, ast.Import | ast.ImportFrom)
            if is_import and " tensorflow.python" in (statement := ast.unparse(node)):
                assert path.parent.name == "compat", path
                exec(statement, {})


@pytest.fixture
def graph():
    with tf.Graph().as_default() as made:
        made.seed = 1
        yield made


def test_a_partitioned_variable_tells_its_slice(graph):
    parts = tf.get_variable("table", [4, 3], partitioner=tf.fixed_size_partitioner(2))
    assert compat.slice_of(list(parts)[1]) == ("table", [4, 3], "4 3 2,2:0,3")


def test_an_unseeded_op_is_seeded_by_the_count_of_unseeded_ops_before_it(graph):
    tf.random_uniform([2]), tf.no_op(), tf.random_normal([2], seed=9), tf.truncated_normal([2])
    ops = [op for op in graph.get_operations() if "seed2" in op.node_def.attr]
    assert [op.get_attr("seed2") for op in ops] == [0, 9, 1]


def test_each_op_counts_as_new_to_sessions_once(graph):
    patch, seen = Patch(When.LEGACY, sessions.EXTEND_GRAPH, "Lists the new ops."), []

    def note(graph, is_new):
        seen.append([op.name for op in graph.get_operations() if is_new(op)])

    with patch.scope(), tf.Session() as session:
        sessions.before_extending(patch, note)
        session.run([tf.no_op("first"), tf.no_op("second")])
        session.run(tf.no_op("third"))
        session.run("third")
    assert seen == [["first", "second"], ["third"]]


def test_a_traced_branch_is_told_from_a_function(graph):
    found = []
    with compat.after_tracing(lambda traced, is_control_flow: found.append(is_control_flow)):
        tf.cond(tf.placeholder(tf.bool, []), lambda: 1.0, lambda: 2.0)
        tf.function(lambda: 1.0, autograph=False)()
    assert found == [True, True, False]


def test_a_saver_tells_the_names_of_both_kinds_of_variable(graph):
    kinds = {f"saved{x}": tf.Variable(0.0, name=f"v{x}", use_resource=bool(x)) for x in (0, 1)}
    assert compat.saver_names(tf.train.Saver(kinds)) == {"v0": "saved0", "v1": "saved1"}


def test_an_estimator_tells_its_warm_start(tmp_path):
    made = compat.estimator.Estimator(lambda features: None, tmp_path, warm_start_from="earlier")
    assert compat.warm_start_settings(made).ckpt_to_initialize_from == "earlier"


def test_the_eager_context_has_the_fields_that_we_set():
    eager = patching.resolve("tensorflow.python.eager.context.context")()
    eager.ensure_initialized()
    fields = {"_logical_devices", "_memory_growth_map", "_num_gpus", "_visible_device_list"}
    assert fields <= vars(eager).keys()


@pytest.mark.parametrize(
    ("mark", "clusters"),
    [
        (lambda op, half: None, 1),
        (lambda op, half: compat.set_xla_scope(op, f"half_{half}"), 2),
        (lambda op, half: compat.keep_out_of_xla(op), 0),
    ],
    ids=["unmarked", "scopes", "kept_out"],
)
def test_xla_obeys_the_attributes_that_we_set(graph, mark, clusters):
    result = fed = tf.placeholder(tf.float32, [8])
    for place in range(12):
        result = (tf.sin, tf.cos)[place % 2](result)
        mark(result.op, place // 6)
    config, metadata = tf.ConfigProto(), tf.RunMetadata()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    options = config.graph_options.optimizer_options
    options.global_jit_level, options.cpu_global_jit = options.ON_1, True
    with tf.Session(config=config) as session:
        session.run(result, {fed: range(8)}, tf.RunOptions(output_partition_graphs=True), metadata)
    ops = [node.op for part in metadata.partition_graphs for node in part.node]
    assert ops.count("_XlaRun") == clusters
