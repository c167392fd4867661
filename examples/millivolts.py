"""Quantities: train on millivolts, evaluate on volts, and predict with the unit."""

import brainunit as u
import numpy as np
import optax
from flax import nnx

import ratioflax as rf

stimulus = np.random.default_rng(0).uniform(-1, 1, (256, 1))
amplitude = 20 * np.exp(stimulus[:, 0]) * u.mV

loss = rf.get_loss("lpre", link="exp", offset=0.1 * u.mV).centered(amplitude)
state = rf.create_state(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.adam(0.05))
state, _ = rf.fit(state, loss, {"inputs": stimulus, "targets": amplitude}, steps=300)

print(rf.evaluate(state, loss, {"inputs": stimulus, "targets": amplitude.to(u.volt)})["mape"])
print(resting_amplitude := rf.predict(state, loss, np.zeros((1, 1)))[0, 0])
assert abs(resting_amplitude - 20 * u.mV) < 0.1 * u.mV
