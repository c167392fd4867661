"""Training on iterables of batches: prefetching, Grain pipelines and the iterator state."""

import threading

import pytest

import ratioflax as rf
from support.toy_models import (
    ADAM,
    LOSS,
    assert_trees_close,
    fit_noisy_model,
    make_data,
    make_state,
    slice_batch,
    split_into_batches,
)

SHORT_RUN = pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")
BATCHES = split_into_batches(make_data())


def generate_batches_in_shared_buffer():
    buffer = make_data(16)
    for batch in BATCHES:
        for key in buffer:
            buffer[key][:] = batch[key]
        yield buffer


def test_iterator_may_reuse_buffers_and_is_not_read_beyond_last_step():
    iterator = generate_batches_in_shared_buffer()
    expected = rf.fit(make_state(), LOSS, BATCHES, steps=3)
    assert_trees_close(rf.fit(make_state(), LOSS, iterator, steps=3), expected)
    assert len(list(iterator)) == 1


def test_iterator_is_rejected_for_several_epochs():
    with pytest.raises(rf.ConfigError, match="only once"):
        rf.fit(make_state(), LOSS, generate_batches_in_shared_buffer(), epochs=2)


@pytest.mark.filterwarnings("ignore:The model is no better")
@pytest.mark.parametrize("entry_point", [rf.fit, rf.evaluate])
def test_prefetch_propagates_source_error_and_joins_thread(entry_point):
    def generate_batches_then_fail():
        yield from BATCHES
        raise OSError("Input/output error")

    thread_count = threading.active_count()
    with pytest.raises(OSError, match="Input/output error"):
        entry_point(make_state(), LOSS, generate_batches_then_fail())
    assert threading.active_count() == thread_count


@pytest.mark.filterwarnings("ignore:The model is no better")
def test_prefetch_joins_thread_when_hook_stops_training():
    def generate_batches_forever():
        while True:
            yield make_data(16)

    thread_count = threading.active_count()
    rf.fit(make_state(), LOSS, generate_batches_forever(), report_every=5, hooks=[lambda *_: True])
    assert threading.active_count() == thread_count


@pytest.mark.slow
@SHORT_RUN
@pytest.mark.parametrize("batches", [BATCHES[::-1], BATCHES[:1]], ids=["reversed", "truncated"])
def test_resume_rejects_iterable_with_different_batches(tmp_path, batches):
    fit_noisy_model(BATCHES, steps=6, checkpoint_dir=tmp_path)
    with pytest.raises(rf.ConfigError, match="batch 2 of epoch 2 has changed"):
        fit_noisy_model(batches, checkpoint_dir=tmp_path)


@pytest.mark.slow
def test_grain_pipeline_trains_and_evaluates():
    grain = pytest.importorskip("grain")
    data = make_data(200)
    dataset = grain.MapDataset.source([slice_batch(data, index) for index in range(200)])
    pipeline = dataset.shuffle(seed=0).repeat().batch(32).to_iter_dataset(grain.ReadOptions(0, 0))
    state, _ = rf.fit(make_state(optimizer=ADAM), LOSS, pipeline, steps=200)
    metrics = rf.evaluate(state, LOSS, dataset.batch(32))
    assert metrics == pytest.approx(rf.evaluate(state, LOSS, data), rel=1e-4)
    assert metrics["mape"] < 0.1


class CountingSource:
    """A Grain data source of `BATCHES` that counts its reads."""

    def __init__(self):
        self.read_count = 0

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        self.read_count += 1
        return BATCHES[index]

    def __repr__(self):
        return "CountingSource()"  # a DataLoader's state contains the source's repr


@pytest.mark.slow
@SHORT_RUN
@pytest.mark.parametrize("pipeline_type", ["IterDataset", "DataLoader"])
def test_grain_pipeline_resumes_from_iterator_state(tmp_path, pipeline_type):
    grain = pytest.importorskip("grain")

    def make_pipeline(source, seed=0):
        read_options = grain.ReadOptions(0, 0)
        if pipeline_type == "IterDataset":
            dataset = grain.MapDataset.source(source).shuffle(seed).repeat()
            return dataset.to_iter_dataset(read_options)
        sampler = grain.samplers.IndexSampler(len(source), shuffle=True, seed=seed)
        return grain.DataLoader(data_source=source, sampler=sampler, read_options=read_options)

    def should_stop(state, record):
        return record["step"] == 300  # inside a chunk, with later batches already prefetched

    options = {"steps": 310, "report_every": 100, "checkpoint_dir": tmp_path}
    fit_noisy_model(make_pipeline(CountingSource()), hooks=[should_stop], **options)
    with pytest.raises(rf.ConfigError):
        fit_noisy_model(make_pipeline(CountingSource(), seed=2), **options)
    source = CountingSource()
    resumed, _ = fit_noisy_model(make_pipeline(source), **options)
    assert source.read_count < 20
    assert_trees_close(resumed, fit_noisy_model(make_pipeline(CountingSource()), steps=310)[0])
