"""A 5x5 convolution with two fifths of the multiplications, by Winograd's F(4, 5) down the rows.

Torch's CPU convolution already runs near the processor's peak, so in float32 only less arithmetic
is faster. A band of eight rows is mixed into eight others, each of those meets a kernel of one row,
and the results are mixed into four output rows. That is 8 kernel rows in place of 20.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_SIDE, _RIM, _BAND, _ROWS_OUT = 5, 2, 8, 4
# With infinity, these are the eight points. Any others give the same result, but round worse.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
# With fewer, the larger kernels take as long to read as the smaller sum saves.
_FEWEST_ROWS = 8


class WinogradConvolution(nn.Module):
    """What a float32 `layer` with a stride of 1 and padding of 2 gives on the CPU, to rounding."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer = layer
        rows = torch.einsum("pr,oirc->poic", _evaluation(_SIDE), layer.weight.double()).float()
        self._kernels = [k[:, :, None].contiguous(memory_format=torch.channels_last) for k in rows]
        # The row at the point 1 is added as it is to every output row.
        self._biases = [layer.bias if point == 1 else None for point in (*_POINTS, math.inf)]
        self._mix_in = _evaluation(_BAND).inverse().T.float().contiguous()
        self._mix_out = _evaluation(_ROWS_OUT).T.float().contiguous()

    def forward(self, x: Tensor) -> Tensor:
        count, _, height, width = x.shape
        if height < _FEWEST_ROWS:
            return self.layer.forward(x)
        products = [
            functional.conv2d(images, kernel, bias, padding=(0, _RIM)).permute(0, 2, 3, 1)
            for images, kernel, bias in zip(self._mix(x), self._kernels, self._biases, strict=True)
        ]
        bands = torch.stack(products, 1).flatten(2)
        y = torch.bmm(self._mix_out.expand(len(bands), -1, -1), bands)
        return y.view(-1, count, width, self.layer.out_channels)[:height].permute(1, 3, 0, 2)

    def _mix(self, x: Tensor) -> Tensor:
        """For each point, a batch of images: one for each band, with a row from each tile."""
        count, channels, height, width = x.shape
        bands = math.ceil(height / _ROWS_OUT)
        # With rows outermost, a band of all the tiles is one matrix.
        rows = x.new_empty(bands * _ROWS_OUT + 2 * _RIM, count, width, channels)
        rows[:_RIM] = rows[_RIM + height :] = 0
        rows[_RIM : _RIM + height] = x.permute(2, 0, 3, 1)
        overlapping = rows.flatten(1).unfold(0, _BAND, _ROWS_OUT).mT
        mixed = x.new_empty(_BAND, bands, count * width * channels)
        torch.bmm(self._mix_in.expand(bands, -1, -1), overlapping, out=mixed.transpose(0, 1))
        return mixed.view(_BAND, bands, count, width, channels).permute(0, 1, 4, 2, 3)


def _evaluation(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at the points."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])
