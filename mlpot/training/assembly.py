"""Putting together the potential to train: from the options, the data, or a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast

import torch

from mlpot.core.potential import Potential, device_of
from mlpot.errors import InputError
from mlpot.networks.base import Network, TrainingRange, featured_term, training_range
from mlpot.networks.embedded import require_electrostatic_cutoff, with_electrostatics
from mlpot.networks.extension import with_elements
from mlpot.serving.samples import Sample
from mlpot.terms.selection import Selection
from mlpot.terms.subset import Subset, innermost, members_of, with_innermost
from mlpot.training.calibration import calibrate, is_calibrated, recalibrate
from mlpot.training.data import StructureDataModule
from mlpot.training.free_atoms import atom_energies_by_number, with_free_atoms
from mlpot.training.network_data import holder_of, last_network
from mlpot.training.presets import choose_cutoff, preset_named
from mlpot.training.reference_energies import offsets_in, sum_of, with_needed_offsets, with_offsets_for

_NEEDS_REGION = "electrostatic_cutoff needs a region: give region or region_tags"
_NEEDS_NETWORK = "atom_energies are for a network on all atoms, and there is none"


class Assembly:
    """The arguments are `PotentialModule`'s. A method returns the potential that takes the given one's place.

    Attributes:
        is_fine_tuning: Whether the network came trained.
        new_elements: The atomic numbers that it then gained.
        atom_energies: In eV, by atomic number.
    """

    def __init__(
        self,
        preset: str | None,
        cutoff: float | None,
        region: Selection | None,
        electrostatic_cutoff: float | None,
        freeze: Sequence[str],
        free_offsets: bool,
        atom_energies: Mapping[str, float] | None,
    ) -> None:
        if preset is not None:
            preset_named(preset)
        if electrostatic_cutoff is not None:
            require_electrostatic_cutoff(electrostatic_cutoff)
            if preset is not None and region is None:
                raise InputError(_NEEDS_REGION)
        self.preset, self.is_fine_tuning = preset, False
        self.new_elements: list[int] = []
        self.atom_energies = atom_energies_by_number(atom_energies)
        self._freeze = [freeze] if isinstance(freeze, str) else list(freeze)
        self._cutoff, self._region, self._electrostatic_cutoff = cutoff, region, electrostatic_cutoff
        # The preset's name, its network's arguments and its region, once that is built.
        self._settings: dict[str, Any] | None = None
        self._free_offsets, self._has_added_offsets = free_offsets, False

    def from_options(self, potential: Potential) -> Potential:
        """With no preset, the region and the electrostatics are meant for the network that is given."""
        if self.preset is not None or (self._region is None and self._electrostatic_cutoff is None):
            return potential
        if (network := last_network(potential)) is None:
            raise InputError(
                "a region and an electrostatic_cutoff are for a network, and there is none. "
                "mlpot.Subset confines any other term"
            )
        old = _only_holder(network, potential)
        if self._electrostatic_cutoff is not None:
            network = with_electrostatics(network, self._electrostatic_cutoff)
        if self._region is not None:
            new: Potential = Subset(network, **self._region.arguments())
        elif not isinstance(new := with_innermost(old, network), Subset):
            raise InputError(_NEEDS_REGION)
        return sum_of([new if term is old else term for term in potential.terms])

    def from_data(self, potential: Potential | None, data: StructureDataModule, stage: str) -> Potential:
        """With its network built or adapted, and calibrated."""
        if potential is not None:
            # Terms may come on different devices, and are evaluated together before Lightning moves them.
            potential.to(device_of(potential))
        if potential is not None and stage == "fit" and offsets_in(potential) is not None:
            potential = with_offsets_for(potential, data.elements())
        if self.preset is not None and self._settings is None:
            potential = self._with_network(potential, self._chosen_settings(self.preset, data))
            network = last_network(potential)
            assert network is not None
            calibrate(network, potential, self._samples(potential, data))
        assert potential is not None
        return self._adapted(potential, data) if self.preset is None and stage == "fit" else potential

    def for_fitting(
        self, potential: Potential, data: StructureDataModule, agreed: Callable[[bool], bool]
    ) -> Potential:
        """With the chosen parameters frozen, and then `with_needed_offsets`."""
        _freeze_matching(potential, self._freeze)
        if self.atom_energies and featured_term(potential) is None:
            raise InputError(_NEEDS_NETWORK)
        # A network on all atoms has offsets of its own.
        adds = self._free_offsets and last_network(potential) not in potential.terms
        result = with_offsets_for(potential, data.elements()) if adds else potential
        result = with_needed_offsets(result, data, self.atom_energies, agreed)
        self._has_added_offsets = len(result.terms) > len(potential.terms)
        return result

    def summary(self, potential: Potential) -> str:
        """What is about to be trained."""
        network = last_network(potential)
        models = [term for term in potential.terms if term is not offsets_in(potential)] or [potential]
        term = models[-1] if network is None else holder_of(network, potential)
        subject = f"preset {self.preset}" if self.preset else term.name
        subject += f" on {self._region}" if self.preset and self._region else ""
        cutoff = (network or potential).cutoff
        count = sum(parameter.numel() for parameter in potential.parameters() if parameter.requires_grad)
        return (
            f"{'Fine-tuning' if self.is_fine_tuning else 'Training'} {subject}: "
            + (f"cutoff {cutoff:g} Å, " if cutoff else "")
            + f"{count:,} parameters"
        )

    def stored(self, potential: Potential) -> dict[str, Any]:
        """What `from_checkpoint` needs, as plain data."""
        offsets, seen = offsets_in(potential), training_range(potential)
        return {
            "network": self._settings,
            "elements": (last_network(potential) or potential).elements,
            "offsets": offsets and offsets.elements,
            "training_range": seen and asdict(seen),
        }

    def from_checkpoint(
        self, potential: Potential | None, stored: dict[str, Any], *, has_data: bool
    ) -> Potential:
        """With the terms of the run that `stored` is from, ready for its weights."""
        ours, theirs = self._settings, stored["network"]
        if ours is None and theirs is not None:
            potential = self._with_network(potential, theirs)
        elif ours is not None and (theirs is None or self._asked_for(ours) != self._asked_for(theirs)):
            raise InputError(f"the checkpoint's network is {theirs}, but these data and options give {ours}")
        elif potential is not None and ours is not None and ours | {"seed": 0} != theirs | {"seed": 0}:
            # The presets have changed since, or the data that the cutoff is chosen from.
            holder = holder_of(cast(Network, last_network(potential)), potential)
            stand_in = self._with_network(None, theirs).to(device_of(potential))
            potential = sum_of([stand_in if term is holder else term for term in potential.terms])
            _freeze_matching(potential, self._freeze)
        elif potential is None:
            raise InputError("the checkpoint's run started from a potential: give that as `potential`")
        elif not has_data:
            elements = stored.get("elements") or ()
            potential = _covering(potential, elements, elements)
        if (network := featured_term(potential)) is not None:
            network.widen_range(TrainingRange.from_json(stored.get("training_range")))
        # Whether offsets are needed depends on the first weights, which may differ from that run's.
        if stored.get("offsets"):
            return with_offsets_for(potential, stored["offsets"])
        return sum_of(potential.terms[:-1]) if self._has_added_offsets else potential

    def _asked_for(self, settings: dict[str, Any]) -> list[Any]:
        """Those of a network's settings that the options and the data's elements decide."""
        names = [
            "preset",
            "elements",
            "region",
            "electrostatic_cutoff",
            *["cutoff"] * (self._cutoff is not None),
        ]
        return list(map(settings.get, names))

    def _samples(self, potential: Potential, data: StructureDataModule) -> list[Sample]:
        energies = self.atom_energies if featured_term(potential) else {}
        return with_free_atoms(potential, data.representative_samples(potential), energies)

    def _chosen_settings(self, name: str, data: StructureDataModule) -> dict[str, Any]:
        preset, region = preset_named(name), self._region
        members = None if region is None else region.members
        elements = data.elements(members)
        cutoff = self._cutoff
        if cutoff is None:
            cutoff = choose_cutoff(preset, data.splits()["train"], members)
        chosen: dict[str, Any] = {"cutoff": cutoff, "seed": torch.initial_seed() % 2**31}
        if region is not None:
            chosen |= {"region": region.arguments(), "electrostatic_cutoff": self._electrostatic_cutoff}
        return {"preset": name} | preset.settings(elements, data.splits()["train"].sizes.sum()) | chosen

    def _with_network(self, potential: Potential | None, settings: dict[str, Any]) -> Potential:
        arguments = dict(settings)
        region, charge_cutoff = arguments.pop("region", None), arguments.pop("electrostatic_cutoff", None)
        network = preset_named(arguments.pop("preset")).network(**arguments)
        if charge_cutoff is not None:
            network = with_electrostatics(network, charge_cutoff)
        term = network if region is None else Subset(network, **region)
        self._settings = settings
        return term if potential is None else potential + term.to(device_of(potential))

    def _adapted(self, potential: Potential, data: StructureDataModule) -> Potential:
        if (given := last_network(potential)) is None:
            return potential
        holder, self.is_fine_tuning = _only_holder(given, potential), is_calibrated(given)
        elements = data.elements(None if holder is given else partial(members_of, holder))
        potential = _covering(potential, data.elements(), elements)
        network, samples = last_network(potential) or given, self._samples(potential, data)
        if self.is_fine_tuning:
            self.new_elements = sorted(set(elements).difference(given.elements or ()))
            recalibrate(network, potential, samples, self.new_elements)
        else:
            calibrate(network, potential, samples)
        return potential


def _only_holder(network: Potential, potential: Potential) -> Potential:
    """Offsets and scales are fitted as if the network's energy counted exactly once."""
    holder, *others = (term for term in potential.terms if innermost(term) is network)
    if others or any(part.is_weighted for part in holder.modules() if isinstance(part, Subset)):
        raise InputError(
            "a network cannot be trained while it stands in two terms, or in a Subset with a weight: "
            "train it first, and build the sum afterwards"
        )
    return holder


