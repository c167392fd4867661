"""A Fourier neural operator (Li et al. 2021) for fields on the unit square, at any resolution."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np


def make_cosine_basis(mode_count, grid_size):
    """Returns `[mode_count, grid_size]` cosines at x = i/n: a basis for non-periodic fields."""
    basis = np.cos(np.pi * np.arange(mode_count)[:, None] * np.arange(grid_size) / grid_size)
    basis[1:] *= np.sqrt(2)
    return basis.astype(np.float32)


def encode_positions(grid_size):
    """Returns `[grid_size, grid_size, 1, 4]` positional features, symmetric in x and y."""
    x, y = np.meshgrid(*2 * [np.arange(grid_size) / grid_size])
    sin_x, sin_y = np.sin(np.pi * x), np.sin(np.pi * y)
    features = [x + y - 1, sin_x + sin_y - 1, 2 * sin_x * sin_y - 1, 2 * (x * y == 0)]
    return np.stack(features, axis=-1)[:, :, None].astype(np.float32)


class SpectralLayer(nn.Module):
    """Mixes the channels of each low-frequency mode. For few modes, einsum is faster than FFT."""

    modes: int

    @nn.compact
    def __call__(self, x):
        grid_size, width = len(x), x.shape[-1]
        shape = (self.modes, self.modes, width, width)
        weights = self.param("weights", nn.initializers.normal(0.5 / width**0.5), shape)
        weights = (weights + weights.swapaxes(0, 1)) / 2  # the PDE is symmetric in x and y
        basis = make_cosine_basis(self.modes, grid_size)
        x = jnp.einsum("kh,hwbc->kwbc", basis / grid_size, x)
        x = jnp.einsum("lw,kwbc->klbc", basis / grid_size, x)
        x = jnp.einsum("klbc,klcd->klbd", x, weights)
        x = jnp.einsum("lw,klbc->kwbc", basis, x)
        return jnp.einsum("kh,kwbc->hwbc", basis, x)


class FNO(nn.Module):
    """Maps fields of shape `[batch, n, n, channels]` to fields of shape `[batch, n, n, 1]`."""

    modes: int = 8
    width: int = 16
    depth: int = 4

    @nn.compact
    def __call__(self, fields):
        x = 2 * fields.transpose(1, 2, 0, 3) - 1  # grid axes first, so einsum needs no transposes
        x = nn.Dense(self.width)(x) + nn.Dense(self.width)(encode_positions(len(x)))
        for _ in range(self.depth):
            x += nn.gelu(SpectralLayer(self.modes)(x) + nn.Dense(self.width)(x))
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(x).transpose(2, 0, 1, 3)
