"""Each path that takes a device, against the CPU's results. Run it by its name, and with no other file."""

import copy
import json

import ase.io
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from ase.calculators.emt import EMT

import mlpot
from mlpot.calculators import morse
from mlpot.cli import main
from mlpot.terms import Coulomb
from mlpot.training import PotentialModule, StructureDataModule, TrainingStopped
from mlpot.training.launching import new_trainer
from tests import test_contract, user_terms
from tests.devices.stand_in import StandIn
from tests.helpers import Gaussians, message_passing, morse_pair, network, silicon_carbide
from tests.training.helpers import Mishap, labelled, tensors_in


@pytest.fixture(scope="session", autouse=True)
def stand_in():
    return StandIn()


@pytest.fixture
def device(stand_in):
    return stand_in.device


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def frames():
    return labelled(morse_pair(), 6)


@pytest.fixture(scope="module")
def trained(frames):
    return mlpot.fit(frames, start_from=network().double(), max_steps=3, enable_progress_bar=False)


def assert_same_on(device, compute, tolerance=1e-8):
    expected, found = compute("cpu"), compute(device)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def test_the_stand_in_has_cudas_rules(stand_in, device):
    values = torch.arange(3.0, device=device)
    with pytest.raises(TypeError, match="to numpy"):
        values.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[values.long()]
    stand_in.waits.clear()
    total = (values * torch.tensor(2.0) + torch.ones(3).to(device, non_blocking=True)).sum()
    assert not stand_in.waits
    waiting = [total.item, total.cpu, values.tolist, values.nonzero, lambda: bool(total)]
    waiting += [lambda: values[values > 0], lambda: values[[0, 1]], lambda: values.new_tensor([1, 2])]
    for count, call in enumerate(waiting, 1):
        call()
        assert len(stand_in.waits) == count
    assert total.item() == 9


def with_tables(positions, numbers, scale=0.01):
    """Its NumPy constants must follow the positions to the device."""
    pulls = np.zeros(len(positions))
    pulls[:-1] = np.linspace(1, 2, 20)[numbers][:-1] * np.linalg.norm(positions[:-1] - positions[-1], axis=1)
    return scale * (pulls.sum() + np.linalg.eigvalsh(np.eye(3) + positions.T @ positions)[-1])


def opaque(positions):
    return 0.01 * sum(number**2 for number in json.loads(json.dumps(positions.ravel().tolist())))


def coulomb(*arguments, **options):
    pytest.importorskip("torchpme")
    return Coulomb(*arguments, **options)


# DGL knows only the devices that it was built for.
KINDS = {name: build for name, build in test_contract.KINDS.items() if name != "dgl"} | {
    "shifted": lambda: mlpot.wrap_pair(morse.pair_energy, 4.0, shift=True),
    "tables": lambda: mlpot.wrap(with_tables, trainable=["scale"]),
    "opaque": lambda: mlpot.wrap(opaque),
    "emt": lambda: mlpot.wrap(EMT()),
    "slab": test_contract.KINDS["coulomb"],
    "learned charges": lambda: coulomb("learned", elements=["C", "Si"]),
    "subset": lambda: mlpot.Subset(network(), [0, 1, 3]),
}


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    """A term, and a structure for it."""
    atoms = silicon_carbide()
    if request.param == "emt":
        atoms.symbols[atoms.numbers == 14] = "Cu"
    atoms.pbc = {"slab": [1, 1, 0], "learned charges": False, "lifted": False}.get(request.param, True)
    return KINDS[request.param]().double(), atoms


def properties(potential, atoms, device, compile=False):
    calculator, found = mlpot.MLPotCalculator(potential, device=device, compile=compile), {}
    for name in set(calculator.implemented_properties) - {"hessian"}:
        try:
            found[name] = np.asarray(calculator.get_property(name, atoms))
        except NotImplementedError:
            found[name] = None
    assert found["forces"] is not None
    return found


def test_calculator(case, device):
    assert_same_on(device, lambda place: properties(*case, place))


def test_hessian(case, device):
    term, atoms = case
    assert_same_on(
        device, lambda place: mlpot.hessian(copy.deepcopy(term).to(place), atoms[:4], compile=False)
    )


def test_elastic_constants(device):
    atoms = silicon_carbide()[::4]
    assert_same_on(
        device, lambda place: mlpot.elastic_constants(morse_pair().to(place), atoms, compile=False)
    )


