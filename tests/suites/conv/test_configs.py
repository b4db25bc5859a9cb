import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.suites.conv.configs import CONFIG_FILES, read_configs, render_configs
from gpubench_ops.suites.conv.modes import mode_configs

HEADER = "config_name,model,batch_size,channels,height,width,precision\n"


def read(tmp_path, text):
    (tmp_path / "c.csv").write_text(text, newline="")
    return read_configs([tmp_path / "c.csv"])


@pytest.mark.parametrize(("mode", "counts"), [("small", [12, 2]), ("half", [224, 54]), ("full", [672, 135])])
def test_modes_write_files_that_read_back(tmp_path, mode, counts):
    configs = mode_configs(mode)
    assert [sum(len(config.size) == ndim for config in configs) for ndim in (2, 3)] == counts
    for ndim, name in CONFIG_FILES.items():
        (tmp_path / name).write_bytes(render_configs(configs, ndim))
    assert read_configs([tmp_path / name for name in CONFIG_FILES.values()]) == configs


def test_the_layout_is_composable_kernels():
    flat, deep = (render_configs(mode_configs("small"), ndim).decode() for ndim in (2, 3))
    assert flat.startswith(HEADER + "resnet18_b1_224x224_fp32,resnet18,1,3,224,224,fp32\n")
    assert deep.splitlines()[:2] == [
        "config_name,model,batch_size,channels,temporal_size,height,width,precision",
        "r3d_18_b1_t8_112x112_fp32,r3d_18,1,3,8,112,112,fp32",
    ]


def test_a_spreadsheets_file_with_few_columns(tmp_path):
    text = "\ufeffMy models\r\n\r\nModel;Batch Size;Height;Width;Notes\r\n" + "ResNet18;1;224;224;x\r\n" * 2
    assert read(tmp_path, text) == mode_configs("small")[:1]


def test_a_name_never_becomes_a_formula(tmp_path):
    configs = read(tmp_path, HEADER + "=1+1,resnet18,1,3,8,8,fp32\n")
    written = render_configs(configs, 2).decode()
    assert "\n'=1+1," in written
    assert read(tmp_path, written) == configs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER, "no configuration"),
        (HEADER + "a,resnet18,0,3,8,8,fp32", r"c\.csv:2: batch_size is 0"),
        (HEADER + "a,resnet18,1,3,,8,fp32", "height is empty"),
        (HEADER + "a,resnet18,1,3,8,8.5,fp32", "not a whole number"),
        (HEADER + "a,resnet18,1,3,8,8,fp4", "precision 'fp4'"),
        (HEADER + "a,res net,1,3,8,8,fp32", "model 'res net'"),
        (HEADER + "a,vgg11,1,3,8,8,fp32\na,vgg11,2,3,8,8,fp32", ":3: 'a' already names"),
        ("model,batch_size,chanels,height,width\nvgg11,1,1,8,8", "unknown column chanels"),
    ],
)
def test_bad_rows(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
