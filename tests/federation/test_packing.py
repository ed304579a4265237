import numpy as np
import pytest
from flwr.common import Code, FitRes, Status, bytes_to_ndarray, ndarray_to_bytes, ndarrays_to_parameters
from flwr.server.strategy import FedAvg
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays, floating_dtypes, integer_dtypes

from fedsim.federation.flower.packing import aggregate_fit, from_tensor, to_tensor


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(arrays(floating_dtypes() | integer_dtypes(), array_shapes(min_dims=0, min_side=0)))
def test_tensors_are_those_that_flower_writes_and_reads(array):
    assert to_tensor(array) == ndarray_to_bytes(array)
    for each in (array, array.T):
        for found in (from_tensor(ndarray_to_bytes(each)), bytes_to_ndarray(to_tensor(each))):
            np.testing.assert_array_equal(found, each, strict=True)
    assert from_tensor(to_tensor(array)).flags.writeable


@pytest.mark.parametrize("last_type", [np.float32, np.float64])
@pytest.mark.parametrize("arguments", [{}, {"inplace": False}, {"accept_failures": False}])
def test_joined_arrays_get_the_mean_that_flower_gives_apart(arguments, last_type):
    draws, results = np.random.default_rng(0), []
    for rows in (7, 100, 33):
        sent = [draws.standard_normal(shape, np.float32) for shape in ((5, 3), (5,), (0, 2))]
        sent.append(draws.standard_normal((2, 1, 4), last_type))
        results.append((None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(sent), rows, {})))
    asked = (2, results, [RuntimeError("a dropout")])
    assert aggregate_fit(FedAvg(**arguments), *asked) == FedAvg(**arguments).aggregate_fit(*asked)
