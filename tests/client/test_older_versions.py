"""The client with versions that an earlier release stored."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import normserve
from normserve.errors import FeatureMismatch

pytestmark = pytest.mark.service


TRAIN = pd.DataFrame({"bonus": [np.nan] * 3, "age": [20.0, 30.0, 40.0]})
LIVE = pd.DataFrame({"bonus": [np.nan, 5000.0], "age": [30.0, 30.0]})


@pytest.mark.parametrize("is_member", [False, True])
def test_an_empty_column_that_only_the_summary_lists_is_refused(client, name, is_member):
    stored = replace(normserve.fit(TRAIN, kind="minmax"), empty_columns=None)
    if is_member:
        multi = normserve.fit({"x": TRAIN}, kind="multi", members=[{"name": "x", "kind": "minmax"}])
        stored = replace(multi, members={"x": stored})
    assert "empty_columns" not in str(client.register(name, stored)["spec"])
    assert client.apply(name, LIVE[:1])["age"].tolist() == [0.5]
    with pytest.raises(FeatureMismatch, match=r"'bonus'.*5000"):
        client.apply(name, LIVE)
