"""MLPOT_INSTRUCTIONS narrows the vectors, and the helpers that differ between widths agree with NumPy."""

import ctypes
import platform

import numpy as np
import pytest

from mlpot.compiler import cache
from mlpot.compiler.lanes.kernel import header
from mlpot.errors import CompileError

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the instructions are those of x86")

WIDEST = """extern "C" int widest() {
#if defined __AVX512F__
    return 512;
#elif defined __AVX__
    return 256;
#else
    return 128;
#endif
}"""
HELPERS = """
extern "C" int lanes() { return LANES; }
extern "C" int run(const R *table, const Z *indices, R *rows) {
    I index;
    V found[8];
    EACH_LANE index[lane] = indices[lane];
    take_four(found, 2, table, index);
    for (int k = 0; k < 4; k++) EACH_LANE rows[4 * lane + k] = found[2 * k][lane];
    return any(index == 5);
}"""


def test_each_choice_has_its_own_entry_in_one_cache(choose_instructions):
    choose_instructions("")
    native = cache.load_library(WIDEST).widest()
    for name, bits in {"baseline": 128, "avx2": 256, "avx512": 512}.items():
        choose_instructions(name)
        assert cache.load_library(WIDEST).widest() == min(bits, native)


def test_one_process_never_mixes_widths(choose_instructions, monkeypatch):
    choose_instructions("baseline")
    cache.load_library(WIDEST)
    monkeypatch.delenv("MLPOT_INSTRUCTIONS")
    assert cache.load_library(WIDEST + "// another").widest() == 128


def test_an_unknown_choice_is_refused(choose_instructions):
    choose_instructions("avx3")
    with pytest.raises(CompileError, match="MLPOT_INSTRUCTIONS must be one of .*avx2.*not 'avx3'"):
        cache.load_library(WIDEST)


@pytest.mark.parametrize("real", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["avx512", "avx2", "baseline"])
def test_rows_and_flags_of_each_lane(name, real, choose_instructions):
    choose_instructions(name)
    library, table = cache.load_library(header(real) + HELPERS), np.arange(200, dtype=real) / 4
    lanes = library.lanes()
    for marked in range(lanes + 1):
        indices = 7 * np.random.default_rng(marked).permutation(lanes).astype(f"i{table.itemsize}")
        indices[marked : marked + 1], rows = 5, np.zeros((lanes, 4), real)
        found = library.run(*(ctypes.c_void_p(each.ctypes.data) for each in (table, indices, rows)))
        assert found == (marked < lanes)
        assert np.array_equal(rows, table[indices[:, None] + np.arange(4)])


@pytest.mark.parametrize("name", ["avx512", "avx2", "baseline"])
def test_integers_of_all_sizes_are_converted_as_numpy_does(name, choose_instructions):
    choose_instructions(name)
    convert = """extern "C" void convert(long count, Z *wholes, R *reals) {
        for (long k = 0; k < count; k += LANES) {
            I x;
            V y;
            EACH_LANE x[lane] = wholes[k + lane], y[lane] = reals[k + lane];
            EACH_LANE wholes[k + lane] = truncated(y)[lane], reals[k + lane] = to_real(x)[lane];
        }
    }"""
    random, shifts = np.random.default_rng(0), np.arange(64).repeat(16)
    wholes = random.integers(-(2**63), 2**63, len(shifts)) >> shifts
    reals = random.uniform(-1, 1, len(shifts)) * 2.0**shifts
    expected = reals.astype(np.int64), wholes.astype(float)
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (wholes, reals))
    cache.load_library(header(np.float64) + convert).convert(ctypes.c_long(len(shifts)), *pointers)
    assert np.array_equal(wholes, expected[0]) and np.array_equal(reals, expected[1])
