"""What `mlpot.learn` gives."""

from dataclasses import dataclass, field
from pathlib import Path

from ase import Atoms

from mlpot.core.potential import Potential
from mlpot.learning.record import Reason, Round
from mlpot.simulation.options import with_keywords
from mlpot.uncertainty.evaluation import Errors
from mlpot.validation.report import Report

_REASONS = {
    "converged": "the new labels were predicted within the tolerance, and every condition ran to its end",
    "labels": "the labels ran out",
    "time": "the time ran out",
    "frames": "exploring found no new frames to label",
    "failures": "every call of the last round failed. Once the teacher is mended, the same command goes on",
}


@dataclass(frozen=True, repr=False)
class Learned:
    """What `mlpot.learn` gives. It prints as a summary.

    Attributes:
        potential: The model. While it is waiting, the one so far, or None.
        frames: Every frame that the teacher has labelled. None with `info["held_out"]` was trained on.
        report: From `mlpot.validate`, for the first structure at the highest temperature. None while waiting.
        stopped: Why: "converged", "labels", "time", "frames" if exploring found no more, "failures" if a
            whole round's calls failed, or "waiting" for labels that are made by hand.
        errors: As `mlpot.evaluate` gives them, on frames that were never trained on. None if there are none.
        rounds: Each has `labels`, `new_error` and `held_out_error` in eV/Å, and `incomplete` conditions.
        failures: The cause of each call that failed.
        to_label: The frames that it is waiting for.
        folder: That of the labels, the plot and the report, if there is an output.
        advice: While it is waiting, what is wrong with the outputs that are there.
    """

    potential: Potential | None
    frames: list[Atoms]
    report: Report | None
    stopped: Reason
    errors: Errors | None
    rounds: list[Round]
    failures: list[str]
    to_label: list[Atoms]
    folder: Path | None
    advice: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return with_keywords(self.summary())

    def summary(self) -> str:
        """As the command prints it, with flags in place of keywords."""
        if self.stopped == "waiting":
            lines = [
                *self.advice,
                f"Waiting for {len(self.to_label):,} labels, with {len(self.frames):,} so far. Compute the "
                f"energy, forces and stress of each frame in {self.folder}/to_label.xyz, as it is.",
                f"Put the outputs anywhere under {self.folder}/labelled, and repeat this command. With "
                "--skip-missing it goes on without those that failed.",
            ]
            return "\n".join(lines)
        lines = [
            f"{self.report}\n",
            f"Stopped with {len(self.frames):,} labels, because {_REASONS[self.stopped]}.",
        ]
        if self.failures:
            lines.append(
                f"Failed calls, passed over: {len(self.failures):,}. The last was for {self.failures[-1]}"
            )
        if incomplete := self.rounds[-1].incomplete:
            lines.append(f"In the last exploring, these runs stopped early: {', '.join(incomplete)}.")
        if self.report is not None and not self.report.ok:
            lines.append("To go on from these labels, repeat it with a larger --max-labels and --max-time.")
        if errors := self.errors:
            kind = "MD" if any(atoms.info.get("held_out") for atoms in self.frames) else "shaken"
            frames = "frame that was" if errors["frames"] == 1 else "frames that were"
            lines.append(
                f"On {errors['frames']} {kind} {frames} not trained on, the RMSE is "
                f"{1000 * errors['forces_rmse']:.3g} meV/Å and {1000 * errors['energy_rmse']:.3g} meV/atom."
            )
        return "\n".join(lines)
