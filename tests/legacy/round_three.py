"""Energy functions in assorted styles."""

import cmath
import copy
import functools
import heapq
import itertools as it
import math as m
import operator
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field
from math import acos, fsum, hypot, pi

import numpy
import numpy as np
import numpy.linalg as LA
import scipy.linalg
import scipy.sparse as sps
import scipy.special as sf
from numpy import array, cos, dot, sin, zeros
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import Chebyshev, legendre
from scipy import constants, fft, integrate, ndimage, optimize, spatial
from scipy.interpolate import CubicSpline, RegularGridInterpolator
from scipy.spatial.distance import cdist, squareform
from scipy.spatial.transform import Rotation as Rot

# ---------------------------------------------------------------- Sutton-Chen, after scpot.f

NMAX = 64
RHO = zeros(NMAX + 1)
XYZ = zeros((3, NMAX + 1), order="F")


def scpair(i, j, alat, vrep):
    rsq = 0.0e0
    for k in range(3):
        rsq = rsq + (XYZ[k, i] - XYZ[k, j]) ** 2
    s = alat / m.sqrt(rsq)
    vrep[0] = vrep[0] + m.pow(s, 9)
    RHO[i] = RHO[i] + pow(s, 6)
    RHO[j] = RHO[j] + pow(s, 6)


def sutton_chen_common_block(coords):
    natom = coords.shape[0]
    XYZ[:, 1 : natom + 1] = coords.T
    RHO.fill(0.0)
    vrep = zeros(1)
    i = 1
    while i < natom:
        for j in range(i + 1, natom + 1):
            scpair(i, j, 1.25e0, vrep)
        i = i + 1
    vatt = 0.0e0
    for i in range(1, natom + 1):
        vatt = vatt + m.sqrt(RHO[i])
    return 1.2382e-2 * (vrep[0] - 39.432e0 * vatt)


# ---------------------------------------------------------------- from gupta.m


def gupta_matrix_laboratory(P):
    A, xi, p, q, r0 = 0.2061, 1.790, 10.229, 4.036, 1.2
    X = np.asmatrix(P)
    N = np.size(X, 0)
    G = X * X.T
    g = np.tile(np.diag(G), (N, 1))
    I = np.identity(N)  # noqa: E741
    D = np.sqrt(g + g.T - 2 * G + I)
    rep = np.multiply(A * np.exp(-p * (D / r0 - 1)), 1 - I)
    att = np.multiply(xi**2 * np.exp(-2 * q * (D / r0 - 1)), 1 - I)
    e = np.ones((N, 1))
    E = e.T * (rep * e - np.sqrt(att * e))
    return E[0, 0]


# ---------------------------------------------------------------- no temporaries in the inner loop


def yukawa_with_work_buffers(pos, kappa=0.8):
    n = pos.shape[0]
    dist = np.zeros((n, n))
    work = np.empty_like(dist)
    for column in pos.T:
        np.subtract.outer(column, column, out=work)
        np.square(work, out=work)
        dist += work
    off = dist > 0
    np.sqrt(dist, out=dist, where=off)
    np.multiply(dist, -kappa, work)
    np.exp(work, work)
    np.divide(work, dist, out=work, where=off)
    work.flat[:: n + 1] = 0.0
    return 0.5 * np.add.reduce(work, axis=None)


# ---------------------------------------------------------------- setfl-like tables

_knots = np.linspace(0.3, 3.0, 60)
_taper = (1 - (_knots / 3.0) ** 2) ** 3
_pair_table = CubicSpline(_knots, 40 * np.exp(-4 * _knots) * _taper, bc_type="clamped")
_density_table = CubicSpline(_knots, 3 * np.exp(-1.2 * _knots) * _taper, bc_type="clamped")


def embedded_atom_splines(positions):
    tree = spatial.cKDTree(positions)
    shells = tree.query_ball_point(positions, _knots[-1])
    shells = [[j for j in shell if j != i] for i, shell in enumerate(shells)]
    counts = np.fromiter(map(len, shells), dtype=int)
    bonds = positions.take(np.concatenate(shells), axis=0) - positions.repeat(counts, axis=0)
    r = np.hypot.reduce(bonds, axis=1)
    rho = np.add.reduceat(_density_table(r), np.r_[0, counts.cumsum()[:-1]])
    return 0.5 * _pair_table(r).sum() + np.sum(sf.xlogy(rho, rho) - 2.2 * rho)


