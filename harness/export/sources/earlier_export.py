"""A GraphDef that `harness.freeze` wrote, as a source again: with all that its manifest knows."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness.checkpoints import assets
from harness.export import labels, manifest
from harness.export.options import SubgraphSpec
from harness.export.sources import graph_files, meta_graph
from harness.export.sources.base import ExportSource
from harness.spec import Model
from harness.storage import files


@contextlib.contextmanager
def load(
    path: Path, subgraph: SubgraphSpec, models: Callable[[str], list[Model]]
) -> Iterator[ExportSource]:
    """`models` gives the model that a manifest names."""
    described = manifest.read(path, "--checkpoint")
    inputs, outputs = ([end["name"] for end in described[side]] for side in ("inputs", "outputs"))
    batched = described.get("batched", subgraph.batched)
    subgraph = dataclasses.replace(subgraph, inputs=inputs, outputs=outputs, batched=batched)
    stated: dict[str, Any] = {
        key: described[key] for key in ("model", "config", "serving") if key in described
    }
    serving = None
    if stated:
        serving = models(stated["model"])[0].serving(stated["config"], stated["serving"])
    keys = {end["name"]: end["key"] for end in described["inputs"] + described["outputs"]}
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
        )
