"""`tf.contrib.image`'s warps. Points and flows are (row, column)."""

from typing import Any

import numpy as np

from harness.compat import Tensor, tf

_TINY = 1e-10


def _grid(image: Tensor, dtype: Any) -> Tensor:
    rows, columns = (tf.range(size) for size in tf.unstack(tf.shape(image)[1:3]))
    return tf.cast(tf.stack(tf.meshgrid(rows, columns, indexing="ij"), 2), dtype)


def dense_image_warp(image: Any, flow: Any, name: str = "dense_image_warp") -> Tensor:
    """Each pixel is taken from its own place minus its flow. The border extends outward."""
    image, flow = tf.convert_to_tensor(image), tf.convert_to_tensor(flow)
    places = _grid(image, flow.dtype) - flow
    corner = tf.clip_by_value(tf.floor(places), 0, tf.cast(tf.shape(image)[1:3] - 2, flow.dtype))
    down, right = tf.split(tf.cast(tf.clip_by_value(places - corner, 0, 1), image.dtype), 2, -1)

    def row(offset: int) -> Tensor:
        first, second = (
            tf.gather_nd(image, tf.to_int32(corner) + [offset, x], batch_dims=1)  # noqa: RUF005
            for x in (0, 1)
        )
        return first + right * (second - first)

    top = row(0)
    return tf.ensure_shape(top + down * (row(1) - top), image.shape, name)


def _basis(points: Tensor, centres: Tensor, order: int) -> Tensor:
    """For each point: a function of its distance to each centre, then itself, and then 1."""
    squares = tf.reduce_sum(tf.square(points[:, :, None] - centres[:, None]), 3)
    squares = tf.maximum(squares, _TINY)
    radial = squares ** (order / 2) * (1 if order % 2 else tf.log(squares) / 2)
    return tf.concat([radial, points, tf.ones_like(points[..., :1])], 2)


def interpolate_spline(
    train_points: Any,
    train_values: Any,
    query_points: Any,
    order: int,
    regularization_weight: float = 0.0,
    name: str = "interpolate_spline",
) -> Tensor:
    centres, values, queries = map(tf.convert_to_tensor, (train_points, train_values, query_points))
    count, extra = tf.shape(centres)[1], tf.shape(centres)[2] + 1
    fitted = _basis(centres, centres, order)
    fitted += regularization_weight * tf.eye(count, count + extra, dtype=centres.dtype)
    balanced = tf.pad(tf.transpose(fitted[..., count:], [0, 2, 1]), [[0, 0], [0, 0], [0, extra]])
    wanted = tf.pad(values, [[0, 0], [0, extra], [0, 0]])
    weights = tf.linalg.solve(tf.concat([fitted, balanced], 1), wanted)
    return tf.matmul(_basis(queries, centres, order), weights, name=name)


def sparse_image_warp(
    image: Any,
    source_control_point_locations: Any,
    dest_control_point_locations: Any,
    interpolation_order: int = 2,
    regularization_weight: float = 0.0,
    num_boundary_points: int = 0,
    name: str = "sparse_image_warp",
) -> tuple[Tensor, Tensor]:
    """The image with those points moved, and the flow that did it."""
    image, points = tf.convert_to_tensor(image), tf.convert_to_tensor(dest_control_point_locations)
    moves, batch = points - source_control_point_locations, tf.shape(image)[0]
    if num_boundary_points:
        steps = np.linspace(0, 1, num_boundary_points + 1)
        edge = np.array([(y, x) for y in steps for x in steps if {y, x} & {0, 1}])
        fixed = tf.cast(tf.shape(image)[1:3] - 1, points.dtype) * edge
        fixed = tf.tile(fixed[None], [batch, 1, 1])
        points, moves = tf.concat([points, fixed], 1), tf.concat([moves, 0 * fixed], 1)
    grid = tf.tile(tf.reshape(_grid(image, points.dtype), [1, -1, 2]), [batch, 1, 1])
    flow = interpolate_spline(points, moves, grid, interpolation_order, regularization_weight)
    flow = tf.reshape(flow, tf.concat([tf.shape(image)[:3], [2]], 0))
    return dense_image_warp(image, flow, name), flow
