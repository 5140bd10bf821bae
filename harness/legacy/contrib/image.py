"""`tf.contrib.image`'s projective transforms and colour changes.

A transform is the first 8 entries of the matrix that takes an output pixel to its source.
"""

import functools
from typing import Any

import numpy as np

from harness.compat import Tensor, tf

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ_TO_RGB = np.array(
    [[1, 0.95617069, 0.62143257], [1, -0.2726886, -0.64681324], [1, -1.103744, 1.70062309]]
)


def _as_batch(images: Any) -> tuple[Tensor, Any]:
    """Images of rank 4, and the index that gives them their own rank back."""
    images, whole = tf.convert_to_tensor(images), slice(None)
    if images.shape.rank not in (2, 3, 4):
        raise TypeError(f"The images have the shape {images.shape}. Their rank must be 2, 3 or 4.")
    if images.shape.rank == 2:
        return images[None, :, :, None], (0, whole, whole, 0)
    return (images[None], 0) if images.shape.rank == 3 else (images, whole)


def transform(
    images: Any,
    transforms: Any,
    interpolation: str = "NEAREST",
    output_shape: Any = None,
    name: str | None = None,
) -> Tensor:
    batch, back = _as_batch(images)
    result = tf.raw_ops.ImageProjectiveTransformV2(
        images=batch,
        transforms=tf.reshape(tf.to_float(transforms), [-1, 8]),
        output_shape=tf.shape(batch)[1:3] if output_shape is None else output_shape,
        interpolation=interpolation.upper(),
        name=name,
    )
    if output_shape is None:
        result.set_shape(batch.shape)
    return result[back]


def _rows(*columns: Any) -> Tensor:
    zeros = tf.zeros_like(columns[2])
    return tf.stack([zeros + column for column in (*columns, 0, 0)], 1)


def angles_to_projective_transforms(
    angles: Any, image_height: Any, image_width: Any, name: Any = None
) -> Tensor:
    angles = tf.reshape(tf.to_float(angles), [-1])
    cos, sin, right, bottom = tf.cos(angles), tf.sin(angles), image_width - 1, image_height - 1
    x, y = (right - (cos * right - sin * bottom)) / 2, (bottom - (sin * right + cos * bottom)) / 2
    return _rows(cos, -sin, x, sin, cos, y)


def translations_to_projective_transforms(translations: Any, name: Any = None) -> Tensor:
    moves = tf.reshape(tf.to_float(translations), [-1, 2])
    return _rows(1, 0, -moves[:, 0], 0, 1, -moves[:, 1])


def rotate(images: Any, angles: Any, interpolation: str = "NEAREST", name: Any = None) -> Tensor:
    sides = tf.unstack(tf.to_float(tf.shape(_as_batch(images)[0])[1:3]))
    return transform(images, angles_to_projective_transforms(angles, *sides), interpolation)


def translate(
    images: Any, translations: Any, interpolation: str = "NEAREST", name: Any = None
) -> Tensor:
    return transform(images, translations_to_projective_transforms(translations), interpolation)


def flat_transforms_to_matrices(transforms: Any) -> Tensor:
    rows = tf.reshape(tf.to_float(transforms), [-1, 8])
    return tf.reshape(tf.pad(rows, [[0, 0], [0, 1]], constant_values=1), [-1, 3, 3])


def matrices_to_flat_transforms(transform_matrices: Any) -> Tensor:
    rows = tf.reshape(transform_matrices, [-1, 9])
    return rows[:, :8] / rows[:, 8:]


def compose_transforms(*transforms: Any) -> Tensor:
    product = functools.reduce(tf.matmul, map(flat_transforms_to_matrices, transforms))
    return matrices_to_flat_transforms(product)


def adjust_hsv_in_yiq(
    image: Any,
    delta_hue: Any = 0,
    scale_saturation: Any = 1,
    scale_value: Any = 1,
    name: Any = None,
) -> Tensor:
    image, angle = tf.convert_to_tensor(image), tf.to_float(delta_hue)
    value, saturation = tf.to_float(scale_value), tf.to_float(scale_saturation)
    cos, sin = saturation * tf.cos(angle), saturation * tf.sin(angle)
    turn = value * tf.stack([[1.0, 0.0, 0.0], [0.0, cos, -sin], [0.0, sin, cos]])
    matrix = tf.to_float(_YIQ_TO_RGB) @ turn @ tf.to_float(_RGB_TO_YIQ)
    changed = tf.tensordot(tf.image.convert_image_dtype(image, tf.float32), matrix, [[-1], [1]])
    return tf.image.convert_image_dtype(tf.ensure_shape(changed, image.shape), image.dtype)


def random_hsv_in_yiq(
    image: Any,
    max_delta_hue: float = 0,
    lower_saturation: float = 1,
    upper_saturation: float = 1,
    lower_value: float = 1,
    upper_value: float = 1,
    seed: int | None = None,
) -> Tensor:
    ranges = [
        (-max_delta_hue, max_delta_hue),
        (lower_saturation, upper_saturation),
        (lower_value, upper_value),
    ]
    return adjust_hsv_in_yiq(image, *(tf.random_uniform([], *x, seed=seed) for x in ranges))


def bipartite_match(
    distance_mat: Any, num_valid_rows: Any, top_k: int = -1, name: Any = None
) -> tuple[Tensor, Tensor]:
    """Pairs the nearest row and column, again and again. Gives each one's partner, or -1."""
    distances = tf.convert_to_tensor(distance_mat)
    rows, columns = (tf.range(size) for size in tf.unstack(tf.shape(distances), 2))
    valid = tf.to_int32(num_valid_rows)
    valid = tf.where(valid < 0, tf.size(rows), valid)
    pairs = tf.minimum(valid, tf.size(columns))

    def pair(of_row: Tensor, of_column: Tensor) -> tuple[Tensor, Tensor]:
        is_free = ((of_row < 0) & (rows < valid))[:, None] & (of_column < 0)
        left = tf.reshape(tf.where_v2(is_free, distances, np.inf), [-1])
        row, column = tf.unstack(
            tf.unravel_index(tf.to_int32(tf.argmin(left)), tf.shape(distances)), 2
        )
        return (
            tf.ensure_shape(tf.where_v2(tf.equal(rows, row), column, of_row), rows.shape),
            tf.ensure_shape(tf.where_v2(tf.equal(columns, column), row, of_column), columns.shape),
        )

    first = (tf.zeros_like(rows) - 1, tf.zeros_like(columns) - 1)
    most = tf.minimum(pairs, top_k) if top_k > 0 else pairs
    of_row, of_column = tf.while_loop(lambda *_: True, pair, first, maximum_iterations=most)
    return of_row, of_column
