"""Very small detection jobs, on pictures of coloured rectangles."""

import io

import numpy as np
from PIL import Image

from harness.data.formats import example, tfrecord
from harness.models.detection import records
from tests.support.jobs import Job
from tests.support.processes import ROOT

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}
LABEL_MAP = 'item { id: 1 name: "red" }\nitem { id: 2 name: "/m/b" display_name: "blue" }\n'


def png(pixels):
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def picture(number):
    """Its pixels, and (name, top, left, bottom, right) of each object. Every fifth has none."""
    rng = np.random.default_rng(number)
    height, width = rng.integers(56, 72, 2).tolist()
    pixels, objects = rng.integers(90, 130, (height, width, 3), np.uint8), []
    for half in range(2 if number % 5 != 4 else 0):
        name, top, left = rng.choice(list(COLOURS)), int(rng.integers(2, 24)), half * width // 2 + 2
        objects.append((str(name), top, left, top + int(rng.integers(20, 30)), left + 24))
        pixels[top : objects[-1][3], left : left + 24] = COLOURS[name]
    return pixels, objects


def record(number, **changes):
    """`changes` are by the last part of a feature's name. None leaves one out."""
    pixels, objects = picture(number)
    size = pixels.shape[:2]
    features = {
        records.IMAGE: [png(pixels)],
        records.SOURCE_ID: [b"%d" % number],
        records.FILE_NAME: [b"picture %d.png" % number],
        records.TEXT: [each[0].encode() for each in objects],
        records.LABEL: [1 + list(COLOURS).index(each[0]) for each in objects],
        records.CROWD: [int(number == 3 and not n) for n in range(len(objects))],
        records.MASK: [],
        **{x: [each[1 + n] / size[n % 2] for each in objects] for n, x in enumerate(records.EDGES)},
    }
    for _, top, left, bottom, right in objects:
        mask = np.zeros(size, np.uint8)
        mask[top:bottom, left:right] = 255
        features[records.MASK].append(png(mask))
    features = {k: changes.get(k.rpartition("/")[2], x) for k, x in features.items()}
    kinds = (
        {k: x for k, x in features.items() if x and type(x[0]) is kind}
        for kind in (int, float, bytes)
    )
    return example.encode(*kinds)


def write_records(path, payloads):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(tfrecord.frame, payloads)))


class _DetectionJob(Job):
    watched, third_step, overflowing_scale = "image:0", "Iteration: 3 ", 2**18
    scales_its_rate, watches_augmented_data = False, True

    def __init__(self, root):
        self.root, self.data = root, root / "my records"
        self.out = self.output("out")
        write_records(self.data / "train-0", map(record, range(7)))
        write_records(self.data / "train-1", map(record, range(7, 10)))
        write_records(self.data / "test-0", map(record, range(7)))
        (self.data / "label_map.pbtxt").write_text(LABEL_MAP)

    def common(self, out, seed):
        paths = (f"--model_dir={self.root / out}", f"--dllog_path={self.root / out}/dllog.json")
        return [*paths, f"--seed={seed}", "--display_loss_steps=1", "--num_train_steps=12"]


class SsdJob(_DetectionJob):
    program, endless = "ssd", ("--num_train_steps=1000000",)
    override = """
        model.ssd num_classes: 2
        model.ssd.image_resizer.fixed_shape_resizer height: 64 width: 48
        model.ssd.feature_extractor.fpn additional_layer_depth: 8
        model.ssd.box_predictor.weight_shared_convolutional_box_predictor depth: 8
        train_config batch_size: 2 fine_tune_checkpoint: ""
        eval_config batch_size: 3
    """

    def flags(self, *extra, out="out", seed=7):
        """An extra that starts with + is one more line of the override."""
        more = [flag.removeprefix("+") for flag in extra if flag.startswith("+")]
        lines = [*self.override.strip().splitlines(), *more]
        return [
            f"--pipeline_config_path={ROOT / 'flags/ssd_bccd.config'}",
            f"--config_override={' '.join(map(nested, lines))}",
            *(f"--train_input_path={self.data}/train-*", f"--eval_input_path={self.data}/test-*"),
            *(*self.common(out, seed), "--train_only"),
            *(flag for flag in extra if not flag.startswith("+")),
        ]


def nested(line):
    """'a.b c: 1' as 'a { b { c: 1 } }'."""
    path, fields = line.split(maxsplit=1)
    return (
        "".join(f"{name} {{ " for name in path.split(".")) + fields + " }" * (path.count(".") + 1)
    )


class MaskRcnnJob(_DetectionJob):
    program, endless = "mask_rcnn", ("--total_steps=1000000",)

    def flags(self, *extra, out="out", seed=7):
        return [
            *(
                f"--training_file_pattern={self.data}/train-*",
                f"--validation_file_pattern={self.data}/test-*",
            ),
            *("--mode=train", "--noeval_after_training", "--backbone=resnet18", "--num_classes=3"),
            *("--image_size=(60, 64)", "--max_level=5", "--anchor_scale=4", "--fpn_channels=8"),
            *(
                "--train_rpn_post_nms_topn=20",
                "--test_rpn_post_nms_topn=20",
                "--batch_size_per_im=16",
            ),
            *("--fast_rcnn_mlp_head_dim=16", "--mask_channels=8", "--mrcnn_resolution=8"),
            *("--gt_mask_size=16", "--test_detections_per_image=6", "--eval_batch_size=3"),
            *(
                "--warmup_steps=2",
                "--global_gradient_clip_ratio=2",
                *self.common(out, seed),
                *extra,
            ),
        ]


RATE = "train_config.optimizer.momentum_optimizer.learning_rate"
