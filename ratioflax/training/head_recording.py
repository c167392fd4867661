"""Recording a loss's heads on a state, and removing them before a compiled function sees it."""

from collections.abc import Mapping
from dataclasses import replace

from ratioflax.data.batches import Batch, normalize_batch
from ratioflax.data.frames import ColumnNames, get_batch_column_names
from ratioflax.errors import ConfigError
from ratioflax.objective.conversion import ObjectiveLike, convert_to_objective
from ratioflax.objective.core import Objective, get_output_heads
from ratioflax.objective.output_heads import OutputHead
from ratioflax.objective.recorded_heads import RecordedHeads
from ratioflax.training.state import FlaxState, TrainState
from ratioflax.utils.pytrees import is_traced


def record_heads[State: FlaxState](
    state: State, loss: ObjectiveLike, batch: Batch | None = None
) -> State:
    """Records a loss's heads on a state, as `fit` does, for training in a traced loop.

    Args:
        state: From `create_state`.
        loss: The loss that the state is trained on.
        batch: A training batch. It tells whether there is a `scale`, and any data frame's columns,
            which `predict` then checks. Without it, the state keeps what it has recorded of those.

    Returns:
        The state with `heads` as pytree metadata. Its arrays are those of `state`.

    Raises:
        ConfigError: If `state` is a plain Flax state, or `loss` is traced.

    Examples:
        >>> import optax
        >>> from flax import linen
        >>> state = rf.create_state(linen.Dense(1), optax.sgd(0.1), jnp.zeros((1, 4)))
        >>> state = rf.record_heads(state, rf.get_loss("lpre", link="exp", output_scale=250))
        >>> rf.predict(state, None, jnp.zeros((1, 4))).tolist()
        [[250.0]]
    """
    if not isinstance(state, TrainState):
        raise ConfigError(
            f"A {type(state).__name__} has no field for heads. Create the state with "
            "rf.create_state, or pass the loss to predict and evaluate."
        )
    objective = convert_to_objective(loss)
    if not objective.terms or is_traced(get_output_heads(objective)):
        raise ConfigError(f"record_heads needs a loss whose values are known, but got {loss!r}.")
    previous = state.heads or RecordedHeads(())
    recorder = HeadRecorder(objective, previous.column_names)
    if batch is not None:
        column_names = get_batch_column_names(batch, previous.column_names)
        return replace_heads(state, recorder.get_heads(normalize_batch(batch), column_names))
    heads, old_heads = recorder.heads.heads, previous.heads
    if len(heads) == len(old_heads) and all(map(OutputHead.is_equivalent, heads, old_heads)):
        return replace_heads(state, replace(previous, problem=None))
    has_same_targets = [x.selector for x in heads] == [x.selector for x in old_heads]
    has_scale = previous.has_scale if has_same_targets else None
    return replace_heads(state, replace(recorder.heads, has_scale=has_scale))


def replace_heads[State: FlaxState](state: State, heads: RecordedHeads | None) -> State:
    """Returns the state with `heads`, unless it is a plain Flax state."""
    if not isinstance(state, TrainState) or state.heads is heads:
        return state
    copy = object.__new__(type(state))  # `replace` would take longer than a small training step
    vars(copy).update(vars(state), heads=heads)
    return copy


def split_heads[State: FlaxState](state: State) -> tuple[State, RecordedHeads | None]:
    """Returns the state without its heads, so that they recompile nothing, and the heads."""
    return replace_heads(state, None), state.heads if isinstance(state, TrainState) else None


def resolve_objective(heads: RecordedHeads | None, objective: Objective) -> Objective:
    """Returns the objective for inference on a state with `heads`."""
    if heads is not None:
        return heads.resolve_objective(objective)
    if not objective.terms:
        raise ConfigError(
            "None stands for the state's recorded heads, but it has none: it is untrained, a plain "
            "Flax state, or was trained only under jit. Pass the loss that it was trained on, or "
            "call rf.record_heads(state, loss)."
        )
    return objective


class HeadRecorder:
    """Describes the heads of an objective, for the batches that it is trained on.

    Attributes:
        heads: The latest result of `get_heads`. Before the first, what the objective alone says.
    """

    def __init__(self, objective: Objective, column_names: ColumnNames | None = None) -> None:
        self._heads = get_output_heads(objective).heads
        self.heads = RecordedHeads(self._heads, column_names=column_names)
        self._batch_description: object = None

    def check_scale(self, previous: RecordedHeads | None, batch: Batch) -> None:
        """Raises `ConfigError` if training continues on the same heads, but `scale` has changed."""
        if previous is not None and (previous is self.heads or previous.has_same_links(self.heads)):
            hint = "If the change is intended, call rf.record_heads(state, loss, batch) first."
            previous.require_same_scale(batch, hint)

    def get_heads(self, batch: Batch, column_names: ColumnNames | None) -> RecordedHeads:
        """Returns the heads for a normalised batch, which may contain only shapes."""
        scale = batch.get("scale")
        description = tuple(scale) if isinstance(scale, Mapping) else scale is None, column_names
        if description != self._batch_description:
            heads = tuple(head.with_batch(batch) for head in self._heads)
            self.heads = RecordedHeads(heads, column_names=column_names).with_scale_from(batch)
            self._batch_description = description
        return self.heads
