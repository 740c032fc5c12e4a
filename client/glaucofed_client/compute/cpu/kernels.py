"""Numba kernels for the operations between the two matrix products of an EfficientNet block.

Each kernel finishes one channel, while it is in the CPU cache, before starting the next. A channel is a flat plane with
the axes row, column, image. With images innermost, each neighbour of a pixel is at a fixed offset, so a convolution is
a flat loop that the compiler vectorizes. Indices are unsigned, which vectorization also requires.

Every public kernel processes the channels in `range(start, stop)`. All functions are in one file because Numba
invalidates its cache only when the file of the calling function changes.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numpy import float32, int32, uint32, uint64
from numpy.typing import NDArray

FloatArray = NDArray[float32]
RawArray = NDArray[Any]
"""float32 values, or the bits of bfloat16 values as int16."""
Taps = tuple[int, ...]
"""A tuple whose length is the kernel size. The length is part of its Numba type, so it is a compile-time constant."""


class DepthwiseLayer(NamedTuple):
    """BatchNorm, SiLU, a depthwise convolution, a second BatchNorm and a second SiLU."""

    height: int
    width: int
    image_count: int
    stride: int
    activate_input: bool  # False omits the first SiLU
    maps: RawArray  # the input, as channel, plane
    weight: FloatArray  # channel, row, column
    affine: FloatArray  # for each channel, the scale and shift of the first BatchNorm, then of the second
    convolved: RawArray  # the convolution's output, saved for the backward pass


def _compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    fastmath_flags = {"contract", "reassoc", "nsz"}
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath_flags)(function)
    with suppress(RuntimeError):  # No cache directory is writable, so each process compiles the function.
        dispatcher.enable_caching()
    return cast(Function, dispatcher)


@_compile_kernel
def depthwise_forward(
    start: int, stop: int, taps: Taps, layer: DepthwiseLayer, outputs: RawArray, sums: FloatArray
) -> None:
    """Fill `layer.convolved`, `outputs` and `sums`, which is the sum of `outputs` for each channel and image.

    Args:
        start: The first channel to process.
        stop: The channel after the last one to process.
        taps: A tuple whose length is the kernel size.
        layer: The layer's input, parameters and buffers.
        outputs: The buffer that receives the output maps.
        sums: The buffer that receives the sums.
    """
    input_buffer, output_buffer = _allocate_zeros(layer.maps.shape[1]), _allocate_zeros(outputs.shape[1])
    source, target = _allocate_padded_plane(layer, taps), _allocate_padded_plane(layer, taps)
    for channel in range(start, stop):
        input_scale, input_shift, output_scale, output_shift = layer.affine[channel]
        input_plane, convolved, output_plane = layer.maps[channel], layer.convolved[channel], outputs[channel]
        for index in range(len(input_buffer)):
            value = _load_value(input_plane, index) * input_scale + input_shift
            input_buffer[index] = value * _compute_sigmoid(value) if layer.activate_input else value
        _copy_plane(input_buffer, source, layer, taps, 1, True)
        _convolve_plane(source, layer.weight[channel], target, layer, taps, layer.stride)
        _copy_plane(output_buffer, target, layer, taps, layer.stride, False)
        for index in range(len(output_buffer)):
            _store_value(convolved, index, output_buffer[index])
            value = output_buffer[index] * output_scale + output_shift
            output_buffer[index] = value = value * _compute_sigmoid(value)
            _store_value(output_plane, index, value)
        _sum_by_image(output_buffer, sums[channel])


@_compile_kernel
def depthwise_backward(
    start: int,
    stop: int,
    taps: Taps,
    layer: DepthwiseLayer,
    grad_outputs: RawArray,
    grad_sums: FloatArray,
    grad_maps: RawArray,
    grad_weight: FloatArray,
    grad_affine: FloatArray,
) -> None:
    """Fill `grad_maps` and `grad_affine`, and add to `grad_weight`, which is empty if the weight is frozen.

    Args:
        start: The first channel to process.
        stop: The channel after the last one to process.
        taps: A tuple whose length is the kernel size.
        layer: The layer as `depthwise_forward` left it.
        grad_outputs: The gradient with respect to the output maps.
        grad_sums: The gradient with respect to the sums.
        grad_maps: The buffer that receives the gradient of the input maps.
        grad_weight: The accumulator of the convolution weight's gradient.
        grad_affine: The buffer that receives the gradient of the scale and shift.
    """
    input_buffer, derivatives = _allocate_zeros(grad_maps.shape[1]), _allocate_zeros(grad_maps.shape[1])
    output_buffer = _allocate_zeros(grad_outputs.shape[1])
    source, grad_convolved = _allocate_padded_plane(layer, taps), _allocate_padded_plane(layer, taps)
    target = _allocate_padded_plane(layer, taps)
    for channel in range(start, stop):
        input_scale, input_shift, output_scale, output_shift = layer.affine[channel]
        input_plane, convolved = layer.maps[channel], layer.convolved[channel]
        grad_input, grad_output = grad_maps[channel], grad_outputs[channel]

        _broadcast_by_image(grad_sums[channel], output_buffer)
        grad_scale = grad_shift = float32(0)
        for index in range(len(output_buffer)):
            value = _load_value(convolved, index) * output_scale + output_shift
            upstream_gradient = output_buffer[index] + _load_value(grad_output, index)
            gradient = upstream_gradient * _compute_silu_derivative(value, _compute_sigmoid(value))
            grad_scale, grad_shift = grad_scale + gradient * _load_value(convolved, index), grad_shift + gradient
            output_buffer[index] = gradient * output_scale
        grad_affine[channel, 2], grad_affine[channel, 3] = grad_scale, grad_shift
        _copy_plane(output_buffer, grad_convolved, layer, taps, layer.stride, True)

        for index in range(len(input_buffer)):
            value = _load_value(input_plane, index) * input_scale + input_shift
            sigmoid = _compute_sigmoid(value)
            input_buffer[index] = value * sigmoid if layer.activate_input else value
            derivatives[index] = _compute_silu_derivative(value, sigmoid) if layer.activate_input else float32(1)
        if len(grad_weight):
            _copy_plane(input_buffer, source, layer, taps, 1, True)
            _add_weight_gradient(source, grad_convolved, grad_weight[channel], layer, taps)
        _convolve_plane(grad_convolved, layer.weight[channel, ::-1, ::-1], target, layer, taps, 1)
        _copy_plane(input_buffer, target, layer, taps, 1, False)

        grad_scale = grad_shift = float32(0)
        for index in range(len(input_buffer)):
            gradient = input_buffer[index] * derivatives[index]
            grad_scale, grad_shift = grad_scale + gradient * _load_value(input_plane, index), grad_shift + gradient
            _store_value(grad_input, index, gradient * input_scale)
        grad_affine[channel, 0], grad_affine[channel, 1] = grad_scale, grad_shift


@_compile_kernel
def gate_forward(start: int, stop: int, maps: RawArray, gates: FloatArray, outputs: RawArray) -> None:
    """Fill `outputs` with `maps` times `gates`, which has one value for each channel and image.

    Args:
        start: The first channel to process.
        stop: The channel after the last one to process.
        maps: The input feature maps.
        gates: The squeeze-and-excitation factors.
        outputs: The buffer that receives the output maps.
    """
    buffer = _allocate_zeros(maps.shape[1])
    for channel in range(start, stop):
        input_plane, output_plane = maps[channel], outputs[channel]
        _broadcast_by_image(gates[channel], buffer)
        for index in range(len(buffer)):
            _store_value(output_plane, index, _load_value(input_plane, index) * buffer[index])


@_compile_kernel
def gate_backward(
    start: int,
    stop: int,
    maps: RawArray,
    gates: FloatArray,
    grad_outputs: RawArray,
    grad_maps: RawArray,
    grad_gates: FloatArray,
) -> None:
    """Fill `grad_maps` and `grad_gates`.

    Args:
        start: The first channel to process.
        stop: The channel after the last one to process.
        maps: The input feature maps.
        gates: The squeeze-and-excitation factors.
        grad_outputs: The gradient with respect to the output maps.
        grad_maps: The buffer that receives the gradient of the input maps.
        grad_gates: The buffer that receives the gradient of `gates`.
    """
    buffer = _allocate_zeros(maps.shape[1])
    for channel in range(start, stop):
        input_plane, grad_output, grad_input = maps[channel], grad_outputs[channel], grad_maps[channel]
        _broadcast_by_image(gates[channel], buffer)
        for index in range(len(buffer)):
            gradient = _load_value(grad_output, index)
            _store_value(grad_input, index, gradient * buffer[index])
            buffer[index] = gradient * _load_value(input_plane, index)
        _sum_by_image(buffer, grad_gates[channel])


@_compile_kernel
def _load_value(array: RawArray, index: int) -> Any:
    value = array[uint64(index)]
    return value if isinstance(value, np.float32) else uint32(uint32(value) << 16).view(float32)


@_compile_kernel
def _store_value(array: RawArray, index: int, value: float32) -> None:
    if isinstance(array[0], np.float32):
        array[uint64(index)] = value
    else:
        array[uint64(index)] = uint32(float32(value).view(uint32) + uint32(0x8000)) >> 16


@_compile_kernel
def _compute_sigmoid(value: float32) -> Any:
    """Use a polynomial for `2 ** fraction`, accurate to float32, because the library's `exp` is not vectorized."""
    exponent = min(max(value * float32(-1.442695041), float32(-60)), float32(60))
    integer_part = np.rint(exponent)
    fraction, polynomial = exponent - integer_part, float32(0.00132764)
    for coefficient in (0.00967554, 0.05550713, 0.24022120, 0.69314697, 1.00000007):
        polynomial = polynomial * fraction + float32(coefficient)
    return float32(1) / (float32(1) + polynomial * int32((int32(integer_part) + 127) << 23).view(float32))


