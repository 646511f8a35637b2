"""Energy functions in assorted styles."""

import cmath
import copy
import functools
import heapq
import itertools as it
import math as m
import operator
from abc import ABC, abstractmethod
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field
from math import acos, cos, fsum, hypot, pi

import numpy
import numpy as np
import numpy.linalg as LA
import scipy.linalg
import scipy.sparse as sp
from numpy.polynomial import chebyshev
from scipy import constants, integrate, optimize, special
from scipy.interpolate import CubicSpline
from scipy.spatial import cKDTree, distance

# ---------------------------------------------------------------- liquids


def lennard_jones_force_routine(nat, rx, ry, rz, fx, fy, fz, boxl, rcut, sigma):
    # SUBROUTINE FORCE. Arrays run from 1 to nat, element 0 is not used.
    sigsq = sigma * sigma
    v = w = 0.0e0
    for i in range(1, nat + 1):
        fx[i] = fy[i] = fz[i] = 0.0e0
    i = 1
    while i <= nat - 1:
        rxi, ryi, rzi = rx[i], ry[i], rz[i]
        for j in range(i + 1, nat + 1):
            rxij = rxi - rx[j]
            ryij = ryi - ry[j]
            rzij = rzi - rz[j]
            rxij = rxij - boxl * int(rxij / boxl + m.copysign(0.5, rxij))
            ryij = ryij - boxl * int(ryij / boxl + m.copysign(0.5, ryij))
            rzij = rzij - boxl * int(rzij / boxl + m.copysign(0.5, rzij))
            rijsq = rxij**2 + ryij**2 + rzij**2
            if rijsq < rcut * rcut:
                sr6 = m.pow(sigsq / rijsq, 3)
                vij = sr6 * (sr6 - 1.0)
                wij = sr6 * (sr6 - 0.5)
                v = v + vij - m.pow(sigma / rcut, 12) + m.pow(sigma / rcut, 6)
                w = w + wij
                fij = 48.0 * wij / rijsq
                fx[i] += fij * rxij
                fy[i] += fij * ryij
                fz[i] += fij * rzij
                fx[j] -= fij * rxij
                fy[j] -= fij * ryij
                fz[j] -= fij * rzij
        i = i + 1
    return 4.0 * v, 16.0 * w


def liquid_argon_from_fortran(coords):
    nat = coords.shape[0]
    r = numpy.zeros((nat + 1, 3), dtype="d", order="F")
    f = numpy.empty((3, nat + 1))
    r[1:, :] = coords
    v, w = lennard_jones_force_routine(nat, r[:, 0], r[:, 1], r[:, 2], f[0], f[1], f[2], 5.6, 2.6, 1.02)
    return v


def dissipative_particles_in_linked_cells(pos, repulsion=25.0, rc=1.6, ncell=4):
    length = ncell * rc
    wrapped = np.mod(pos, length)
    cells = defaultdict(list)
    for index, cell in enumerate(np.floor(wrapped / rc).astype(int)):
        cells[tuple(cell)].append(index)

    u = 0.0
    for home, members in cells.items():
        for offset in it.product((-1, 0, 1), repeat=3):
            other = tuple((c + o) % ncell for c, o in zip(home, offset))
            for a, b in it.product(members, cells.get(other, ())):
                if a < b:
                    sep = (wrapped[a] - wrapped[b] + length / 2) % length - length / 2
                    u += 0.5 * repulsion * rc * max(0.0, 1.0 - hypot(*sep) / rc) ** 2
    return u


class TabulatedLiquidMetal(object):
    """Pair potential with Friedel oscillations, kept as a spline."""

    def __init__(self, fermi_wavenumber=2.9, cutoff=3.4):
        grid = np.linspace(0.4, cutoff, 240)
        values = (1.05 / grid) ** 9 + 0.6 * np.cos(2 * fermi_wavenumber * grid + 2.2) / grid**3
        values *= (1 - (grid / cutoff) ** 6) ** 2
        self.cutoff = cutoff
        self._spline = CubicSpline(grid, values, bc_type=("not-a-knot", "clamped"))

    def __call__(self, positions):
        positions = np.ascontiguousarray(positions, dtype=np.float64)
        if positions.ndim != 2 or not np.isfinite(positions).all():
            raise ValueError("bad coordinates")
        pairs = cKDTree(positions).query_pairs(self.cutoff, output_type="ndarray")
        first, second = pairs.T
        bonds = positions.take(second, axis=0) - positions.take(first, axis=0)
        return self._spline(np.sqrt(np.square(bonds).sum(axis=1))).sum()


