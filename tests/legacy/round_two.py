"""Energy functions in assorted styles."""

import abc
import array
import bisect
import enum
import functools
import io
import itertools
import logging
import math
import re
import statistics
import warnings
from collections import Counter, OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import scipy.fft
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.sparse.csgraph
import scipy.sparse.linalg
import scipy.special as sf
import scipy.stats
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial import ConvexHull, distance_matrix
from scipy.spatial.transform import Rotation

log = logging.getLogger(__name__)


# ======== polymers and coarse-grained models ========


def gay_berne_main_chain(sites: np.ndarray, *, aspect: float = 1.6, depth_ratio: float = 3.0) -> float:
    """Mesogens that point along the backbone."""
    tangents = np.gradient(sites, axis=0)
    tangents = tangents / np.linalg.vector_norm(tangents, axis=-1, keepdims=True)
    first, second = np.argwhere(np.tri(len(sites), k=-1)).T
    separation = sites[first] - sites[second]
    distance = np.linalg.vector_norm(separation, axis=-1)
    direction = separation / distance[..., None]
    a, b = np.vecdot(tangents[first], direction), np.vecdot(tangents[second], direction)
    c = np.vecdot(tangents[first], tangents[second])

    def anisotropy(chi: float) -> np.ndarray:
        return 1 - chi / 2 * ((a + b) ** 2 / (1 + chi * c) + (a - b) ** 2 / (1 - chi * c))

    shape = (aspect**2 - 1) / (aspect**2 + 1)
    well = anisotropy((depth_ratio**0.5 - 1) / (depth_ratio**0.5 + 1)) ** 2 / np.sqrt(1 - (shape * c) ** 2)
    reduced = 0.6 / (distance - 0.6 * anisotropy(shape) ** -0.5 + 0.6)
    return np.vecdot(4 * well, np.pow(reduced, 12) - np.pow(reduced, 6)).item()


def unitVector(v):
    v /= math.sqrt(sum(v * v))
    return v


def supercoiled_plasmid(vertexList, linkingDeficit=-1.0, twistModulus=2.5):
    # Klenin & Langowski, method 1a
    ring = list(vertexList)
    ring.append(ring[0])
    segmentList = list(zip(ring, ring[1:]))
    nSeg = len(segmentList)
    solidAngle = 0
    for i, (p1, p2) in enumerate(segmentList):
        for p3, p4 in segmentList[i + 2 : nSeg - (i == 0)]:
            rays = deque([p3 - p1, p4 - p1, p4 - p2, p3 - p2])
            faces = []
            for _ in range(4):
                faces += [unitVector(np.cross(rays[0], rays[1]))]
                rays.rotate(-1)
            omega = sum([math.asin(min(1.0, max(-1.0, faces[k - 1] @ faces[k]))) for k in range(4)])
            solidAngle += omega * np.sign(np.linalg.det([p4 - p3, p2 - p1, p3 - p1]))
    writhe = solidAngle / math.tau
    contourLength = sum(scipy.linalg.blas.dnrm2(q - p) for p, q in segmentList)
    return (
        2 * math.pi**2 * twistModulus / contourLength * (linkingDeficit - writhe) ** 2 + 0.1 * contourLength
    )


def rouse_modes_in_a_tube(chain, kuhn=1.2, tube=0.7):
    n_beads, _ = chain.shape
    modes = scipy.fft.dct(chain, type=2, axis=0, norm="ortho")
    stiffness = 12 / kuhn**2 * np.sin(np.pi * np.arange(n_beads) / (2 * n_beads)) ** 2
    elastic = 0.5 * (stiffness @ modes**2).sum()

    # the primitive path is the smoothed chain
    path = np.c_[tuple(np.convolve(component, [0.25, 0.5, 0.25], mode="valid") for component in chain.T)]
    excursion = np.linalg.norm(chain[1:-1] - path, "fro") / tube

    blobs = sliding_window_view(chain, 4, axis=0)
    blob_size = np.sqrt(np.sum(blobs.std(axis=-1, ddof=1) ** 2, axis=-1))
    return elastic + 0.5 * excursion**2 + np.mean((kuhn / blob_size) ** 3)


CONTACT = np.dtype([("i", "i4"), ("j", "i4"), ("native", "f8"), ("depth", "f8")])
NATIVE_CONTACTS = np.array(
    [(i, j, 1.3 + 0.2 * ((i * j) % 4), 1.0 - 0.03 * i) for i in range(14) for j in range(i + 3, 14, 2)],
    dtype=CONTACT,
).view(np.recarray)


def structure_based_protein(calpha):
    beads = np.zeros(len(calpha), dtype=[("resid", int), ("name", "U4"), ("xyz", float, (3,))])
    beads["resid"] = np.arange(len(beads))
    beads["name"] = "CA"
    beads["xyz"] = calpha
    contacts = NATIVE_CONTACTS[np.isin(NATIVE_CONTACTS.j, beads["resid"])]
    dmat = distance_matrix(beads["xyz"], beads["xyz"])

    parts = OrderedDict()
    parts["bonds"] = 2.0 * np.sum((np.diag(dmat, 1) - 1.3) ** 2)
    r = dmat[contacts.i, contacts.j]
    gaussian = np.exp(-((r - contacts.native) ** 2) / 0.5)
    parts["native"] = np.sum(contacts.depth * ((1 + (0.9 / r) ** 12) * (1 - gaussian) - 1))
    others = np.triu(np.ones_like(dmat, dtype=bool), 2)
    others[contacts.i, contacts.j] = False
    parts["excluded"] = np.sum((0.9 / np.extract(others, dmat)) ** 12)
    for key, value in parts.items():
        log.debug("%-10s %12.5f", key, value)
    return np.sum(list(parts.values()))


