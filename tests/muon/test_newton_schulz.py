import pytest
import torch
from support.muon import TORCH_QUINTICS, by_svd, distance
from torch.nn import Parameter

from nearone.kernels import newton_schulz
from nearone.kernels.newton_schulz import orthogonalize
from nearone.rules.muon import Orthogonalization, fitted_quintics

TORCH = Orthogonalization(TORCH_QUINTICS, 1e-7, "original")
FITTED = Orthogonalization(fitted_quintics(3), 1e-7, "original", "schatten-4")
SPECTRA = {
    "flat": lambda n: torch.linspace(1, 0.3, n),
    "power law": lambda n: torch.arange(1.0, n + 1) ** -1,
    "ill-conditioned": lambda n: torch.logspace(0, -8, n),
    "rank one": lambda n: torch.eye(n)[0],
}


@pytest.fixture(params=[(48, 48), (32, 160), (160, 32), (1, 9)], ids=str)
def shape(request):
    return request.param


@pytest.fixture(params=SPECTRA)
def matrix(request, shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    u, _, vh = torch.linalg.svd(noise, full_matrices=False)
    return u * SPECTRA[request.param](min(shape)) @ vh


def ours(matrix, settings, dtype):
    """Beside a far larger matrix, which must not affect it."""
    batch = torch.stack([matrix, 1e4 * matrix.flip(1)]).to(dtype)
    return orthogonalize(batch, settings)[0].double() / settings.factor(*matrix.shape)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3)])
def test_equals_the_polynomials_of_the_singular_values(matrix, dtype, tolerance):
    assert distance(ours(matrix, TORCH, dtype), by_svd(matrix)) < tolerance
    assert distance(ours(matrix, FITTED, dtype), by_svd(matrix, FITTED.quintics, 4)) < tolerance


def test_bfloat16_errs_about_as_much_as_torchs(matrix):
    """Five iterations magnify the rounding in a missing direction 484 times, in torch too."""
    p = Parameter(torch.zeros_like(matrix))
    p.grad = matrix.clone()
    torch.optim.Muon([p], lr=1, momentum=0).step()
    torchs = distance(-p / TORCH.factor(*matrix.shape), by_svd(matrix))
    assert distance(ours(matrix, TORCH, torch.bfloat16), by_svd(matrix)) < 1.2 * torchs + 0.05


@pytest.mark.parametrize("count", range(1, 9))
def test_fitted_iterations_are_stable_in_bfloat16(matrix, count):
    result = ours(matrix, FITTED._replace(quintics=fitted_quintics(count)), torch.bfloat16)
    assert torch.linalg.matrix_norm(result, 2) < 1.6


@pytest.mark.parametrize("count", range(1, 9))
def test_fitted_iterations_bring_their_range_close_to_one(count):
    x = torch.logspace(0, 1, 2000, base=0.01 * 3.0 ** (3 - count), dtype=torch.float64)
    for a, b, c in fitted_quintics(count):
        x = a * x + b * x**3 + c * x**5
    assert (x - 1).abs().max() < (0.5 if count < 3 else 0.31)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "settings", [TORCH, TORCH._replace(eps=0.0), FITTED._replace(scaling="rows")]
)
def test_zero_stays_zero(shape, settings, dtype):
    assert not orthogonalize(torch.zeros(2, *shape, dtype=dtype), settings).any()


def test_rows_get_adamws_size_unless_their_gradient_has_faded():
    batch = torch.randn(1, 40, 16, generator=torch.Generator().manual_seed(0))
    batch[0, 0] *= 1e-6
    sizes = orthogonalize(batch, FITTED._replace(scaling="rows"))[0].square().mean(1).sqrt()
    assert sizes[0] < 1e-3
    torch.testing.assert_close(sizes[1:], torch.full((39,), 0.2))


def test_stays_stable_when_float32_products_are_rounded(matrix):
    products = torch.backends.mkldnn.matmul
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        result = ours(matrix, TORCH, torch.float32)
    finally:
        products.fp32_precision = before
    assert torch.linalg.matrix_norm(result, 2) < 1.3


@pytest.mark.parametrize("is_native", [False, True])
def test_bfloat16_is_used_only_where_it_is_faster(monkeypatch, is_native):
    monkeypatch.setattr(newton_schulz, "cpu_has_bfloat16_products", lambda: is_native)
    small, large = (torch.empty(1, n, n, dtype=torch.bfloat16) for n in (32, 256))
    assert newton_schulz.fastest_dtype(small) == torch.float32
    assert newton_schulz.fastest_dtype(large) == (torch.bfloat16 if is_native else torch.float32)
