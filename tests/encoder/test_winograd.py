import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from hpc_assets.encoder.winograd import WinogradConvolution


@given(
    st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(6, 21), st.integers(1, 12)
)
def test_it_is_the_direct_convolution(count, inputs, outputs, height, width):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(height)
        layer, x = (
            nn.Conv2d(inputs, outputs, 5, padding=2),
            torch.randn(count, inputs, height, width),
        )
        exact = functional.conv2d(x.double(), layer.weight.double(), layer.bias.double(), padding=2)
        torch.testing.assert_close(WinogradConvolution(layer)(x), exact.float(), rtol=0, atol=5e-5)
