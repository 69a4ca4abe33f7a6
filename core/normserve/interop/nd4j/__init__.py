"""Deeplearning4j's normalizers: its six file types, its model zips, and its arithmetic."""

from normserve.interop.nd4j.arithmetic import from_statistics
from normserve.interop.nd4j.file_format import add_to_model

__all__ = ["add_to_model", "from_statistics"]
