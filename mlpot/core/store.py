"""The model file: safetensors, with a versioned JSON description in its header."""

import copy
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors
import safetensors.torch
import torch

import mlpot
from mlpot.core.encoding import Decoder, Encoder
from mlpot.core.placement import DTYPES, dtype_name
from mlpot.core.potential import Potential, Sum
from mlpot.core.references import CodeReference, reference_to, warn_if_unguarded_script
from mlpot.errors import InputError, MLPotError
from mlpot.files import write_atomically

Model = Potential | str | os.PathLike[str]

# The highest that is read. A file is written as the lowest that has all it needs.
FORMAT_VERSION = 5
_SOURCE_VERSION = 2

# The only classes that a file can ask for without `trust_code`. The names on the left are part of the
# format, so the classes can move.
_REGISTERED = {
    "coulomb": "mlpot.terms.coulomb:Coulomb",
    "dgl": "mlpot.adapters.dgl.potential:DGLPotential",
    "dispersion": "mlpot.terms.dispersion:Dispersion",
    "embedded_local_network": "mlpot.networks.embedded:EmbeddedLocalNetwork",
    "embedded_message_passing_network": "mlpot.networks.embedded:EmbeddedMessagePassingNetwork",
    "local_network": "mlpot.networks.local:LocalNetwork",
    "message_passing_network": "mlpot.networks.message_passing:MessagePassingNetwork",
    "offsets": "mlpot.terms.offsets:Offsets",
    "subset": "mlpot.terms.subset:Subset",
    "wrapped_pair": "mlpot.wrapping.pair:WrappedPair",
    "wrapped_pair_sum": "mlpot.wrapping.lifting:WrappedPairSum",
    "wrapped_site": "mlpot.wrapping.site:WrappedSite",
    "wrapped_structure": "mlpot.wrapping.structure:WrappedStructure",
    "wrapped_within_range": "mlpot.wrapping.ranged:WrappedWithinRange",
}
# Their constructors take the user's code first, which the file holds by name.
_TAKE_CODE = (
    "dgl",
    "wrapped_pair",
    "wrapped_pair_sum",
    "wrapped_site",
    "wrapped_structure",
    "wrapped_within_range",
)


class Recipe(NamedTuple):
    """What a wrapped function is made again from.

    Attributes:
        code: None if no other process could import it.
        keywords: For the term's constructor.
        version: Of the first format whose readers understand these.
        method: A method whose object has no name. `code` is then the object's class.
    """

    code: CodeReference | None
    keywords: dict[str, Any]
    version: int = 1
    method: Any = None


def save(potential: Potential, path: str | os.PathLike[str]) -> None:
    """Write a potential to one file, atomically. Code is stored by name, or a notebook's as source."""
    write_atomically(path, serialized(potential, path))


def serialized(potential: Potential, path: str | os.PathLike[str]) -> bytes:
    """The content of a model file at `path`, relative to which it names the files of its code."""
    description = describe(potential, Path(path).resolve().parent)
    tensors = {
        f"{index}.{name}": tensor.detach().cpu().contiguous().clone()
        for index, term in enumerate(potential.terms)
        for name, tensor in term.state_dict().items()
    }
    _require_no_nan(tensors, f"{path} was not written")
    for term in potential.terms:
        _warn_of_lost_attributes(term)
    description["sha256"] = _checksum(description, tensors)
    return safetensors.torch.save(tensors, metadata={"mlpot": json.dumps(description)})


def load(path: str | os.PathLike[str], *, trust_code: bool = False) -> Potential:
    """Read a saved potential, onto the CPU.

    Args:
        path: A file written by `save` or `mlpot fit`.
        trust_code: Allow running the Python code that the file names or holds. Without it, no code is run,
            and a file that has any is refused.
    """
    file = Path(path)
    if not file.is_file():
        raise InputError(f"cannot find the model file {file}")
    try:
        # Read rather than mapped, so that replacing the file cannot change a running model.
        tensors = safetensors.torch.load(file.read_bytes())
        with safetensors.safe_open(file, framework="pt") as stored:
            description = json.loads((stored.metadata() or {})["mlpot"])
    except (safetensors.SafetensorError, KeyError, ValueError, RecursionError) as error:
        raise InputError(f"{file} is not an mlpot model, or is damaged ({error})") from error
    try:
        with torch.inference_mode(False):
            _require_known_version(description)
            if description["sha256"] != _checksum(description, tensors):
                raise InputError("it is damaged: its settings and weights do not match their checksum")
            _require_no_nan(tensors, "it cannot be used")
            potential = rebuild(description, file.resolve().parent, trust_code=trust_code)
            for index, term in enumerate(potential.terms):
                prefix = f"{index}."
                _restore(
                    term, {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
                )
    except MLPotError as error:
        raise InputError(f"{file}: {error}") from error
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"{file} is damaged, or does not fit its code ({type(error).__name__}: {reason})"
        ) from error
    return potential


