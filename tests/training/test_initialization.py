import numpy as np
import pytest

from pcnet_jax import PcnetError
from pcnet_jax.training.initialization import pad_pretrained_params
from tests.helpers.common import make_noise_image


def test_padded_layer_initially_ignores_its_new_inputs():
    pretrained_params = {"dense": {"kernel": make_noise_image(0, (2,))}}
    target_params = {"dense": {"kernel": make_noise_image(1, (5,))}, "new": make_noise_image(2)}
    params, inputs = pad_pretrained_params(pretrained_params, target_params), np.arange(5.0)
    np.testing.assert_array_equal(inputs @ params["dense"]["kernel"], inputs[:2] @ pretrained_params["dense"]["kernel"])
    np.testing.assert_array_equal(params["new"], target_params["new"])


@pytest.mark.parametrize(
    ("target_params", "message"),
    [
        ({"bias": np.zeros(2)}, r"bias has shape \(3,\); the target shape is \(2,\)"),
        ({"scale": np.zeros(3)}, "bias does not exist in the target model"),
    ],
)
def test_parameter_that_does_not_fit_is_named(target_params, message):
    with pytest.raises(PcnetError, match=message):
        pad_pretrained_params({"bias": np.zeros(3)}, target_params)
