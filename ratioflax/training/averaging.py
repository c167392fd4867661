"""The rates of the exponential moving average (EMA), and schedule-free evaluation parameters."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from ratioflax.utils.pytrees import flatten_tree

# The states of the Optax transformations that emit no update in some calls.
_GATE_CLASSES = (optax.MultiStepsState, optax.ApplyEvery, optax.ApplyIfFiniteState)

# The statistics of the average cover the last `step / 4` batches, and at most about 100.
_STATISTICS_WARMUP_FACTOR, _MIN_STATISTICS_RATE = 4, 0.01


def compute_ema_rates(
    decay: float, params: Any, step: ArrayLike, old_opt_state: object, new_opt_state: object
) -> Any:
    """Returns the weight of each parameter in its average, after the optimiser's call at `step`.

    The weight is 0 if the optimiser emitted no update for that parameter. Otherwise it corrects
    the bias as Adam does, so the average equals the parameter after its first update.
    """
    old_gates, new_gates = (_find_nodes(x, _GATE_CLASSES) for x in (old_opt_state, new_opt_state))
    gates = list(zip(old_gates, new_gates, strict=True))
    masked_paths = [_find_masked_paths(gate) for gate, _ in gates]

    @functools.cache
    def compute_rate(gate_indices: tuple[int, ...]) -> Array:
        has_updated, update_count = _count_updates(step, [gates[i] for i in gate_indices])
        rate = (1 - decay) / -jnp.expm1(update_count * math.log(decay))
        return jnp.where(has_updated, rate, 0) if gate_indices else rate

    def get_rate(path: tuple[object, ...], _: Array) -> Array:
        return compute_rate(tuple(i for i, paths in enumerate(masked_paths) if path not in paths))

    return jax.tree.map_with_path(get_rate, params)


def compute_statistics_rate(step: ArrayLike, ema_rates: object) -> Array:
    """Returns a batch's weight in the statistics of the average. It is at least each EMA rate."""
    rates = [_STATISTICS_WARMUP_FACTOR / step, _MIN_STATISTICS_RATE, *jax.tree.leaves(ema_rates)]
    return jnp.minimum(jnp.max(jnp.array(rates)), 1)


def _count_updates(step: ArrayLike, gates: Sequence[tuple[Any, Any]]) -> tuple[Array, Array]:
    """Returns whether a call passed the `gates`, outermost first, and how many calls have."""
    has_updated, update_count = jnp.array(True), jnp.asarray(step)
    for old, new in gates:
        if isinstance(new, optax.MultiStepsState):
            has_updated &= new.gradient_step != old.gradient_step
            update_count = jnp.asarray(new.gradient_step)
        elif isinstance(new, optax.ApplyIfFiniteState):
            has_updated &= new.last_finite
            update_count -= new.total_notfinite
        else:  # `apply_every(k)` counts modulo k
            has_updated &= new.count == 0
            update_count //= old.count + 1
    return has_updated, jnp.maximum(update_count, 1)


def _find_masked_paths(gate: object) -> set[tuple[object, ...]]:
    """Returns the paths of the parameters that `optax.masked` or `partition` hides from a gate."""
    accumulator = getattr(gate, "acc_grads", getattr(gate, "grad_acc", None))
    nodes = jax.tree.leaves_with_path(accumulator, is_leaf=_is_masked)
    return {path for path, node in nodes if _is_masked(node)}


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _find_nodes(tree: object, classes: tuple[type, ...]) -> Iterator[Any]:
    """Yields the named tuples of these `classes` in an optimiser state, outermost first."""
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, classes)):
        if isinstance(node, classes):
            yield node
            yield from _find_nodes(tuple(node), classes)  # type: ignore[arg-type]


def find_schedule_free_states(params: object, opt_state: object) -> list[Any]:
    """Returns the states of the schedule-free optimisers that train all or some of `params`."""
    _, structure = flatten_tree(params)
    nodes = _find_nodes(opt_state, (optax.contrib.ScheduleFreeState,))
    return [node for node in nodes if jax.tree.structure(node.z, _is_masked) == structure]


def compute_schedule_free_params(params: Any, opt_state: object) -> Any:
    """Returns `params`, with the evaluation values of those that have a schedule-free optimiser."""

    def convert_leaf(node: Any, param: Array, z: object) -> object:
        if _is_masked(z):
            return param
        return optax.contrib.schedule_free_eval_params(node._replace(z=z), param)

    for node in find_schedule_free_states(params, opt_state):
        params = jax.tree.map(functools.partial(convert_leaf, node), params, node.z)
    return params


def restart_schedule_free_states(params: object, opt_state: object, condition: ArrayLike) -> Any:
    """Sets each schedule-free optimiser's copy of the parameters to `params`, if `condition`."""
    node_ids = set(map(id, find_schedule_free_states(params, opt_state)))

    def restart_leaf(param: Array, z: Array) -> Array:
        if _is_masked(z) or z.shape != param.shape:
            return z
        return jnp.where(condition, param.astype(z.dtype), z)

    def restart_node(node: Any) -> object:
        if id(node) not in node_ids:
            return node
        return node._replace(z=jax.tree.map(restart_leaf, params, node.z))

    return jax.tree.map(restart_node, opt_state, is_leaf=lambda node: id(node) in node_ids)
