"""Loads a GraphDef that `harness.freeze` wrote earlier, so that it can be converted again."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness.checkpoints import assets
from harness.export import labels, manifest
from harness.export.formats.base import Signature
from harness.export.options import SubgraphSpec
from harness.export.sources import graph_files, meta_graph
from harness.export.sources.base import ExportSource
from harness.spec import Model
from harness.storage import files


@contextlib.contextmanager
def load(
    path: Path, subgraph: SubgraphSpec, models: Callable[[str], list[Model]]
) -> Iterator[ExportSource]:
    """Yields an earlier export as an `ExportSource`, keeping its manifest's settings and assets.

    Args:
        path: The GraphDef file, with its manifest beside it.
        subgraph: The user's flags. The inputs and outputs are taken from the manifest.
        models: Looks up a built-in model by the name in the manifest.
    """
    described = manifest.read(path, "--checkpoint")
    inputs, outputs, keys = Signature.from_manifest(described)
    batched = described.get("batched", subgraph.batched)
    subgraph = dataclasses.replace(subgraph, inputs=inputs, outputs=outputs, batched=batched)
    stated: dict[str, Any] = {
        key: described[key] for key in ("model", "config", "serving") if key in described
    }
    serving = None
    if stated:
        serving = models(stated["model"])[0].serving(stated["config"], stated["serving"])
    beside = manifest.asset_files(
        path, described, [labels.NAME, *(serving.assets if serving else ())]
    )
    carried = {k: files.read_bytes(x, "--checkpoint", assets.MAX_BYTES) for k, x in beside.items()}
    with meta_graph.load(graph_files.read(str(path)), subgraph) as source:
        yield dataclasses.replace(
            source,
            sample=serving.sample if serving else source.sample,
            origin={**source.origin, **stated},
            signature_keys={**source.signature_keys, **keys},
            serving=serving,
            assets=carried,
            usual_batch_size=described["inputs"][0]["shape"][0] if source.is_batched else None,
            align=serving.align if serving else source.align,
        )
