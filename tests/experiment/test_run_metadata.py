"""The keys of `run.json`. If a field is renamed, give it its former name as an `alias`."""

import json

from ratioflax.experiment.config.schema import load_config
from ratioflax.experiment.model.fitted_heads import FittedHead
from ratioflax.experiment.run_metadata import RunMetadata, RunPolicy
from ratioflax.tabular.model.ensemble import Gains


def test_run_json_has_keys_of_format_4():
    expected = RunMetadata(
        policy=RunPolicy(gains=Gains()),
        config=load_config("data.path=data.npz"),
        steps=10,
        input_spec="float32 2",
        scale_spec="float32",
        output_std=0.5,
        is_columnar=True,
        heads={"y": FittedHead(loss={}, shift=[], constant=[], target_shape=[1], loss_magnitude=2)},
        is_refit=True,
    )
    document = json.loads(expected.format_json())
    assert " ".join(document) == (
        "format policy config fingerprint steps features inputs column_names scale standardization "
        "spread columnar heads refitting last_step"
    )
    assert " ".join(document["policy"]) == (
        "architecture gains equal_batches split_method conformal_levels recorded_defaults "
        "ignored_keys compares_schedule"
    )
    assert " ".join(document["policy"]["gains"]) == (
        "periodic categorical hidden output linear frequency_std"
    )
    assert " ".join(document["heads"]["y"]) == (
        "target shape loss shift constant size quantiles corrections hides_link hides_scale"
    )
    assert document["format"] == 4
    assert RunMetadata.parse_json(expected.format_json(), "run.json") == expected
