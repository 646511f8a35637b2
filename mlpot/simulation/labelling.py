"""Labelling a stream of frames into a file that has every one of them, in order."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tqdm import tqdm

from mlpot.compiler.policy import CompileMode
from mlpot.core.potential import Potential
from mlpot.errors import InputError, MLPotError
from mlpot.serving.batching import BatchPredictor, in_groups, labelled
from mlpot.simulation.frame_writer import holds_labels, with_uncertainties, writing_frames
from mlpot.simulation.label_store import LabelStore
from mlpot.simulation.unlabelled import Frame

_ATOMS_AT_ONCE = 4000
_FAILURES_TO_NAME = 10


@dataclass
class Labelling:
    """How it went."""

    store: LabelStore
    labelled: int = 0
    failed: int = 0
    first_failures: list[str] = field(default_factory=list)  # each with its place and cause

    def problem(self) -> str:
        """One line, or none if no frame failed."""
        total = self.labelled + self.failed
        if not self.failed or total == 1:
            return "".join(self.first_failures)
        # Where all fail, they mostly do for one reason.
        named = self.first_failures if self.labelled else self.first_failures[:1]
        first = ", first" if len(named) < self.failed else ":"
        return f"{self.failed:,} of {total:,} frames failed{first} {'; '.join(named)}"


def label_to_file(
    frames: Iterable[Frame], potential: Potential, path: str, compile: CompileMode = "auto"
) -> Labelling:
    """A frame that fails is written with the cause as `predict_error`, and no labels. Raises if all fail."""
    if not holds_labels(path):
        raise InputError(f"cannot write labels to {path}: use .xyz or .traj")
    done = Labelling(LabelStore(f"{path}.labels"))
    predictor = BatchPredictor(
        potential, compile, wants_stress=True, wants_uncertainties=True, keeping=done.store.keeping
    )
    most_atoms = 1 if predictor.is_slow else _ATOMS_AT_ONCE
    with tqdm(unit="frame", disable=None, leave=False) as bar, writing_frames(path) as write:
        for group in in_groups(frames, most_atoms, lambda frame: len(frame.atoms)):
            for (given, place), found in zip(group, predictor([each.atoms for each in group]), strict=True):
                atoms = given.copy()
                if isinstance(found, MLPotError):
                    atoms.info["predict_error"] = str(found)
                    done.failed += 1
                    done.first_failures += [f"{place}: {found}"] * (done.failed <= _FAILURES_TO_NAME)
                else:
                    labelled(with_uncertainties(atoms, found.uncertainties, path), found)
                    done.labelled += 1
                write(atoms)
            bar.update(len(group))
        if not done.labelled:
            raise InputError(done.problem())
    # Kept any longer, it could outlive a change that it cannot see, as to a file of weights.
    if not done.failed:
        done.store.path.unlink(missing_ok=True)
    return done
