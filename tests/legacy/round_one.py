"""Energy functions in assorted styles."""

import cmath
import copy
import heapq
import itertools as it
import math as m
import operator
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial, reduce
from math import acos, cos, fsum, hypot, pi

import numpy
import numpy as np
import numpy.linalg as LA
import scipy.linalg as sla
import scipy.sparse as sp
from numpy import array, dot, newaxis, zeros
from numpy.polynomial import chebyshev
from scipy import constants, integrate, optimize, special
from scipy.interpolate import CubicSpline
from scipy.spatial import cKDTree
from scipy.spatial import distance as ssd


# ---------------------------------------------------------------- silicon


def stillinger_weber(coords, eps=2.1683, sigma=1.05):
    A, B, a, lam, gamma = 7.049556277, 0.6022245584, 1.8, 21.0, 1.2
    natoms = coords.shape[0]
    neighbors = defaultdict(list)
    two_body = three_body = 0.0
    for i, j in it.combinations(range(natoms), 2):
        rij = (coords[j, :] - coords[i, :]) / sigma
        s = np.sqrt(rij.dot(rij))
        if s < a:
            two_body += A * (B / s**4 - 1.0) * np.exp(1.0 / (s - a))
            neighbors[i].append((s, rij / s))
            neighbors[j].append((s, -rij / s))
    for shell in neighbors.values():
        for (s1, e1), (s2, e2) in it.combinations(shell, 2):
            damping = np.exp(gamma / (s1 - a) + gamma / (s2 - a))
            three_body += lam * damping * (np.inner(e1, e2) + 1.0 / 3.0) ** 2
    return eps * (two_body + three_body)


class Tersoff(object):
    params = dict(A=1393.6, B=346.74, lam1=3.4879, lam2=2.2119, beta=1.5724e-7, n=0.72751)
    params.update(c=38049.0, d=4.3484, h=-0.57058, R=1.95, D=0.15)

    def __init__(self, **overrides):
        self.__dict__.update(self.params, **overrides)

    def cutoff(self, r):
        if r < self.R - self.D:
            return 1.0
        elif r < self.R + self.D:
            return 0.5 - 0.5 * m.sin(0.5 * m.pi * (r - self.R) / self.D)
        return 0.0

    def angular(self, cos_theta):
        return 1 + (self.c / self.d) ** 2 - self.c**2 / (self.d**2 + (self.h - cos_theta) ** 2)

    def __call__(self, positions):
        site_energy = np.empty(len(positions))
        for i, center in enumerate(positions):
            vectors = np.delete(positions, i, axis=0) - center
            lengths = np.apply_along_axis(LA.norm, 1, vectors)
            bonded = np.flatnonzero(lengths < self.R + self.D)
            site_energy[i] = 0
            for j in bonded:
                zeta = 0.0
                for k in bonded[bonded != j]:
                    cos_theta = np.vdot(vectors[j], vectors[k]) / (lengths[j] * lengths[k])
                    zeta += self.cutoff(lengths[k]) * self.angular(cos_theta)
                order = pow(1 + pow(self.beta * zeta, self.n), -0.5 / self.n)
                repulsion = self.A * m.exp(-self.lam1 * lengths[j])
                attraction = self.B * m.exp(-self.lam2 * lengths[j])
                site_energy[i] += 0.5 * self.cutoff(lengths[j]) * (repulsion - order * attraction)
        return site_energy.sum()


# ---------------------------------------------------------------- metals


