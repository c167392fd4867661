"""`make_train_step`: the compiled training step, for the user's own loop."""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.data.alignment import pad_and_shard_batch
from ratioflax.data.batches import Batch, normalize_batch
from ratioflax.data.frames import align_batch_columns, get_batch_column_names
from ratioflax.errors import ConfigError, DomainError
from ratioflax.objective.conversion import ObjectiveLike, convert_to_training_objective
from ratioflax.objective.core import UNNAMED_TERM, Objective
from ratioflax.parallel.sharding_strategy import Mesh, PartitionSpecs, ShardingStrategy
from ratioflax.training.hardware import start_host_transfer
from ratioflax.training.head_recording import HeadRecorder, replace_heads, split_heads
from ratioflax.training.progress import MAX_CONSECUTIVE_SKIPS, make_consecutive_skips_error
from ratioflax.training.state import FlaxState
from ratioflax.training.state_transfer import shard_state
from ratioflax.training.step.diagnostics import diagnose_batch, require_replicated_objective
from ratioflax.training.step.finite_guard import detect_nonfinite_step, select_if_finite
from ratioflax.training.step.gradient import AxisName, compute_gradient
from ratioflax.training.step.mask_check import reject_terms_that_read_masked_values
from ratioflax.utils.pytrees import is_traced
from ratioflax.utils.validation import require_positive_integers

type StepMetrics = dict[str, Array]

_MULTIPROCESS_CHECK_LAG = 8  # on several hosts, a step's result is read this many calls later
_MAX_PENDING_COUNT = MAX_CONSECUTIVE_SKIPS


@functools.lru_cache(maxsize=64)
def _make_jitted_step(
    strategy: ShardingStrategy,
    specs: PartitionSpecs,
    microbatch_count: int,
    axis_name: AxisName,
    donate: bool,
) -> Callable[[FlaxState, Objective, Batch], tuple[FlaxState, StepMetrics]]:
    is_sharded = strategy.mesh is not None

    def run_step(
        state: FlaxState, objective: Objective, batch: Batch
    ) -> tuple[FlaxState, StepMetrics]:
        objective, batch = objective.at_step(state.step), strategy.constrain_batch(batch)
        gradient = compute_gradient(state, objective, batch, microbatch_count, axis_name)
        new_state, value = gradient.update_state(), gradient.value
        skipped = detect_nonfinite_step(state, new_state, value, is_sharded=is_sharded)
        is_finite = skipped == 0
        metrics = {
            "loss": jnp.where(is_finite | jnp.isinf(value), value, jnp.nan),
            "skipped": skipped,
            **{f"loss/{k}": v.mean for k, v in gradient.totals.items() if k != UNNAMED_TERM},
        }
        return select_if_finite(is_finite, new_state, state), metrics

    partitioned = functools.partial(strategy.call_partitioned, run_step, specs)
    return jax.jit(partitioned, donate_argnums=[0] if donate else [])


def _is_array(value: object) -> bool:
    return type(value) is np.ndarray or isinstance(value, Array)


class _PendingStep(NamedTuple):
    """A dispatched step whose result hasn't been read."""

    skipped: Array
    batch: Batch
    apply_fn: object


