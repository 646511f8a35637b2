"""Functions that move entries, that are linear, or that give only indices."""

from typing import Any

import numpy as np
import scipy.fft
import scipy.integrate
import scipy.linalg
import scipy.ndimage
import torch

from mlpot.tracer.tables.elementwise import Operation

# These return views, which see later writes to the original and pass their own writes on to it.
VIEWS: dict[Any, Operation] = {
    np.reshape: lambda a, shape: a.reshape(shape if isinstance(shape, int | torch.SymInt) else tuple(shape)),
    np.ravel: lambda a: a.reshape(-1),
    np.transpose: lambda a, axes=None: a.permute(tuple(reversed(range(a.ndim))) if axes is None else axes),
    np.matrix_transpose: lambda a: a.mT,
    np.swapaxes: lambda a, axis1, axis2: a.transpose(axis1, axis2),
    np.moveaxis: lambda a, source, destination: a.movedim(source, destination),
    np.diagonal: lambda a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2),
    np.squeeze: lambda a, axis=None: a.squeeze() if axis is None else a.squeeze(axis),
    np.broadcast_to: lambda a, shape: a.broadcast_to((shape,) if isinstance(shape, int) else shape),
    np.atleast_1d: lambda a: torch.atleast_1d(a),
    np.atleast_2d: lambda a: torch.atleast_2d(a),
}

_ALL = tuple(range(8))
# Each with the positions of the arguments whose entries it moves. The real function does the moving.
REARRANGEMENTS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys([np.reshape, np.ravel, np.expand_dims, np.rollaxis, np.resize, np.atleast_3d], (0,)),
    **dict.fromkeys([np.roll, np.flip, np.fliplr, np.flipud, np.rot90, np.repeat, np.tile, np.pad], (0,)),
    **dict.fromkeys([np.take, np.delete, np.diag, np.diagflat, np.dstack, np.block], (0,)),
    **dict.fromkeys([np.split, np.array_split, np.hsplit, np.vsplit], (0,)),
    **dict.fromkeys([np.fft.fftshift, np.fft.ifftshift, np.lib.stride_tricks.sliding_window_view], (0,)),
    **dict.fromkeys([np.meshgrid, np.broadcast_arrays, scipy.linalg.block_diag, scipy.linalg.toeplitz], _ALL),
    **dict.fromkeys([np.compress, np.extract, np.choose], (1,)),
    scipy.linalg.circulant: (0,),
    np.append: (0, 1),
    np.insert: (0, 2),
}

# Linear in whichever one argument is traced. The real function gives their matrix.
LINEAR = {
    np.gradient,
    np.polyfit,
    scipy.fft.dct,
    scipy.fft.idct,
    scipy.fft.dst,
    scipy.integrate.simpson,
    scipy.integrate.cumulative_trapezoid,
    scipy.ndimage.gaussian_filter,
    scipy.ndimage.gaussian_filter1d,
    scipy.ndimage.laplace,
    scipy.ndimage.convolve,
    scipy.ndimage.map_coordinates,
}

# These only look at values, so there is nothing to gain from tracing their source.
INDICES = {
    *(np.nonzero, np.flatnonzero, np.argwhere, np.argpartition, np.lexsort, np.digitize),
    *(np.isclose, np.allclose, np.array_equal, np.isin),
}