def gupta_subroutine(NATOMS, X, V, GTEST):
    """X(3*NATOMS) in, gradient in V if GTEST."""
    AA, XI, P, Q, R0 = 0.0855e0, 1.224e0, 10.96e0, 2.278e0, 1.25e0
    RHO = numpy.zeros(NATOMS + 1, "d")
    DIST = numpy.zeros((NATOMS + 1, NATOMS + 1), dtype=numpy.float64, order="F")
    EREAL = 0.0e0
    for J1 in range(1, NATOMS + 1):
        J3 = 3 * J1
        for J2 in range(J1 + 1, NATOMS + 1):
            J4 = 3 * J2
            DUMMY = (X[J3 - 3] - X[J4 - 3]) ** 2 + (X[J3 - 2] - X[J4 - 2]) ** 2 + (X[J3 - 1] - X[J4 - 1]) ** 2
            DIST[J2][J1] = DUMMY**0.5
            EREAL = EREAL + 2.0e0 * AA * numpy.exp(P * (1.0e0 - DIST[J2][J1] / R0))
            DUMMY = XI * XI * numpy.exp(2.0e0 * Q * (1.0e0 - DIST[J2][J1] / R0))
            RHO[J1] = RHO[J1] + DUMMY
            RHO[J2] = RHO[J2] + DUMMY
    for J1 in range(1, NATOMS + 1):
        RHO[J1] = numpy.sqrt(RHO[J1])
        EREAL = EREAL - RHO[J1]
    if not GTEST:
        return EREAL
    V[:] = 0.0e0
    for J1 in range(1, NATOMS + 1):
        for J2 in range(J1 + 1, NATOMS + 1):
            S = 1.0e0 - DIST[J2, J1] / R0
            DUMMY = Q * XI * XI * numpy.exp(2.0e0 * Q * S) * (1.0e0 / RHO[J1] + 1.0e0 / RHO[J2])
            DUMMY = (DUMMY - 2.0e0 * AA * P * numpy.exp(P * S)) / (R0 * DIST[J2, J1])
            for K in (3, 2, 1):
                TERM = DUMMY * (X[3 * J1 - K] - X[3 * J2 - K])
                V[3 * J1 - K] += TERM
                V[3 * J2 - K] -= TERM
    return EREAL