def _covering(potential: Potential, elements: Sequence[int], in_region: Sequence[int] = ()) -> Potential:
    """`potential` itself, unless a network in it must give way to a copy that knows all of `elements`.

    If the last network is in a subset, it needs only those `in_region`.
    """

    def covered(term: Potential) -> Potential:
        network = innermost(term)
        wanted = elements if network is term else in_region if network is last_network(potential) else ()
        if isinstance(network, Network) and set(wanted) - set(network.elements or ()):
            return with_innermost(term, with_elements(network, wanted))
        return term

    terms = tuple(map(covered, potential.terms))
    return potential if terms == potential.terms else sum_of(terms)


def _freeze_matching(potential: Potential, patterns: Sequence[str]) -> None:
    """Shell-style patterns, on a parameter's name within its term or within the whole sum."""
    terms = [innermost(term) for term in potential.terms]
    named = [pair for owner in (*terms, potential) for pair in owner.named_parameters()]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name, _ in named):
            known = dict.fromkeys(name for term in terms for name, _ in term.named_parameters())
            raise InputError(f"freeze: {pattern!r} matches none of the parameters: {', '.join(known)}")
    for name, parameter in named:
        names = name, name.removesuffix("_sharing.shared_weights")
        if any(fnmatchcase(each, pattern) for each in names for pattern in patterns):
            parameter.requires_grad_(False)