def potential_from(model: Model, trust_code: bool = False) -> Potential:
    """A potential as it is, or the one that is saved at a path."""
    if isinstance(model, str | os.PathLike):
        return load(model, trust_code=trust_code)
    if not isinstance(model, Potential):
        raise InputError(
            f"expected a Potential or a model's path, not {model!r:.80}. A NumPy function or an ASE "
            "calculator becomes a Potential through mlpot.wrap, and potentials add with +."
        )
    return model


def describe(potential: Potential, folder: Path) -> dict[str, Any]:
    """All but the weights, as JSON for a file in `folder`. Raises if the potential cannot be saved."""
    if not isinstance(potential, Potential):
        raise InputError(f"only a Potential can be saved, not a {type(potential).__name__}")
    terms, versions = zip(*(_describe_term(term, folder) for term in potential.terms), strict=True)
    return {"format_version": max(versions), "written_by": mlpot.__version__, "terms": list(terms)}


def _warn_of_lost_attributes(term: Potential) -> None:
    """Of those numbers, texts and arrays of a user's class that its constructor would not give back."""
    arguments, keywords = term.constructor_call
    for given in (*arguments, *keywords.values()):
        for inner in given.terms if isinstance(given, Potential) else ():
            _warn_of_lost_attributes(inner)
    if type(term).__module__.startswith("mlpot."):
        return
    with torch.random.fork_rng(devices=[]):
        again = vars(type(term)(*copy.deepcopy(arguments), **copy.deepcopy(keywords)))

    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value

    if lost := [
        name
        for name, value in vars(term).items()
        if name in again and name != "training" and not name.startswith("_")
        if isinstance(value, Number | str | torch.Tensor | np.ndarray) and plain(value) != plain(again[name])
    ]:
        warnings.warn(
            f"the file will not give back {', '.join(lost)} of {term.name}: a model is built again from its "
            "constructor's arguments, its parameters and its buffers, so make each one of those",
            stacklevel=4,
        )


def _require_known_version(description: dict[str, Any]) -> None:
    if description["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"it has format version {description['format_version']}, and this mlpot reads up to "
            f"{FORMAT_VERSION}: upgrade mlpot"
        )


def rebuild(description: dict[str, Any], folder: Path, *, trust_code: bool) -> Potential:
    """The potential that `describe` described, with untrained weights."""
    entries = description["terms"]
    named = list(_code_in(entries))
    if named and not trust_code:
        references = dict.fromkeys(str(CodeReference.from_json(code, folder)) for code in named)
        raise InputError(
            f"loading it would import and run {', '.join(references)}. "
            "If you trust that code, pass trust_code=True, or --trust-code to a command."
        )
    # A constructor may draw initial weights, and loading should not move the caller's random stream.
    with torch.random.fork_rng(devices=[]):
        return _rebuild_sum(entries, folder)


def names_only_code_of(path: Path, potentials: Sequence[Potential]) -> bool:
    """Whether loading the model at `path` would run no code but that of `potentials`, which are trusted."""
    folder = path.resolve().parent
    entries = [entry for each in potentials for entry in describe(each, folder)["terms"]]
    trusted = list(_code_in(json.loads(json.dumps(entries))))
    try:
        with safetensors.safe_open(path, framework="pt") as stored:
            return all(code in trusted for code in _code_in(json.loads(stored.metadata()["mlpot"])["terms"]))
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError, AttributeError):
        return False


