import numpy as np
from hypothesis import given, strategies as st

from calibrant._base.arrays import factorise


@given(
    st.lists(st.integers(0, 9), max_size=40), st.sampled_from([0, -3]), st.sampled_from(["i1", "u1", ">i4", "i8", "u8"])
)
def test_integers_are_factorised_as_by_a_sort(values, shift, dtype):
    labels = (np.array(values, int) + shift).astype(dtype)
    for found, wanted in zip(factorise(labels), np.unique(labels, return_inverse=True), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
