"""Initialisation of `jax.distributed` on a TPU pod or a GPU cluster."""

import logging
import os

import jax

logger = logging.getLogger("ratioflax")

_LOOPBACK_PREFIXES = ("127.", "localhost:", "[::1]")


def initialize_distributed(
    coordinator_address: str | None = None,
    process_count: int | None = None,
    process_id: int | None = None,
    *,
    detect: bool = False,
) -> None:
    """Calls `jax.distributed.initialize`, unless it has been called already.

    Under Slurm, JAX assigns one GPU to each task. Here a node's only task gets all of its GPUs.

    Args:
        coordinator_address: The `host:port` of process 0. If it is a loopback address, the
            coordinator binds to no other interface.
        process_count: The number of processes in the job.
        process_id: The index of this process, from 0.
        detect: Whether JAX detects the missing arguments from a TPU pod, Slurm, Open MPI or
            Kubernetes.
    """
    if jax.distributed.is_initialized():
        return
    is_loopback = (coordinator_address or "").startswith(_LOOPBACK_PREFIXES)
    gpu_count = _count_slurm_gpus() if detect and "JAX_LOCAL_DEVICE_IDS" not in os.environ else 0
    jax.distributed.initialize(
        coordinator_address,
        process_count,
        process_id,
        local_device_ids=list(range(gpu_count)) or None,
        cluster_detection_method=None if detect else "deactivate",
        coordinator_bind_address=coordinator_address if is_loopback else None,
    )


def warn_about_idle_gpus() -> None:
    """Logs a warning if this process uses fewer GPUs than Slurm allocated, as is JAX's default."""
    gpu_count, device_count = _count_slurm_gpus(), jax.local_device_count()
    if device_count < gpu_count and jax.process_index() == 0:
        logger.warning(
            f"Each node has {gpu_count} GPUs, but jax.local_device_count()={device_count}. Start a "
            f"task for each GPU (srun --ntasks-per-node={gpu_count}), or pass local_device_ids to "
            "jax.distributed.initialize."
        )


def _count_slurm_gpus() -> int:
    """Returns this node's GPU count if Slurm runs exactly one task per node, and otherwise 0."""
    task_count = os.environ.get("SLURM_NTASKS")
    if task_count is None or task_count != os.environ.get("SLURM_STEP_NUM_NODES"):
        return 0
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible_devices.split(","))
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
