import shutil

from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.suites.conv.dataset import DATASET_FILES, number_columns, read_dataset, render_dataset
from gpubench_ops.suites.conv.geometry import Call
from tests.suites.conv.ck_loader import load

FLAT = Call(4, 8, 24, 12, (3, 5), (56, 40), (2, 1), (1, 3), (1, 2))
DEEP = Call(2, 1, 128, 256, (1, 3, 5), (4, 28, 30), (1, 2, 3), (3, 1, 2), (0, 1, 2))
USES = [
    FLAT.use("b", "fp32", "fwd"),
    FLAT.use("a", "fp16", "bwd_data"),
    FLAT._replace(padding=(0, 2)).use("b", "fp32", "fwd"),
    FLAT._replace(dilation=(1, 1)).use("c", "fp32", "fwd"),
    DEEP.use("d", "fp32", "fwd"),
]


def test_the_loader_reads_what_was_meant():
    for call, ndim in ((FLAT, 2), (DEEP, 3)):
        assert load(render_dataset([USES[0], USES[-1]], ndim), ndim) == (
            [
                {
                    "G": call.groups,
                    "N": call.batch,
                    "K": call.out_channels / call.groups,
                    "C": call.in_channels / call.groups,
                    "kernel": call.kernel,
                    "input": call.input,
                    "stride": call.stride,
                    "dilation": call.dilation,
                    "left": call.padding,
                    "right": call.padding,
                }
            ],
            [],
        )


@given(st.permutations(USES))
def test_rows_are_distinct_on_the_whole_shape_and_in_one_order(uses):
    assert render_dataset(uses, 2).decode().splitlines()[3:] == [
        "2,4,8,6,3,3,5,56,40,27,32,2,1,1,3,0,2,0,2,b_2D_fwd",
        "2,4,8,6,3,3,5,56,40,28,32,2,1,1,3,1,2,1,2,a_2D_fwd",
        "2,4,8,6,3,3,5,56,40,28,40,2,1,1,1,1,2,1,2,c_2D_fwd",
    ]


@given(st.text() | st.just("NDim,Groups,BatchSize"))
def test_no_model_name_can_upset_the_loader(name):
    problems, skipped = load(render_dataset([FLAT.use(name, "fp32", "fwd")], 2), 2)
    assert (len(problems), skipped) == (1, [])


def test_written_shapes_read_back(tmp_path):
    for ndim, name in DATASET_FILES.items():
        (tmp_path / name).write_bytes(render_dataset(USES, ndim))
    assert read_dataset(tmp_path) == {use.shape for use in USES}


def test_composable_kernels_own_files(shared_data, tmp_path):
    for ndim, name in ((2, "fwd_2d.csv"), (3, "smoke_3d.csv")):
        theirs = shutil.copy(shared_data / "conv/ck_csv" / name, tmp_path / DATASET_FILES[ndim])
        assert ",".join([*number_columns(ndim), "TestName"]) in theirs.read_text().splitlines()
    uses = [FLAT.use("m", "fp32", "fwd")._replace(shape=shape) for shape in read_dataset(tmp_path)]
    for ndim, name in DATASET_FILES.items():
        ours, theirs = load(render_dataset(uses, ndim), ndim), load((tmp_path / name).read_bytes(), ndim)
        assert sorted(ours[0], key=str) == sorted(theirs[0], key=str) != []
