"""Products in 16-bit integers, against float64, and work that is shared among threads."""

import threading

import pytest
import torch
from hotcold.predictors import fixed_point, products
from hotcold.predictors.threads import side_by_side


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def worst_error(x, weight):
    """As a share of what random signs would add up to."""
    x64, weight64 = x.double(), weight.double()
    typical = x64.norm(dim=1)[:, None] * weight64.norm(dim=1) / x.shape[1] ** 0.5
    missed = fixed_point.multiply(x, weight) - x64 @ weight64.T
    return float((missed.abs() / typical.clamp(min=1e-300)).max())


@pytest.mark.parametrize(
    ("tokens", "width", "rows"), [(1, 4, 1), (67, 1027, 113), (130, 2304, 200)]
)
def test_any_shape_layout_and_size_of_numbers(threads, tokens, width, rows):
    x = torch.randn(tokens, width) * torch.logspace(-25, 15, tokens)[:, None]
    weight = torch.randn(rows, width) * torch.logspace(-6, 3, rows)[:, None]
    x[tokens // 2] *= tokens == 1
    for one in x, x.T.contiguous().T:
        for other in weight, weight.T.contiguous().T:
            assert worst_error(one, other) < 2.5e-3


def test_other_widths_and_types_are_refused():
    for weight in torch.ones(4, 12), torch.ones(4, 8).half():
        with pytest.raises(ValueError, match="cannot multiply"):
            fixed_point.multiply(torch.ones(4, 8), weight)


def test_the_largest_sums_do_not_overflow():
    lone = torch.eye(1024)[[0, 256, 512, 768]]
    rows = torch.cat([torch.ones(1, 1024), lone, lone.sum(0, keepdim=True)])
    rows = torch.cat([rows, -rows])
    torch.testing.assert_close(fixed_point.multiply(rows, rows), rows @ rows.T, rtol=1e-3, atol=0)


def test_what_is_not_finite_reaches_the_result():
    x, weight = torch.ones(3, 64), torch.ones(5, 64)
    x[0, 3], x[1, 9] = torch.nan, torch.inf
    assert fixed_point.multiply(x, weight).isfinite().sum(1).tolist() == [0, 0, 5]


def test_a_row_gets_the_same_bits_alone_and_on_any_threads(threads):
    x, weight = torch.randn(150, 1100), torch.randn(300, 1100)
    together = fixed_point.multiply(x, weight)
    torch.set_num_threads(1)
    assert torch.equal(fixed_point.multiply(x[77:78], weight[5:]), together[77:78, 5:])


def test_only_rough_products_are_rounded_and_so_are_their_gradients(monkeypatch):
    monkeypatch.setattr(products, "SHORTS_BEAT_FLOATS", True)
    x, weight, slope = torch.randn(100, 300), torch.randn(260, 300), torch.randn(100, 260)
    with products.rough(bfloat16=False):
        found = products.product(x.requires_grad_(), weight, weight[:, 0])
    exact = products.product(x, weight, weight[:, 0])
    gradient = torch.autograd.grad(found, x, slope)[0]
    for ours, wanted in (found, exact), (gradient, slope @ weight):
        assert 1e-5 < (ours - wanted).norm() / wanted.norm() < 5e-4


def test_side_by_side_keeps_the_order_and_divides_the_threads(threads):
    both = threading.Barrier(2, timeout=60)

    def work(item):
        both.wait()
        return item, torch.get_num_threads(), torch.is_grad_enabled()

    with torch.no_grad():
        assert list(side_by_side(work, range(4), 3)) == [(item, 1, False) for item in range(4)]
    with pytest.raises(ZeroDivisionError):
        list(side_by_side(lambda item: 1 / item, range(9), 2))
    assert torch.get_num_threads() == 2