def gupta_cluster(positions):
    coords = numpy.ascontiguousarray(positions, dtype=numpy.float64).flatten()
    gradient = numpy.empty(coords.size)
    return gupta_subroutine(coords.size // 3, coords, gradient, True)


class SplineEmbeddedAtom:
    def __init__(self, cutoff=2.6, points=200):
        self.cutoff = cutoff
        r = np.linspace(0.4, cutoff, points)
        rho = np.linspace(0.0, 25.0, points)
        taper = (1 - (r / cutoff) ** 4) ** 3
        self.phi = CubicSpline(r, 0.4 * np.exp(-5.0 * (r - 1.2)) * taper)
        self.density = CubicSpline(r, np.exp(-2.5 * (r - 1.2)) * taper)
        self.embed = CubicSpline(rho, 0.5 - np.sqrt(rho + 0.25) + 0.002 * rho**2, bc_type="natural")
        self.results = {}

    def calculate(self, positions):
        r = ssd.cdist(positions, positions)
        energies = []
        for row in r:
            shell = row.compress(np.logical_and(row > 1e-8, row < self.cutoff))
            energies.append(self.embed(self.density(shell).sum()) + 0.5 * self.phi(shell).sum())
        self.results = {"energies": np.hstack(energies), "energy": np.sum(energies)}

    def get_potential_energy(self, positions):
        self.calculate(positions)
        return self.results["energy"]


def sutton_chen_from_gram_matrix(R, eps=0.012, c=39.432, a=1.6):
    # |ri - rj|^2 = |ri|^2 + |rj|^2 - 2 ri.rj, without temporaries
    work = np.dot(R, R.T)
    squares = work.diagonal().copy()
    work *= -2
    work += np.add.outer(squares, squares)
    work.flat[:: len(R) + 1] = 1.0
    np.sqrt(work, out=work)
    np.divide(a, work, out=work)
    work[np.diag_indices_from(work)] = 0.0
    return eps * np.add.reduce(0.5 * np.sum(work**9, 0) - c * np.sqrt(np.sum(work**6, 0)))


DR = 0.005
GRID = np.arange(2000) * DR
FRIEDEL_TABLE = np.cos(5.2 * GRID + 2.8) / (GRID**3 + 0.2) + 30.0 * np.exp(-4.5 * GRID)


def three_point_table_lookup(xyz):
    nat = np.size(xyz, 0)
    rx, ry, rz = np.transpose(xyz)
    engcfg = 0.0
    i = 0
    while i < nat - 1:
        for j in range(i + 1, nat):
            rrr = m.sqrt(m.pow(rx[i] - rx[j], 2) + m.pow(ry[i] - ry[j], 2) + m.pow(rz[i] - rz[j], 2))
            k = min(int(rrr / DR), len(GRID) - 3)
            ppp = rrr / DR - float(k)
            vk, vk1, vk2 = FRIEDEL_TABLE[k : k + 3]
            t1 = vk + (vk1 - vk) * ppp
            t2 = vk1 + (vk2 - vk1) * (ppp - 1.0)
            engcfg += t1 + (t2 - t1) * ppp * 0.5
        i += 1
    return engcfg


# ---------------------------------------------------------------- neighbor searches


def yukawa_with_tree(positions, kappa, cutoff):
    positions = np.atleast_2d(positions)
    if not np.isfinite(positions).all():
        raise ValueError("positions contain NaN or inf")
    pairs = cKDTree(positions).query_pairs(cutoff, output_type="ndarray")
    if pairs.size == 0:
        return 0.0
    first, second = np.take(positions, pairs.T, axis=0)
    r = np.sqrt(np.square(np.subtract(first, second)).sum(axis=1))
    at_cutoff = np.exp(-kappa * cutoff) / cutoff
    slope = -at_cutoff * (kappa + 1 / cutoff)
    return (np.exp(-kappa * r) / r - at_cutoff - slope * (r - cutoff)).sum()


def linked_cell_soft_spheres(pos, box=6.0, diameter=1.5):
    ncell = int(box // diameter)
    wrapped = np.mod(pos, box)
    cells = {}
    for index, cell in enumerate(np.floor(wrapped * ncell / box).astype(int)):
        cells.setdefault(tuple(cell), []).append(index)
    u = 0.0
    for cell, members in cells.items():
        for offset in it.product((-1, 0, 1), repeat=3):
            other = tuple((c + o) % ncell for c, o in zip(cell, offset))
            for a, b in it.product(members, cells.get(other, ())):
                if a >= b:
                    continue
                delta = wrapped[a] - wrapped[b]
                for axis in range(3):
                    if abs(delta[axis]) > box / 2:
                        delta[axis] -= m.copysign(box, delta[axis])
                u += 40.0 * max(0.0, 1.0 - hypot(*delta) / diameter) ** 2.5
    return u


def keating_nearest_neighbors(r, alpha=2.965, beta=0.845, d0=1.2, coordination=3):
    n = r.shape[0]
    separation = np.tile(r, (n, 1, 1)) - np.repeat(np.expand_dims(r, 1), n, axis=1)
    nearest = np.argsort(ssd.squareform(ssd.pdist(r, "sqeuclidean")), axis=1)[:, 1 : coordination + 1]
    bonds = np.take_along_axis(separation, nearest[..., newaxis], axis=1)
    metric = np.matmul(bonds, bonds.swapaxes(1, 2))
    stretch = np.diagonal(metric, axis1=1, axis2=2) - d0**2
    bend = np.tril(metric + d0**2 / 3, k=-1)
    return 3 / (16 * d0**2) * (alpha * np.sum(stretch**2) + 2 * beta * np.sum(bend**2))


# ---------------------------------------------------------------- molecules


class Vector:
    __slots__ = ("x", "y", "z")

    def __init__(self, x, y, z):
        self.x, self.y, self.z = float(x), float(y), float(z)

    def __sub__(self, other):
        return Vector(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, other):
        return self.x * other.x + self.y * other.y + self.z * other.z

    def __abs__(self):
        return (self * self) ** 0.5


class Bond(namedtuple("Bond", "a b stiffness length")):
    def energy(self):
        stretch = abs(self.a - self.b) - self.length
        return self.stiffness * stretch**2 * (1 - 0.5 * stretch + 7 / 48 * stretch**2)


class Angle(namedtuple("Angle", "a b c stiffness degrees")):
    def energy(self):
        u, v = self.a - self.b, self.c - self.b
        return 0.5 * self.stiffness * (acos(u * v / (abs(u) * abs(v))) - m.radians(self.degrees)) ** 2


def object_oriented_force_field(positions):
    atoms = [Vector(*row) for row in positions]
    terms = [Bond(a, b, 4.0, 1.3) for a, b in it.pairwise(atoms)]
    terms.extend(Angle(*atoms[i : i + 3], 1.5, 104.0) for i in range(len(atoms) - 2))
    return fsum(map(operator.methodcaller("energy"), terms))


BUCKINGHAM = {("Mg", "O"): (821.6, 0.3242, 0.0), ("O", "O"): (22764.0, 0.149, 27.88)}


def ionic_crystal_homework(positions):
    atoms = []
    for number, xyz in enumerate(positions.tolist()):
        element = "Mg" if number % 2 == 0 else "O"
        atoms.append({"element": element, "charge": 2 if element == "Mg" else -2, "xyz": xyz})
    atoms = copy.deepcopy(atoms)
    for atom in atoms:
        atom["xyz"] = [1.75 * value for value in atom["xyz"]]  # to Angstrom
    coulomb = constants.e / (4 * constants.pi * constants.epsilon_0 * constants.angstrom)
    energy = {"coulomb": 0, "short range": 0}
    while atoms:
        one = atoms.pop()
        for two in atoms:
            distance = m.dist(one["xyz"], two["xyz"])
            assert distance > 0.1, "atoms overlap: r = %.3f" % distance
            energy["coulomb"] += coulomb * one["charge"] * two["charge"] / distance
            try:
                A, rho, C = BUCKINGHAM[tuple(sorted([one["element"], two["element"]]))]
            except KeyError:
                continue
            energy["short range"] += A * m.e ** (-distance / rho) - C / distance**6
    return sum(energy.values())


def ring_polymer_with_stiffness(beads, k=3.0, longest=7.5, persistence=2.0):
    links = np.roll(beads, -1, axis=0) - beads
    length = np.hypot(np.hypot(links[:, 0], links[:, 1]), links[:, 2])
    fene = -0.5 * k * longest**2 * np.log1p(-np.square(length / longest))
    links /= length.reshape(-1, 1)
    closed = np.vstack((links, links[0]))
    bending = persistence * (1 - np.multiply(closed[1:], closed[:-1]).sum(axis=-1))
    contour = np.r_[0, np.cumsum(length)]
    return np.concatenate([fene, bending]).sum() + 0.01 * np.ptp(contour)


def triple_dipole_dispersion(x, c9=1.5):
    triples = array(list(it.combinations(range(len(x)), 3)))
    corners = x[triples]
    sides = corners - corners[:, [1, 2, 0]]
    a2, b2, c2 = np.moveaxis(np.sum(sides * sides, axis=2), 1, 0)
    volume = np.prod([a2, b2, c2], axis=0)
    cosines = np.column_stack([a2 + b2 - c2, a2 - b2 + c2, b2 + c2 - a2]).prod(axis=1) / (8 * volume)
    return c9 * np.dot(1 + 3 * cosines, np.float_power(volume, -1.5))


def make_switched_mie(n, k, r_on, r_off):
    prefactor = n / (n - k) * (n / k) ** (k / (n - k))

    def bare(r):
        return prefactor * ((1.02 / r) ** n - (1.02 / r) ** k)

    def switch(r):
        t = (r - r_on) / (r_off - r_on)
        return 1 - t**3 * (10 - 15 * t + 6 * t * t)

    def energy(positions):
        r = np.fromiter((sla.norm(p - q) for p, q in it.combinations(positions, 2)), float)
        regions = [r <= r_on, (r > r_on) & (r < r_off)]
        return np.piecewise(r, regions, [bare, lambda s: bare(s) * switch(s), 0.0]).sum()

    return energy


@np.vectorize
def screened_nuclear_pair(r, z1, z2):
    if r == 0:
        return 0.0
    screening_length = 0.4685 / (z1**0.23 + z2**0.23)
    terms = zip((0.18175, 0.50986, 0.28022, 0.02817), (3.1998, 0.94229, 0.4029, 0.20162))
    return 14.3996 * z1 * z2 / r * sum(c * m.exp(-d * r / screening_length) for c, d in terms)


def universal_nuclear_repulsion(positions):
    numbers = np.resize([14, 8, 8], len(positions))
    squared = 0
    for column in positions.T:
        left, right = np.meshgrid(column, column, indexing="ij")
        squared = squared + (left - right) ** 2
    return screened_nuclear_pair(np.sqrt(squared), numbers[:, None], numbers).sum() / 2


# ---------------------------------------------------------------- electrostatics and solvation


def spline_weights(t):
    return np.stack([(1 - t) ** 3, 3 * t**3 - 6 * t**2 + 4, -3 * t**3 + 3 * t**2 + 3 * t + 1, t**3], -1) / 6


@lru_cache(maxsize=None)
def influence_function(mesh, box, alpha):
    k = 2 * pi * np.fft.fftfreq(mesh, d=box / mesh)
    kx, ky, kz = np.ix_(k, k, k)
    k2 = kx**2 + ky**2 + kz**2
    k2[0, 0, 0] = np.inf
    return 2 * pi / box**3 * np.exp(-k2 / (4 * alpha**2)) / k2


def particle_mesh_electrostatics(positions, mesh=12, box=6.0, alpha=1.1):
    charges = np.cos(pi * np.arange(len(positions)))
    charges -= charges.mean()
    whole, fraction = np.divmod(positions * (mesh / box), 1.0)
    density = zeros((mesh,) * 3)
    for q, corner, (wx, wy, wz) in zip(charges, whole.astype(np.intp), spline_weights(fraction)):
        stencil = np.ix_(*[(c + np.arange(-1, 3)) % mesh for c in corner])
        density[stencil] += q * np.multiply.outer(np.outer(wx, wy), wz)
    transform = np.fft.fftn(density)
    return 14.4 * np.real(np.sum(influence_function(mesh, box, alpha) * transform * transform.conj()))


def generalized_born_solvation(xyz, radius=0.55, dielectric=78.5):
    n = len(xyz)
    charge = 0.4 * np.sin(1.0 + 2.0 * np.arange(n))
    d2 = np.sum(np.square(xyz.reshape(n, 1, 3) - xyz.reshape(1, n, 3)), axis=2)
    d = np.ma.sqrt(np.ma.masked_array(d2, mask=np.identity(n, dtype=bool)))
    s = 0.8 * radius
    descreening = 0.5 * (s / (d * d - s * s) + np.ma.log((d - s) / (d + s)) / (2 * d))
    psi = radius * descreening.sum(axis=1).filled(0.0)
    born = np.reciprocal((1 - np.tanh(psi - 0.8 * psi**2 + 4.85 * psi**3)) / radius)
    products = np.outer(born, born)
    effective = np.sqrt(d2 + products * np.exp(-0.25 * d2 / products))
    return -166.0 * (1 - 1 / dielectric) * (np.outer(charge, charge) / effective).sum()


def dipole_tensor(r, width):
    distance = np.sqrt(dot(r, r))
    damping = -np.expm1(-((distance / width) ** 3))
    return damping * (np.identity(3) * distance**2 - 3 * np.outer(r, r)) / distance**5


def induced_dipole_polarization(pos, polarizability=0.12):
    n = len(pos)
    rows = [
        [np.eye(3) / polarizability if i == j else dipole_tensor(pos[i] - pos[j], 0.8) for j in range(n)]
        for i in range(n)
    ]
    field_at_atoms = np.zeros_like(pos)
    for i, j in it.permutations(range(n), 2):
        r = pos[i] - pos[j]
        field_at_atoms[i] += (-1) ** j * r / LA.norm(r) ** 3
    right_side = field_at_atoms.reshape(3 * n)
    dipoles = sla.cho_solve(sla.cho_factor(np.block(rows)), right_side)
    return -0.5 * 14.4 * dipoles.dot(right_side)


def damped_dispersion_series(positions, b=3.2, coefficients=(1.4, 2.9, 8.1)):
    r = np.concatenate([LA.norm(positions[k:] - positions[:-k], 2, 1) for k in range(1, len(positions))])
    series = (c * special.gammainc(2 * n + 1, b * r) / r ** (2 * n) for n, c in enumerate(coefficients, 3))
    wall = 20.0 * b * r * special.k1(b * r)
    return reduce(operator.sub, series, wall).sum()


# ---------------------------------------------------------------- electrons and phonons


def extended_huckel_free_energy(R, kT=0.3):
    n = np.shape(R)[0]
    onsite = np.linspace(-11.0, -9.0, n)
    S = np.eye(n)
    for a, b in np.ndindex(n, n):
        if a != b:
            rho = 3.0 * LA.norm(R[a] - R[b])
            S[a, b] = (1 + rho + rho**2 / 3) * np.exp(-rho)
    H = 0.875 * S * (onsite[:, newaxis] + onsite)
    H = H - np.diag(np.diag(H)) + np.diag(onsite)
    levels, _ = sla.eigh(H, S)
    mu = optimize.brentq(lambda e: 2 * special.expit((e - levels) / kT).sum() - n, -40.0, 40.0, xtol=1e-13)
    return mu * n - 2 * kT * np.logaddexp(0, (mu - levels) / kT).sum()


def elastic_network_entropy(positions, kT=0.6, reach=2.3):
    n = len(positions)
    rows, columns, springs = [], [], []
    for i, near in enumerate(cKDTree(positions).query_ball_point(positions, reach)):
        for j in filter(lambda other: other != i, near):
            rows.append(i)
            columns.append(j)
            springs.append(10 * cos(0.5 * pi * ssd.euclidean(positions[i], positions[j]) / reach) ** 4)
    contact = sp.coo_matrix((springs, (rows, columns)), shape=(n, n)).tocsr()
    kirchhoff = sp.diags(np.asarray(contact.sum(axis=1)).squeeze()) - contact
    _, log_determinant = LA.slogdet(kirchhoff.toarray() + np.full((n, n), 1.0 / n))
    return 1.5 * kT * log_determinant


def valence_bond_mixing(x):
    # ported from evb.m
    X = np.matrix(x)
    N = X.shape[0]
    V = np.matrix(np.zeros((2, 2)))
    for state in range(2):
        for k in range(2, N):
            d = X[k, :] - X[state, :]
            V[state, state] += 0.3 * (1 - np.exp(-1.1 * (np.sqrt((d * d.T)[0, 0]) - 1.4))) ** 2
    d = X[0, :] - X[1, :]
    V[0, 1] = 0.4 / np.cosh(LA.norm(d) - 1.0)
    V[1, 0] = V[0, 1]
    half_trace = V.trace()[0, 0] / 2
    return half_trace - np.sqrt(half_trace**2 - LA.det(V))


def local_density_from_gaussians(centers, exponent=1.3):
    axis = np.linspace(-2.5, 5.0, 18)
    points = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), axis=-1)
    density = np.full(points.shape[:-1], 1e-12)
    for center in centers:
        density += (exponent / pi) ** 1.5 * np.exp(-exponent * np.sum((points - center) ** 2, axis=-1))
    integrand = 2.871 * density ** (5.0 / 3.0) - 0.7386 * density * np.cbrt(density)
    for _ in range(3):
        integrand = integrate.simpson(integrand, x=axis)
    return integrand