def _code_in(entries: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """That of `entries`, and of the terms and objects anywhere among their arguments."""

    def within(value: Any) -> Iterator[dict[str, Any]]:
        if isinstance(value, dict):
            yield from _code_in(value.get("potential", []))
            yield from [value["object"]] if "object" in value else ()
            tagged = [inner for tag, inner in value.items() if tag in ("tuple", "dict")]
            value = [*tagged, *value.get("attributes", {}).values()]
        for item in value if isinstance(value, list) else ():
            yield from within(item)

    for entry in entries:
        yield from [entry["code"]] if entry["code"] else ()
        yield from within([entry["arguments"], *entry["keywords"].values()])
        yield from within(list(entry.get("attributes", {}).values()))


def _recipe_of(term: Potential, kind: str) -> Recipe:
    if kind.startswith("wrapped_"):
        recipe: Recipe = cast(Any, term).recipe()
        return recipe
    reference = reference_to(type(term)) if kind == "custom" else getattr(term, "code_reference", None)
    return Recipe(reference, term.constructor_call[1])


def _describe_term(term: Potential, folder: Path) -> tuple[dict[str, Any], int]:
    """With the version of the format that it needs."""
    home = f"{type(term).__module__}:{type(term).__qualname__}"
    kind = next((name for name, registered in _REGISTERED.items() if registered == home), "custom")
    reference, keywords, version, method = _recipe_of(term, kind)
    if reference is None and kind in ("custom", *_TAKE_CODE):
        raise InputError(
            f"{term.name} cannot be saved, because no other process could import it. A lambda, a closure "
            "or a class inside a function has no importable name: define it at the top of a .py file. "
            "For an ASE calculator, wrap its class, with the constructor's arguments as params."
        )
    if reference is not None:
        warn_if_unguarded_script(reference)
    versions = [version, getattr(term, "format_version", 1)]

    def nested(inner: Potential) -> list[dict[str, Any]]:
        # Its weights are stored among those of the term that holds it.
        if any(each.state_dict() and each not in set(term.modules()) for each in inner.terms):
            raise InputError(
                f"{term.name} cannot be saved: it must keep the potential that it was given as a submodule"
            )
        description = describe(inner, folder)
        versions.append(description["format_version"])
        return description["terms"]

    record, encode = getattr(term, "training_record", None), Encoder(folder, nested, reference is not None)
    entry = ({"training_range": record} if record else {}) | {
        "kind": kind,
        "code": reference and reference.to_json(folder),
        "arguments": encode(list(term.constructor_call[0]), term.name),
        "keywords": {name: encode(value, f"{name} of {term.name}") for name, value in keywords.items()},
        "dtype": dtype_name(term.dtype),
    }
    if method is not None:
        entry |= {"method": method.__name__, "attributes": encode.attributes(method.__self__, term.name)}
    has_source = "source" in (entry["code"] or ())
    return entry, max(*versions, encode.version, _SOURCE_VERSION * has_source)


def _rebuild_sum(entries: list[dict[str, Any]], folder: Path) -> Potential:
    terms = [_rebuild_term(entry, folder) for entry in entries]
    return terms[0] if len(terms) < 2 else Sum(terms)


def _rebuild_term(entry: dict[str, Any], folder: Path) -> Potential:
    reference = CodeReference.from_json(entry["code"], folder) if entry["code"] else None
    decode = Decoder(folder, partial(_rebuild_sum, folder=folder), reference is not None)
    first: list[Any] = []
    if entry["kind"] == "custom" and reference is not None:
        constructor = reference.resolve()
    elif entry["kind"] in _REGISTERED:
        module, name = _REGISTERED[entry["kind"]].split(":")
        constructor = getattr(import_module(module), name)
        if entry["kind"] in _TAKE_CODE:
            # The reference alone takes this place, so that no text in the file can pose as code.
            first = [reference]
        if entry["kind"] in _TAKE_CODE and reference is not None and "method" in entry:
            owner = decode.instance(reference, entry["attributes"])
            first = [owner if entry["method"] == "__call__" else getattr(owner, entry["method"])]
    else:
        raise InputError(f"it holds a term of kind {entry['kind']!r}, which this mlpot lacks: upgrade mlpot")
    keywords = {name: decode(value) for name, value in entry["keywords"].items()}
    term: Potential = constructor(*first, *decode(entry["arguments"]), **keywords)
    if "training_range" in entry:
        term.training_record = entry["training_range"]
    return term if term.dtype == DTYPES[entry["dtype"]] else term.to(DTYPES[entry["dtype"]])


def _checksum(description: dict[str, Any], tensors: dict[str, torch.Tensor]) -> str:
    layout = [[name, str(tensor.dtype), list(tensor.shape)] for name, tensor in sorted(tensors.items())]
    digest = hashlib.sha256(json.dumps([description["terms"], layout]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _require_no_nan(tensors: dict[str, torch.Tensor], consequence: str) -> None:
    for name, tensor in tensors.items():
        if tensor.isnan().any():
            raise InputError(f"the weights {name} hold NaN, so {consequence}")


def _restore(term: Potential, tensors: dict[str, torch.Tensor]) -> None:
    # A part may have been given another precision than its term, and loading would round to the term's.
    for name, own in term.state_dict(keep_vars=True).items():
        if name in tensors and own.is_floating_point() and tensors[name].is_floating_point():
            own.data = own.data.to(tensors[name].dtype)
    term.load_state_dict(tensors)
