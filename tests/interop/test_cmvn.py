"""The CMVN statistics of Kaldi, WeNet, ESPnet and FunASR, against their formulas in NumPy."""

import io
import json

import kaldiio
import numpy as np
import pytest

import normserve
from normserve.errors import InvalidSpec, NormserveError
from tests.interop.support import assert_all_interfaces_read
from tests.support import assert_close, assert_problem, run_cli

FRAMES = np.random.default_rng(0).normal([10, -3, 5], [2, 0.5, 0], (400, 3))
SUMS, SQUARES = FRAMES.sum(axis=0), (FRAMES**2).sum(axis=0)
MATRIX = np.array([[*SUMS, 400], [*SQUARES, 0]])
STD = np.maximum(FRAMES.std(axis=0), 1e-10)
X = FRAMES[:3] + 1


def save_to_bytes(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


TEXT = save_to_bytes(kaldiio.save_ark, {"global": MATRIX}, text=True)
BARE = TEXT.removeprefix(b"global")
KALDI = {
    "archive": TEXT,
    "text": BARE,
    "from windows": BARE.decode().replace("\n", "\r\n").encode("utf-16"),
    "with a mark": b"\xef\xbb\xbf" + BARE,
    "binary": save_to_bytes(kaldiio.save_mat, MATRIX),
    "binary archive": save_to_bytes(kaldiio.save_ark, {"global": MATRIX}),
    "npy": save_to_bytes(np.save, MATRIX),
}
WENET = json.dumps({"mean_stat": SUMS.tolist(), "var_stat": SQUARES.tolist(), "frame_num": 400})
ESPNET = save_to_bytes(np.savez, count=400, sum=SUMS, sum_square=SQUARES)


def assert_scales(normalizer, std=STD):
    assert_close(normalizer.apply(X), (X - FRAMES.mean(axis=0)) / std, 1e-8)
    assert_close(normalizer.revert(X), X * std + FRAMES.mean(axis=0), 1e-8)


@pytest.mark.parametrize("form", KALDI)
def test_kaldi(form):
    assert_scales(normserve.loads(KALDI[form], with_std=True))
    assert_scales(normserve.loads(KALDI[form], with_std=False), 1)
    with pytest.raises(InvalidSpec, match="with_std="):
        normserve.loads(KALDI[form])


@pytest.mark.parametrize(
    ("content", "format_name", "source"),
    [(WENET, None, "wenet"), (ESPNET, None, "espnet"), (KALDI["npy"], "espnet", "espnet")],
    ids=["wenet", "npz", "npy"],
)
def test_wenet_and_espnet_scale_by_default(content, format_name, source):
    normalizer = normserve.loads(content, format=format_name)
    assert_scales(normalizer)
    assert normalizer.origin.describe() == {"format": source, "count": "400"}
    assert normalizer.warnings == ("Constant, so divided by 1e-10: feature 2.",)


def test_a_mean_and_a_variance_in_place_of_sums_are_warned_of():
    text = json.dumps({"mean_stat": [10], "var_stat": [4], "frame_num": 1})
    assert "cannot be true" in normserve.loads(text).warnings[0]


@pytest.mark.parametrize(
    ("content", "mentions"),
    [
        ("[ 1 2 0.5\n 1 4 0 ]", r"count.*0\.5"),
        ("[ 1 2 3\n 1 4 ]", "3, 2"),
        ("[ 1 2 3\n 1 nan 0 ]", "'nan'"),
        ("[ 1 2 3\n 1 4 0", "missing"),
        ("[ 1 2 3 ]", r"\(1, 3\)"),
        ("a [ 1 2\n 1 0 ]\nb [ 1 2\n 1 0 ]", "speaker"),
        (KALDI["binary"][:-1], r"64 bytes.*63"),
        (save_to_bytes(np.save, np.array([[1.0, 2.0], [3.0, 4.0]])), r"\(2, 2\)"),
        ('{"mean_stat": [1], "frame_num": 1}', "var_stat"),
        ('{"mean_stat": [1], "var_stat": [1, 2], "frame_num": 1}', r"\(1,\) and \(2,\)"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_statistics_are_rejected(content, mentions):
    with pytest.raises(NormserveError, match=mentions):
        normserve.loads(content, with_std=True)


@pytest.mark.service
def test_over_http_and_from_the_command_line(http, name, tmp_path):
    assert_problem(http.put(f"/{name}", content=BARE), 422, "invalid_spec", "with_std")
    assert_scales(
        normserve.from_spec(http.put(f"/{name}?with_std=false", content=BARE).json()["spec"]), 1
    )
    for content, flags in ((BARE, ["--with-std", "true"]), (ESPNET, [])):
        (tmp_path / "stats").write_bytes(content)
        output = run_cli(tmp_path, "inspect", "stats", "--json", *flags).stdout
        assert_scales(normserve.from_spec(json.loads(output)["spec"]))


@pytest.mark.system
def test_the_wenet_file_of_the_corpus(corpus):
    normalizer = normserve.load(corpus / "configs/cmvn/wenet.global_cmvn.json")
    assert_close(
        [normalizer.mean[0], normalizer.std[0]], [9.871770132384103, 1.6334215318654637], 1e-14
    )


MVN = """<Nnet>
<Splice> 3 3
[ 0 ]
<AddShift> 3 3
<LearnRateCoef> 0 [ -8.311879 0 1.5e1 ]
<Rescale> 3 3
<LearnRateCoef> 0 [ 0.155775 2 0.3 ]
</Nnet>
"""


@pytest.mark.service
def test_funasr(http, name, tmp_path):
    normalizer = assert_all_interfaces_read(http, name, tmp_path, MVN.encode())
    x = np.random.default_rng(0).normal(10, 3, (2, 5, 3))
    assert_close(
        normalizer.apply(x), (x + np.array([-8.311879, 0, 15])) * [0.155775, 2, 0.3], 1e-14
    )
    assert normserve.loads(MVN.replace("\n", " \r\n").encode("utf-16")) == normalizer


@pytest.mark.parametrize(
    ("old", "new", "mentions"),
    [
        ("[ 0 ]", "[ -1 0 1 ]", "'Splice'"),
        ("<Rescale>", "<Sigmoid>", "'Sigmoid'"),
        ("0.3 ]\n</Nnet>\n", "0.", r"<AddShift> and <Rescale>.*vector"),
        (" 2 0.3", " 2", "3 and 2"),
        (" 2 0.3", " 0 0.3", r"<Rescale>.*feature 1"),
        ("1.5e1", "nan", "'nan'"),
    ],
)
def test_invalid_funasr_files_are_rejected(old, new, mentions):
    with pytest.raises(NormserveError, match=mentions):
        normserve.loads(MVN.replace(old, new))


@pytest.mark.system
def test_the_funasr_file_of_the_corpus(corpus):
    funasr = normserve.load(corpus / "inputs/foreign_stats_c.mvn")
    assert funasr.apply([[10, 18]]).tolist() == [[1, 2]]