# ---------------------------------------------------------------- restraints and biases


REFERENCE = 1.15 * array(list(it.product(range(3), repeat=3)), dtype=float)
REFERENCE += 0.15 * np.sin(np.arange(81.0) ** 2).reshape(27, 3)


def superposition_restraint(mobile, force_constant=5.0):
    P = np.array(mobile, copy=True)
    Q = REFERENCE[: len(P)].copy()
    masses = 12.0 + 2.0 * (np.arange(len(P)) % 3)
    P -= np.average(P, axis=0, weights=masses)
    Q -= np.average(Q, axis=0, weights=masses)
    U, _, Vt = LA.svd(np.dot(P.T * masses, Q))
    if LA.det(U) * LA.det(Vt) < 0.0:
        U[:, -1] = -U[:, -1]
    residual = LA.multi_dot([P, U, Vt]) - Q
    return 0.5 * force_constant * np.average((residual**2).sum(axis=1), weights=masses)


@dataclass
class Cluster:
    positions: np.ndarray
    hills: list = field(default_factory=lambda: [(1.0, 0.1), (1.2, 0.3), (1.4, 0.2)])

    def __post_init__(self):
        self.positions = np.asanyarray(self.positions)
        if self.positions.ndim != 2 or self.positions.shape[1] != 3:
            raise ValueError(f"expected shape (N, 3), got {self.positions.shape}")

    @cached_property
    def gyration_tensor(self):
        return np.cov(self.positions, rowvar=False, bias=True)

    @property
    def radius(self):
        return np.sqrt(self.positions.var(axis=0).sum())

    @property
    def anisotropy(self):
        return 1.5 * LA.matrix_power(self.gyration_tensor, 2).trace() / self.radius**4 - 0.5

    def bias(self, width=0.2, factor=8.0):
        offsets = (array(self.hills) - array([self.radius, self.anisotropy])) / width
        return np.log(1 + factor * np.exp(special.logsumexp(-0.5 * (offsets**2).sum(1))))


