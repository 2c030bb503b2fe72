"""The tensor-core instructions' twins, against the layouts that NVIDIA documents.

The PTX ISA gives each as formulae for every element of a fragment. CUTLASS states them again as
strides, which is the form used here, so that a misreading in the twins is not simply repeated.
On a real card the same tests check the instructions themselves.
"""

import numpy as np
import pytest
from hotcold.runtime.backends.gpu import driver, source
from hotcold.runtime.backends.gpu.card import Gpu

# A fragment's shape and strides, for its lane's digits and then its value's, lowest first. Together
# they give a place in the matrix, counted down its columns: A is M x K, B is N x K, and C is M x N.
SIXTEEN_BY_EIGHT = (4, 8, 2, 2), (32, 1, 16, 8)
EIGHT_BY_EIGHT, EIGHT_BY_SIXTEEN = ((4, 8, 2), (16, 1, 8)), ((4, 8, 4), (32, 1, 8))
A_OF_BYTES, B_OF_BYTES = ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)), ((4, 8, 4, 2), (32, 1, 8, 128))
A_OF_HALVES, B_OF_HALVES = ((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)), ((4, 8, 2, 2), (16, 1, 8, 64))
LAYOUTS = {
    "16x8x32": (A_OF_BYTES, B_OF_BYTES, SIXTEEN_BY_EIGHT),
    "16x8x16": (A_OF_HALVES, B_OF_HALVES, SIXTEEN_BY_EIGHT),
    "8x8x16": (EIGHT_BY_SIXTEEN, EIGHT_BY_SIXTEEN, EIGHT_BY_EIGHT),
    "16x8x8": (SIXTEEN_BY_EIGHT, EIGHT_BY_EIGHT, SIXTEEN_BY_EIGHT),
}
# In the 16-bit elements of the 32 rows that the lanes name.
LOADED = {False: ((32, 2, 4), (2, 1, 64)), True: ((4, 8, 2, 4), (16, 1, 8, 64))}
PROBES = """
KERNEL void probe_mma(const u8* left, const u8* right, int integers, u8* sums) {
    if (warp()) return;
    uint4 a = ((const uint4*)left)[lane()], b = ((const uint4*)right)[lane()];
#if TENSOR_CORES >= 800
    if (integers) mma_16x8x32((int*)sums + 4 * lane(), a, b.x, b.y);
    else mma_16x8x16((float*)sums + 4 * lane(), a, b.x, b.y);
#elif TENSOR_CORES
    if (integers) mma_8x8x16((int*)sums + 4 * lane(), a.x, b.x);
    else mma_16x8x8((float*)sums + 4 * lane(), a.x, a.y, b.x);
#endif
}

KERNEL void probe_load(const u8* rows, const int* named, int transposed, u8* loaded) {
    if (warp() == 0) dynamic_shared[lane()] = ((const uint4*)rows)[lane()];
    __syncthreads();
#ifdef TENSOR_CORES
    const uint4* row = dynamic_shared + named[lane()];
    if (warp()) return;
    ((uint4*)loaded)[lane()] = transposed ? load_matrices<true>(row) : load_matrices<false>(row);
#endif
}
"""


def places(layout):
    """[lane, value]"""
    shape, strides = layout
    return np.tensordot(strides, np.indices(shape), 1).reshape(32, -1, order="F")


def fragment(matrix, layout):
    """Each lane's values, in 16 bytes."""
    own = matrix.ravel("F")[places(layout)].copy().view(np.uint8)
    return np.pad(own, ((0, 0), (0, 16 - own.shape[1])))


@pytest.fixture(params=["ampere", "turing"])
def card(request, gpus, monkeypatch):
    code = source.source().partition("// What all kernels share.")[0] + PROBES
    for module in source, driver:
        monkeypatch.setattr(module, "source", lambda: code)
    source.signatures.cache_clear()
    request.addfinalizer(source.signatures.cache_clear)
    kind = request.param
    if not gpus(kind=kind):
        number = driver.find_cards([0])[0].architecture.removeprefix("sm_")
        if not number.isdigit() or int(number) < 75:
            pytest.skip("this card has none of these instructions")
        kind = "turing" if int(number) < 80 else "ampere"
    return Gpu(0, 2**16), kind


def run(gpu, kernel, *arguments):
    """The bytes of its last argument."""
    given = [gpu.vector(own) if isinstance(own, np.ndarray) else own for own in arguments]
    gpu.run([gpu.bind(kernel, (1,), *given, shared=512)])
    return given[-1].get(stream=gpu.stream).reshape(32, 16)


@pytest.mark.parametrize("integers", [True, False])
def test_mma(card, integers):
    (gpu, kind), rng = card, np.random.default_rng(0)
    name = list(LAYOUTS)[2 * (kind == "turing") + (not integers)]
    (m, n, k), (of_a, of_b, of_c) = map(int, name.split("x")), LAYOUTS[name]
    operands, sums = (np.int8, np.int32) if integers else (np.float16, np.float32)
    a, b, c = (rng.integers(-128, 128, shape) for shape in ((m, k), (n, k), (m, n)))
    left, right = fragment(a.astype(operands), of_a), fragment(b.astype(operands), of_b)
    got = run(gpu, "probe_mma", left, right, integers, fragment(c.astype(sums), of_c))
    assert np.array_equal(got, fragment((c + a @ b.T).astype(sums), of_c))


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(card, transposed):
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    named = np.random.default_rng(0).permutation(32).astype(np.int32)
    got = run(
        card[0], "probe_load", rows.view(np.uint8), named, transposed, np.zeros(512, np.uint8)
    )
    assert np.array_equal(got.view(np.uint16), rows[named].ravel()[places(LOADED[transposed])])