@_compile_kernel
def _compute_silu_derivative(value: float32, sigmoid: float32) -> float32:
    return sigmoid * (float32(1) + value * (float32(1) - sigmoid))


@_compile_kernel
def _allocate_zeros(size: int) -> FloatArray:
    """Align the array to 64 bytes, so that no vector load spans two cache lines."""
    storage = np.zeros(size + 16, float32)
    offset = -np.int64(storage.ctypes.data) % 64 // 4
    return storage[offset : offset + size]


@_compile_kernel
def _get_padded_layout(layer: DepthwiseLayer, taps: Taps) -> tuple[int, int]:
    """Return the row pitch of a zero-padded plane, and the offset of its first pixel."""
    pitch = (layer.width + len(taps) // 2) * layer.image_count
    return pitch, len(taps) // 2 * (pitch + layer.image_count)


@_compile_kernel
def _allocate_padded_plane(layer: DepthwiseLayer, taps: Taps) -> FloatArray:
    pitch, origin = _get_padded_layout(layer, taps)
    return _allocate_zeros(layer.height * pitch + 2 * origin)


@_compile_kernel
def _copy_plane(
    dense: FloatArray, padded: FloatArray, layer: DepthwiseLayer, taps: Taps, stride: int, to_padded: bool
) -> None:
    """Copy between a dense plane and the pixels of a padded plane whose row and column are multiples of `stride`."""
    (pitch, origin), dense_offset = _get_padded_layout(layer, taps), 0
    run_length = layer.image_count * (layer.width if stride == 1 else 1)
    for row_offset in range(origin, origin + layer.height * pitch, stride * pitch):
        for padded_offset in range(row_offset, row_offset + layer.width * layer.image_count, stride * run_length):
            if to_padded:
                for index in range(run_length):
                    padded[uint64(padded_offset + index)] = dense[uint64(dense_offset + index)]
            else:
                for index in range(run_length):
                    dense[uint64(dense_offset + index)] = padded[uint64(padded_offset + index)]
            dense_offset += run_length


@_compile_kernel
def _convolve_plane(
    source: FloatArray, weight: FloatArray, target: FloatArray, layer: DepthwiseLayer, taps: Taps, stride: int
) -> None:
    pitch, origin = _get_padded_layout(layer, taps)
    run_length = pitch * (layer.height if stride == 1 else 1)
    for start in range(0, layer.height * pitch, stride * run_length):
        for index in range(start, start + run_length):
            total = float32(0)
            for y in range(len(taps)):
                for x in range(len(taps)):
                    total += weight[y, x] * source[uint64(index + y * pitch + x * layer.image_count)]
            target[uint64(origin + index)] = total


@_compile_kernel
def _add_weight_gradient(
    source: FloatArray, grad_convolved: FloatArray, grad_weight: FloatArray, layer: DepthwiseLayer, taps: Taps
) -> None:
    (pitch, origin), column_stride = _get_padded_layout(layer, taps), layer.image_count
    run_length = pitch * (layer.height if layer.stride == 1 else 1)
    for start in range(0, layer.height * pitch, layer.stride * run_length):
        for y in range(len(taps)):
            sum_0 = sum_1 = sum_2 = sum_3 = sum_4 = float32(0)
            for index in range(start, start + run_length):
                offset, gradient = index + y * pitch, grad_convolved[uint64(origin + index)]
                sum_0 += gradient * source[uint64(offset)]
                sum_1 += gradient * source[uint64(offset + column_stride)]
                sum_2 += gradient * source[uint64(offset + 2 * column_stride)]
                if len(taps) == 5:
                    sum_3 += gradient * source[uint64(offset + 3 * column_stride)]
                    sum_4 += gradient * source[uint64(offset + 4 * column_stride)]
            for x in range(len(taps)):
                grad_weight[y, x] += (sum_0, sum_1, sum_2, sum_3, sum_4)[x]


@_compile_kernel
def _sum_by_image(plane: FloatArray, sums: FloatArray) -> None:
    """Sum the pixels of each image by pairwise reduction, which overwrites `plane`."""
    pixel_count, image_count = len(plane) // len(sums), len(sums)
    while pixel_count > 1:
        half_count = pixel_count // 2
        pixel_count -= half_count
        for index in range(half_count * image_count):
            plane[uint64(index)] += plane[uint64(pixel_count * image_count + index)]
    for index in range(image_count):
        sums[index] = plane[index]


@_compile_kernel
def _broadcast_by_image(values: FloatArray, plane: FloatArray) -> None:
    filled_count = len(values)
    for index in range(filled_count):
        plane[index] = values[index]
    while filled_count < len(plane):
        for index in range(min(filled_count, len(plane) - filled_count)):
            plane[uint64(filled_count + index)] = plane[uint64(index)]
        filled_count *= 2