def metadynamics_shape_bias(positions):
    return Cluster(positions).bias()


def bond_orientational_order(positions, degree=6):
    vectors = np.vstack([positions[i + 1 :] - positions[i] for i in range(len(positions) - 1)])
    x, y, z = np.hsplit(vectors, 3)
    r = np.sqrt(x * x + y * y + z * z)
    weight = (1 / (1 + np.exp((r - 1.45) / 0.1))).ravel()
    polar, azimuth = np.arccos(z / r).ravel(), np.angle(x + 1j * y).ravel()
    total = 0.0
    for order in range(-degree, degree + 1):
        harmonic = special.sph_harm_y(degree, order, polar, azimuth)
        total += abs(np.sum(weight * harmonic) / weight.sum()) ** 2
    return 50.0 * (np.sqrt(4 * pi / (2 * degree + 1) * total) - 0.575) ** 2 + 0.1 * weight.sum()


def adsorbate_on_corrugated_surface(positions, lattice=2.46):
    directions = [cmath.rect(4 * pi / (m.sqrt(3) * lattice), 2 * pi * k / 3) for k in range(3)]
    heights, total = [], 0.0
    for x, y, z in positions:
        site = complex(x, y)
        corrugation = sum(cmath.exp(1j * (site * g.conjugate()).real) for g in directions).real
        height = z + 1.5
        total += 2 / 15 * (1.6 / height) ** 9 - (1.6 / height) ** 3 + 0.2 * corrugation * m.exp(-height)
        heights.append(height)
    anchors = heapq.nsmallest(2, heights)
    return total + sum(m.log(m.cosh(h - 1.0)) for h in anchors) - 0.05 * max(heights)


