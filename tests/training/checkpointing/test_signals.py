"""SIGINT and SIGTERM save a checkpoint before they stop `fit`."""

import itertools
import signal
import threading
import time

import pytest

import ratioflax as rf
from ratioflax.training.checkpointing.restore import get_latest_step
from support.toy_models import ADAM, fit_noisy_model, make_data, make_state, split_into_batches

pytestmark = pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")  # the runs are short
BATCHES = split_into_batches(make_data())


def test_sigint_saves_checkpoint_and_restores_handler(tmp_path):
    def send_sigint(record):
        if record["epoch"] == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit_noisy_model(callback=send_sigint, checkpoint_dir=tmp_path, checkpoint_every=1000)
    assert rf.restore(tmp_path, make_state("noisy linen", ADAM))[0].step == 8
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_sigterm_exits_promptly_with_slow_source(tmp_path):
    read_indices, saved_steps = [], []

    def generate_slow_batches():
        for index in itertools.count():
            read_indices.append(index)
            time.sleep(0.15)
            if index == 5:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            yield BATCHES[0]

    def handle_sigterm(*_):
        saved_steps.append(get_latest_step(tmp_path))

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        with pytest.raises(SystemExit, match="143"):
            fit_noisy_model(generate_slow_batches(), checkpoint_dir=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert 1 <= saved_steps[0] <= 7
    assert len(read_indices) < 12


def test_sigint_saves_checkpoint_while_source_is_blocked(tmp_path):
    unblock_source, source_finished = threading.Event(), threading.Event()

    def generate_batches_then_block():
        yield from BATCHES
        time.sleep(0.2)  # long enough for a partial chunk to be dispatched
        yield BATCHES[0]
        signal.raise_signal(signal.SIGINT)
        unblock_source.wait(120)
        source_finished.set()

    with pytest.raises(KeyboardInterrupt):
        fit_noisy_model(generate_batches_then_block(), epochs=1, checkpoint_dir=tmp_path)
    assert not source_finished.is_set()
    assert get_latest_step(tmp_path) > 0
    unblock_source.set()
