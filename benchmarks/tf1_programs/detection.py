"""The Object Detection API, in NVIDIA's copy, with its sample configs cut down to size."""

import functools
import re
from pathlib import Path

from benchmarks.processes import Failure
from benchmarks.tf1_programs.program import Program

NVIDIA = "NVIDIA/DeepLearningExamples@729963dd47e7c8bd462ad10bfac7a7b0b604e6dd"
_FOLDER = "TensorFlow/Detection/SSD/models/research"
_SMALL = {
    "num_classes": 2,
    "batch_size": 2,
    "height": 96,
    "width": 96,
    "min_dimension": 96,
    "max_dimension": 96,
    "depth_multiplier": 0.25,
    "first_stage_max_proposals": 4,
    "max_total_detections": 4,
    "max_detections_per_class": 4,
    "delay": 2,
}
# The smallest sizes that SSD's ResNet accepts.
_RESNET = {"height": 160, "width": 160, "depth_multiplier": 1}


def _cut_down(sample: str, folder: Path, data: Path) -> None:
    """Writes `small.config`: the named sample config, with small sizes and our made-up data."""
    if not (folder / "object_detection/protos/pipeline_pb2.py").exists():
        raise Failure(
            f"the Object Detection API's protos are not compiled. Under sources/ in --work_dir, "
            f"set up {_FOLDER} as its g3doc/installation.md says."
        )
    text = next(folder.glob(f"../../**/{sample}.config")).read_text()
    text = re.sub(r".*(fine_tune_checkpoint|sync_replicas|replicas_to_aggregate).*", "", text)
    for key, value in (_SMALL | (_RESNET if "ssd320" in sample else {})).items():
        text = re.sub(rf"\b{key}: *[\d.]+", f"{key}: {value}", text)
    text = text.replace("faster_rcnn {", "faster_rcnn { second_stage_batch_size: 4")
    for split in ("train", "validation"):
        text = re.sub(
            r'input_path: "(?!/.*/records/)[^"]*"',
            f'input_path: "{data}/records/{split}-*"',
            text,
            count=1,
        )
    text = re.sub(r'label_map_path: "[^"]*"', f'label_map_path: "{data}/labels.pbtxt"', text)
    (folder / "small.config").write_text(text)


def _program(sample: str, *exporters: str) -> Program:
    """Returns a program that trains a sample config for 6 steps, and then runs the exporters."""
    config = "--pipeline_config_path=small.config"
    exporting = f"{config} --trained_checkpoint_prefix=run/model.ckpt-6 --output_directory"
    return Program(
        f"{NVIDIA} TensorFlow/Detection/SSD",
        f"object_detection/model_main.py {config} --model_dir=run --num_train_steps=6",
        _FOLDER,
        path=[".", "slim"],
        after=[f"object_detection/{name}.py {exporting}={name}" for name in exporters],
        # An SSD trains its batch norms, here over 2 images. The R-CNNs keep theirs frozen.
        drifts=sample.startswith("ssd"),
        prepare=functools.partial(_cut_down, sample),
    )


PROGRAMS = {
    "nvidia_ssd": _program("ssd320_full_1gpus"),
    "ssd_mobilenet": _program("ssd_mobilenet_v2_coco", "export_inference_graph"),
    "ssd_quantized": _program("ssd_mobilenet_v2_quantized_300x300_coco", "export_tflite_ssd_graph"),
    "faster_rcnn": _program("faster_rcnn_inception_v2_coco", "export_inference_graph"),
    "mask_rcnn": _program("mask_rcnn_inception_v2_coco", "export_inference_graph"),
}