# ---------------------------------------------------------------- fitted models


class SymmetryFunctionNetwork:
    def __init__(self, sizes=(8, 10, 6, 1), cutoff=2.8, seed=7):
        state = np.random.RandomState(seed)
        self.layers = [(state.randn(a, b) / a**0.5, 0.1 * state.randn(b)) for a, b in zip(sizes, sizes[1:])]
        self.centers = np.linspace(0.9, 2.6, sizes[0])
        self.cutoff = cutoff

    def describe(self, positions):
        n = len(positions)
        difference = positions[newaxis] - positions[:, newaxis]
        off_diagonal = difference[np.logical_not(np.eye(n))].reshape(n, n - 1, 3)
        r = np.einsum("...k,...k", off_diagonal, off_diagonal) ** 0.5
        envelope = 0.5 * (np.cos(pi * r / self.cutoff) + 1) * np.heaviside(self.cutoff - r, 0.0)
        return np.einsum("ij,ijs->is", envelope, np.exp(-4.0 * np.subtract.outer(r, self.centers) ** 2))

    @staticmethod
    def activation(h):
        return np.maximum(h, 0) + np.expm1(np.minimum(h, 0))

    def predict(self, positions):
        h = self.describe(positions)
        *hidden, (weights, offset) = self.layers
        for w, b in hidden:
            h = self.activation(np.tensordot(h, w, axes=1) + b)
        return np.squeeze(h.dot(weights) + offset - 3.0).sum()


