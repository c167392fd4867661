"""GPU assignment under Slurm, with `jax.distributed.initialize` mocked."""

import jax
import pytest

from ratioflax.parallel.initialization import initialize_distributed, warn_about_idle_gpus


def set_slurm_environment(monkeypatch, task_count):
    """Describes a job on 2 nodes with 16 GPUs each."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("SLURM_NTASKS", str(task_count))
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "16")


@pytest.mark.parametrize(("task_count", "expected"), [(2, list(range(16))), (32, None)])
def test_initialize_distributed_assigns_all_gpus_to_single_task(monkeypatch, task_count, expected):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    set_slurm_environment(monkeypatch, task_count)
    initialize_distributed(detect=True)
    assert calls[0]["local_device_ids"] == expected


@pytest.mark.parametrize(("task_count", "expects_warning"), [(2, True), (32, False)])
def test_idle_gpu_warning_needs_one_task_per_node(monkeypatch, caplog, task_count, expects_warning):
    set_slurm_environment(monkeypatch, task_count)
    warn_about_idle_gpus()
    assert ("Each node has 16 GPUs" in caplog.text) == expects_warning
