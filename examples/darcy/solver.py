"""Generates a Darcy flow dataset: `python solver.py FILE [FIELD_COUNT] [GRID_SIZE] [SEED]`.

The pressure u solves −div(a grad u) = 1 on the unit square, and is 0 on its boundary. The
permeability a is 12 where the input is 1, and 3 where it is 0.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import fft, sparse
from scipy.sparse.linalg import spsolve


def generate_medium(rng, grid_size):
    """Returns a random binary medium: a smooth Gaussian random field, thresholded at 0."""
    wavenumbers = np.pi * np.arange(grid_size)
    spectrum = 1 / (wavenumbers[:, None] ** 2 + wavenumbers**2 + 9)
    spectrum[0, 0] = 0
    return fft.idctn(spectrum * rng.normal(size=(grid_size, grid_size)), norm="ortho") > 0


def solve_pressure(permeability):
    """Solves for u at (i/n, j/n) by finite differences. Index 0 of each axis is on the boundary."""
    n = len(permeability)
    a = np.pad(permeability, (0, 1), mode="edge")
    difference = n * (sparse.eye(n, n - 1) - sparse.eye(n, n - 1, k=-1))
    gradient_y = sparse.kron(difference, sparse.eye(n - 1))
    gradient_x = sparse.kron(sparse.eye(n - 1), difference)
    a_y = 2 / (1 / a[:-1, 1:-1] + 1 / a[1:, 1:-1])  # harmonic means conserve the flux
    a_x = 2 / (1 / a[1:-1, :-1] + 1 / a[1:-1, 1:])
    matrix = gradient_y.T @ sparse.diags(a_y.ravel()) @ gradient_y
    matrix += gradient_x.T @ sparse.diags(a_x.ravel()) @ gradient_x
    interior = spsolve(matrix.tocsc(), np.ones((n - 1) ** 2))
    return np.pad(interior.reshape(n - 1, n - 1), (1, 0))


def write_dataset(path, field_count=1000, grid_size=32, seed=0):
    rng = np.random.default_rng(seed)
    media = np.array([generate_medium(rng, grid_size) for _ in range(field_count)], np.float32)
    pressures = np.array([solve_pressure(3 + 9 * medium) for medium in media], np.float32)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, inputs=media[..., None], targets=pressures[..., None])
    print(f"Wrote {field_count:,} fields of {grid_size} × {grid_size} to {path}")


if __name__ == "__main__":
    write_dataset(sys.argv[1], *map(int, sys.argv[2:]))
