"""Repeatedly kills and resumes a two-process job that reads from Grain.

Usage, in tests/: python -m support.kill_and_resume [KILL_COUNT] [SEED]

Each kill is a SIGKILL of one process, during training or at the start of a save. The job's final
parameters must be bitwise equal to those of an uninterrupted job.

`support.toy_models` initialises JAX's backend, which a worker may do only after
`jax.distributed.initialize`, so the functions import it.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from support import processes

STEPS_PER_KILL = 30
CHECKPOINT_EVERY = 5
BATCH_DELAY_SECONDS = 0.02
HEARTBEAT_TIMEOUT_SECONDS = 10  # JAX's default of 100 would make each kill slow


def make_pipeline(rank):
    import grain

    from support.toy_models import make_data, slice_batch

    data = make_data(200)
    local_indices = grain.MapDataset.range(200)[rank::2].shuffle(seed=rank).repeat().batch(8)
    batches = local_indices.map(lambda indices: slice_batch(data, indices))
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2))


def train_model(data, kill_count, **options):
    import ratioflax as rf
    from support.toy_models import ADAM, LOSS, make_state

    steps = STEPS_PER_KILL * (kill_count + 1)
    return rf.fit(make_state("noisy nnx", ADAM), LOSS, data, steps=steps, **options)[0]


def restore_state(directory):
    import ratioflax as rf
    from support.toy_models import ADAM, make_state

    return rf.restore(directory, make_state("noisy nnx", ADAM))[0]


def run_worker(directory, kill_count, address, rank):
    """Runs one process of the job. Batches are delayed, so that a kill can hit any phase."""
    processes.join_process_pair(address, rank, heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS)

    def delay_batch(batch):
        time.sleep(BATCH_DELAY_SECONDS)
        return batch

    train_model(
        make_pipeline(int(rank)).map(delay_batch),
        int(kill_count),
        checkpoint_dir=directory,
        checkpoint_every=CHECKPOINT_EVERY,
        shard_parameters=True,
    )


def make_worker_command(directory, kill_count):
    """Returns a function from `(address, rank)` to the command line of `run_worker`."""
    command = [sys.executable, "-m", "support.kill_and_resume", "worker"]
    return lambda address, rank: [*command, directory, str(kill_count), address, rank]


def get_latest_started_step(directory):
    """Returns the step of the latest checkpoint, committed or not, or 0 if there is none."""
    return max((int(path.name) for path in directory.glob("[0-9]*")), default=0)


def train_with_kills(directory, kill_count, seed, log_message=lambda message: None):
    """Returns the final state of a job that is killed and restarted `kill_count` times."""
    make_command, rng = make_worker_command(directory, kill_count), random.Random(seed)
    for kill_index in range(kill_count):
        killed_rank = (kill_index + seed) % 2
        kill_step = get_latest_started_step(directory) + CHECKPOINT_EVERY * rng.randint(1, 3)
        workers = processes.start_process_pair(
            make_command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            while get_latest_started_step(directory) < kill_step:
                assert all(worker.poll() is None for worker in workers), "a worker exited early"
                time.sleep(0.002)
            time.sleep(rng.choice([0, rng.uniform(0, 2 * CHECKPOINT_EVERY * BATCH_DELAY_SECONDS)]))
            workers[killed_rank].kill()
            kill_time = time.monotonic()
            assert workers[1 - killed_rank].wait(6 * HEARTBEAT_TIMEOUT_SECONDS) != 0
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        step = get_latest_started_step(directory)
        phase = "after" if (directory / f"{step}/checksums.json").exists() else "during"
        log_message(
            f"Killed process {killed_rank} {phase} the save of step {step}. "
            f"The other process exited after {time.monotonic() - kill_time:.0f} s."
        )
    processes.run_process_pair(make_command)
    return restore_state(directory)


def train_in_single_process(kill_count):
    """Returns the state after the same steps in this process, which agrees up to rounding."""
    batch_pairs = zip(make_pipeline(0), make_pipeline(1), strict=True)
    global_batches = ({key: np.concatenate([a[key], b[key]]) for key in a} for a, b in batch_pairs)
    return train_model(global_batches, kill_count)


def main(kill_count="20", seed="0"):
    from support.toy_models import assert_trees_close

    with tempfile.TemporaryDirectory() as root:
        actual = train_with_kills(
            Path(root, "killed"), int(kill_count), int(seed), lambda text: print(text, flush=True)
        )
        reference_directory = Path(root, "uninterrupted")
        processes.run_process_pair(make_worker_command(reference_directory, kill_count))
        assert_trees_close(actual, restore_state(reference_directory))
    print(f"After {kill_count} kills, the state at step {actual.step} is bitwise equal.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        run_worker(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