def coulomb_matrix_descriptor(positions, size=14):
    n = len(positions)
    matrix = ssd.squareform(1.0 / ssd.pdist(positions)) + 0.5 * np.eye(n)
    row_norms = np.sort(LA.norm(matrix, axis=1))[::-1]
    return np.pad(row_norms, (0, size - n))


def train_kernel_model(width=4.0):
    sizes = range(5, 15)
    training = array([coulomb_matrix_descriptor(REFERENCE[:n]) for n in sizes])
    kernel = lambda d: (1 + 3**0.5 * d / width) * np.exp(-(3**0.5) * d / width)  # noqa: E731
    gram = kernel(ssd.cdist(training, training)) + 1e-6 * np.eye(len(training))
    weights = LA.inv(gram).dot([-1.7 * n + n ** (2 / 3) for n in sizes])

    def predict(positions):
        descriptor = coulomb_matrix_descriptor(positions)
        return (kernel(ssd.cdist(descriptor[None, :], training)) @ weights)[0]

    return predict


def chebyshev_pair_expansion(coefficients, cell, positions, inner=0.6, outer=2.4):
    fractional = np.dot(positions, LA.inv(cell))
    i, j = np.tril_indices(len(positions), k=-1)
    ds = fractional[i] - fractional[j]
    np.subtract(ds, np.rint(ds), out=ds)
    r = LA.norm(ds.dot(cell), axis=-1)
    (kept,) = np.where(r < outer)
    low, high = np.exp(-outer / 1.2), np.exp(-inner / 1.2)
    s = 2 * (np.exp(-r[kept] / 1.2) - low) / (high - low) - 1
    penalty = 1e3 * (inner + 0.3 - r).clip(min=0) ** 3
    return np.inner(chebyshev.chebval(s, coefficients), (1 - r[kept] / outer) ** 3) + np.nansum(penalty)


