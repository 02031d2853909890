"""16-bit values with extra bits."""

import pytest
import torch

from autoprec.weights import formats

HALVES, WIDTHS = [torch.bfloat16, torch.float16], [torch.int8, torch.int16]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("width", WIDTHS, ids=str)
def test_a_value_is_its_nearest_16_bits_and_the_rest(dtype, width, device):
    values = (torch.rand(100_000) + 0.5) * 2.0 ** torch.randint(-10, 10, (100_000,)) * torch.randn(100_000).sign()
    # Ties, and the two sides of a power of two.
    half = torch.finfo(dtype).eps / 2
    values[:6] = torch.tensor([1 + half, 1 + 3 * half, -1 - half, 1 - half / 4, 2 - half / 2, 0.0])
    values = values.to(device)
    high, low = torch.empty_like(values, dtype=dtype), torch.empty_like(values, dtype=width)
    formats.split(values.clone(), high, low)
    assert ((high.float() - values).abs() <= (values.to(dtype).float() - values).abs()).all()
    most = values.abs() * torch.finfo(dtype).eps / 256 if width is torch.int8 else 0
    assert ((formats.join(high, low) - values).abs() <= most).all()


@pytest.mark.parametrize("as_patterns", [False, True])
def test_a_weight_that_is_set_to_zero_or_becomes_nan_stays_so(as_patterns):
    weight, low = torch.tensor([0.0, -0.0, 1.0]).bfloat16(), torch.tensor([-100, -100, 0], dtype=torch.int8)
    high = weight.view(torch.int16) if as_patterns else weight
    values = formats.join(high, low, formats.dither(3, 8, high.device))
    # CUDA's NaN has every bit set.
    values.view(torch.int32)[2] = 0x7FFFFFFF
    formats.split(values, high, low)
    assert weight[:2].tolist() == [0, 0]
    assert weight[2].isnan()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("width", WIDTHS, ids=str)
def test_scattered_bits_fill_the_rounding_interval_and_change_no_weight(dtype, width, device):
    high = torch.cat([torch.randn(70_000), torch.tensor([0.0, 1.0, -2.0] * 100)]).to(device, dtype)
    state = torch.get_rng_state()
    low = formats.scattered(high, width, high)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(low, formats.scattered(high, width, high))
    assert (low != formats.scattered(high, width, 2 * high + 1)).float().mean() > 0.9
    limits = torch.iinfo(width)
    assert torch.histc(low.cpu().float(), 8, limits.min, limits.max + 1).tolist() == pytest.approx([8790] * 8, rel=0.05)
    formats.split(formats.join(high, low), again := torch.empty_like(high), low)
    assert torch.equal(again, high)