def molten_salt_particle_mesh(xyz, mesh=12, edge=6.0, alpha=0.9):
    """Long-range electrostatics with triangular-shaped-cloud assignment."""
    q = np.resize([1.0, -1.0], len(xyz))
    rho = np.zeros([mesh] * 3)
    for charge, scaled in zip(q, xyz * mesh / edge):
        nearest = np.rint(scaled)
        t = scaled - nearest
        wx, wy, wz = np.column_stack((0.5 * (0.5 - t) ** 2, 0.75 - t * t, 0.5 * (0.5 + t) ** 2))
        block = np.ix_(*[(int(c) + np.arange(-1, 2)) % mesh for c in nearest])
        rho[block] += charge * np.multiply.outer(np.outer(wx, wy), wz)
    freq = 2 * pi * np.fft.fftfreq(mesh, edge / mesh)
    kx, ky, kz = np.meshgrid(freq, freq, freq[: mesh // 2 + 1], indexing="ij", sparse=True)
    ksq = kx**2 + ky**2 + kz**2
    ksq[0, 0, 0] = 1.0
    green = 4 * pi * np.exp(-ksq / (4 * alpha**2)) / ksq
    green[0, 0, 0] = 0.0
    phi = np.fft.irfftn(np.fft.rfftn(rho) * green, s=rho.shape, axes=(0, 1, 2)) * (mesh / edge) ** 3
    return 0.5 * np.vdot(rho, phi)


def polarizable_fluid_with_thole_damping(R, polarizability=0.12, a=0.39):
    N = R.shape[0]
    charges = 0.4 * (-1.0) ** np.arange(N)
    A = np.kron(np.identity(N), np.identity(3) / polarizability)
    E0 = np.zeros(R.shape)
    for i, j in it.permutations(range(N), 2):
        rij = R[i, :] - R[j, :]
        r = scipy.linalg.norm(rij)
        au3 = a * r**3 / polarizability / 4
        lambda3 = -np.expm1(-au3)
        lambda5 = 1 - (1 + au3) * np.e ** (-au3)
        T = lambda3 * np.identity(3) / r**3 - 3 * lambda5 * np.outer(rij, rij) / r**5
        A[3 * i : 3 * i + 3, 3 * j : 3 * j + 3] = T
        E0[i] += lambda3 * charges[j] * rij / r**3
    mu = scipy.linalg.cho_solve(scipy.linalg.cho_factor(A), E0.flatten())
    return -0.5 * np.inner(mu, E0.flatten()) * 14.3996


def steinhardt_order_umbrella(positions, degree=6, target=0.57, stiffness=200.0):
    n = len(positions)
    bonds = np.repeat(positions, n, axis=0) - np.tile(positions, (n, 1))
    bonds = np.delete(bonds, np.s_[:: n + 1], axis=0)
    x, y, z = bonds.T
    r = np.hypot(np.hypot(x, y), z)
    polar, azimuth = np.arccos(z / r), np.arctan2(y, x)
    weight = special.expit((1.55 - r) / 0.12)
    power = 0
    for order in range(-degree, degree + 1):
        qlm = np.average(special.sph_harm_y(degree, order, polar, azimuth), weights=weight)
        power += (qlm * qlm.conjugate()).real
    return 0.5 * stiffness * (np.sqrt(4 * np.pi / (2 * degree + 1) * power) - target) ** 2


def tang_toennies_noble_gas(x):
    def damping(n, y):
        return special.gammainc(n + 1, y)

    dispersion = {6: 1.461, 8: 14.11, 10: 183.6}
    r = 4.4 * distance.cdist(x, x)[np.tril_indices(len(x), k=-1)]
    v = 41.96 * np.exp(-2.523 * r)
    for n, c in dispersion.items():
        v -= damping(n, 2.523 * r) * c / np.float_power(r, n)
    return np.add.reduce(v) * constants.value("Hartree energy") / constants.k


# ---------------------------------------------------------------- molecular mechanics


class Vector:
    __slots__ = ("x", "y", "z")

    def __init__(self, x, y, z):
        self.x, self.y, self.z = float(x), float(y), float(z)

    def __sub__(self, other):
        return Vector(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, other):
        if isinstance(other, (int, float)):
            return Vector(self.x * other, self.y * other, self.z * other)
        return self.x * other.x + self.y * other.y + self.z * other.z

    def __abs__(self):
        return (self * self) ** 0.5

    def unit(self):
        return self * (1.0 / abs(self))


def alkane_with_vector_objects(coordinates):
    atoms = [Vector(*row) for row in coordinates.tolist()]
    stretch = []
    for a, b in it.pairwise(atoms):
        dl = abs(b - a) - 1.523
        stretch.append(4.4 * dl**2 * (1 - 2.0 * dl + 7 / 12 * 4.0 * dl**2))
    bend = []
    for a, b, c in zip(atoms, atoms[1:], atoms[2:]):
        theta = acos(min(1.0, max(-1.0, (a - b).unit() * (c - b).unit())))
        bend.append(0.45 * (theta - m.radians(109.47)) ** 2)
    return fsum(stretch + bend)


class Term(ABC):
    size = None

    @abstractmethod
    def evaluate(self, *sites): ...

    def total(self, xyz):
        return sum(self.evaluate(*xyz[k : k + self.size]) for k in range(len(xyz) - self.size + 1))


@dataclass
class UreyBradley(Term):
    constant: float = 3.0
    length: float = 2.0
    size = 3

    def evaluate(self, a, _, c):
        return self.constant * pow(m.dist(a, c) - self.length, 2)


@dataclass
class RyckaertBellemans(Term):
    coefficients: tuple = (9.28, 12.16, -13.12, -3.06, 26.24, -31.5)
    size = 4

    def evaluate(self, a, b, c, d):
        axis = c - b
        axis /= LA.norm(axis)
        v, w = a - b, d - c
        v -= v.dot(axis) * axis
        w -= w.dot(axis) * axis
        cos_psi = -v.dot(w) / m.sqrt(v.dot(v) * w.dot(w))
        return functools.reduce(lambda acc, coef: acc * cos_psi + coef, reversed(self.coefficients))


@dataclass
class OutOfPlane(Term):
    constant: float = 0.2
    size = 4

    def evaluate(self, a, center, c, d):
        return self.constant * LA.det(np.vstack([a, c, d]) - center) ** 2


@dataclass
class ForceField:
    terms: list = field(default_factory=lambda: [UreyBradley(), RyckaertBellemans(), OutOfPlane()])
    breakdown: dict = field(default_factory=dict)

    def potential_energy(self, xyz):
        self.breakdown.update((type(term).__name__, term.total(xyz)) for term in self.terms)
        return sum(self.breakdown.values())


ATOM_RECORD = np.dtype([("element", "U2"), ("xyz", "f8", (3,)), ("radius", "f8"), ("depth", "f8")])
VAN_DER_WAALS = {"C": (1.35, 0.10), "H": (1.10, 0.03), "O": (1.25, 0.11), "N": (1.30, 0.12)}


def buffered_van_der_waals_from_records(coords):
    atoms = np.zeros(len(coords), dtype=ATOM_RECORD)
    atoms["xyz"] = coords
    for k, element in zip(range(len(atoms)), it.cycle("CHOHN")):
        atoms["element"][k] = element
        atoms["radius"][k], atoms["depth"][k] = VAN_DER_WAALS[element]
    evdw = 0.0
    for k in range(1, len(atoms)):
        this, rest = atoms[k], atoms[:k]
        rstar = (this["radius"] ** 3 + rest["radius"] ** 3) / (this["radius"] ** 2 + rest["radius"] ** 2)
        eps = 4 * this["depth"] * rest["depth"] / (this["depth"] ** 0.5 + rest["depth"] ** 0.5) ** 2
        rho = LA.norm(rest["xyz"] - this["xyz"], axis=1) / rstar
        evdw += np.dot(eps, (1.07 / (rho + 0.07)) ** 7 * (1.12 / (rho**7 + 0.12) - 2))
    return evdw


def switched(inner, outer):
    def decorate(potential):
        @functools.wraps(potential)
        def wrapper(r, **parameters):
            def taper(s):
                top = (outer**2 - s**2) ** 2 * (outer**2 + 2 * s**2 - 3 * inner**2)
                return top / (outer**2 - inner**2) ** 3

            window = np.piecewise(r, [r <= inner, (r > inner) & (r < outer)], [1.0, taper, 0.0])
            return window * potential(r, **parameters)

        return wrapper

    return decorate


@switched(1.8, 2.7)
def mie(r, epsilon, sigma, repulsive, attractive):
    gap = repulsive - attractive
    prefactor = repulsive / gap * (repulsive / attractive) ** (attractive / gap)
    return prefactor * epsilon * ((sigma / r) ** repulsive - (sigma / r) ** attractive)


def sum_over_rolled_pairs(pair_function, x):
    total = 0.0
    for shift in range(1, len(x)):
        d = np.roll(x, shift, axis=0) - x
        total += pair_function(np.sqrt(np.einsum("...i,...i", d, d))).sum()
    return total / 2


switched_mie_beads = functools.partial(
    sum_over_rolled_pairs, functools.partial(mie, epsilon=0.8, sigma=1.0, repulsive=9, attractive=6)
)


def ring_puckering_bias(xyz):
    """Cremer-Pople coordinates of the five-membered ring that the first atoms make."""
    ring = xyz[[0, 1, 2, 4, 3] if len(xyz) > 8 else [0, 1, 3, 2, 4]].copy()
    ring -= np.sum(ring, 0) / 5.0
    phases = [2 * pi * j / 5 for j in range(5)]
    normal = np.cross(np.dot(np.sin(phases), ring), np.dot(np.cos(phases), ring))
    heights = ring.dot(normal) / np.sqrt(normal @ normal)
    mode = m.sqrt(2 / 5) * sum(z * cmath.exp(-2j * p) for z, p in zip(heights, phases))
    amplitude, pseudorotation = cmath.polar(mode)
    return 12.0 * (amplitude - 0.38) ** 2 + 0.7 * (1 - cos(2 * (pseudorotation - 0.31)))


# ---------------------------------------------------------------- oxides

Buckingham = namedtuple("Buckingham", "A rho C")
SILICA = {
    ("O", "O"): Buckingham(1388.773, 1 / 2.76, 175.0),
    ("O", "Si"): Buckingham(18003.7572, 1 / 4.87318, 133.5381),
}


def silica_with_parameter_lookup(positions):
    charge = dict(Si=2.4, O=-1.2)
    ions = [{"kind": "O" if k % 3 else "Si", "r": 1.6 * p} for k, p in enumerate(positions)]
    energy = {"coulomb": 0, "short": 0}
    for one, two in it.combinations(ions, 2):
        r = np.sqrt(sum((one["r"] - two["r"]) ** 2))
        assert r > 0.1, "ions overlap: r = %.3f" % r
        wolf = m.erfc(0.2 * r) / r - m.erfc(0.2 * 9.0) / 9.0
        energy["coulomb"] += 14.3996 * charge[one["kind"]] * charge[two["kind"]] * wolf
        try:
            p = SILICA[tuple(sorted((one["kind"], two["kind"])))]
        except KeyError:
            continue
        energy["short"] += p.A * m.exp(-r / p.rho) - p.C / r**6
    return energy["coulomb"] + energy["short"]


def magnesia_in_triclinic_cell(cart):
    cell = np.array([[4.4, 0.0, 0.0], [0.5, 4.3, 0.0], [0.3, -0.4, 4.6]])
    species = np.arange(len(cart)) & 1
    strength = np.array([[20.0, 821.6], [821.6, 2276.4]])[np.ix_(species, species)]
    hardness = np.array([[0.15, 0.2], [0.2, 0.149]])[np.ix_(species, species)]
    frac = cart.dot(LA.inv(cell))
    frac %= 1.0
    images = np.mgrid[-1:2, -1:2, -1:2].reshape(3, 27).T
    delta = frac[np.newaxis, :, np.newaxis] - frac[np.newaxis, np.newaxis] + images[:, None, None]
    metric = cell @ cell.T
    r2 = np.einsum("sija,ab,sijb->sij", delta, metric, delta, optimize=True)
    r = np.ma.sqrt(np.ma.masked_less(r2, 1e-8))
    return 0.5 * (np.ma.exp(-r / hardness) * strength).filled(0.0).sum()


def bond_valence_mismatch(x):
    cations, anions = x[::2], x[1::2]
    work = np.dot(cations, anions.T)  # one buffer, reused all the way down
    work *= -2
    work += (cations * cations).sum(axis=1).reshape(-1, 1)
    work += (anions * anions).sum(axis=1)
    np.maximum(work, 0, out=work)
    np.sqrt(work, out=work)
    np.subtract(1.1, work, out=work)
    work /= 0.37
    np.exp(work, work)
    mismatch = np.r_[work.sum(1) - 3.0, work.sum(0) - 2.0]
    return np.mean(mismatch**2) + 0.1 * mismatch.std(ddof=1)


def ceria_with_relaxed_shells(cores, spring=30.0, shell_charge=-1.1):
    n = len(cores)
    ionic = np.array([1.0 if k % 3 == 0 else -0.5 for k in range(n)])
    others = 1.0 - np.eye(n)

    def potential_and_field(points):
        d = np.expand_dims(points, 1) - cores
        inverse = np.reciprocal(np.sqrt(np.sum(d * d, axis=2) + 0.3)) * others
        return inverse.dot(ionic), np.tensordot(d * inverse[..., None] ** 3, ionic, axes=(1, 0))

    shells = np.array(cores)
    for sweep in range(200):
        previous = shells.copy()
        shells[:] = cores + shell_charge * potential_and_field(previous)[1] / spring
        if np.allclose(shells, previous, rtol=0, atol=1e-12):
            break
    else:
        raise RuntimeError("shells did not relax")
    at_cores, at_shells = potential_and_field(cores)[0], potential_and_field(shells)[0]
    stored = 0.5 * spring * LA.norm(shells - cores, "fro") ** 2
    return 0.5 * ionic.dot(at_cores) + shell_charge * (at_shells - at_cores).sum() + stored


# ---------------------------------------------------------------- carbon

TERSOFF = dict(A=1393.6, B=346.74, lam=3.4879, mu=2.2119, beta=1.5724e-7, n=0.72751, R=1.8, S=2.1)
TERSOFF.update(c=38049.0, d=4.3484, h=-0.57058)


def tersoff_carbon(pos, p=TERSOFF):
    def fc(r):
        if r < p["R"]:
            return 1
        elif r > p["S"]:
            return 0
        return 0.5 + 0.5 * cos(pi * (r - p["R"]) / (p["S"] - p["R"]))

    g = lambda ct: 1 + (p["c"] / p["d"]) ** 2 - p["c"] ** 2 / (p["d"] ** 2 + (p["h"] - ct) ** 2)  # noqa: E731
    pos = pos * 1.2
    E = 0
    for i in range(len(pos)):
        vec = pos - pos[i]
        dist = np.apply_along_axis(LA.norm, 1, vec)
        neighbors = [j for j in np.flatnonzero(dist < p["S"]) if j != i]
        for j in neighbors:
            zeta = 0
            for k in neighbors:
                if k != j:
                    zeta += fc(dist[k]) * g(np.dot(vec[j], vec[k]) / (dist[j] * dist[k]))
            b = (1 + (p["beta"] * zeta) ** p["n"]) ** (-0.5 / p["n"])
            repulsion = p["A"] * np.exp(-p["lam"] * dist[j])
            E += fc(dist[j]) * (repulsion - b * p["B"] * np.exp(-p["mu"] * dist[j])) / 2
    return E


def extended_huckel_free_energy(xyz, temperature=0.4):
    rho = 3.1 * distance.squareform(distance.pdist(xyz, "euclidean"))
    S = np.exp(-rho) * np.poly1d([1 / 15, 2 / 5, 1, 1])(rho)
    H = 1.75 * -11.4 * S
    H[np.diag_indices_from(H)] = -11.4
    levels = scipy.linalg.eigh(H, S, eigvals_only=True)
    electrons = len(xyz)

    def excess(mu):
        return np.sum(1 - np.tanh((levels - mu) / (2 * temperature))) - electrons

    fermi = optimize.brentq(excess, levels[0] - 5, levels[-1] + 5, xtol=1e-13)
    grand = -2 * temperature * np.logaddexp(0, (fermi - levels) / temperature).sum()
    return grand + (fermi + 11.4) * electrons


def graphite_surface_adsorption(r):
    """Steele 10-4-3 wall plus the first Fourier star of the corrugation."""
    a, sigma, spacing = 2.46, 1.5, 3.35
    x, y, z = np.hsplit(r, 3)
    z = z + 1.9
    wall = 0.4 * (sigma / z) ** 10 - (sigma / z) ** 4 - sigma**4 / (3 * spacing * (z + 0.61 * spacing) ** 3)
    g = 4 * np.pi / (np.sqrt(3) * a)
    amplitude = sigma**6 / 30 * (g / 2 / z) ** 5 * special.kv(5, g * z)
    amplitude -= 2 * (g / 2 / z) ** 2 * special.kv(2, g * z)
    directions = np.deg2rad([30, 150, 270])
    star = np.cos(g * (x * np.cos(directions) + y * np.sin(directions))).sum(axis=1, keepdims=True)
    return np.squeeze(np.sum(5.0 * wall + 40.0 * amplitude * star, axis=0))[()]


class ChebyshevCarbonNetwork:
    cutoff = 3.0

    def __init__(self, basis=8, hidden=(10, 6)):
        state = np.random.RandomState(1985)
        sizes = (basis, *hidden, 1)
        self.degree = basis - 1
        self.layers = [(state.randn(a, b) / a**0.5, 0.1 * state.randn(b)) for a, b in zip(sizes, sizes[1:])]

    def fingerprints(self, positions):
        r = distance.cdist(positions, positions) / self.cutoff
        envelope = np.heaviside(1 - r, 0.0) * (1 - r) ** 3 * (1 + 3 * r)
        envelope.flat[:: len(r) + 1] = 0
        return np.matmul(envelope[:, None, :], chebyshev.chebvander(2 * r - 1, self.degree)).squeeze(1)

    def predict(self, positions):
        activation = self.fingerprints(positions)
        *hidden, (weights, bias) = self.layers
        for w, b in hidden:
            activation = np.log1p(np.exp(activation.dot(w) + b)) - np.log(2)
        return (activation.dot(weights) + bias - 7.4).sum()


def keating_with_four_nearest_neighbors(X, alpha=1.29, beta=0.85, d0=1.25):
    D = np.stack([np.subtract.outer(c, c) for c in X.T], axis=-1)
    sites = np.around(D / 1.2)  # bonds follow the ideal lattice, so they do not flip
    order = np.argsort((sites**2).sum(axis=2), axis=1, kind="stable")[:, 1:5]
    B = np.take_along_axis(D, order[:, :, None], axis=1)
    G = B @ B.swapaxes(1, 2)
    stretch = np.diagonal(G, axis1=1, axis2=2) - d0**2
    bend = np.tril(G + d0**2 / 3, -1)
    return 3 / (16 * d0**2) * (alpha * np.square(stretch).sum() + 2 * beta * np.square(bend).sum())


# ---------------------------------------------------------------- granular matter


class Grain:
    density = 0.3

    def __init__(self, center, radius):
        self.center = center
        self.radius = radius
        self.energy = 0.0

    @property
    def mass(self):
        return 4.0 / 3.0 * pi * self.radius**3 * self.density

    def touch(self, other, modulus):
        overlap = self.radius + other.radius - LA.norm(self.center - other.center)
        if overlap <= 0:
            return
        reduced = 1 / (1 / self.radius + 1 / other.radius)
        share = 4.0 / 15.0 * modulus * m.sqrt(reduced) * overlap**2.5
        self.energy += share
        other.energy += share


def hertzian_grains_in_a_silo(centers):
    grains = [Grain(c, 0.62 + 0.05 * (k % 3)) for k, c in enumerate(copy.deepcopy(centers))]
    waiting = list(grains)
    while waiting:
        grain = waiting.pop()
        height = grain.center[-1]
        grain.energy += grain.mass * constants.g * (height + 0.6)
        grain.energy += 60.0 * abs(min(height + 0.6 - grain.radius, 0)) ** 2.5
        grain.energy += 60.0 * max(hypot(*(grain.center[:2] - 0.9)) + grain.radius - 1.9, 0) ** 2.5
        for other in waiting:
            grain.touch(other, modulus=400.0)
    return sum(map(operator.attrgetter("energy"), grains))


def wet_grains_with_capillary_bridges(pos, radius=0.55, volume=0.03, tension=0.7):
    def bridge_force(gap):
        s = gap / 2 * m.sqrt(radius / volume)
        return 2 * pi * radius * tension * (1 - gap / rupture) / (1 + 2.1 * s + 10 * s * s)

    rupture = np.cbrt(volume)
    gaps = distance.pdist(pos) - 2 * radius
    work = 1.5 * (pos[:, 2] + radius).sum()  # lifting the grains off the floor
    for gap in gaps.compress(gaps < rupture):
        work -= integrate.quad(bridge_force, max(gap, 0.0), rupture)[0]
        if gap < 0:
            work += bridge_force(0.0) * gap + 400.0 * (-gap) ** 2.5
    return work


def sintered_packing_with_incidence_matrix(nodes):
    n = len(nodes)
    edges = np.array([(k, k + step) for step in (1, 2, 4) for k in range(n - step)])
    rows = np.arange(len(edges)).repeat(2)
    incidence = sp.coo_matrix((np.tile([-1.0, 1.0], len(edges)), (rows, edges.ravel())), (len(edges), n))
    branch = incidence.tocsr() @ nodes
    length = np.sqrt(np.multiply(branch, branch).sum(axis=1))
    strain = np.log(length / 1.3)
    necks = np.select(
        [strain < 0, strain < 0.2], [30 * strain**2, 10 * strain**2], default=4 * np.fabs(strain) - 0.4
    )
    fabric = branch.T.dot(branch / length[:, None] ** 2) / len(edges)
    deviator = fabric - fabric.trace() / 3 * np.eye(3)
    return necks.sum() + 5 * LA.matrix_power(deviator, 2).trace()


# ---------------------------------------------------------------- proteins and restraints


def helix(n):
    turn = np.radians(100.0) * np.arange(n)
    return np.c_[0.75 * np.cos(turn), 0.75 * np.sin(turn), 0.48 * np.arange(n)]


def kabsch_deviation_restraint(mobile, k=10.0):
    P = mobile - np.average(mobile, axis=0)
    Q = helix(len(P))
    Q = Q - np.average(Q, axis=0)
    V, S, Wt = LA.svd(np.dot(np.transpose(P), Q))
    if LA.det(V) * LA.det(Wt) < 0.0:
        S[-1] = -S[-1]
        V[:, -1] = -V[:, -1]
    rmsd = np.sqrt(((np.dot(P, np.dot(V, Wt)) - Q) ** 2).sum() / len(P))
    return 0.5 * k * (rmsd - 0.3) ** 2


@functools.lru_cache(maxsize=None)
def native_contacts(n):
    native = helix(n)
    return {(i, j): m.dist(native[i], native[j]) for i in range(n) for j in range(i + 3, min(i + 5, n))}


def structure_based_protein_model(calpha):
    contacts = native_contacts(len(calpha))

    def contributions():
        for (i, a), (j, b) in it.combinations(enumerate(calpha), 2):
            r = sum((u - v) ** 2 for u, v in zip(a, b)) ** 0.5
            if j == i + 1:
                yield -0.5 * 3.0 * 5.0**2 * m.log1p(-(((r - 1.24) / 5.0) ** 2))
            elif (r0 := contacts.get((i, j))) is not None:
                yield (1 + (0.9 / r) ** 12) * (1 - m.exp(-((r - r0) ** 2) / 0.5)) - 1
            else:
                yield (0.9 / r) ** 12

    return np.fromiter(contributions(), dtype=float).sum()


def generalized_born_solvation(crd):
    natom = np.shape(crd)[0]
    q = 0.5 * np.sin(1.0 + 2.0 * np.arange(natom))
    radii = np.full(natom, 0.6)
    d2 = distance.cdist(crd, crd, metric="sqeuclidean")
    born = np.empty(natom)
    for i in range(natom):
        r = np.sqrt(np.concatenate((d2[i, :i], d2[i, i + 1 :])))
        s = 0.8 * radii[i]
        lower, upper = np.fmax(radii[i], np.abs(r - s)), r + s
        integral = 1 / lower - 1 / upper + (r - s * s / r) / 4 * (upper**-2 - lower**-2)
        integral += np.log(lower / upper) / (2 * r)
        psi = 0.5 * radii[i] * np.nansum(integral)
        born[i] = 1 / (1 / radii[i] - m.tanh(psi - 0.8 * psi**2 + 4.85 * psi**3) / (radii[i] + 0.03))
    products = np.outer(born, born)
    effective = np.sqrt(d2 + products * np.exp(-d2 / (4 * products)))
    return -166.03 * (1 - 1 / 78.5) * LA.multi_dot([q, 1 / effective, q])


RESTRAINT_TABLE = """
# first  second  lower  upper
  1      2,3     1.40   1.60
  2      4,5     0.70   0.95
  1,2    5       0.80   1.00
  3      5       1.00   1.45
  1      4       1.95   2.40
"""


def make_nuclear_overhauser_restraints(table, scale=50.0):
    restraints = []
    for line in table.strip().splitlines():
        if not line.startswith("#"):
            first, second, *bounds = line.split()
            groups = [[int(word) - 1 for word in group.split(",")] for group in (first, second)]
            restraints.append((*groups, *map(float, bounds)))

    def energy(xyz):
        violations = []
        for first, second, lower, upper in restraints:
            effective = sum(distance.euclidean(xyz[a], xyz[b]) ** -6 for a in first for b in second)
            effective **= -1.0 / 6.0
            violations.append(max(lower - effective, effective - upper, 0.0))
        return scale * special.huber(0.25, heapq.nlargest(4, violations)).sum()

    return energy


def small_angle_scattering_restraint(beads):
    q = np.linspace(0.05, 3.0, 41)
    measured = np.exp(-((1.1 * q) ** 2) / 3) + 0.02
    r = distance.pdist(beads)
    debye = len(beads) + 2 * np.sinc(np.outer(q, r) / np.pi).sum(axis=1)
    design = np.vstack([debye / debye[0], np.ones_like(q)]).T
    scale_and_background = LA.lstsq(design, measured, rcond=None)[0]
    residual = (design @ scale_and_background - measured) / 0.01
    return integrate.simpson(residual**2, x=q)


class ShapeMetadynamics:
    """Hills laid down in the plane of gyration radius and asphericity."""

    hills = np.array([[0.9, 0.2], [1.1, 0.1], [1.2, 0.6], [1.4, 0.4], [1.5, 0.9], [1.0, 0.45]])
    heights = np.geomspace(1.2, 0.4, 6)

    @staticmethod
    def collective_variables(x):
        small, middle, large = np.sort(LA.eigvals(np.cov(x, rowvar=False, bias=True)).real)
        return np.array([np.sqrt(small + middle + large), large - (small + middle) / 2])

    @classmethod
    def bias(cls, x):
        s = cls.collective_variables(np.atleast_2d(x))
        exponents = -0.5 * (((s - cls.hills) / (0.2, 0.3)) ** 2).sum(axis=1)
        return 2.5 * special.logsumexp(np.hstack([exponents + np.log(cls.heights), 0.5]))


ENERGIES = {
    "liquid_argon_from_fortran": liquid_argon_from_fortran,
    "dissipative_particles_in_linked_cells": dissipative_particles_in_linked_cells,
    "tabulated_liquid_metal": TabulatedLiquidMetal(),
    "molten_salt_particle_mesh": molten_salt_particle_mesh,
    "polarizable_fluid_with_thole_damping": polarizable_fluid_with_thole_damping,
    "steinhardt_order_umbrella": steinhardt_order_umbrella,
    "tang_toennies_noble_gas": tang_toennies_noble_gas,
    "alkane_with_vector_objects": alkane_with_vector_objects,
    "force_field_of_term_objects": ForceField().potential_energy,
    "buffered_van_der_waals_from_records": buffered_van_der_waals_from_records,
    "switched_mie_beads": switched_mie_beads,
    "ring_puckering_bias": ring_puckering_bias,
    "silica_with_parameter_lookup": silica_with_parameter_lookup,
    "magnesia_in_triclinic_cell": magnesia_in_triclinic_cell,
    "bond_valence_mismatch": bond_valence_mismatch,
    "ceria_with_relaxed_shells": ceria_with_relaxed_shells,
    "tersoff_carbon": tersoff_carbon,
    "extended_huckel_free_energy": extended_huckel_free_energy,
    "graphite_surface_adsorption": graphite_surface_adsorption,
    "chebyshev_carbon_network": ChebyshevCarbonNetwork().predict,
    "keating_with_four_nearest_neighbors": keating_with_four_nearest_neighbors,
    "hertzian_grains_in_a_silo": hertzian_grains_in_a_silo,
    "wet_grains_with_capillary_bridges": wet_grains_with_capillary_bridges,
    "sintered_packing_with_incidence_matrix": sintered_packing_with_incidence_matrix,
    "kabsch_deviation_restraint": kabsch_deviation_restraint,
    "structure_based_protein_model": structure_based_protein_model,
    "generalized_born_solvation": generalized_born_solvation,
    "nuclear_overhauser_restraints": make_nuclear_overhauser_restraints(RESTRAINT_TABLE),
    "small_angle_scattering_restraint": small_angle_scattering_restraint,
    "shape_metadynamics_bias": ShapeMetadynamics.bias,
}