def test_uncertainty(trained, frames, device):
    def compute(place):
        model = mlpot.uncertainty.calibrate(copy.deepcopy(trained).to(place), StructureDataModule(frames))
        return properties(model, silicon_carbide(seed=9), place)

    assert compute("cpu")["uncertainties"].all()
    assert_same_on(device, compute, 1e-6)


def test_a_traced_graph(device, without_inductor):
    model = network().double() + user_terms.Yukawa().double()
    found = properties(model, silicon_carbide(), device, compile=True)
    torch.testing.assert_close(found, properties(model, silicon_carbide(), "cpu"))


def test_saving(trained, device):
    mlpot.save(copy.deepcopy(trained).to(device), "model.mlpot")
    torch.testing.assert_close(mlpot.load("model.mlpot").state_dict(), trained.state_dict(), rtol=0, atol=0)


COMMANDS = {
    "predict": [],
    "relax": ["--steps", "2"],
    "select": ["--count", "2"],
    "md": ["--steps", "3", "--seed", "0", "--trajectory-every", "1", "--max-uncertainty", "1000"],
}


@pytest.mark.parametrize("command", [*COMMANDS, "evaluate"])
def test_command(command, trained, frames, stand_in, capsys):
    mlpot.save(trained, "model.mlpot")
    ase.io.write("frames.xyz", frames[: 1 if command == "md" else 3])

    def compute(place):
        words = [command, "model.mlpot", "frames.xyz", "--device", str(place)]
        if command == "evaluate":
            capsys.readouterr()
            assert main([*words, "--json", "--plot", f"{place}.png"]) == 0
            return json.loads(capsys.readouterr().out)["overall"]
        # Two steps relax nothing.
        output = f"{torch.device(place).type}.xyz"
        assert main([*words, *COMMANDS[command], "--output", output]) == int(command == "relax")
        return [(atoms.positions, atoms.calc and atoms.get_forces()) for atoms in ase.io.read(output, ":")]

    stand_in.waits.clear()
    assert_same_on(stand_in.device, compute, 1e-6)
    assert stand_in.waits