TRICLINIC_CELL = array([[5.4, 0.0, 0.0], [0.7, 5.3, 0.0], [0.3, -0.5, 5.6]])

ENERGIES = {
    "stillinger_weber": stillinger_weber,
    "tersoff_bond_order": Tersoff(),
    "gupta_cluster": gupta_cluster,
    "spline_embedded_atom": SplineEmbeddedAtom().get_potential_energy,
    "sutton_chen_from_gram_matrix": sutton_chen_from_gram_matrix,
    "three_point_table_lookup": three_point_table_lookup,
    "yukawa_with_tree": partial(yukawa_with_tree, kappa=0.9, cutoff=2.2),
    "linked_cell_soft_spheres": linked_cell_soft_spheres,
    "keating_nearest_neighbors": keating_nearest_neighbors,
    "object_oriented_force_field": object_oriented_force_field,
    "ionic_crystal_homework": ionic_crystal_homework,
    "ring_polymer_with_stiffness": ring_polymer_with_stiffness,
    "triple_dipole_dispersion": triple_dipole_dispersion,
    "switched_mie": make_switched_mie(10, 5, 1.8, 2.5),
    "universal_nuclear_repulsion": universal_nuclear_repulsion,
    "particle_mesh_electrostatics": particle_mesh_electrostatics,
    "generalized_born_solvation": generalized_born_solvation,
    "induced_dipole_polarization": induced_dipole_polarization,
    "damped_dispersion_series": damped_dispersion_series,
    "extended_huckel_free_energy": extended_huckel_free_energy,
    "elastic_network_entropy": elastic_network_entropy,
    "valence_bond_mixing": valence_bond_mixing,
    "local_density_from_gaussians": local_density_from_gaussians,
    "superposition_restraint": superposition_restraint,
    "metadynamics_shape_bias": metadynamics_shape_bias,
    "bond_orientational_order": bond_orientational_order,
    "adsorbate_on_corrugated_surface": adsorbate_on_corrugated_surface,
    "symmetry_function_network": SymmetryFunctionNetwork().predict,
    "kernel_ridge_regression": train_kernel_model(),
    "chebyshev_pair_expansion": partial(
        chebyshev_pair_expansion, [-3.0, 4.0, 5.5, 1.2, -0.4], TRICLINIC_CELL
    ),
}
