"""Removes a stored graph's side effects, and checks that doing so leaves its outputs unchanged.

An export holds no state. Most writes to variables, such as updates of moving averages, do not
affect the outputs and are dropped. If a write does affect them, either its readers are given the
assigned value directly, or the graph is rejected.
"""

import collections
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from harness.export.graph import flow, tables, writes
from harness.export.graph.editable import COPIES, Graph, Node, data_inputs, node_of
from harness.export.sources import dependence
from harness.export.sources.inference_form import refusal


@dataclass(frozen=True)
class Effects:
    """The writes to variables and tables that run when a graph's outputs are computed.

    They are recorded before an export drops them, to check that the outputs do not depend on them.
    """

    # The writing ops, by the name of the variable or table that they change.
    writes: dict[str, list[Node]]
    # For each node, the names of the writes that it waits for.
    awaited: dict[str, frozenset[str]]
    # The variables that are assigned per-example values, as the state of a stateful RNN is.
    carried: frozenset[str]


def keep_only_writes(graph: Graph) -> None:
    """Disconnects assertions, summaries, prints and broadcasts from the graph's outputs.

    The graph is changed in place: control edges are dropped, and Print and HorovodBroadcast ops
    become Identity ops. Control edges that wait for a write to a variable or a table are kept, as
    are those that hold a node inside its loop or branch.
    """
    flow.drop_control_edges(graph, writes.followers(graph, writes.writers(graph)))
    for node in list(graph.nodes.values()):
        if node.op in ("HorovodBroadcast", "Print"):
            graph.put(node.name, "Identity", node.input[:1], T=node.attr["T"])


def take_out(graph: Graph) -> Effects:
    """Records the graph's writes to variables and tables, and then drops its control edges.

    The graph's functions must already be inlined. It is changed in place, so that the outputs no
    longer wait for those writes. The returned `Effects` lists the writes, and which nodes waited
    for each.
    """
    nodes = graph.needed_nodes()
    running = collections.defaultdict(list)
    for node in filter(writes.is_write, nodes):
        running[writes.holder(graph, node.input[0]).name].append(node)
    awaited: dict[str, frozenset[str]] = {}
    carried: frozenset[str] = frozenset()
    if running:
        # Two more passes let a write in a loop reach the next iteration, and what follows the loop.
        for node in nodes * (1 + 2 * flow.has_flow(graph)):
            awaited[node.name] = _awaited(graph, node, awaited)
        per_example = dependence.Dependence(graph).is_per_example
        carried = frozenset(
            name
            for name, each in running.items()
            if any(per_example(x) for n in each if "Apply" not in n.op for x in data_inputs(n)[1:])
        )
    flow.drop_control_edges(graph)
    return Effects(dict(running), awaited, carried)


def follow_overwrites(graph: Graph, original: Graph, effects: Effects) -> None:
    """Makes ops that read a variable after its only assignment read the assigned value directly.

    Args:
        graph: The graph to export, which is changed in place.
        original: A copy of the graph, with which the export is later compared. It keeps those
            assignments and their order, so that the comparison checks this rewrite. Its other
            writes are disconnected, in place.
        effects: The graph's writes, and which nodes wait for each, from `take_out(graph)`.
    """
    followed, reading = [], []
    while found := next(_overwritten(graph, effects), None):
        write, readers = found
        for node, place in readers:
            if node.op == "ReadVariableOp":
                graph.put(node.name, "Identity", write.input[1:2], T=node.attr["dtype"])
            else:
                node.input[place] = write.input[1]
        followed.append(write.name)
        reading += [node.name for node, _ in readers]
    # If an op came from inside a function, the calls decide its order, so all control edges stay.
    if all(name in original.nodes for name in (*followed, *reading)):
        before = {node.name for node in original.ancestors(reading)}
        flow.drop_control_edges(original, before & writes.followers(original, followed))


def require_none_left(graph: Graph, effects: Effects, learned: Collection[str]) -> None:
    """Raises `InputError` if the outputs still depend on a write to a variable or a table.

    That is so if a read waits for a write, or if a variable carries per-example state from one run
    to the next.

    Args:
        graph: The graph to export.
        effects: The graph's writes, and which nodes wait for each, from `take_out(graph)`.
        learned: The names of variables that are updated only for training, such as batch norm's
            moving averages. Reads that wait for their updates are allowed, and get the saved
            values.
    """
    for name, readers in _readers(graph, effects).items():
        for write in effects.writes[name] if name not in learned else ():
            if any(write.name in effects.awaited.get(node.name, ()) for node, _ in readers):
                cause = (
                    f"changes {name} before the outputs read it, and a frozen graph cannot change "
                    "state"
                )
                raise refusal(write, cause)
        if name in effects.carried:
            cause = (
                f"keeps state in {name} from one session.run to the next, which a frozen graph "
                "cannot do"
            )
            raise refusal(effects.writes[name][0], cause)


def _awaited(graph: Graph, node: Node, known: dict[str, frozenset[str]]) -> frozenset[str]:
    """Returns the names of the writes to variables or tables that must run before `node`.

    `known` holds the same result for the nodes that have been visited so far, by node name.
    """
    found: frozenset[str] = frozenset()
    for source in map(graph.producer, node.input):
        more = known.get(source.name, frozenset())
        more = more | {source.name} if writes.is_write(source) else more
        # Most nodes share the set of their input, which saves copying it.
        found = more if found <= more else found | more
    return found


def _readers(graph: Graph, effects: Effects) -> dict[str, list[tuple[Node, int]]]:
    """Returns the reads of each variable or table that the graph also writes to, by its name.

    Each read is a (node, input index) pair, and only nodes that the outputs depend on count.
    `effects` lists the graph's writes.
    """
    found = collections.defaultdict(list)
    for node in graph.needed_nodes() if effects.writes else ():
        if node.op in COPIES and node.name not in graph.outputs:
            continue
        for place, tensor in enumerate(data_inputs(node)):
            source = writes.holder(graph, tensor)
            is_state = source.op in writes.VARIABLES or source.op in tables.TABLES
            is_target = place == 0 and writes.is_write(node)
            if is_state and source.name in effects.writes and not is_target:
                found[source.name].append((node, place))
    return found


def _overwritten(graph: Graph, effects: Effects) -> Iterator[tuple[Node, list[tuple[Node, int]]]]:
    """Yields each assignment whose value can replace all reads of its variable, and those reads.

    The assignment must be the variable's only write, must overwrite all of it, and must run before
    every read. Neither it nor a read may be inside control flow, each read must take the whole
    variable, and the assigned value must not depend on a variable or table that is written.

    Args:
        graph: The graph to export.
        effects: The graph's writes to variables and tables, and which nodes wait for each write.
    """
    for name, readers in _readers(graph, effects).items():
        write, *others = effects.writes[name]
        if others or write.op not in writes.OVERWRITES:
            continue
        if not all(write.name in effects.awaited.get(node.name, ()) for node, _ in readers):
            continue
        scopes = flow.scopes(graph)
        is_flat = not any(scopes.get(node.name) for node in (write, *(x for x, _ in readers)))
        is_whole = not any(node.op.startswith(("Resource", "Variable")) for node, _ in readers)
        sources = {node.name for node in graph.ancestors([node_of(write.input[1])])}
        if is_flat and is_whole and sources.isdisjoint(effects.writes):
            yield write, readers
