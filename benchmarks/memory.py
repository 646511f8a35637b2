"""Peak memory of `mlpot fit` on a small and a large set of generated frames.

    python benchmarks/memory.py [--frames 100000 1000000] [--steps 300]

Each run is a process of its own with an empty cache, so the peak covers reading, training and the error
table. It exits with 1 if the largest set takes twice the memory of the smallest.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SYMBOLS = ("N", "H", "H", "H")
AMMONIA = np.array([[0, 0, 0.116], [0, 0.940, -0.272], [0.814, -0.470, -0.272], [-0.814, -0.470, -0.272]])
STIFFNESS = 10.0  # eV/Å²


def write_frames(path: Path, count: int) -> None:
    """Shaken ammonia, labelled by a spring between every two atoms."""
    random = np.random.default_rng(0)
    rest = np.linalg.norm(AMMONIA[:, None] - AMMONIA, axis=-1)
    template = f'{len(SYMBOLS)}\nProperties=species:S:1:pos:R:3:forces:R:3 energy=%.6f pbc="F F F"\n'
    template += "".join(symbol + " %.6f" * 6 + "\n" for symbol in SYMBOLS)
    with path.open("w") as stream:
        for start in range(0, count, 1000):
            positions = AMMONIA + random.normal(0, 0.05, (min(1000, count - start), *AMMONIA.shape))
            vectors = positions[:, :, None] - positions[:, None]
            distances = np.linalg.norm(vectors, axis=-1)
            stretches = distances - rest
            energies = STIFFNESS / 4 * (stretches**2).sum((1, 2))
            forces = -STIFFNESS * ((stretches / np.maximum(distances, 1e-9))[..., None] * vectors).sum(2)
            rows = np.concatenate([positions, forces], axis=2).reshape(len(positions), -1)
            stream.writelines(template % tuple(row) for row in np.column_stack([energies, rows]).tolist())


def peak_megabytes(frames: int, steps: int) -> float:
    with tempfile.TemporaryDirectory(prefix="mlpot-memory-") as name:
        folder = Path(name)
        write_frames(folder / "train.xyz", frames)
        options = {
            "--data.train": folder / "train.xyz",
            "--trainer.max_steps": steps,
            "--trainer.default_root_dir": folder,
            "--output": folder / "model.mlpot",
        }
        command = [
            sys.executable,
            "-m",
            "mlpot",
            "fit",
            *(f"{key}={value}" for key, value in options.items()),
        ]
        with (folder / "log").open("w") as log:
            environment = os.environ | {"MLPOT_CACHE": str(folder / "cache")}
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit((folder / "log").read_text())
    # In bytes on macOS, and kilobytes elsewhere.
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    peaks = []
    for frames in sorted(options.frames):
        start = time.perf_counter()
        peaks.append(peak_megabytes(frames, options.steps))
        print(
            f"{frames:>11,} frames: peak {peaks[-1]:6.0f} MB, {time.perf_counter() - start:5.0f} s",
            flush=True,
        )
    print(f"ratio {peaks[-1] / peaks[0]:.2f}")
    sys.exit(int(peaks[-1] >= 2 * peaks[0]))


if __name__ == "__main__":
    main()
