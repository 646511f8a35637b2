"""A local term's kernels: recording, building and comparing them, and dropping those that are outdated."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import combinations_with_replacement
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.kernel import REFERENCE_COUNTS, Kernel, Recording, record
from mlpot.compiler.lanes.source import Source
from mlpot.compiler.weights import weights_of
from mlpot.core.batch import bare_batch
from mlpot.core.geometry import COINCIDENT_DISTANCE, Structure
from mlpot.core.local import AtomEnvironment, LocalPotential, PairPotential, SitePotential
from mlpot.core.verifier import Verifiers
from mlpot.errors import CompileError, InputError, NotOneGraphError
from mlpot.kernels.recheck import wrong_site
from mlpot.kernels.samples import Kind, atoms_by_kind, element_pairs, made_up_site, pair_samples, site_samples

# Sites on which a kernel is compared. A network's are dear, and its kernel is one text for most counts.
_SITE_SAMPLES, _FEW_SITE_SAMPLES = 32, 4


class _NoNumbers:
    """In place of atomic numbers, to learn whether code does without them. Any use of it raises."""

    __eq__ = __hash__ = __bool__ = None  # type: ignore[assignment]


class KernelSet:
    """One kernel for a pair potential, or one for each count of neighbors that a site potential has met.

    A kernel takes the arguments of `site_energy`, or those of `pair_energy` with r² for r, as floats.

    Args:
        order: With 1, a kernel gives the energy and its gradient by the first input. With 2, it takes a
            direction last, and gives the directional derivative and the Hessian times the direction.
        may_build: Whether the compiler may run, if the cache lacks a library.
        names_weights: Whether they are expected to change, so that a slower recording for `bind` pays.

    Attributes:
        by_count: The kernels. That of a pair has the count zero. Padding lets counts share one.
        codes: Each text that it has ever built or loaded.
        is_guarded: Whether new kernels provide for masked infinities, which costs time.
        sizes: As `StagedPotential.sizes`.
    """

    sizes, _passes = (1, 0, 0), 1

    def __init__(
        self, term: LocalPotential, order: int = 1, *, may_build: bool = True, names_weights: bool = False
    ) -> None:
        self.term, self.order, self.may_build, self._names_weights = term, order, may_build, names_weights
        self.verifiers, self.is_pair = Verifiers(term), isinstance(term, PairPotential)
        self.real = np.float64 if term.dtype == torch.float64 else np.float32
        self.by_count: dict[int, Kernel] = {}
        self.codes: set[str] = set()
        self.is_guarded = order == 2
        # Wrapped code has told by its arguments. Other code is taken not to, until a recording does.
        self._has_read_numbers = term.verifier.wraps_code
        self._built_for: Any = None
        self._bound: dict[str, Tensor] = {}
        self._references: list[list[Source]] | None = None
        self._other_forms: dict[str, list[Source]] = {}
        self._pads = term.takes_padding and order == 1
        self._by_slots: dict[int, list[Kernel]] = {}
        self._tables: dict[Any, np.ndarray] = {}
        # The pairs of kinds of atoms for which the kernels have been compared, and a site for each count.
        self._compared: set[tuple[Kind, Kind]] = set()
        self._sites: dict[int, AtomEnvironment] = {}

    @property
    def needs_numbers(self) -> bool:
        """Whether the kernels read the atomic numbers among their inputs."""
        return self._has_read_numbers and self._only is None

    def has_auxiliary(self) -> bool:
        """Whether the kernels give one more number for each site, which then follows all their arrays."""
        outputs = (kernel.output_shapes for kernel in self.by_count.values())
        return any(len(shapes) > 2 and shapes[-1] == () for shapes in outputs)

    def prepare(self, structure: Structure) -> None:
        """Get ready for the elements and charges of this structure, which may drop the kernels."""
        self.verifiers.check(batch := bare_batch(structure))
        if (route := self.verifiers.opaque_route()) is not None:
            raise NotOneGraphError(route.reason)
        if not self.term.is_local:
            raise NotOneGraphError("it has turned out to be more than a sum over pairs")
        self.elements = structure.elements
        # One element's number is built into the kernels, which turns every table into a constant.
        several = len(self.elements) > 1 and self.term.reads_numbers
        self._only = None if several else self.elements[0]
        numbers = structure.numbers if several else np.full_like(structure.numbers, self._only)
        self._kinds = atoms_by_kind(numbers, batch.charges.numpy() * self.term.reads_charges)
        new = [pair for pair in self._all_pairs() if pair not in self._compared]
        if new and self._built_for == self._purpose():
            # Kernels with one text differ only in their sizes.
            for place in {kernel.code: place for place, kernel in sorted(self.by_count.items())}.values():
                self._compare(self.by_count[place], place % self._passes, new)
            self._compared.update(new)
        if self._built_for != self._purpose() or not self.by_count:
            self.drop()

    def drop(self) -> None:
        self.by_count, self._by_slots, self._tables, self._references = {}, {}, {}, None
        self._compared, self._built_for = set(self._all_pairs()), self._purpose()

    def bind(self) -> None:
        """Take the term's present weights, or drop the kernels if they cannot. It comes before `prepare`."""
        weights, bound = weights_of(self.term), self._bound
        if bound.keys() == weights.keys() and all(torch.equal(bound[name], weights[name]) for name in bound):
            return
        self._bound = {}
        try:
            for kernel in dict.fromkeys(self.by_count.values()):
                self._compared = set(self._all_pairs())
                kernel.bind(weights)
                # A product of weights that the term has kept is a constant to any recording.
                self._compare(kernel, 0, self._all_pairs())
        except (CompileError, InputError):
            self._names_weights = True
            self.drop()
        self._bound = {name: weight.detach().clone() for name, weight in weights.items()}

    def kernel_for(self, atom: AtomEnvironment) -> Kernel:
        """That of all pairs, or of sites with as many neighbors as this one: the first of its passes."""
        first = 0 if self.is_pair else len(atom.vectors) * self._passes
        if first not in self.by_count:
            kernels = [self._pair_kernel()] if self.is_pair else self._site_kernels(atom)
            self.by_count |= dict(enumerate(kernels, first))
            self._built_for = self._purpose()
        return self.by_count[first]

    def slots(self, kernel: Kernel) -> int:
        """Its count of neighbors, if it takes padding for those that an atom lacks. Otherwise zero."""
        return kernel.input_shapes[0][0] if self._pads else 0

    def eager(self, *inputs: Any) -> list[np.ndarray]:
        """What a kernel must give: for one site, or for a column of pairs."""
        with torch.inference_mode(False), torch.enable_grad():
            first, *others = self._tensors(inputs)
            result = self._function(first.requires_grad_(), *others)
            values = result[0] if isinstance(result, tuple) else result
            return [values.detach().numpy(), gradient_of(values, first).numpy()]

    def _all_pairs(self) -> list[tuple[Kind, Kind]]:
        return list(combinations_with_replacement(self._kinds, 2))

    def _purpose(self) -> tuple[Any, ...]:
        return self.verifiers.version(), self._has_read_numbers and self.term.reads_numbers and self._only

    def _pair_kernel(self) -> Kernel:
        samples, expected = self._eager_pairs(self._all_pairs())
        kernel = Kernel(self._record([column[0] for column in samples]), [], self.may_build)
        kernel.require_same(samples, expected)
        self.codes.add(kernel.code)
        return kernel

    def _site_kernels(self, atom: AtomEnvironment) -> list[Kernel]:
        self.term.check_site(atom)
        count = len(atom.vectors)
        for slots in _padded_counts(count) if self._pads else [count]:
            if slots in self._by_slots:
                return self._by_slots[slots]
            site = atom if slots == count else made_up_site(slots, self.elements, self.term.cutoff)
            recordings, like = self._recordings(site), self._reference_sources()
            # A count that equals another size gives a text of its own, which would have to be compiled.
            if all(
                x.source.template == y.template
                for each in like
                for x, y in zip(recordings, each, strict=True)
            ):
                break
        self._sites[slots], kernels = site, []
        for index, recording in enumerate(recordings):
            others = self._of_same_form(recording.source, [each[index] for each in like])
            kernels.append(Kernel(recording, others, self.may_build, self._tables))
            self._compare(kernels[-1], index, self._compared)
        self.codes.update(kernel.code for kernel in kernels)
        return self._by_slots.setdefault(slots, kernels)

    def _of_same_form(self, source: Source, references: list[Source]) -> list[Source]:
        """Code may take another form at larger counts. From the second such count on, one text serves."""
        if references and all(each.template == source.template for each in references):
            return references
        earlier = self._other_forms.get(source.template, [])
        self._other_forms[source.template] = [*earlier, source][:2]
        return earlier

    def _reference_sources(self) -> list[list[Source]]:
        """Of each pass, for each of the reference counts."""
        if self._references is None:
            made_up = (made_up_site(each, self.elements, self.term.cutoff) for each in REFERENCE_COUNTS)
            try:
                self._references = [[each.source for each in self._recordings(site)] for site in made_up]
            except NotOneGraphError:
                self._references = []
        return self._references

    def _recordings(self, atom: AtomEnvironment) -> list[Recording]:
        """One for each pass."""
        return [self._record(self._shaken_inputs(atom))]

    def _numbers_in(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The atomic numbers, from a kernel's second and third inputs."""
        first, second = (
            x.long() if self._only is None else torch.full(x.shape, self._only) for x in inputs[:2]
        )
        return first, second

    def _function(self, first: Tensor, *others: Tensor, with_numbers: bool = True) -> Any:
        numbers: tuple[Any, Any] = self._numbers_in(others) if with_numbers else (_NoNumbers(), _NoNumbers())
        if isinstance(self.term, PairPotential):
            energy = self.term.energies_of_squares(first, *numbers, *others[2:4])
        else:
            energy = cast(SitePotential, self.term).energy_of_site(first, *numbers)
        return energy if self.order == 1 else gradient_of(energy, first, create_graph=True) * others[-1]

    def _record(self, arrays: Sequence[Any]) -> Recording:
        settings = (
            self._tensors(arrays),
            self.is_guarded,
            weights_of(self.term) if self._names_weights else {},
            (COINCIDENT_DISTANCE**2, self.term.cutoff**2) if self.is_pair else None,
        )
        if not self._has_read_numbers:
            # Any fault of its own shows again.
            with suppress(Exception):
                return record(lambda *inputs: self._function(*inputs, with_numbers=False), *settings)
            # From now on, a kernel may not serve the elements that came before.
            self._has_read_numbers, self._compared = True, set(self._all_pairs())
        return record(self._function, *settings)

    def _tensors(self, arrays: Iterable[Any]) -> list[Tensor]:
        return [torch.from_numpy(np.array(array, self.real)) for array in arrays]

    def _shaken_inputs(self, atom: AtomEnvironment) -> list[np.ndarray]:
        """The forces in a perfect crystal are zero, which a wrong kernel might get right."""
        noise, direction = np.random.default_rng(0).normal(size=(2, *atom.vectors.shape))
        inputs = [0.99 * atom.vectors + 0.01 * noise, np.array(atom.number), atom.numbers]
        return inputs + [direction] * (self.order - 1)

    def _eager_pairs(self, pairs: Iterable[tuple[Kind, Kind]]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """A kernel's inputs over all distances, and its right outputs. This also shows the code's paths."""
        samples = pair_samples(list(pairs), self._kinds, self.term.cutoff)
        samples += [np.ones_like(samples[0])] * (self.order - 1)
        values, gradients = self.eager(*samples)
        return [column[:, None] for column in samples], [values, gradients[:, None]]

    def _compare(self, kernel: Kernel, index: int, kinds: Iterable[tuple[Kind, Kind]]) -> None:
        """`index` is that of its pass."""
        if self.is_pair:
            samples, expected = self._eager_pairs(kinds)
            # Unless that has shown a path through the code which the kernel lacks.
            if self._built_for == self._purpose():
                kernel.require_same(samples, expected)
            return
        count = kernel.input_shapes[0][0]
        term, atom, is_new = self.term, self._sites[count], kernel.code not in self.codes
        pairs = element_pairs(kinds)
        wanted = _FEW_SITE_SAMPLES if term.is_smooth and not is_new else _SITE_SAMPLES
        if term.is_smooth:
            # A network looks its elements up in tables, for which a few of the pairs can stand.
            pairs = [pairs[k] for k in np.random.default_rng(count).permutation(len(pairs))[: wanted // 4]]
        if self.order == 2:
            for center, neighbor in pairs:
                inputs = self._shaken_inputs(atom._replace(number=center, numbers=np.full(count, neighbor)))
                terms, product = self.eager(*inputs)
                kernel.require_same([x[None] for x in inputs], [terms.sum()[None], product[None]])
            return
        samples_at = site_samples(atom, pairs, term.cutoff, wanted, is_new and not term.is_smooth)
        if (fault := wrong_site(term, kernel, list(samples_at))) is not None:
            # The fault may be the tracer's, and then eager execution is no better.
            term.check_site(fault[0], again=True)
            raise CompileError(f"the compiled kernel differs from eager: {fault[1]}")
        term.verifier.compared(True)


def _padded_counts(count: int) -> range:
    """Some that may stand for it. Large counts go in larger steps, which pad by a sixteenth at most."""
    step = 1 << max(0, count.bit_length() - 5)
    first = max(2, -(-count // step) * step)
    return range(first, first + 4 * step, step)


def gradient_of(values: Tensor, by: Tensor, create_graph: bool = False) -> Tensor:
    """That of their sum, which is zero where they do not depend on it."""
    if not values.requires_grad:
        return torch.zeros_like(by)
    return torch.autograd.grad(values.sum(), by, create_graph=create_graph, materialize_grads=True)[0]
