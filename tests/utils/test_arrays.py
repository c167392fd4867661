import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ratioflax.errors import DomainError
from ratioflax.utils.arrays import convert_to_real_array


def test_convert_to_real_array_swaps_bytes():
    actual = convert_to_real_array(np.array([1.5, 2], ">f4"), "inputs")
    assert_array_equal(actual, np.float32([1.5, 2]), strict=True)


def test_convert_to_real_array_accepts_empty_mask_without_copy():
    values = np.ma.masked_equal([1.0, 2.0], 9)
    actual = convert_to_real_array(values, "inputs")
    assert type(actual) is np.ndarray
    assert np.shares_memory(actual, values)


@pytest.mark.parametrize("values", [np.ma.masked_equal([1, 9], 9), [[1.0, np.ma.masked]]])
def test_convert_to_real_array_rejects_masked_values(values):
    with pytest.raises(DomainError, match=r"inputs contains masked values.*`where`"):
        convert_to_real_array(values, "inputs")
