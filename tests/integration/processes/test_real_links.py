"""Each link model against its closed form, through a proxy process. The tests measure delays, so run them alone."""

import pytest

from fake_agents import send_through_real_proxy
from link_models import LINK_MODELS, measure_link_model


@pytest.mark.slow
@pytest.mark.parametrize("model", LINK_MODELS.values(), ids=LINK_MODELS)
def test_link_model_matches_closed_form_in_real_time(model):
    assert measure_link_model(model, send_through_real_proxy) == model.expected
