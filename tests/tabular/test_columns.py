import pydantic
import pytest

from ratioflax.tabular.columns import TableFormat


@pytest.mark.parametrize(
    ("options", "message"),
    [({"decimal": ",", "thousands": ","}, "must differ"), ({"skip_rows": 10**20}, "less than")],
)
def test_table_format_rejects_invalid_options(options, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        TableFormat(**options)


def test_table_format_serializes_to_config_keys():
    assert TableFormat(units="kg", missing=-999).model_dump_json() == (
        '{"sheet":null,"separator":null,"encoding":null,"skip_rows":0,"skip_footer":null,'
        '"decimal":null,"thousands":null,"units":["kg"],"missing":["-999"],"date_format":null}'
    )
