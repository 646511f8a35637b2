"""`mlpot fit` on a few dimers."""

import json
from pathlib import Path

from mlpot.cli import main

FRAME = "2\nProperties=species:S:1:pos:R:3:forces:R:3 energy={}\nH 0 0 0 0 0 0.1\nH 0 0 {} 0 0 -0.1\n"


def write_dimers(path, count=12, first=0.7):
    Path(path).write_text("".join(FRAME.format(-1 - k / 20, first + k / 100) for k in range(count)))


def fit(*arguments, steps=3):
    quiet = ["--model.compile", "false", "--trainer.enable_progress_bar", "false"]
    data = [] if "--data.train" in arguments else ["--data.train", "train.xyz"]
    return main(["fit", *data, "--trainer.max_steps", str(steps), *quiet, *arguments])


def callback(path, **arguments):
    return "--trainer.callbacks", json.dumps({"class_path": path, "init_args": arguments})
