"""These tests fail if Numba changes the private features that `refcounts` relies on."""

import numba
import numpy as np
import pytest

from slimbayes.numerics.refcounts import get_refcount_options, strip_refcounts


def test_option_controls_reference_counting():
    def sum_ones(size):
        return np.ones(size).sum()

    assert numba.njit(**get_refcount_options(True))(sum_ones)(3) == 3
    with pytest.raises(numba.TypingError):  # Allocation needs reference counts.
        numba.njit(**get_refcount_options(False))(sum_ones)(3)


def test_stripped_arrays_share_memory_and_have_no_meminfo():
    @numba.extending.intrinsic
    def has_meminfo(typing_context, array_type):
        def generate_code(context, builder, signature, arguments):
            [(_, meminfo)] = context.nrt.get_meminfos(builder, array_type, arguments[0])
            return numba.core.cgutils.is_not_null(builder, meminfo)

        return numba.boolean(array_type), generate_code

    @numba.njit
    def write_through_view(arguments):
        value, (view,) = strip_refcounts(arguments)
        view[0] = value
        return has_meminfo(arguments[1][0]), has_meminfo(view)

    array = np.zeros(2)
    assert write_through_view((7.0, (array,))) == (True, False)
    assert array.tolist() == [7, 0]
