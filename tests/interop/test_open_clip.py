"""open_clip's config, against its formula in NumPy."""

import json

import pytest

import normserve
from normserve.errors import InvalidSpec
from tests.interop.support import assert_all_interfaces_read
from tests.interop.test_huggingface import PIXELS
from tests.support import assert_close

pytestmark = pytest.mark.service


def test_open_clip(http, name, tmp_path):
    model = {"model_cfg": {"embed_dim": 512, "vision_cfg": {"image_size": 224}}}
    settings = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "resize_mode": "squash"}
    content = json.dumps(model | {"preprocess_cfg": settings}).encode()
    normalizer = assert_all_interfaces_read(http, name, tmp_path, content)
    expected = (PIXELS / 255 - settings["mean"]) / settings["std"]
    assert_close(normalizer.apply(PIXELS), expected.transpose(2, 0, 1))
    assert "resize_mode 'squash'" in normalizer.warnings[0]
    clip = normserve.loads('{"image_processor_type": "CLIPImageProcessor"}')
    for config in (model, {"preprocess_cfg": {"mean": None}}):
        assert normserve.loads(json.dumps(config)) == clip
        assert "OpenAI's" in normserve.loads(json.dumps(config)).warnings[1]
    with pytest.raises(InvalidSpec, match=r"preprocess_cfg.*\[1\]"):
        normserve.loads('{"preprocess_cfg": [1]}')
