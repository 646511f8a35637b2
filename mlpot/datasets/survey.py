"""What a data set holds, and what in it looks wrong."""

from ase import Atoms


class Survey:
    def __init__(self) -> None:
        self.frames = 0

    def add(self, atoms: Atoms, place: str) -> None:
        self.frames += 1

    def report(self) -> str:
        return f"{self.frames} frames"

    def warnings(self) -> list[str]:
        return []
