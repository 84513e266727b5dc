import pytest
import torch
import torch.nn.functional as F

from mdsdi.models.kernels import winograd


def value_and_derivatives(convolve, inputs):
    output = convolve(*inputs)
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return output, *first, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
@pytest.mark.parametrize("side", [7, 14])
def test_it_is_a_convolution_to_second_order(side, dtype, tolerance):
    torch.manual_seed(0)
    shapes = [(3, 5, side, side), (4, 5, 3, 3), (4,)]
    inputs = [(torch.randn(shape, dtype=dtype) / 3).requires_grad_() for shape in shapes]
    plain = value_and_derivatives(lambda *given: F.conv2d(*given, padding=1), inputs)
    for ours, expected in zip(value_and_derivatives(winograd.winograd, inputs), plain, strict=True):
        assert (ours - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("channels", "side", "stride", "used"),
    [(128, 14, 1, True), (128, 14, 2, False), (16, 14, 1, False), (128, 15, 1, False)],
)
def test_it_serves_only_where_it_is_quicker(channels, side, stride, used, monkeypatch):
    monkeypatch.setattr(winograd, "winograd", lambda *_: None)
    assert (winograd.Convolution(channels, 4, stride)(torch.rand(1, channels, side, side)) is None) == used
