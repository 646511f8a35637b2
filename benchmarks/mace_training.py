"""Train a small MACE with its own command for about the seconds given, and print its test errors as JSON.

python mace_training.py TRAIN TEST SECONDS, in an environment that has mace-torch.
"""

import json
import re
import subprocess
import sys
from datetime import datetime

import ase.io
import numpy as np
from mace.calculators import MACECalculator

OPTIONS = (
    "--model=MACE --hidden_irreps=32x0e+32x1o --r_max=5 --batch_size=2 --valid_fraction=0.05 --E0s=average "
    "--energy_key=energy --forces_key=forces --ema --amsgrad --default_dtype=float32 --device=cpu --seed=0"
)


def train(name: str, file: str, epochs: int, *options: str) -> float:
    """The seconds that the epochs took, by the times in its log."""
    arguments = [f"--name={name}", f"--work_dir={name}", f"--train_file={file}", f"--max_num_epochs={epochs}"]
    command = [sys.executable, "-m", "mace.cli.run_train", *OPTIONS.split(), *arguments, *options]
    log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    times = re.findall(r"^(\S+ \S+) INFO: (?:Initial:|Training complete)", log, re.MULTILINE)
    return (datetime.fromisoformat(times[-1]) - datetime.fromisoformat(times[0])).total_seconds()


def main(train_file: str, test_file: str, seconds: str) -> None:
    # MACE has no time limit, so one epoch is timed first.
    epochs = max(2, round(float(seconds) / train("mace_probe", train_file, 1)))
    used = train("mace", train_file, epochs, "--stage_two", f"--start_stage_two={3 * epochs // 4}")
    print(f"{epochs} epochs in {used:.0f} s")
    calculator = MACECalculator("mace/mace_stagetwo.model", device="cpu", default_dtype="float32")
    frames = ase.io.read(test_file, ":")
    errors = {
        "energy": [(calculator.get_potential_energy(a) - a.get_potential_energy()) / len(a) for a in frames],
        "forces": np.concatenate([calculator.get_forces(a) - a.get_forces() for a in frames]),
    }
    scores = {f"{name}_mae": float(np.abs(values).mean()) for name, values in errors.items()}
    scores |= {f"{name}_rmse": float(np.square(values).mean() ** 0.5) for name, values in errors.items()}
    print(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