# ---------------------------------------------------------------- homework 4


class Vector:
    __slots__ = ("x", "y", "z")

    def __init__(self, x, y, z):
        self.x = float(x)
        self.y = float(y)
        self.z = float(z)

    def __sub__(self, other):
        return Vector(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, other):
        return self.x * other.x + self.y * other.y + self.z * other.z

    def __abs__(self):
        return hypot(self.x, self.y, self.z)


def stillinger_weber_vector_class(positions):
    atoms = [Vector(*row) for row in positions.tolist()]
    sigma = 1.07
    two_body = []
    three_body = []
    for atom in atoms:
        friends = []
        for other in atoms:
            if other is not atom and abs(other - atom) / sigma < 1.8:
                friends.append(other - atom)
        for bond in friends:
            s = abs(bond) / sigma
            two_body.append(7.0496 * (0.6022 / s**4 - 1) * m.e ** (1 / (s - 1.8)))
        for u, v in it.combinations(friends, 2):
            cos_theta = u * v / abs(u) / abs(v)
            fade = m.exp(1.2 / (abs(u) / sigma - 1.8) + 1.2 / (abs(v) / sigma - 1.8))
            three_body.append(21 * fade * (cos_theta + 1 / 3) ** 2)
    return fsum(two_body) / 2 + fsum(three_body)


# ---------------------------------------------------------------- smooth particle mesh


def _spline_weights(t):
    return np.vander(t, 4, increasing=True).dot(
        array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6.0
    )


