"""Test errors of both presets on public data, with only the data, units, preset and time given.

    python -m benchmarks.accuracy DATA_FOLDER [--mace MACE_PYTHON] [--only Si water] [--jobs 2]

DATA_FOLDER holds mlearn/, acac/, rmd17/, water_deepmd/, llzo/, nbmotaw/, mattersim/ and dipeptides/.
Models and logs go to output/accuracy/. Each training starts with an empty cache of kernels.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import ase.io


class Task(NamedTuple):
    preset: str
    minutes: float
    train: str
    tests: list[str]
    units: str | None = None
    validation: str | None = None
    threads: int | None = None  # by default its share of the cores


TASKS = {
    "acetylacetone": Task(
        "accurate", 60, "acac/train_300K.xyz", ["acac/test_MD_300K.xyz", "acac/test_MD_600K.xyz"]
    ),
    "aspirin": Task(
        "accurate", 60, "rmd17/rmd17_aspirin_train_01.npz", ["rmd17/rmd17_aspirin_test_01.npz"], "kcal/mol"
    ),
    **{
        element: Task("fast", 15, f"mlearn/{element}_train.xyz", [f"mlearn/{element}_test.xyz"])
        for element in ("Si", "Cu", "Li", "Mo")
    },
    "water": Task("fast", 15, "water_deepmd/data_[012]", ["water_deepmd/data_3"]),
    "Si_minute": Task("fast", 1, "mlearn/Si_train.xyz", ["mlearn/Si_test.xyz"], threads=2),
    "llzo": Task("fast", 7, "llzo/train_100.xyz", ["llzo/test.xyz.gz"], threads=1),
    "nbmotaw": Task("fast", 7, "nbmotaw/train.xyz.gz", ["nbmotaw/test.xyz"], threads=1),
    # With no test file, every tenth frame is held out.
    "mattersim": Task("fast", 7, "mattersim/mpf_TP.xyz", [], threads=1),
    "dipeptides": Task(
        "accurate",
        12,
        "dipeptides/train.xyz",
        ["dipeptides/test.xyz"],
        validation="dipeptides/val.xyz",
        threads=1,
    ),
}


def output_of(command: list[object], folder: Path, log: str, threads: int) -> str:
    with (folder / log).open("a") as stream, tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MLPOT_CACHE": cache}
        words = [str(word) for word in command]
        done = subprocess.run(
            words, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=stream, text=True
        )
        stream.write(done.stdout)
    if done.returncode:
        raise SystemExit(f"{' '.join(words[1:4])} failed: see {folder / log}")
    return done.stdout


def row(title: str, errors: dict[str, float]) -> str:
    names = "energy_mae", "energy_rmse", "forces_mae", "forces_rmse"
    return f"{title:<52}" + "".join(f"{1000 * errors[name]:>12.3f}" for name in names)


def run_task(name: str, options: argparse.Namespace) -> list[str]:
    task, mlpot = TASKS["Si" if name == "MACE" else name], [sys.executable, "-m", "mlpot"]
    seconds, train = round(60 * task.minutes * options.time_factor), options.data / task.train

    tests = {test: options.data / test for test in task.tests}
    if not tests:
        frames, train = ase.io.read(train, ":"), options.output.resolve() / f"{name}_train.xyz"
        tests = {f"{task.train}, every tenth": train.with_name(f"{name}_test.xyz")}
        ase.io.write(train, [atoms for index, atoms in enumerate(frames) if index % 10])
        ase.io.write(*tests.values(), frames[::10])

    def run(*command: object) -> str:
        return output_of(list(command), options.output, f"{name}.log", task.threads or options.threads)

    if name == "MACE":
        script = Path(__file__).resolve().with_name("mace_training.py")
        errors = json.loads(
            run(options.mace, script, train, options.data / task.tests[0], seconds).splitlines()[-1]
        )
        return [row(f"{task.tests[0]}, MACE", errors)]
    limit = f"00:{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    units = [task.units] if task.units else []
    arguments = ["--data.train", train, "--preset", task.preset, "--trainer.max_time", limit]
    arguments += ["--data.validation", options.data / task.validation] if task.validation else []
    run(*mlpot, "fit", *arguments, *(f"--data.units={unit}" for unit in units), "--output", f"{name}.mlpot")
    rows = []
    for test, path in tests.items():
        report = run(*mlpot, "evaluate", f"{name}.mlpot", path, "--json", *(f"--units={u}" for u in units))
        rows.append(row(f"{test}, {task.preset}", json.loads(report)["overall"]))
    if name == "water":
        script = Path(__file__).resolve().with_name("water_md.py")
        rows.append(run(sys.executable, script, "water.mlpot", options.data / "water_deepmd").strip())
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--mace", help="the Python of an environment that has mace-torch")
    parser.add_argument("--only", nargs="+", choices=[*TASKS, "MACE"])
    parser.add_argument("--jobs", type=int, default=1, help="trainings at once; they share out the cores")
    parser.add_argument("--threads", type=int, help="for each training")
    parser.add_argument("--time-factor", type=float, default=1.0, help="on every time limit")
    parser.add_argument("--output", type=Path, default=Path("output/accuracy"))
    options = parser.parse_args()
    names = options.only or [*TASKS, *["MACE"] * bool(options.mace)]
    if "MACE" in names and not options.mace:
        parser.error("MACE needs --mace")
    options.data = options.data.resolve()
    options.threads = options.threads or max(1, (os.cpu_count() or 1) // options.jobs)
    options.output.mkdir(parents=True, exist_ok=True)
    titles = "".join(f"{title:>12}" for title in ("meV/atom MAE", "RMSE", "meV/Å MAE", "RMSE"))
    print(f"{options.threads} thread(s) unless fixed".ljust(52) + titles)
    with ThreadPoolExecutor(options.jobs) as pool:
        for rows in pool.map(lambda name: run_task(name, options), names):
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
