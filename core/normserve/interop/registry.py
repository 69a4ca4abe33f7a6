"""The registry of normalizer file formats. A new format is a module and an entry in `FORMATS`."""

from normserve.interop.cmvn import ESPNET, FUNASR, KALDI, WENET
from normserve.interop.huggingface import HUGGINGFACE
from normserve.interop.image_configs import OPEN_CLIP, TIMM
from normserve.interop.mindspore import MINDSPORE
from normserve.interop.native import NATIVE, SPEC
from normserve.interop.nd4j.file_format import ND4J
from normserve.interop.onnx import ONNX
from normserve.interop.robots import (
    GR00T,
    LEROBOT,
    LEROBOT_EPISODES,
    LEROBOT_PROCESSOR,
    OCTO,
    OPENPI,
    OPENVLA,
)

# A file is read by the first format whose signature matches.
_DETECTED_BY_MAGIC = (ESPNET, ND4J, NATIVE, KALDI, FUNASR, LEROBOT_EPISODES)
_DETECTED_BY_KEYS = (TIMM, OPEN_CLIP, MINDSPORE, HUGGINGFACE, WENET)
_ROBOT_FORMATS = (LEROBOT_PROCESSOR, OPENVLA, OCTO, OPENPI, GR00T, LEROBOT)
FORMATS = {
    entry.name: entry
    for entry in (*_DETECTED_BY_MAGIC, *_DETECTED_BY_KEYS, *_ROBOT_FORMATS, SPEC, ONNX)
}