class TrainStep:
    """A compiled `(state, batch) -> (state, metrics)`, as returned by `make_train_step`."""

    def __init__(
        self,
        objective: Objective,
        strategy: ShardingStrategy,
        microbatch_count: int,
        axis_name: AxisName,
        donate: bool,
    ) -> None:
        self._objective, self._strategy = objective, strategy
        self._microbatch_count = microbatch_count
        self._options = microbatch_count, axis_name, donate
        self._step = _make_jitted_step(strategy, (), *self._options)
        self._get_last_state: Callable[[], FlaxState | None] = lambda: None
        self._is_validated = axis_name is not None
        self._pending: deque[_PendingStep] = deque()
        self._recorder = HeadRecorder(objective)
        self._had_scale: bool | None = None
        self._consecutive_skip_count = 0

    def __call__[State: FlaxState](self, state: State, batch: Batch) -> tuple[State, StepMetrics]:
        """Takes one step. The metrics are `loss`, each `loss/K`, and `skipped`, which is 0 or 1."""
        strategy, is_last_result = self._strategy, self._get_last_state() is state
        state, heads = split_heads(state)
        column_names = None if heads is None else heads.column_names
        is_plain = type(batch) is dict and all(map(_is_array, batch.values()))
        if not is_plain:
            column_names = get_batch_column_names(batch, column_names)
            batch = align_batch_columns(batch, column_names)
        # The heads stay as they are while a loop passes back its state, with batches of one form.
        has_scale = "scale" in batch if is_plain else None
        keeps_heads = is_last_result and is_plain and has_scale == self._had_scale
        if strategy.mesh is None:
            batch = normalize_batch(batch, is_lazy=False)
        else:
            batch = pad_and_shard_batch(batch, strategy, self._microbatch_count, is_traced(state))
            # Inspecting every leaf takes milliseconds, and the last result is already sharded.
            if not is_last_result:
                if not is_traced(state, batch):
                    state = shard_state(state, strategy)
                self._step = _make_jitted_step(strategy, strategy.get_specs(state), *self._options)
        if not self._is_validated and not is_traced(state, batch, self._objective):
            require_replicated_objective(self._objective, strategy)
            reject_terms_that_read_masked_values(
                state, self._objective, batch, strategy, self._microbatch_count
            )
            self._is_validated = self._diagnose_batch(state, batch) is not None
        if not keeps_heads:
            self._recorder.check_scale(heads, batch)
        self._check_pending_steps(state)
        new_state, metrics = self._step(state, self._objective, batch)
        if not isinstance(skipped := metrics["skipped"], jax.core.Tracer):
            start_host_transfer(skipped)
            self._pending.append(_PendingStep(skipped, batch, state.apply_fn))
            if not keeps_heads:
                heads, self._had_scale = self._recorder.get_heads(batch, column_names), has_scale
        else:  # a traced step must keep the state's structure
            self._had_scale = None
            if heads is not None:
                heads.require_same_heads(self._objective)
        new_state = replace_heads(new_state, heads)
        self._get_last_state = weakref.ref(new_state)
        return new_state, metrics  # type: ignore[return-value]

    def _diagnose_batch(self, state: FlaxState, batch: Batch) -> str | None:
        return diagnose_batch(state, self._objective, batch, self._strategy, self._microbatch_count)

    def _check_pending_steps(self, state: FlaxState) -> None:
        """Raises for a finished step outside the domain, or for too many skipped in succession."""
        while self._pending and self._is_oldest_ready():
            step = self._pending.popleft()
            if not np.asarray(step.skipped) or step.apply_fn != state.apply_fn:
                self._consecutive_skip_count = 0
                continue
            if is_traced(state):
                continue
            self._consecutive_skip_count += 1
            try:
                cause = self._diagnose_batch(state, step.batch)
            except DomainError as error:
                self._pending.clear()
                raise DomainError(f"In an earlier batch, which was skipped: {error}") from None
            if self._consecutive_skip_count >= MAX_CONSECUTIVE_SKIPS:
                self._pending.clear()
                self._consecutive_skip_count = 0
                raise make_consecutive_skips_error(str(cause))

    def _is_oldest_ready(self) -> bool:
        if self._strategy.is_multiprocess:  # all processes must decide alike, whatever their timing
            return len(self._pending) >= _MULTIPROCESS_CHECK_LAG
        # After a skipped step, or with many pending, waiting bounds the delay of an error.
        if self._consecutive_skip_count or len(self._pending) >= _MAX_PENDING_COUNT:
            return True
        return self._pending[0].skipped.is_ready()  # type: ignore[attr-defined,no-any-return]

    def trace(self, state: FlaxState, batch: Batch) -> jax.stages.Traced:
        """Traces the step as a jitted function does, so that `jax.export` accepts it."""
        return jax.jit(self).trace(state, batch)

    def lower(self, state: FlaxState, batch: Batch) -> jax.stages.Lowered:
        """Lowers the step as a jitted function does."""
        return jax.jit(self).lower(state, batch)


def make_train_step(
    loss: ObjectiveLike,
    *,
    mesh: Mesh | None = None,
    shard_parameters: bool = False,
    microbatches: int = 1,
    axis_name: AxisName = None,
    donate: bool = False,
) -> TrainStep:
    """Builds a jitted training step, for `create_state`'s state or a plain Flax `TrainState`.

    The step descends each term's exact weighted mean, however the examples and masks are
    distributed over devices and microbatches. A non-finite step leaves the state unchanged, and
    ten in succession raise `TrainingError`. Data outside a loss's domain raise `DomainError`: at
    once in the first call, and afterwards within a few calls, since those don't wait for the
    device.

    The returned state records the loss's heads. Under `jit` or `scan` a step keeps the state's
    structure, so it records nothing, and raises `ConfigError` if the state has other heads.

    Args:
        loss: An `Objective`, or anything that `get_loss` accepts. Schedules follow `state.step`.
        mesh: Shards the batch over its axis called `data` or `batch`, or else its first. Leaves of
            the state that are already sharded on it stay so. Each process passes its examples.
        shard_parameters: Shards the rest of the state over that axis too (FSDP).
        microbatches: The number of microbatches for gradient accumulation, which saves memory.
        axis_name: The mapped axis, for use inside `jax.pmap` or `jax.shard_map`.
        donate: Donates the buffers of the input state, which can't be used afterwards.

    Returns:
        A function `(state, batch) -> (state, metrics)`, for a batch of arrays of shape `[B, ...]`.
        The metrics are the scalars `loss`, each `loss/K`, and `skipped`, which is 0 or 1.

    Raises:
        ConfigError: If both `mesh` and `axis_name` are set, or `microbatches` isn't positive.

    Examples:
        >>> import optax
        >>> from flax import linen
        >>> batch = {"inputs": jnp.ones((8, 4)), "targets": jnp.full(8, 2.0)}
        >>> state = rf.create_state(linen.Dense(1), optax.sgd(0.1), batch["inputs"])
        >>> step = rf.make_train_step(rf.get_loss("huber_log", link="exp"))
        >>> state, metrics = step(state, batch)
        >>> int(state.step), int(metrics["skipped"])
        (1, 0)
    """
    require_positive_integers(microbatches=microbatches)
    if mesh is not None and axis_name is not None:
        raise ConfigError("Pass a mesh, or an axis_name for pmap and shard_map, but not both.")
    strategy = ShardingStrategy(mesh, shard_parameters)
    return TrainStep(convert_to_training_objective(loss), strategy, microbatches, axis_name, donate)