class AnyDevice(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def fit(place, module, data, checkpoint=None, **options):
    """With the callbacks of `mlpot fit`."""
    torch.manual_seed(0)
    strategy = pl.strategies.SingleDeviceStrategy(place, accelerator=AnyDevice())
    defaults = {"max_steps": 3, "accelerator": "auto", "default_root_dir": torch.device(place).type}
    trainer = new_trainer(strategy=strategy, **defaults | options)
    trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
    return trainer


# From the device: the potential, the module's options, and the data's.
FITS = {
    "fast": lambda place: (None, {"preset": "fast"}, {}),
    "accurate": lambda place: (message_passing(), {}, {}),
    "frozen pair": lambda place: (morse_pair().to(place), {"preset": "tiny"}, {}),
    "pair": lambda place: (
        morse_pair(params={"depth": 0.5}, trainable=["depth"]),
        {"preset": "tiny", "bounds": {"depth": (0.499, 1)}},
        {},
    ),
    "structure": lambda place: (KINDS["tables"](), {"free_offsets": True}, {}),
    "torch model": lambda place: (Gaussians(4.0).double(), {}, {}),
    "learned charges": lambda place: (KINDS["learned charges"](), {"preset": "tiny"}, {}),
    "region": lambda place: (None, {"preset": "tiny", "region": "0-3"}, {}),
    "field": lambda place: (None, {"preset": "tiny", "region": "0-3", "electrostatic_cutoff": 6.0}, {}),
    "cached frames": lambda place: (
        morse_pair(params={"depth": 0.5}),
        {"preset": "tiny"},
        {"cache": "cache"},
    ),
    "new element": lambda place: (network([6]).to(place), {}, {}),
}


@pytest.mark.parametrize("kind", FITS)
def test_fit(kind, frames, device):
    frames = copy.deepcopy(frames)
    for atoms in frames:
        atoms.set_initial_charges(np.where(atoms.numbers == 6, -0.5, 0.5))
    ase.io.write("frames.xyz", frames)

    def compute(place):
        torch.manual_seed(0)
        potential, of_module, of_data = FITS[kind](place)
        module = PotentialModule(potential, compile=False, **of_module)
        trainer = fit(place, module, StructureDataModule("frames.xyz", **of_data), precision="64-true")
        return module.state_dict(), trainer.callback_metrics

    assert_same_on(device, compute, 1e-6)


def test_fine_tuning_resumes_and_predicts(trained, frames, device):
    def compute(place):
        data, checkpoint = StructureDataModule(frames, test=frames[:2]), None
        for steps in (2, 4):
            module = PotentialModule(copy.deepcopy(trained).to(place), compile=False)
            trainer = fit(place, module, data, checkpoint, max_steps=steps)
            checkpoint = module.checkpoint_file.written
        assert trainer.global_step == 4
        return module.state_dict(), trainer.test(module, data), trainer.predict(module, data)

    assert_same_on(device, compute)


class Waits(pl.Callback):
    """From the end of one step to that of the next, so with the batch's transfer and the logging."""

    def __init__(self, stand_in):
        self.stand_in, self.by_step = stand_in, {}

    def on_train_batch_end(self, trainer, *arguments):
        self.by_step[trainer.global_step], self.stand_in.waits = self.stand_in.waits, []


@pytest.mark.parametrize(
    ("build", "compile", "steps"),
    [
        (network, False, 42),
        (message_passing, False, 13),
        (KINDS["subset"], False, 13),
        (lambda: morse_pair() + network(), True, 13),
    ],
)
def test_steady_steps_do_not_wait_for_the_device(build, compile, steps, frames, stand_in, without_inductor):
    waits, module = Waits(stand_in), PotentialModule(build(), compile=compile)
    options = {"max_steps": steps, "val_check_interval": 1000, "gradient_clip_val": 10.0}
    data = StructureDataModule(frames, frames[:1], batch_size=2)
    fit(stand_in.device, module, data, callbacks=waits, enable_checkpointing=False, **options)
    later = {step: found for step, found in waits.by_step.items() if step > 10 and found}
    # The optimizer finds its axes anew.
    assert bool(later.pop(40, None)) == (steps > 40)
    assert later == {}


def test_the_size_of_batches_does_not_follow_the_threads(frames, device, monkeypatch):
    sizes = []
    for threads in (1, 8):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
        module, data = PotentialModule(network(), compile=False), StructureDataModule(frames)
        fit(device, module, data, max_steps=1, max_time="00:00:10:00")
        sizes.append(data.atoms_per_batch)
    assert sizes[0] == sizes[1] > 250


class OneBadLoss(pl.Callback):
    """Only at `step`, the loss is infinite. Its gradient stays finite."""

    def __init__(self, step, monkeypatch):
        self.step, self.monkeypatch, self.weights = step, monkeypatch, {}

    def on_train_batch_start(self, trainer, module, sample, index):
        self.weights[trainer.global_step] = [p.detach().cpu() for p in module.parameters()]
        self.monkeypatch.undo()
        if trainer.global_step == self.step:
            loss_of = mlpot.training.runner.loss_of
            self.monkeypatch.setattr("mlpot.training.runner.loss_of", lambda *x: loss_of(*x) + torch.inf)


@pytest.mark.parametrize(("limit", "noticed"), [(15, 15), (100, 39)])
def test_one_bad_loss_freezes_the_weights_and_stops_the_run(limit, noticed, frames, device):
    module, data = PotentialModule(Gaussians(4.0), compile=False), StructureDataModule(frames)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TrainingStopped, match="not finite at step 12"):
        mishap = OneBadLoss(12, patch)
        fit(
            device,
            module,
            data,
            callbacks=mishap,
            max_steps=limit,
            val_check_interval=1000,
            enable_checkpointing=False,
        )
    assert module.global_step == noticed and max(mishap.weights) > 12
    assert not all(map(torch.equal, mishap.weights[11], mishap.weights[12]))
    torch.testing.assert_close(mishap.weights[max(mishap.weights)], mishap.weights[12], rtol=0, atol=0)


@pytest.mark.parametrize("step", [12, 17])
def test_diverged_weights_reach_no_model_and_no_checkpoint(step, frames, device):
    module, data = PotentialModule(network(), compile=False), StructureDataModule(frames, batch_size=1)
    with pytest.raises(TrainingStopped, match=f"not finite at step {step}") as caught:
        fit(device, module, data, callbacks=Mishap(step, "NaN"), max_steps=200 if step < 15 else 19)
    stored = torch.load(caught.value.checkpoint, weights_only=True, map_location="cpu")
    assert 0 < caught.value.model_step <= step
    assert all(tensor.isfinite().all() for tensor in tensors_in([stored, module.state_dict()]))