def particle_mesh_electrostatics(xyz, length=7.0, mesh=12, beta=0.7):
    q = np.resize([0.8, -0.8], len(xyz))
    q -= np.average(q)
    cell, frac = np.divmod(np.mod(xyz, length) * mesh / length, 1.0)
    grid = np.zeros([mesh] * 3)
    for charge, corner, t in zip(q, cell.astype(int), frac):
        stencil = np.ix_(*((corner[:, np.newaxis] + np.arange(-1, 3)) % mesh))
        grid[stencil] += charge * functools.reduce(np.multiply.outer, _spline_weights(t))
    k = 2 * pi * np.fft.fftfreq(mesh, length / mesh)
    kx, ky, kz = np.meshgrid(k, k, k[: mesh // 2 + 1], indexing="ij", sparse=True)
    ksq = kx**2 + ky**2 + kz**2
    ksq[0, 0, 0] = 1.0
    green = 4 * pi * np.exp(-ksq / (4 * beta**2)) / ksq
    green[0, 0, 0] = 0.0
    phi = np.fft.irfftn(np.fft.rfftn(grid) * green, s=grid.shape, axes=(0, 1, 2))
    return 0.5 * (mesh / length) ** 3 * np.vdot(grid, phi)


# ---------------------------------------------------------------- combinators


def compose(*functions):
    return lambda value: functools.reduce(lambda acc, f: f(acc), reversed(functions), value)


def shifted_at(cutoff):
    def decorate(potential):
        @functools.wraps(potential)
        def shifted(r):
            return potential(min(r, cutoff)) - potential(cutoff)

        return shifted

    return decorate


@shifted_at(3.3)
def _buckingham(r):
    return 900.0 * m.exp(-r / 0.17) - 2.5 / r**6


buckingham_pipeline = compose(
    functools.partial(functools.reduce, operator.add),
    functools.partial(map, _buckingham),
    functools.partial(it.starmap, m.dist),
    functools.partial(it.combinations, r=2),
    functools.partial(map, tuple),
)


# ---------------------------------------------------------------- Applequist-Thole dipoles


def induced_dipole_polarization(R, alpha=0.25):
    n = len(R)

    def tensor(a, b):
        if a == b:
            return np.eye(3) / alpha
        d = R[a] - R[b]
        r = np.inner(d, d) ** 0.5
        u = 0.39 * r**3 / alpha
        damp3 = -np.expm1(-u)
        damp5 = damp3 - u * np.exp(-u)
        return damp3 * np.eye(3) / r**3 - 3 * damp5 * np.outer(d, d) / r**5

    relay = np.block([[tensor(a, b) for b in range(n)] for a in range(n)])
    applied = np.kron(np.ones(n), [0.3, -0.2, 1.0])
    mu = scipy.linalg.cho_solve(scipy.linalg.cho_factor(relay, lower=True), applied)
    return -0.5 * mu.dot(applied)


# ---------------------------------------------------------------- bond orientational order


def steinhardt_order_bias(positions, degree=6):
    first, second = np.tril_indices_from(np.empty((len(positions),) * 2), k=-1)
    dx, dy, dz = np.transpose(positions[first] - positions[second])
    planar = np.hypot(dx, dy)
    weight = sf.expit((1.5 - np.hypot(planar, dz)) / 0.15)
    polar, azimuth = np.arctan2(planar, dz), np.angle(dx + 1j * dy) % (2 * np.pi)
    power = 0
    for order in range(-degree, degree + 1):
        qlm = np.average(sf.sph_harm_y(degree, order, polar, azimuth), weights=weight)
        power += (qlm * qlm.conjugate()).real
    return 100.0 * (np.sqrt(4 * np.pi / (2 * degree + 1) * power) - 0.57) ** 2 + 0.1 * weight.sum()


# ---------------------------------------------------------------- structural restraint


@functools.lru_cache(maxsize=None)
def _ideal_helix(n):
    turn = np.deg2rad(100.0) * np.arange(n)
    helix = np.c_[cos(turn), sin(turn), 0.35 * np.arange(n)]
    return helix - helix.mean(0)


def kabsch_superposition_restraint(mobile):
    target = _ideal_helix(len(mobile))
    mobile = numpy.array(mobile, dtype=numpy.float64, copy=True)
    for axis in numpy.rollaxis(mobile, 1):
        axis -= axis.mean()
    V, S, Wt = LA.svd(numpy.dot(mobile.transpose(), target))
    if LA.det(V) * LA.det(Wt) < 0.0:
        V[:, -1] *= -1
    fitted = LA.multi_dot([mobile, V, Wt])
    return 5.0 * LA.norm(fitted - target, "fro") / numpy.sqrt(len(mobile))


# ---------------------------------------------------------------- a small force field framework

Bond = namedtuple("Bond", "first second length stiffness")


@dataclass
class Particle:
    position: np.ndarray
    energy: float = 0.0
    tags: dict = field(default_factory=dict)


class Term(ABC):
    registry = []

    def __init_subclass__(cls):
        Term.registry.append(cls)

    @abstractmethod
    def apply(self, particles): ...


class Stretch(Term):
    def apply(self, particles):
        for bond in (Bond(a, b, 1.3, 4.0) for a, b in it.pairwise(particles)):
            vector = bond.second.position - bond.first.position
            length = scipy.linalg.norm(vector)
            bond.second.tags["incoming"] = bond.first.tags["outgoing"] = vector / length
            share = 0.25 * bond.stiffness * (length - bond.length) ** 2
            bond.first.energy += share
            bond.second.energy += share


class Bend(Term):
    def apply(self, particles):
        for particle in particles:
            try:
                cosine = -particle.tags["incoming"] @ particle.tags["outgoing"]
            except KeyError:
                continue
            particle.energy += 0.7 * (acos(max(-1.0, min(1.0, cosine))) - m.radians(114)) ** 2


class ForceField:
    def __init__(self):
        self.terms = [kind() for kind in Term.registry]

    def __call__(self, positions):
        particles = [Particle(copy.deepcopy(row)) for row in positions]
        for term in self.terms:
            term.apply(particles)
        return sum(map(operator.attrgetter("energy"), particles))


# ---------------------------------------------------------------- screened nuclear repulsion


@np.vectorize
def _universal_screening(r, z1, z2):
    if r <= 0.0 or r >= 3.0:
        return 0.0
    a = 0.4685 / (z1**0.23 + z2**0.23)
    fit = ((0.1818, 3.2), (0.5099, 0.9423), (0.2802, 0.4029), (0.02817, 0.2016))
    value = 14.3996 * z1 * z2 / r * sum(c * m.exp(-d * r / a) for c, d in fit)
    if r > 2.0:
        t = r - 2.0
        value *= 1 - t**3 * (10 - 15 * t + 6 * t * t)
    return value


def ziegler_repulsion_vectorized(positions):
    z = np.array([6, 14, 8])[np.arange(len(positions)) % 3]
    return _universal_screening(cdist(positions, positions), z.reshape(-1, 1), z).sum() / 2


# ---------------------------------------------------------------- linear fit in an orthogonal basis

_radial_basis = Chebyshev([0.4, -0.9, 0.55, -0.2, 0.08, -0.03], domain=[0.6, 3.2])


def orthogonal_polynomial_expansion(positions):
    def site_energy(centre):
        offsets = positions - centre
        r2 = np.vecdot(offsets, offsets)
        keep = np.flatnonzero(np.logical_and(r2 > 1e-12, r2 < 3.2**2))
        r = np.sqrt(r2[keep])
        radial = _radial_basis(r) * (1 - r / 3.2) ** 3
        unit = (offsets[keep].T / r).T
        angular = legendre.legval(np.inner(unit, unit), [0.2, 0.5, -0.7, 0.3, 0.9])
        return radial.sum() + np.tensordot(np.outer(radial, radial), angular)

    return np.apply_along_axis(site_energy, 1, positions).sum()


# ---------------------------------------------------------------- Gaussian network model


def elastic_network_free_energy(ca):
    n = ca.shape[0]
    contacts = spatial.KDTree(ca).query_pairs(2.6, output_type="ndarray")
    row, col = contacts.T
    gamma = (1 - spatial.minkowski_distance(ca[row], ca[col]) / 2.6) ** 3 * 10
    adjacency = sps.coo_matrix((gamma, (row, col)), shape=(n, n)).tocsr()
    adjacency = adjacency + adjacency.T
    kirchhoff = sps.diags(adjacency @ np.ones(n)) - adjacency
    _, logdet = LA.slogdet(kirchhoff.toarray()[1:, 1:])
    kT = constants.R * 300 / constants.kilo
    return 1.5 * kT * logdet


# ---------------------------------------------------------------- extended Hueckel with smearing


def nonorthogonal_mermin_free_energy(geometry, kT=0.3):
    p = 2.2 * squareform(spatial.distance.pdist(geometry, "euclidean"))
    S = np.exp(-p) * np.polynomial.polynomial.polyval(p, (1, 1, 1 / 3))
    onsite = np.linspace(-6.0, -5.0, len(S))
    H = 0.875 * S * np.add.outer(onsite, onsite)
    H[np.diag_indices_from(H)] = onsite
    levels = scipy.linalg.eigh(H, S, eigvals_only=True)

    def excess(mu):
        return 2 * sf.expit((mu - levels) / kT).sum() - len(levels)

    mu = optimize.brentq(excess, levels[0] - 5, levels[-1] + 5, xtol=1e-14)
    return mu * len(levels) - 2 * kT * np.logaddexp(0, (mu - levels) / kT).sum()


# ---------------------------------------------------------------- bead-spring ring


def ring_polymer_with_ghost_beads(beads):
    padded = np.pad(beads, ((1, 1), (0, 0)), mode="wrap")
    behind, here, ahead = padded[:-2], padded[1:-1], padded[2:]
    padded -= padded[1].copy()
    padded *= 1 / 1.1  # reduced units
    stretch = np.square(ahead - here).sum(axis=-1)
    fene = -0.5 * 0.6 * 6.0**2 * np.log1p(-stretch / 6.0**2)
    curvature = ahead + behind
    curvature -= 2 * here
    windows = sliding_window_view(here, 4, axis=0)
    blobs = windows.var(axis=-1).sum(axis=-1)
    return fene.sum() + 0.05 * np.vdot(curvature, curvature) + np.reciprocal(blobs).sum()


# ---------------------------------------------------------------- Tersoff, read from a parameter card

TERSOFF_CARD = """
A 1393.6   B 346.74   lam 3.4879   mu 2.2119   beta 1.5724e-7   n 0.72751
c 38049.0  d 4.3484   h -0.57058   R 1.80      S 2.10
"""


def make_tersoff(card):
    words = card.split()
    p = dict(zip(words[::2], map(float, words[1::2])))

    def tersoff_bond_order(pos):
        d = np.expand_dims(pos, 0) - np.expand_dims(pos, 1)
        r = np.sqrt(np.einsum("...x,...x", d, d) + 100 * np.eye(len(pos)))
        fc = np.piecewise(
            r,
            [r < p["R"], (r >= p["R"]) & (r < p["S"])],
            [1.0, lambda s: 0.5 + 0.5 * cos(pi * (s - p["R"]) / (p["S"] - p["R"])), 0.0],
        )
        e = d / np.atleast_3d(r)
        ct = np.matmul(e, e.swapaxes(1, 2))
        g = 1 + (p["c"] / p["d"]) ** 2 - p["c"] ** 2 / (p["d"] ** 2 + (p["h"] - ct) ** 2)
        np.einsum("ijj->ij", g)[...] = 0
        zeta = np.einsum("ik,ijk->ij", fc, g, optimize=True)
        b = (1 + (p["beta"] * np.maximum(zeta, 1e-30)) ** p["n"]) ** (-0.5 / p["n"])
        return (fc * (p["A"] * np.exp(-p["lam"] * r) - b * p["B"] * np.exp(-p["mu"] * r))).sum() / 2

    return tersoff_bond_order


# ---------------------------------------------------------------- implicit solvent

ATOM_RECORD = np.dtype([("xyz", "f8", 3), ("charge", "f8"), ("radius", "f8"), ("born", "f8")])


def generalized_born_records(coordinates):
    atoms = np.zeros(len(coordinates), dtype=ATOM_RECORD)
    atoms["xyz"] = coordinates
    atoms["charge"][::2], atoms["charge"][1::2] = 0.4, -0.35
    atoms["radius"] = 0.55
    for index, atom in enumerate(atoms):
        others = np.delete(atoms, index)
        r2 = np.sum((others["xyz"] - atom["xyz"]) ** 2, axis=1)
        psi = atom["radius"] * np.sum(others["radius"] ** 3 / 3 / r2**2)
        atom["born"] = atom["radius"] / (1 - 0.9 * np.tanh(psi - 0.8 * psi**2 + 4.85 * psi**3))
    r2 = cdist(atoms["xyz"], atoms["xyz"], metric="sqeuclidean")
    bb = np.outer(atoms["born"], atoms["born"])
    still = np.sqrt(r2 + bb * np.exp(-r2 / 4 / bb))
    return -166.03 * (1 - 1 / 78.5) * atoms["charge"].dot(1 / still).dot(atoms["charge"])


# ---------------------------------------------------------------- Coulomb matrix kernel ridge model


class KernelModel(object):
    def __init__(self, size=14, n_train=20, seed=7):
        state = np.random.RandomState(seed)
        self.size = size
        self.train_ = np.sort(state.gamma(2.0, 2.0, (n_train, size)))[:, ::-1]
        self.alpha_ = state.uniform(-1.0, 3.0, n_train)

    def featurize(self, X):
        Z = 1.0 + np.arange(len(X)) % 3
        with np.errstate(divide="ignore"):
            M = np.outer(Z, Z) / spatial.distance_matrix(X, X)
        np.putmask(M, np.eye(len(X), dtype=bool), np.diag(0.5 * Z**2.4))
        norms = np.sort(LA.norm(M, axis=0))
        return np.hstack((np.flip(norms), zeros(self.size - len(X))))

    def coulomb_matrix_kernel_regression(self, X):
        s = np.sqrt(5) * cdist(np.atleast_2d(self.featurize(X)), self.train_) / 15.0
        return np.squeeze(((1 + s + s**2 / 3) * np.exp(-s)).dot(self.alpha_))[()]


# ---------------------------------------------------------------- high-dimensional neural network

_generator = np.random.default_rng(2007)
LAYERS = [(_generator.normal(0, 0.5, (a, b)), _generator.normal(0, 0.1, b)) for a, b in [(6, 10), (10, 8)]]
READOUT = _generator.uniform(-1.0, -0.2, 8)


def symmetry_function_network(positions: np.ndarray) -> float:
    assert positions.ndim == 2 and np.isfinite(positions).all(), "bad geometry"
    n = len(positions)
    neighbours = np.stack([np.roll(positions, shift, axis=0) for shift in range(1, n)], axis=1)
    r = np.linalg.vector_norm(neighbours - positions[:, np.newaxis], axis=-1, keepdims=True)
    envelope = np.heaviside(3.5 - r, 0.0) * np.tanh(1 - r / 3.5) ** 3
    h = np.sum(envelope * np.exp2(-4 * (r - np.linspace(0.9, 2.9, 6)) ** 2), axis=1)
    h = (h - h.mean(-1, keepdims=True)) / (h.std(-1, keepdims=True) + 1e-3)
    for weights, bias in LAYERS:
        h = h @ weights + bias
        h *= 0.5 * (1 + sf.erf(h / m.sqrt(2)))
    return (h @ READOUT).sum() - sf.logsumexp(h, axis=1).sum()


# ---------------------------------------------------------------- orbital-free functional on a grid


def orbital_free_density_functional(ions, points=14, half_width=4.0):
    axis, h = np.linspace(-half_width, half_width, points, retstep=True)
    X, Y, Z = np.ix_(axis, axis, axis)
    density = np.full((points,) * 3, 1e-4)
    for x0, y0, z0 in ions - np.mean(ions, 0):
        density += np.exp(-((X - x0) ** 2 + (Y - y0) ** 2 + (Z - z0) ** 2)) / pi**1.5
    weizsaecker = sum(g * g for g in np.gradient(density, h)) / (72 * density)
    local = 2.871 * density ** (5 / 3) - 0.7386 * density * np.cbrt(density)
    nonlocal_part = -0.3 * density * ndimage.gaussian_filter(density, 1.0, mode="wrap")
    integrand = weizsaecker + local + nonlocal_part
    return integrate.simpson(np.trapezoid(np.trapezoid(integrand, axis), axis), x=axis)


# ---------------------------------------------------------------- adsorption on a tabulated surface

_gx, _gz = np.linspace(0, 2.46, 25), np.linspace(-2.0, 6.0, 41)
_mx, _my, _mz = np.meshgrid(_gx, _gx, _gz, indexing="ij")
_corrugation = 1 + 0.2 * (cos(2 * pi * _mx / 2.46) + cos(2 * pi * _my / 2.46))
SURFACE = RegularGridInterpolator(
    (_gx, _gx, _gz), _corrugation * np.exp(-2 * _mz) - 2 * np.exp(-_mz), bounds_error=False, fill_value=0.0
)


def adsorption_on_gridded_surface(molecule):
    placed = Rot.from_euler("zyx", [25, 10, -5], degrees=True).apply(molecule)
    lateral, height = np.hsplit(placed, [2])
    np.remainder(lateral, 2.46, out=lateral)
    height += 0.1 - np.amin(height)
    return SURFACE(placed).sum() + 0.05 * np.ptp(height) ** 2


# ---------------------------------------------------------------- linked cells


def _cell_pairs(points, width):
    cells = defaultdict(list)
    for index, point in enumerate(points):
        cells[tuple(int(m.floor(c / width)) for c in point)].append(index)
    for key, members in cells.items():
        for offset in it.product((-1, 0, 1), repeat=3):
            visitors = cells.get(tuple(map(operator.add, key, offset)), ())
            yield from ((a, b) for a in members for b in visitors if a < b)


def hertzian_grains_linked_cells(centres, diameter=1.55):
    ledger = dict.fromkeys(("elastic", "gravity", "wall"), 0)
    for a, b in _cell_pairs(centres, diameter):
        if (overlap := diameter - sum((centres[a] - centres[b]) ** 2) ** 0.5) > 0:
            ledger["elastic"] += 0.4 * 25.0 * overlap**2.5
    for *_, z in centres:
        ledger["gravity"] += 0.01 * constants.g * z
        ledger["wall"] += 8.0 * max(0, diameter / 2 - z) ** 2.5
    if m.isnan(total := sum(ledger.values())):
        raise FloatingPointError("energy is not a number: %s" % ledger)
    return total


# ---------------------------------------------------------------- dispersion


def _tang_toennies(order, x):
    return sf.gammainc(order + 1, x)


def damped_dispersion_with_triples(xyz):
    r = squareform(spatial.distance.pdist(xyz))
    upper = np.ma.masked_where(np.tri(len(r), dtype=bool), r)
    pairs = upper.compressed()
    e2 = -sum(c * _tang_toennies(n, 3.1 * pairs) / pairs**n for n, c in {6: 1.5, 8: 2.9, 10: 7.4}.items())
    i, j, k = np.array(list(it.combinations(range(len(r)), 3))).T
    sides = np.column_stack([r[i, j], r[j, k], r[k, i]])
    squares = sides**2
    cosines = (squares.sum(1)[:, None] - 2 * squares) * sides / (2 * sides.prod(1)[:, None])
    e3 = 0.4 * (1 + 3 * np.multiply.reduce(cosines, 1)) / np.prod(sides, axis=1) ** 3
    return e2.sum() + e3.sum() + 150 * np.ma.exp(-4.5 * upper).sum()


# ---------------------------------------------------------------- flux lines in a layered superconductor


def pancake_vortices_complex_plane(r):
    w = np.ascontiguousarray(r[:, :2]).view(complex).ravel()
    energy = 0.0
    for a in range(w.size):
        radius, angle = cmath.polar(w[a] - complex(-2.0, -1.5))
        energy += 0.02 * radius**2 * (1 + 0.3 * m.cos(4 * angle))
        for b in range(a + 1, w.size):
            dz = r[a, 2] - r[b, 2]
            s = m.sqrt(abs(w[a] - w[b]) ** 2 + 0.3**2)
            energy += sf.k0(s / 1.4) / m.cosh(dz) + 0.1 * sf.j0(2.5 * s) * m.exp(-dz * dz)
            energy -= 0.05 * cmath.log(1 - (w[a] * w[b].conjugate()) / 64).real
    return energy


# ---------------------------------------------------------------- scattering restraint


class ScatteringData:
    q = np.arange(0.25, 6.0, 0.25)
    observed = 1 + 6 * np.exp(-(q**2) / 2) + 0.4 * np.exp(-((q - 5.5) ** 2))

    def __init__(self, positions):
        self.positions = np.require(positions, float, "C")

    @functools.cached_property
    def distances(self):
        blocks = (self.positions[k:] - self.positions[:-k] for k in range(1, len(self.positions)))
        return np.sqrt(np.sum(np.vstack(tuple(blocks)) ** 2, -1))

    @property
    def intensity(self):
        debye = 1 + 2 * np.sinc(np.outer(self.q, self.distances) / np.pi).sum(1) / len(self.positions)
        return np.convolve(debye, np.hanning(5) / 2, mode="same")

    @classmethod
    def debye_scattering_misfit(cls, positions):
        design = np.column_stack((cls(positions).intensity, np.ones_like(cls.q)))
        scale = LA.lstsq(design, cls.observed, rcond=None)[0]
        residual = design @ scale - cls.observed
        return 10 * residual @ residual + np.sum(fft.dct(residual, norm="ortho")[:4] ** 2)


# ---------------------------------------------------------------- droplet with surface tension


def convex_droplet_surface_tension(points):
    hull = spatial.ConvexHull(points)
    corners = points[hull.simplices] - points.mean(axis=0)
    edges = corners[:, 1:] - corners[:, :1]
    area = 0.5 * np.sqrt(LA.det(edges @ edges.transpose(0, 2, 1))).sum()
    volume = np.fabs(LA.det(corners)).sum() / m.factorial(3)
    gyration = np.cov(points, rowvar=False, bias=True)
    anisotropy = 1.5 * LA.matrix_power(gyration, 2).trace() / gyration.trace() ** 2 - 0.5
    return 0.7 * area - 1.5 * np.log(volume) + 4 * anisotropy


# ---------------------------------------------------------------- bonds grown by Prim's algorithm


def spanning_tree_bond_network(positions):
    sites = {"C%d" % (k + 1): list(p) for k, p in enumerate(positions)}
    queue, lengths, joined = [(0.0, "C1")], [], set()
    while queue:
        length, name = heapq.heappop(queue)
        if name in joined:
            continue
        joined.add(name)
        lengths.append(length)
        for other in sorted(sites.keys() - joined):
            gap = m.sqrt(sum([(a - b) * (a - b) for a, b in zip(sites[name], sites[other])]))
            heapq.heappush(queue, (gap, other))
    del lengths[0]
    pauling = [10 ** ((1.3 - d) / 0.71) for d in lengths]
    spread = statistics.pstdev(lengths)
    return -len(lengths) * statistics.fmean(pauling) + 3 * spread + m.log(m.prod(lengths), 2)


# ---------------------------------------------------------------- recursion method


def _continued_fraction(z, a, b):
    if not b:
        return 1 / (z - a[0])
    return 1 / (z - a[0] - b[0] ** 2 * _continued_fraction(z, a[1:], b[1:]))


def lanczos_recursion_band_energy(tau, levels=3):
    n = len(tau)
    H = np.empty((n, n))
    for i, j in np.ndindex(H.shape):
        H[i, j] = 0.0 if i == j else -2.0 * np.exp(-1.5 * (LA.norm(tau[i] - tau[j]) - 1.2))
    nodes, weights = legendre.leggauss(12)
    z = 1j * (1 + nodes) / (1 - nodes)
    band = 0.0
    for u in np.eye(n):
        previous, a, b = 0.0, [], []
        for level in range(levels):
            v = H.dot(u)
            a += [u.dot(v)]
            if level == levels - 1:
                break
            v -= a[-1] * u + (b[-1] * previous if b else 0.0)
            b += [np.sqrt(v.dot(v))]
            v /= b[-1]
            previous, u = u, v
        band += dot(weights * 2 / (1 - nodes) ** 2, np.real(z * _continued_fraction(z, a, b) - 1))
    return 2 / pi * band


# ---------------------------------------------------------------- spins carried by a helical chain

PAULI = array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


def spin_orbit_chain_propagator(sites, beta=0.8):
    steps = sites[1:] - sites[:-1]
    arc = np.insert(np.cumsum(np.sqrt((steps * steps).sum(1))), 0, 0.0)
    hopping = np.exp(1.2 - np.ediff1d(arc))
    H = np.diagflat(np.repeat(0.2 * np.cos(arc), 2)).astype(np.complex128)
    for k, (t, step) in enumerate(zip(hopping, steps)):
        block = H[2 * k : 2 * k + 2, 2 * k + 2 : 2 * k + 4]
        block -= t * np.identity(2)
        block += 0.25j * np.tensordot(step, PAULI, axes=1)
    H += np.triu(H, 1).conj().T
    partition = np.trace(scipy.linalg.expm(-beta * H))
    return -np.log(np.real_if_close(partition, tol=1e6)) / beta


ENERGIES = {
    "sutton_chen_common_block": sutton_chen_common_block,
    "gupta_matrix_laboratory": gupta_matrix_laboratory,
    "yukawa_with_work_buffers": yukawa_with_work_buffers,
    "embedded_atom_splines": embedded_atom_splines,
    "stillinger_weber_vector_class": stillinger_weber_vector_class,
    "particle_mesh_electrostatics": particle_mesh_electrostatics,
    "buckingham_pipeline": buckingham_pipeline,
    "induced_dipole_polarization": induced_dipole_polarization,
    "steinhardt_order_bias": steinhardt_order_bias,
    "kabsch_superposition_restraint": kabsch_superposition_restraint,
    "force_field_with_registered_terms": ForceField(),
    "ziegler_repulsion_vectorized": ziegler_repulsion_vectorized,
    "orthogonal_polynomial_expansion": orthogonal_polynomial_expansion,
    "elastic_network_free_energy": elastic_network_free_energy,
    "nonorthogonal_mermin_free_energy": nonorthogonal_mermin_free_energy,
    "ring_polymer_with_ghost_beads": ring_polymer_with_ghost_beads,
    "tersoff_bond_order": make_tersoff(TERSOFF_CARD),
    "generalized_born_records": generalized_born_records,
    "coulomb_matrix_kernel_regression": KernelModel().coulomb_matrix_kernel_regression,
    "symmetry_function_network": symmetry_function_network,
    "orbital_free_density_functional": orbital_free_density_functional,
    "adsorption_on_gridded_surface": adsorption_on_gridded_surface,
    "hertzian_grains_linked_cells": hertzian_grains_linked_cells,
    "damped_dispersion_with_triples": damped_dispersion_with_triples,
    "pancake_vortices_complex_plane": pancake_vortices_complex_plane,
    "debye_scattering_misfit": ScatteringData.debye_scattering_misfit,
    "convex_droplet_surface_tension": convex_droplet_surface_tension,
    "spanning_tree_bond_network": spanning_tree_bond_network,
    "lanczos_recursion_band_energy": lanczos_recursion_band_energy,
    "spin_orbit_chain_propagator": spin_orbit_chain_propagator,
}
