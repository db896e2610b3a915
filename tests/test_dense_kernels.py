"""The fused kernels against the operators that they stand for."""

import pytest
import torch

from tests.support import assert_close
from tidehorn.operators import Activation, Linear, LowRank, Norm
from tidehorn.program import Block, Call, Spec
from tidehorn.quantised import FP8, Fp8Linear, Int4Linear, Int8Linear, encode_rows


def randoms(device, dtype, *shapes):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


FORMATS = {"int8": Int8Linear(), "int4": Int4Linear(), "fp8": Fp8Linear()}


def weights(name, dtype, weight, bias):
    """The operator, and its inputs after x."""
    if not name:
        return Linear(), (weight, bias)
    if dtype == torch.float32:
        pytest.skip("on a GPU the formats go with 16 bits")
    codes, scales = FORMATS[name].encode(weight, dtype)
    return FORMATS[name], (codes, bias, scales)


@pytest.mark.parametrize("name", ["", *FORMATS])
@pytest.mark.parametrize("rms, kind, extras", [(True, "swiglu", True), (False, "gelu", True), (None, None, False)])
def test_vector_product(kernel_device, kernel_dtype, monkeypatch, rms, kind, extras, name):
    from tidehorn.executors.vector_kernel import vector_product

    monkeypatch.setattr("tidehorn.executors.vector_kernel.PACKED_WARPS", 16)  # several turns, and a ragged last one
    outputs = 2 * (2051 if kernel_device == "cuda" else 9)
    x, gain, shift, weight, bias = randoms(kernel_device, kernel_dtype, (1, 1344), 1344, 1344, (outputs, 1344), outputs)
    norm, activation = None if rms is None else Norm(rms, 1e-5), kind and Activation(kind)
    gain, shift, bias = gain if norm else None, shift if rms is False else None, bias if extras else None
    linear, given = weights(name, kernel_dtype, weight / 32, bias)
    expected = linear.plain(norm.plain(x, gain.float(), shift) if norm else x.float(), *given)
    expected = activation.plain(expected) if activation else expected
    residual = torch.randn_like(expected) if extras else None
    result = vector_product(norm, activation, x, gain, shift, residual, *given)
    assert_close(result, expected + residual if extras else expected, FP8 if name == "fp8" else kernel_dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("broken", [torch.inf, torch.nan])
def test_a_vector_product_does_not_hide_an_overflow(kernel_device, name, broken):
    from tidehorn.executors.vector_kernel import vector_product

    x, weight = randoms(kernel_device, torch.half, (1, 256), (4, 256))
    x[0, 77] = broken
    assert (
        not vector_product(None, None, x, None, None, None, *weights(name, x.dtype, weight, None)[1]).isfinite().any()
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tokens", [(3,), (40,), (2, 70)])
def test_quantised_products(kernel_device, kernel_dtype, name, tokens):
    if (name, kernel_device) == ("fp8", "cpu"):
        pytest.skip("this product is cuBLAS's")
    x, weight, bias = randoms(kernel_device, kernel_dtype, (*tokens, 704), (80, 704), 80)
    linear, given = weights(name, kernel_dtype, weight / 32, None if tokens == (40,) else bias)
    assert_close(linear.tuned(x, *given), linear.plain(x, *given), FP8 if name == "fp8" else kernel_dtype)


def test_norms_and_activations_can_hand_over_fp8(kernel_device):
    from tidehorn.executors.dense_kernels import activate, add_norm

    x, gain = randoms(kernel_device, torch.half, (3, 2, 2400), 2400)
    x[0, 0], norm, swiglu = 0, Norm(True, 1e-5), Activation("swiglu")
    for rows, values in (
        (add_norm(norm, x, None, gain, None, fp8=True)[0], norm.plain(x, gain.float(), None)),
        (activate(swiglu, x, fp8=True), swiglu.plain(x.float())),
        (activate(None, x, fp8=True), x),
    ):
        codes, scales = encode_rows(values, FP8)
        assert_close(rows.scales, scales.view(-1, 1), torch.float32)
        assert_close(rows.codes, codes, FP8)


@pytest.mark.parametrize("norm", [Norm(False, 1e-5), Norm(True, 1e-6), Norm(True, 1e-5, groups=4, spared=1)])
def test_add_norm(kernel_device, kernel_dtype, norm):
    from tidehorn.executors.dense_kernels import add_norm

    x, update, gain, shift = randoms(kernel_device, kernel_dtype, (2, 3, 600), (2, 3, 600), 600, 600)
    x, shift = x.float() + 1, None if norm.rms else shift
    normed, total = add_norm(norm, x, update, gain, shift)
    assert_close(normed, norm.plain(x + update, gain, shift), kernel_dtype)
    assert torch.equal(total, x + update)


@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_activations(kernel_device, kernel_dtype, kind):
    from tidehorn.executors.dense_kernels import activate

    [x] = randoms(kernel_device, kernel_dtype, (3, 2100))
    assert_close(activate(Activation(kind), x), Activation(kind).plain(x), kernel_dtype)


def test_a_product_with_its_gelu(kernel_device, kernel_dtype):
    from tidehorn.executors.fused import Fused

    x, *given = randoms(kernel_device, kernel_dtype, (2, 9, 64), (80, 64), 80)
    given[0] /= 8
    block = Block(
        inputs={"x": Spec.of(kernel_dtype, (9, 64))},
        weights={name: Spec.of(kernel_dtype, weight.shape) for name, weight in zip("wb", given)},
        outputs={"y": Spec.of(kernel_dtype, (9, 80))},
        calls=[
            Call(operator="Linear", settings={}, inputs=["x", "w", "b"], output="v"),
            Call(operator="Activation", settings={"kind": "gelu"}, inputs=["v"], output="y"),
        ],
    )
    assert_close(
        Fused(block).bind(given)(x)[0],
        torch.nn.functional.gelu(x.double() @ given[0].double().T + given[1]),
        kernel_dtype,
    )


@pytest.mark.parametrize("shape", [(3,), (3, 25)])
def test_low_rank(kernel_device, kernel_dtype, shape):
    x, y, a, b = randoms(kernel_device, kernel_dtype, (*shape, 200), (*shape, 136), (72, 200), (136, 72))
    adapters, owners = (torch.tensor(ids, device=kernel_device).int() for ids in ([2, 0, 1], [1, 1, 2, 2, 2, -1] * 12))
    expected = LowRank().plain(x, y, adapters, a, b, owners)
    assert torch.equal(expected[1], y[1])
    assert_close(LowRank().tuned(x, y, adapters, a, b, owners), expected, kernel_dtype)
