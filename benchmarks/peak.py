"""Each kernel's arithmetic, as a share of what the processor can do in the same precision.

Run it from the top of the repository, as `python -m benchmarks.peak`, with nothing else running. The peak is
that of a loop of independent fused multiply-adds. Only the kernel is timed, on one vector's worth of sites
or a few hundred pairs, with no neighbor list. A network's speed does not depend on its weights.
"""

import ctypes
import math
import time
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch
from ase.neighborlist import neighbor_list

from benchmarks.cases import CLASSICAL, parser_for_cases, standard_case
from mlpot.compiler.cache import load_library
from mlpot.compiler.lanes import kernel as building
from mlpot.compiler.lanes.program import Operation, Value
from mlpot.compiler.lanes.schedule import Schedule
from mlpot.kernels.samples import made_up_cluster, made_up_site
from mlpot.kernels.staged import kernels_of
from mlpot.training.presets import PRESETS

# Additions and multiplications in the forms of `lanes.h`, in float32 and in float64. A division or a root
# counts as one, although it takes as long as ten. Comparisons, choices and lookups count as none.
FLOPS = {
    **dict.fromkeys(["add", "sub", "rsub", "mul", "div", "reciprocal", "sqrt", "reduce_add"], (1, 1)),
    **dict.fromkeys(["sin", "cos"], (23, 31)),
    **dict.fromkeys(["silu", "sigmoid"], (19, 33)),
    **{"exp": (21, 31), "log": (18, 30), "pow": (40, 62), "silu_backward": (24, 38), "fixed_pow": (2, 2)},
}
SILICON_CUTOFFS = {"tiny": 4.2, "fast": 5.0, "accurate": 5.0}
LOOPS = """
extern "C" double fused(long rounds) {
    V sums[12] = {}, factor = in_register(real(0.5)), total = {};
    for (long k = 0; k < rounds; k++)
#pragma GCC unroll 12
        for (int j = 0; j < 12; j++) sums[j] = in_register(sums[j] * factor + factor);
    for (V sum : sums) total += sum;
    return total[0] > 0 ? 24.0 * LANES * rounds : 0;
}
extern "C" int lanes() { return LANES; }
extern "C" void repeat(long times, long blocks, Kernel run, double *numbers, void **tables, V *work, V **io) {
    while (times--) run(blocks, numbers, tables, work, io);
}
"""


def flops_of(value: Value, is_double: bool) -> int:
    if not isinstance(value, Operation):
        return 0
    if value.name.startswith("matmul"):
        return 2 * math.prod(size.value for size in value.operands[-3:])
    own = FLOPS.get(value.name, (0, 0))[is_double] * (value.kind == "f")
    return own + sum(flops_of(operand, is_double) for operand in value.operands)


def least_seconds(run: Callable[[], object]) -> float:
    seconds = []
    for _ in range(100):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def aligned(values: np.ndarray) -> np.ndarray:
    raw = np.empty(values.size + 64, values.dtype)
    (array := raw[-raw.ctypes.data % 64 // raw.itemsize :][: values.size])[:] = values.ravel()
    return array


def report(name: str, term: object, number: int, count: int) -> None:
    schedules: dict[int, Schedule] = {}
    recordings: dict[building.Kernel, building.Recording] = {}

    def render(schedule, render=building.render):
        schedules[id(source := render(schedule))] = schedule
        return source

    def build(self, recording, *others, build=building.Kernel.__init__):
        recordings[self] = recording
        build(self, recording, *others)

    with mock.patch.object(building, "render", render), mock.patch.object(building.Kernel, "__init__", build):
        (kernels := kernels_of(term)).prepare(made_up_cluster([number], 0.55 * term.cutoff))
        kernels.kernel_for(made_up_site(count, [number], term.cutoff))
    loops, is_double = load_library(building.header(kernels.real) + LOOPS), kernels.real == np.float64
    loops.fused.restype, rounds = ctypes.c_double, ctypes.c_long(200_000)
    peak = loops.fused(rounds) / least_seconds(lambda: loops.fused(rounds))
    lanes, blocks, flops, seconds = loops.lanes(), 32 if kernels.is_pair else 1, 0, 0.0
    for kernel in kernels.by_count.values():
        recording = recordings[kernel]
        statements = (each for nest in schedules[id(recording.source)].nests for each in nest)
        flops += sum(math.prod(each.shape) * flops_of(each.value, is_double) for each in statements)
        examples = *recording.inputs, *recording.outputs
        arrays = [aligned(np.tile(x.reshape(-1, 1), (blocks, lanes))) for x in examples]
        io = np.array([array.ctypes.data for array in arrays], np.uintp)
        work = aligned(np.zeros(kernel.work * lanes, kernels.real))
        addresses = map(ctypes.c_void_p, (*kernel.addresses, work.ctypes.data, io.ctypes.data))
        arguments = ctypes.c_long(50), ctypes.c_long(blocks), *addresses
        seconds += least_seconds(lambda a=arguments: loops.repeat(*a)) / (50 * blocks * lanes)
    each = "a pair" if kernels.is_pair else f"{count} neighbors"
    print(
        f"{name:<18}{each:<14}{flops:>11,} flops in {1e9 * seconds:>9.1f} ns:"
        f"{flops / seconds / peak:>5.0%} of {peak / 1e9:.0f} GFLOP/s",
        flush=True,
    )


def main() -> None:
    files = parser_for_cases(__doc__, model=False).parse_args().potentials
    torch.set_num_threads(1)
    for name in (*CLASSICAL, *PRESETS):
        case = standard_case(name if name in CLASSICAL else "tersoff", files)
        preset = PRESETS.get(name)
        term = preset.network([14], SILICON_CUTOFFS[name], **preset.sizes) if preset else case.potential()
        count = len(neighbor_list("i", case.crystal, term.cutoff)) // len(case.crystal)
        report(name, term, int(case.crystal.numbers[0]), count)


if __name__ == "__main__":
    main()
