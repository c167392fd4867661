import numpy as np
import pytest

from ratioflax.errors import DataError
from ratioflax.tabular.features.encoder import Features

STORED_SCALE = (
    '"scale":{"knots":[0.0,1.0],"scores":[-1.0,1.0],"flags_missing":true,"trend":"linear"}'
)


@pytest.mark.parametrize(
    "stored_fields",
    [
        f'"kind":"number","name":"x",{STORED_SCALE},"unit":"kg"',
        f'"kind":"boolean","name":"x",{STORED_SCALE},"unit":""',
        f'"kind":"date","name":"x",{STORED_SCALE},"unit":"","order":"day first","cycles":["year"]',
        '"kind":"category","name":"x","labels":["a","b"],"rare":3',
        '"kind":"dropped","name":"x","reason":"constant"',
    ],
    ids=["number", "boolean", "date", "category", "dropped"],
)
def test_feature_round_trips_with_stored_keys(stored_fields):
    stored_json = '{"columns":[{' + stored_fields + '}],"has_folds":true}'
    assert Features.model_validate_json(stored_json).model_dump_json() == stored_json


def test_numeric_feature_allows_omitted_unit_but_no_other_unit(make_table, fit_columns):
    features = fit_columns({"area": ["50 m2", "90 m2"], "rate": [0.05, 0.1]})
    inputs = features.encode_table(make_table({"area": [90], "rate": ["5%"]})).inputs
    assert inputs["numbers"].tolist() == [pytest.approx([1, -1], abs=0.1)]
    with pytest.raises(DataError, match="in 'sq ft', but was in 'm2'"):
        features.encode_table(make_table({"area": ["90 sq ft"], "rate": [0.1]}))


def test_numeric_feature_rejects_dates_with_hint(make_table, fit_columns):
    features = fit_columns({"sold": 45_000 + np.arange(40)})
    with pytest.raises(DataError, match="If the column contains dates"):
        features.encode_table(make_table({"sold": ["2023-03-15"]}))


def test_date_feature_uses_training_order_if_ambiguous(make_table, fit_columns, encode_columns):
    columns = {"x": ["1/2/2024", "1/13/2024", "3/1/2024"]}
    actual = fit_columns(columns).encode_table(make_table({"x": ["1/2/2024"]})).inputs
    np.testing.assert_equal(actual["numbers"], encode_columns(columns)["numbers"][:1])