def diblock_particle_field(r, L=8.0, M=12, chi=6.0, compressibility=0.2):
    h = L / M
    species = (np.arange(len(r)) >= len(r) // 2).astype(int)
    s = np.remainder(r + 2.0, L) / h
    node = np.around(s).astype(np.int64)
    t = s - node
    w = {-1: 0.5 * (0.5 - t) ** 2, 0: 0.75 - t**2, 1: 0.5 * (0.5 + t) ** 2}  # triangular-shaped cloud
    phi = np.zeros(2 * M**3)
    for a in w:
        for b in w:
            for c in w:
                where = np.ravel_multi_index((species, *(node + (a, b, c)).T), (2, M, M, M), mode="wrap")
                np.add.at(phi, where, w[a][:, 0] * w[b][:, 1] * w[c][:, 2] / h**3)
    phi.shape = (2, M, M, M)
    phiA, phiB = (scipy.ndimage.gaussian_filter(f, sigma=0.8, mode="wrap") for f in phi)
    total = phiA + phiB
    interface = -0.1 * phiA * scipy.ndimage.laplace(phiA, mode="wrap") / h**2
    return h**3 * np.sum(chi * phiA * phiB + total**2 / (2 * compressibility) + interface, axis=(0, 1, 2))


RDF_TEXT = """\
# r     g(r)
0.50  0.0001
0.80  0.0600
1.00  1.1000
1.20  2.4000
1.45  1.2500
1.70  0.7100
2.00  0.9300
2.30  1.1600
2.70  0.9700
3.20  1.0000
"""


class BoltzmannInversion:
    _table = None

    @classmethod
    def table(cls):
        if cls._table is None:
            r, g = np.loadtxt(io.StringIO(RDF_TEXT), unpack=True)
            cls._table = scipy.interpolate.interp1d(
                r, -2.494 * np.log(g), kind="cubic", bounds_error=False, fill_value=(25.0, 0.0)
            )
        return cls._table

    @classmethod
    def evaluate(cls, frame):
        distances = np.array([])
        for k in range(1, len(frame)):
            head, tail = np.split(frame, [k])
            distances = np.append(distances, scipy.linalg.norm(head - tail[0], axis=1))
        if np.any(distances < 0.5):
            warnings.warn("closest pair (%g nm) is off the table" % distances.min())
        return cls.table()(distances).sum()


# ======== biomolecular restraints and collective variables ========

NOE_TABLE = """
assign (1)     (4)     1.20 0.10 0.15
assign (1 2)   (5)     1.60 0.10 0.20
assign (2)     (3 4)   0.80 0.10 0.10
assign (3)     (5)     0.90 0.20 0.10
assign (4 5)   (7 8)   1.90 0.15 0.30
assign (2)     (9)     1.10 0.20 0.20
assign (6 7)   (12)    1.50 0.30 0.10
assign (10)    (13 14) 1.70 0.20 0.40
"""


def ambiguous_distance_restraints(xyz, scale=25.0, rswitch=0.5):
    left, right, starts, limits = [], [], [], []
    for one, two, numbers in re.findall(r"assign \((.*?)\)\s+\((.*?)\)\s+(.*)", NOE_TABLE):
        pairs = [(int(a) - 1, int(b) - 1) for a in one.split() for b in two.split()]
        if max(map(max, pairs)) < len(xyz):
            starts.append(len(left))
            left += [p[0] for p in pairs]
            right += [p[1] for p in pairs]
            limits.append(list(map(float, numbers.split())))
    target, minus, plus = np.array(limits).T
    intensity = np.add.reduceat(((xyz[left] - xyz[right]) ** 2).sum(1) ** -3, starts)
    effective = intensity ** (-1.0 / 6)
    violation = np.fabs(effective - np.clip(effective, target - minus, target + plus))
    penalty = np.select(
        [violation == 0, violation < rswitch],
        [0.0, violation**2],
        default=rswitch * (2 * violation - rswitch),
    )
    return scale * penalty.sum()


MEASURED_COUPLINGS = np.round(9.0 * np.cos(1.7 * np.arange(30) ** 1.3), 1)
MEASURED_COUPLINGS[[3, 11, 17]] = np.nan  # overlapped peaks


def residual_dipolar_couplings(crd, weight=0.05):
    vec = np.r_["0,2", crd[1:] - crd[:-1], crd[2:] - crd[:-2], crd[-1] - crd[0], crd[3] - crd[0]]
    vec = (vec.T / np.sqrt(np.diag(np.inner(vec, vec)))).T
    x, y, z = vec[:, 0], vec[:, 1], vec[:, 2]
    A = np.array([y * y - x * x, z * z - x * x, 2 * x * y, 2 * x * z, 2 * y * z]).transpose()
    observed = MEASURED_COUPLINGS[: len(A)]
    good = ~np.isnan(observed)
    S, _, rank, _ = np.linalg.lstsq(A[good], observed[good], rcond=None)
    if rank < 5:
        raise np.linalg.LinAlgError("the bond vectors do not fix the alignment tensor")
    saupe = np.asarray([[-S[0] - S[1], S[2], S[3]], [S[2], S[0], S[4]], [S[3], S[4], S[1]]])
    calculated = np.einsum(vec, [0, 1], saupe, [1, 2], vec, [0, 2], [0])
    return weight * good.sum() * np.nanmean((calculated - observed) ** 2) + np.log10(1 + np.sum(saupe**2))


def small_angle_scattering_restraint(atoms):
    q = np.geomspace(0.1, 4.0, 25)
    experiment = 0.02 + (3 * sf.spherical_jn(1, 1.5 * q) / (1.5 * q)) ** 2
    rij = scipy.spatial.distance.pdist(atoms, lambda u, v: np.sqrt(((u - v) ** 2).sum()))
    debye = len(atoms) + 2 * np.sinc(np.outer(q, rij) / np.pi).sum(axis=1)
    model = debye * np.exp(-0.05 * q**2)
    slope, intercept = np.polyfit(q[:8] ** 2, np.log(model[:8]), 1)  # Guinier region
    model /= np.exp(intercept)
    kratky = np.trapezoid(q**2 * (model - experiment) ** 2, q)
    correlation = np.corrcoef(np.log(model), np.log(experiment))[0, 1]
    return 30 * kratky + 10 * (1 - correlation) + 4 * (np.sqrt(-3 * slope) - 1.1) ** 2


def helix(n, turn, rise):
    k = np.arange(n)
    return np.dstack([np.cos(turn * k), 0.8 * np.sin(turn * k), rise * k])[0]


def path_collective_variable(conformation, images=5, sharpness=3.0):
    centered = conformation - conformation.mean(0, keepdims=True)
    msd = np.full(images, np.nan)
    for k, progress in enumerate(np.linspace(0, 1, images)):
        image = helix(len(conformation), 1.75 - 0.6 * progress, 0.2 + 0.2 * progress)
        image -= image.mean(0)
        rotation, _ = Rotation.align_vectors(image, centered)
        msd[k] = 3 * np.mean((rotation.apply(centered) - image) ** 2)
    s = sf.softmax(-sharpness * msd) @ np.arange(1, images + 1)
    z = -np.logaddexp.reduce(-sharpness * msd) / sharpness
    return 2.0 * (s - 3.5) ** 2 + 5.0 * z**2


class BackboneCorrectionMap:
    def __init__(self):
        grid = np.arange(-180.0, 181.0, 15.0)
        phi, psi = np.deg2rad(np.mgrid[-180:181:15, -180:181:15])
        values = 0.8 * np.cos(phi + 1.1) * np.cos(psi + 0.8) + 0.3 * np.sin(2 * phi - psi) + 1.0
        self.surface = scipy.interpolate.RectBivariateSpline(grid, grid, values)

    @staticmethod
    def torsion(p):
        b0, b1, b2 = -1.0 * (p[1] - p[0]), p[2] - p[1], p[3] - p[2]
        b1 /= np.linalg.norm(b1)
        v = b0 - np.dot(b0, b1) * b1
        w = b2 - np.dot(b2, b1) * b1
        return np.rad2deg(math.atan2(np.linalg.cross(b1, v) @ w, v @ w))

    def __call__(self, backbone):
        angles = [self.torsion(backbone[k : k + 4]) for k in range(len(backbone) - 3)]
        angles = (np.asarray(angles) + 180.0) % 360.0 - 180.0
        disorder = scipy.stats.circvar(angles, high=180, low=-180)
        return self.surface.ev(angles[:-1], angles[1:]).sum() + 0.5 * disorder


class CustomForce:
    """Energy expressions as in the input deck: definitions follow the formula, separated by semicolons."""

    functions = {name: getattr(math, name) for name in ("exp", "sqrt", "erf", "atan", "tanh", "log")}

    def __init__(self, expression, **parameters):
        formula, *definitions = [part.strip() for part in expression.replace("^", "**").split(";")]
        self.formula = compile(formula, "<energy>", "eval")
        self.definitions = [
            (name, compile(text, "<definition>", "eval"))
            for name, text in (line.split("=") for line in reversed(definitions))
        ]
        self.parameters = parameters

    def term(self, **variables):
        scope = {**self.parameters, **variables}
        for name, code in self.definitions:
            scope[name] = eval(code, self.functions, scope)
        return eval(self.formula, self.functions, scope)

    def total(self, positions):
        separations = (p - q for k, p in enumerate(positions) for q in positions[:k])
        return sum(itertools.starmap(lambda dx, dy, dz: self.term(dx=dx, dy=dy, dz=dz), separations))


alchemical_soft_core = CustomForce(
    "4*eps*lam*x*(x-1) + lam*qq*erf(r/w)/r; x=1/(0.5*(1-lam)+(r/sig)^6); r=sqrt(dx^2+dy^2+dz^2)",
    eps=0.65,
    sig=1.05,
    lam=0.7,
    qq=0.05,
    w=0.6,
)


# ======== implicit solvent ========


class Element(enum.Enum):
    CARBON = (0.70, 1.15, 0.012)
    NITROGEN = (0.62, 1.03, -0.060)
    OXYGEN = (0.58, 0.93, -0.045)

    def __init__(self, radius, overlap, tension):
        self.radius, self.overlap, self.tension = radius, overlap, tension


class Atom:
    probe = 0.45

    def __init__(self, serial, element, coord):
        self.serial, self.element, self.coord = serial, element, np.array(coord, "d")

    def __sub__(self, other):
        diff = self.coord - other.coord
        return np.sqrt(np.dot(diff, diff))

    @property
    def reach(self):
        return self.element.radius + self.probe

    def buried_by(self, other):
        if (d := self - other) >= self.reach + other.reach:
            return 0
        match abs(self.serial - other.serial):
            case 1:
                connectivity = 0.8875
            case _:
                connectivity = 0.3516
        cap = math.pi * self.reach * (self.reach + other.reach - d) * (1 + (other.reach - self.reach) / d)
        return self.element.overlap * connectivity * cap


def accessible_surface_solvation(coordinates):
    molecule = list(map(Atom, itertools.count(1), itertools.cycle(Element), coordinates))
    exposed = Counter()
    for atom in molecule:
        sphere = 4 * math.pi * atom.reach**2
        fractions = (1 - atom.buried_by(other) / sphere for other in molecule if other is not atom)
        exposed[atom.element] += math.prod(fractions, start=sphere)
    return 4.184 * sum(element.tension * area for element, area in exposed.most_common())


def conductor_like_screening(nuclei, radius=0.85, epsilon=78.4):
    """Switching/Gaussian tesserae on a six-point grid."""
    natm = len(nuclei)
    charges = np.tile([0.5, -0.3, -0.2], natm)[:natm]
    octahedron = np.kron(np.eye(3), [[1], [-1]])
    owner = np.arange(natm).repeat(6)
    tesserae = (nuclei[:, None, :] + radius * octahedron).reshape(-1, 3)
    zeta = 4.85 / (radius * np.sqrt(4 * np.pi / 6))

    to_nuclei = distance_matrix(tesserae, nuclei)
    outside = 1 - 0.5 * (sf.erf(zeta * (radius - to_nuclei)) + sf.erf(zeta * (radius + to_nuclei)))
    np.put_along_axis(outside, owner[:, None], 1.0, axis=1)
    switching = np.multiply.reduce(outside, axis=1)
    keep = switching > 1e-10
    tesserae, to_nuclei, switching = tesserae[keep], to_nuclei[keep], switching[keep]

    with np.errstate(invalid="ignore", divide="ignore"):
        rij = distance_matrix(tesserae, tesserae)
        coulomb = np.nan_to_num(sf.erf(zeta * rij / np.sqrt(2)) / rij)
    coulomb += np.diagflat(zeta * np.sqrt(2 / np.pi) / switching)
    potential = (sf.erf(zeta * to_nuclei) / to_nuclei) @ charges
    apparent = scipy.linalg.lu_solve(scipy.linalg.lu_factor(coulomb), -potential)
    return 332.06 * 0.5 * (epsilon - 1) / (epsilon + 0.5) * (apparent @ potential)


def kirkwood_reaction_field(r, ε_in=2.0, ε_out=80.0, terms=12):
    q = np.array([(-1) ** k * (0.3 + 0.05 * k) for k in range(len(r))])
    r = r - (r.max(axis=0) + r.min(axis=0)) / 2
    ρ = np.sqrt(np.sum(r * r, 1))
    a = np.linalg.norm(ρ, 8) + 1.0  # a smooth outer radius
    ρρ = ρ[:, None] @ ρ[None, :]
    cosθ = r @ r.T / ρρ
    ΔG = 0
    for n in range(terms):
        factor = (n + 1) * (ε_in - ε_out) / (ε_in * (n * ε_in + (n + 1) * ε_out))
        ΔG += factor / a * (q @ ((ρρ / a**2) ** n * sf.eval_legendre(n, cosθ)) @ q)
    return 166.03 * ΔG


# ======== polarizable models ========


def relaxed_shell_model(cores, spring=30.0, shell_charge=-1.2):
    ions = len(cores)
    net = np.where(np.arange(ions) & 1, 1.0, -1.0)
    charge = np.hstack((net - shell_charge, np.repeat(shell_charge, ions)))
    coupling = charge[:, None] * charge * np.tile(1 - np.identity(ions), (2, 2))

    def energy_and_gradient(flat):
        shift = flat.reshape(ions, 3)
        sites = np.concatenate((cores, cores + shift))
        d = sites[:, None] - sites
        softened = np.sum(d**2, axis=2) + 0.3
        pair = coupling / np.sqrt(softened)
        gradient = spring * shift - np.sum((pair / softened)[ions:, :, None] * d[ions:], axis=1)
        return 0.5 * pair.sum() + 0.5 * spring * flat @ flat, gradient.ravel()

    result = scipy.optimize.minimize(
        energy_and_gradient, np.zeros(cores.size), jac=True, method="L-BFGS-B", tol=1e-14
    )
    return result.fun


def many_body_dispersion(xyz, alpha=0.25, omega=0.7, beta=1.1):
    N = len(xyz)
    Rs = xyz[:, None, :] - xyz[None, :, :]
    dists = np.sqrt(np.sum(Rs**2, -1) + np.diag(N * [1e10]))
    damping = scipy.stats.logistic.cdf(dists, loc=beta, scale=beta / 6)
    T = -3 * Rs[:, :, :, None] * Rs[:, :, None, :] + dists[:, :, None, None] ** 2 * np.eye(3)
    T *= (damping / dists**5)[:, :, None, None]
    T[range(N), range(N)] = 0
    C = omega**2 * (np.eye(3 * N) + alpha * T.transpose(0, 2, 1, 3).reshape(3 * N, -1))
    return 627.5 * (np.trace(scipy.linalg.sqrtm(C)).real / 2 - 3 * N * omega / 2)


def split_charge_transfer(pos, bond_cutoff=2.0):
    n = pos.shape[0]
    electronegativity = np.choose(np.arange(n) % 3, [5.3, 4.5, 8.7])
    r = scipy.spatial.minkowski_distance(pos[:, None], pos[None])
    shielded = 14.4 / np.cbrt(r**3 + 0.8**-3)
    donors, acceptors = np.nonzero(np.triu(r < bond_cutoff, k=1))
    incidence = scipy.sparse.lil_matrix((n, len(donors)))
    incidence[donors, np.arange(len(donors))] = 1
    incidence[acceptors, np.arange(len(donors))] = -1
    incidence = incidence.tocsc()
    softness = 0.4 * (1 - r[donors, acceptors] / bond_cutoff) ** 2  # square root of the bond capacitance

    def matvec(p):
        return p + softness * (incidence.T @ (shielded @ (incidence @ (softness * p))))

    drive = -softness * incidence.T.dot(electronegativity)
    hessian = scipy.sparse.linalg.LinearOperator((len(drive),) * 2, matvec=matvec, dtype=float)
    transfer, info = scipy.sparse.linalg.cg(hessian, drive, rtol=1e-12, maxiter=300)
    if info != 0:
        raise RuntimeError("charges did not converge")
    return -0.5 * transfer.dot(drive)


# ======== tight binding ========


def slater_koster_wire(basis, period=4.2, nk=3):
    Es, Ep = -2.99, 3.71
    hop = {"sss": -5.0, "sps": 4.7, "pps": 5.5, "ppp": -1.55}
    nat = len(basis)
    H = {cell: np.zeros((nat, 4, nat, 4)) for cell in (0, 1)}
    repulsion = 0.0
    for cell, block in H.items():
        for i in range(nat):
            for j in range(nat) if cell else range(i):
                d = basis[j] + (0, 0, cell * period) - basis[i]
                r = (d @ d) ** 0.5
                if not 0.1 < r < 3.0:
                    continue
                lmn = d / r
                radial = (1.2 / r) ** 2 * np.exp(-((r / 1.8) ** 6.5))
                sk = np.empty((4, 4))
                sk[0, 0] = hop["sss"]
                sk[0, 1:] = hop["sps"] * lmn
                sk[1:, 0] = -sk[0, 1:]
                sk[1:, 1:] = (hop["pps"] - hop["ppp"]) * lmn * lmn[:, None] + hop["ppp"] * np.eye(3)
                block[i, :, j, :] = radial * sk
                repulsion += 6.0 * radial**2
    onsite = scipy.linalg.block_diag(*nat * [np.diag([Es, Ep, Ep, Ep])])
    bands = []
    for k in (np.arange(nk) + 0.5) * np.pi / nk:
        Hk = np.zeros((4 * nat, 4 * nat), dtype=complex)
        for cell in H:
            Hk += np.exp(1j * k * cell) * H[cell].reshape(Hk.shape)
        bands.append(np.linalg.eigh(onsite + Hk + Hk.conjugate().T).eigenvalues)
    return 2 * np.mean(np.array(bands)[:, : 2 * nat], axis=0).sum() + repulsion


def haydock(hamiltonian, site, levels):
    u, previous, b = np.eye(1, len(hamiltonian), site)[0], 0.0, 0.0
    for _ in range(levels):
        w = hamiltonian.dot(u)
        a = u.dot(w)
        yield a, b
        w -= a * u + b * previous
        b = np.sqrt(w.dot(w))
        u, previous = w / b, u


def recursion_method_band_energy(positions, levels=4, smearing=0.25):
    r = scipy.spatial.distance.cdist(positions, positions, metric="minkowski", p=2)
    decay = np.exp(-2.2 * (r - 1.2), where=r > 0, out=np.zeros(r.shape))
    cohesion = 0.11 * np.sum(decay**2.5)
    for site in range(len(positions)):
        a, b = map(np.array, zip(*haydock(-decay, site, levels)))
        poles, vectors = scipy.linalg.eigh_tridiagonal(a, b[1:])
        cohesion += 2 * np.sum(vectors[0] ** 2 * poles * sf.ndtr(-poles / smearing))
    return cohesion


def purified_density_matrix(geom, verbose=False):
    # Palser-Manolopoulos, half-filled pi system
    nb = len(geom)
    nocc = nb // 2
    r2 = np.sum((geom[:, np.newaxis] - geom) ** 2, axis=2)
    F = -1.2 * np.exp2(-r2)
    F[np.eye(nb) == 1] = [-2.5 if k < nocc else 2.5 for k in range(nb)]
    I = np.identity(nb)  # noqa: E741
    radii = abs(F).sum(1) - abs(F.diagonal())
    emin, emax = min(F.diagonal() - radii), max(F.diagonal() + radii)
    mu = F.trace() / nb
    P = min(nocc / (emax - mu), (nb - nocc) / (mu - emin)) / nb * (mu * I - F) + nocc / nb * I
    for cycle in range(100):
        P2 = P @ P
        P3 = P2 @ P
        if np.allclose(P, P2, rtol=0, atol=1e-7):
            P = 3 * P2 - 2 * P3
            break
        c = np.trace(P2 - P3) / np.trace(P - P2)
        P = ((1 + c) * P2 - P3) / c if c >= 0.5 else ((1 - 2 * c) * P + (1 + c) * P2 - P3) / (1 - c)
        if verbose:
            print("cycle {:3d}  c = {:.6f}".format(cycle, c))
    else:
        raise ArithmeticError("purification failed")
    return 2 * np.tensordot(P, F)


# ======== metals ========

_meam = SimpleNamespace(Ec=3.54, re=1.25, alpha=5.1, A=1.07, cmin=0.8, cmax=2.8, rc=2.6, delr=0.3)
_meam.beta, _meam.t = np.array([3.63, 2.2, 6.0, 2.2]), np.array([3.14, 2.49, 2.95])


def _fcut(x):
    return (1 - (1 - np.fmin(np.fmax(x, 0.0), 1.0)) ** 4) ** 2


def screened_modified_embedded_atom(x):
    p = _meam
    n = len(x)
    d = np.broadcast_to(x, (n, n, 3)) - np.reshape(x, (n, 1, 3))
    r2 = np.sum(d * d, -1) + 100.0 * np.eye(n)
    r = np.sqrt(r2)

    xik, xkj = r2[:, None, :] / r2[:, :, None], r2[None, :, :] / r2[:, :, None]
    denominator = 1 - (xik - xkj) ** 2
    C = np.full_like(denominator, p.cmax)
    np.divide(2 * (xik + xkj) - (xik - xkj) ** 2 - 1, denominator, out=C, where=denominator > 1e-9)
    S = _fcut((C - p.cmin) / (p.cmax - p.cmin)).prod(-1) * _fcut((p.rc - r) / p.delr)

    u = d / np.atleast_3d(r)
    w0, w1, w2, w3 = S * np.exp(-p.beta[:, None, None] * (r / p.re - 1))
    dipole = np.einsum("ij,ija->ia", w1, u)
    quadrupole = np.einsum("ij,ija,ijb->iab", w2, u, u, optimize=True)
    octupole = np.einsum("ij,ija,ijb,ijc->iabc", w3, u, u, u)
    angular = [
        (dipole**2).sum(1),
        (quadrupole**2).sum((1, 2)) - w2.sum(1) ** 2 / 3,
        (octupole**2).sum((1, 2, 3)) - 0.6 * (np.einsum("iabb->ia", octupole) ** 2).sum(1),
    ]
    rho = w0.sum(1) * 2 * sf.expit(np.dot(p.t, angular) / w0.sum(1) ** 2) / 12
    astar = p.alpha * (r / p.re - 1)
    return p.Ec * (p.A * sf.xlogy(rho, rho).sum() - np.sum(S * (1 + astar) * np.exp(-astar)) / 12)


KNOTS = [0.0, 1.0, 1.35, 1.9, 2.4]
PAIR_CUBICS = [90.0, 6.5, -0.9, 0.12]
DENSITY_CUBICS = [0.0, 1.5, 0.8, 0.35]
ecomp = {}


def knot_sum(coef, r):
    s = 0.0
    for k in range(bisect.bisect_right(KNOTS, r), len(KNOTS)):
        s += coef[k - 1] * (KNOTS[k] - r) ** 3
    return s


def finnis_sinclair_cubic_knots(positions):
    global ecomp
    n = len(positions)
    x = array.array("d", positions.flat)
    rho = [0.0] * n
    dr = [None] * 3
    epair = eembed = 0.0
    for i in range(0, 3 * n, 3):
        for j in range(0, i, 3):
            rsq = 0.0
            for c in range(3):
                dr[c] = x[i + c] - x[j + c]
                if math.fabs(dr[c]) > KNOTS[-1]:
                    break
                rsq += dr[c] * dr[c]
            else:
                r = math.sqrt(rsq)
                epair += knot_sum(PAIR_CUBICS, r)
                f = knot_sum(DENSITY_CUBICS, r)
                rho[i // 3] += f
                rho[j // 3] += f
    for value in rho:
        eembed += value and -math.sqrt(value) + 3.5e-4 * value * value
    ecomp = {"pair": round(epair, 6), "embed": round(eembed, 6)}
    return epair + eembed


def faceted_nanoparticle(points, surface_energy=0.8, bulk_modulus=1.5, atomic_volume=0.4):
    """A droplet model: facets, compression and a square-root bond count."""
    hull = ConvexHull(points)
    a, b, c = np.rollaxis(points[hull.simplices], 1)
    normals = np.cross(b - a, c - a)
    cubic_anisotropy = np.sum(normals**4, axis=1) / np.sum(normals**2, axis=1) ** 2
    facets = 0.5 * np.linalg.norm(normals, axis=1) * (1 + 0.1 * cubic_anisotropy)
    strain = (len(points) * atomic_volume / hull.volume) ** (2 / 3) - 1
    ratio = scipy.spatial.distance.pdist(points) / 1.5
    coordination = scipy.spatial.distance.squareform(1 / (1 + ratio**6)).sum(0)
    compression = 9 / 8 * bulk_modulus * hull.volume * strain**2
    return surface_energy * facets.sum() + compression - 0.5 * np.sqrt(coordination / 12).sum()


# ======== colloids ========


class Interaction(abc.ABC):
    @abc.abstractmethod
    def at_gap(self, h): ...

    def __add__(self, other):
        return Combined(self, other)

    def energy(self, centres, diameter=0.6):
        gaps = scipy.spatial.distance.pdist(centres) - diameter
        if (gaps <= 0).any():
            return float("inf")
        return np.frompyfunc(self.at_gap, 1, 1)(gaps).astype(np.float64).sum()


class Combined(Interaction):
    def __init__(self, *parts):
        self.parts = parts

    def at_gap(self, h):
        return sum(part.at_gap(h) for part in self.parts)


class Hamaker(Interaction):
    def at_gap(self, h, constant=5.0, radius=0.3):
        s = (2 + h / radius) ** 2
        return -constant / 6 * (2 / (s - 4) + 2 / s + math.log1p(-4 / s))


class DerjaguinDoubleLayer(Interaction):
    def at_gap(self, h, kappa=3.0, radius=0.3):
        def plates(z):
            return 12.0 * (1 - math.tanh(kappa * z / 2))

        integral, _ = scipy.integrate.quad(plates, h, h + 10.0, epsabs=1e-11)
        return math.pi * radius * integral


def capillary_bridge_network(grains, radius=0.3, wetting_angle=20.0, kT=0.05):
    # liquid collects on the shortest set of necks that connects the cluster
    gaps = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(grains) - 2 * radius)
    necks = scipy.sparse.csgraph.minimum_spanning_tree(gaps).data
    adhesion = -2 * np.pi * radius * np.cos(np.radians(wetting_angle))
    bridges = adhesion * (np.hypot(necks, 0.5) - necks)

    # superparamagnetic cores in a vertical field, Langevin moments
    reduced_field = 2.0 + 0.3 * grains[:, 2].clip(-3, None)
    moment = 1 / np.tanh(reduced_field) - 1 / reduced_field
    magnetic = -kT * np.log(np.sinh(reduced_field) / reduced_field).sum()
    for shift in range(1, len(grains)):
        dx, dy, dz = np.unstack(grains - np.roll(grains, shift, 0), axis=1)
        polar = np.arctan(np.hypot(dx, dy) / dz)
        pair = moment * np.roll(moment, shift) * (1 - 3 * np.cos(polar) ** 2)
        magnetic += 0.25 * np.sum(pair / (dx**2 + dy**2 + dz**2) ** 1.5)
    return bridges.sum() + magnetic


# ======== descriptors with a small regression ========


def remember_last_geometry(method):
    @functools.wraps(method)
    def wrapper(self, positions):
        if self._positions is None or not np.array_equal(self._positions, positions):
            self._value = method(self, positions)
            self._positions = positions.copy()
        return self._value

    return wrapper


class SmoothOverlapModel:
    _positions = _value = None

    def __init__(self, n_max=3, l_max=2, cutoff=3.0, width=0.5):
        nodes, weights = np.polynomial.legendre.leggauss(8)
        self.grid = cutoff * (nodes + 1) / 2
        raw = np.vander(1 - self.grid / cutoff, n_max + 2, increasing=True)[:, 2:]
        measure = self.grid * np.sqrt(weights)
        self.projector = np.linalg.qr(raw * measure[:, None])[0] * measure[:, None]
        self.l_max, self.cutoff, self.alpha = l_max, cutoff, 0.5 / width**2
        self.sparse_points = self.spectra(helix(6, 1.6, 0.35))
        self.weights = np.linalg.pinv(self.kernel(self.sparse_points), 1e-3) @ np.linspace(-3.0, -4.0, 6)

    def spectra(self, positions):
        rows = []
        for centre in range(len(positions)):
            shell = positions[np.setdiff1d(np.arange(len(positions)), centre)] - positions[centre]
            r = np.linalg.norm(shell, axis=1, keepdims=True)
            cosines = (shell / r) @ (shell / r).T
            envelope = np.exp(-self.alpha * (r - self.grid) ** 2 - (r / self.cutoff) ** 8)
            argument = 2 * self.alpha * r * self.grid
            row = []
            for ell, unit in enumerate(np.eye(self.l_max + 1)):
                c = (envelope * sf.ive(ell + 0.5, argument) / np.sqrt(argument)) @ self.projector
                power = c.T @ np.polynomial.legendre.legval(cosines, unit) @ c
                row.extend(power[np.triu_indices_from(power)])
            rows.append(np.divide(row, np.linalg.norm(row)))
        return np.array(rows)

    def kernel(self, spectra):
        return np.inner(spectra, self.sparse_points) ** 4

    @remember_last_geometry
    def energy(self, positions):
        return float(self.kernel(self.spectra(positions)).sum(0) @ self.weights)


def fit_invariant_polynomial():
    def features(geometry):
        morse = [math.exp(-math.dist(a, b) / 1.5) for a, b in itertools.combinations(geometry, 2)]
        invariants = [
            statistics.fmean(morse),
            statistics.geometric_mean(morse),
            math.sqrt(statistics.fmean(y * y for y in morse)),
            scipy.stats.moment(morse, 3),
        ]
        products = itertools.combinations_with_replacement([1.0] + invariants, 2)
        return np.array([a * b for a, b in products])

    generator = np.random.default_rng(11)
    geometries = [generator.uniform(0, 2.4, (generator.integers(5, 15), 3)) for _ in range(40)]
    design = np.array([features(g) for g in geometries])
    targets = [-np.exp(-((scipy.spatial.distance.pdist(g) - 1.3) ** 2)).mean() for g in geometries]
    scaler = scipy.stats.iqr(design, axis=0) + 1e-3
    design /= scaler
    ridge = scipy.linalg.solve(design.T @ design + 1e-2 * np.eye(15), design.T @ targets, assume_a="pos")
    return lambda geometry: len(geometry) * np.vdot(features(geometry) / scaler, ridge)


# ======== surface science ========


class GridSurface:
    """An adsorption energy scanned over one surface cell, with image charges in the metal."""

    def __init__(self, a=2.55):
        self.a = a
        u, z = np.linspace(0, 1, 13), np.linspace(0.5, 7.0, 40)
        U, V, Z = np.meshgrid(u, u, z, indexing="ij", sparse=True)
        height = 1.9 + 0.08 * (np.cos(2 * np.pi * U) + np.cos(2 * np.pi * V))
        scan = 0.3 * np.expm1(-1.1 * (Z - height)) ** 2 - 0.3
        self.scan = scipy.interpolate.RegularGridInterpolator(
            (u, u, z), scan, bounds_error=False, fill_value=0
        )

    def adsorption_energy(self, molecule):
        placed = np.copy(molecule)
        placed[:, :2] += (0.37, 0.59)
        placed[:, 2] += 1.7 - np.amin(placed[:, 2])
        mirror = placed * [1, 1, -1]
        q = np.resize([0.2, -0.2], len(placed))
        image = -7.2 * q @ (1 / distance_matrix(placed, mirror)) @ q
        lateral, _ = np.modf(placed[..., :2] / self.a + 10)
        return self.scan(np.insert(lateral, 2, placed[:, 2], axis=1)).sum() + image


def registry_dependent_interlayer(flake, z0=1.25, decay=3.0, delta=0.58):
    """Kolmogorov-Crespi form between the two halves of a stack, with normals from local plane fits."""
    polynomial = np.poly1d([4.933, 12.29, 15.71])
    taper = np.polynomial.Polynomial([1, 0, 0, 0, -35, 84, -70, 20], domain=[0, 5.0], window=[0, 1])

    def normal(index):
        offsets = flake - flake[index]
        weights = np.exp(-0.5 * np.einsum("ij,ij->i", offsets, offsets))
        values, vectors = np.linalg.eig(np.cov(offsets.T, aweights=weights) + np.diag([0.0, 0.6, 0.9]))
        return vectors[:, values.argmin()].real

    normals = {index: normal(index) for index in range(len(flake))}
    lower, upper = np.array_split(np.lexsort(flake.T[::-1]), 2)
    millielectronvolts = 0.0
    for i, j in itertools.product(lower, upper):
        bond = flake[j] - flake[i]
        r = np.linalg.norm(bond)
        transverse = np.array([r**2 - np.dot(normals[k], bond) ** 2 for k in (i, j)]) / delta**2
        overlap = 3.03 + np.sum(polynomial(transverse) * np.exp(-transverse))
        millielectronvolts += taper(min(r, 5.0)) * (
            np.exp(decay * (z0 - r)) * overlap - 10.24 * (z0 / r) ** 6
        )
    return millielectronvolts


ENERGIES = {
    "gay_berne_main_chain": gay_berne_main_chain,
    "supercoiled_plasmid": supercoiled_plasmid,
    "rouse_modes_in_a_tube": rouse_modes_in_a_tube,
    "structure_based_protein": structure_based_protein,
    "diblock_particle_field": diblock_particle_field,
    "boltzmann_inversion": BoltzmannInversion.evaluate,
    "ambiguous_distance_restraints": ambiguous_distance_restraints,
    "residual_dipolar_couplings": residual_dipolar_couplings,
    "small_angle_scattering_restraint": small_angle_scattering_restraint,
    "path_collective_variable": path_collective_variable,
    "backbone_correction_map": BackboneCorrectionMap(),
    "alchemical_soft_core": alchemical_soft_core.total,
    "accessible_surface_solvation": accessible_surface_solvation,
    "conductor_like_screening": conductor_like_screening,
    "kirkwood_reaction_field": kirkwood_reaction_field,
    "relaxed_shell_model": relaxed_shell_model,
    "many_body_dispersion": many_body_dispersion,
    "split_charge_transfer": split_charge_transfer,
    "slater_koster_wire": slater_koster_wire,
    "recursion_method_band_energy": recursion_method_band_energy,
    "purified_density_matrix": purified_density_matrix,
    "screened_modified_embedded_atom": screened_modified_embedded_atom,
    "finnis_sinclair_cubic_knots": finnis_sinclair_cubic_knots,
    "faceted_nanoparticle": faceted_nanoparticle,
    "charged_colloid_suspension": (Hamaker() + DerjaguinDoubleLayer()).energy,
    "capillary_bridge_network": capillary_bridge_network,
    "smooth_overlap_regression": SmoothOverlapModel().energy,
    "invariant_polynomial_regression": fit_invariant_polynomial(),
    "gridded_adsorption_surface": GridSurface().adsorption_energy,
    "registry_dependent_interlayer": registry_dependent_interlayer,
}
