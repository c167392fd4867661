"""Two processes of one distributed job, connected over loopback."""

import socket
import subprocess


def start_process_pair(make_command, **popen_options):
    """Starts `make_command(address, rank)` for ranks "0" and "1", and returns the processes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    return [subprocess.Popen(make_command(address, rank), **popen_options) for rank in "01"]


def run_process_pair(make_command):
    """Runs `make_command(address, rank)` for both ranks, and returns their standard outputs."""
    processes = start_process_pair(make_command, stdout=subprocess.PIPE, text=True)
    try:
        outputs = [process.communicate(timeout=480)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return [
        "".join(line for line in output.splitlines(keepends=True) if "[Gloo]" not in line)
        for output in outputs
    ]


def join_process_pair(address, rank, **options):
    """Initialises `jax.distributed` as `rank` of 2, with two CPU devices. Binds only loopback."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    options |= {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, int(rank), **options)
