import json
import stat
import urllib.parse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.config import load_config
from gpubench_ops.doctor.state import check_spool
from gpubench_ops.errors import InputError
from gpubench_ops.home import state_folder
from gpubench_ops.host.privacy.commands import by_name, name_and_hash, shown_options
from gpubench_ops.host.privacy.keyed_hash import KEY_FILE, keyed_hash
from gpubench_ops.host.privacy.mask import mask_of_command, mask_of_variables
from gpubench_ops.host.privacy.variables import is_shown
from gpubench_ops.host.secrets import without_password
from gpubench_ops.reports import markdown


@pytest.mark.parametrize(
    "setting",
    [
        *("GGML_VK_VISIBLE_DEVICES=0", "ROCBLAS_USE_HIPBLASLT=1", "HSA_OVERRIDE_GFX_VERSION=11.5.1"),
        *("RADV_PERFTEST=nogttspill", "CUDA_VISIBLE_DEVICES=0,1", "LLAMA_ARG_IMAGE_MAX_TOKENS=9", "ANY="),
        *(
            "LD_LIBRARY_PATH=/opt/rocm/lib",
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            "ROCM_PATH=/r",
        ),
    ],
)
def test_the_variables_of_llama_cpp_drivers_and_runtimes_are_shown(setting):
    assert is_shown(*setting.split("=", 1))


@pytest.mark.parametrize(
    "setting",
    [
        *("GITHUB_PAT=x", "DB_PASS=x", "AUTHORIZATION=x", "ANYTHING=x", "LLAMA_API_KEY=x", "NVIDIA_NGC=x"),
        *(
            "CUDA_PASS=x",
            'LLAMA_ARG_MCP_SERVERS_JSON={"a": 1}',
            "LLAMA_ARG_MODEL_URL=https://h/x",
            "CFLAGS=-DKEY=x",
        ),
    ],
)
def test_no_other_is(setting):
    assert not is_shown(*setting.split("=", 1))


def test_the_user_lists_more_but_a_credential_only_by_its_whole_name():
    names = ("MY_BATCH", "MY_TOKEN", "KEY_CACHE", "OTHER")
    assert [name for name in names if is_shown(name, "1", ["MY_*", "KEY_CACHE"])] == ["MY_BATCH", "KEY_CACHE"]


@pytest.mark.parametrize(
    ("command", "stored"),
    [
        ("login -p canary", "login ***"),
        (("sh", "-c", "A=canary B='a canary' ~/bin/pull x"), ["~/bin/pull", "***"]),
        (("A=a canary", "pull", "canary"), ["pull", "***"]),
        ("A=$(echo canary x) pull", "sh ***"),
        ("A=a\\ canary pull", "sh ***"),
        ("A='a canary x'", "sh ***"),
        ("make", "make"),
        ("python t.py --batch={batch_size}", "python *** {batch_size}"),
    ],
)
def test_a_command_is_stored_by_name(command, stored):
    assert by_name(command) == by_name(stored) == stored


@given(
    st.lists(st.sampled_from(["A=", "'", '"', " ", "\\", "$(", ")", "canary", "x", ";"]), max_size=8).map(
        "".join
    )
)
def test_nothing_after_the_program_is_stored(rest):
    assert "canary" not in by_name(f"login {rest}") + name_and_hash(f"login {rest}")


def test_a_containers_options_keep_only_harmless_values():
    given = "--device /dev/dri --group-add=video -e A=canary -eB=canary --env=GGML_X=1 -e TERM --creds me:canary --rm"
    shown = "--device /dev/dri --group-add=video -e A=*** -eB=*** --env=GGML_X=1 -e TERM --creds *** --rm"
    assert list(shown_options(given.split(), ())) == list(shown_options(shown.split(), ())) == shown.split()


def test_a_urls_parameters_are_hidden_unless_they_are_known_to_be_harmless():
    assert without_password("http://h/a?ref=b1&auth=canary&canary") == "http://h/a?ref=b1&auth=***&***"


@pytest.mark.parametrize(
    "command",
    [
        *(
            "login -p canary",
            "login -pcanary",
            "login --pin=canary",
            "PIN=canary login",
            "login me canary-77",
        ),
        *("echo Canary | login", "curl -u me:canary h", "curl -H 'Authorization: Bearer canary' h"),
        *(
            "git pull https://me:canary@h/a",
            "bash -c 'login -p canary'",
            "login -p 'canary",
            "run -e PIN=canary",
        ),
        *("curl --user me:canary h", "login me canary", "echo canary | login"),
    ],
)
def test_a_program_that_prints_its_argument_does_not_give_it_away(command):
    secret = next(word for word in ("canary-77", "Canary", "canary") if word in command)
    assert mask_of_command(command)(f"bad password {secret}.") == "bad password ***."


def test_ordinary_output_stays_readable():
    mask = mask_of_command("python train.py --steps 1000000 --out /tmp/x && systemctl restart nginx")
    mask |= mask_of_command("taskset -c 0 python a || echo 'cannot go on'")
    mask |= mask_of_variables({"MODE": "fast", "DATA": "/tmp/data", "N": "1000000", "GGML_X": "chunked"}, ())
    output = "python: train.py ran 1000000 fast chunked steps on /tmp/data into /tmp/x; cannot go on to restart nginx"
    assert mask(output) == output


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=("Z", "C"), exclude_characters="*"), max_size=8)
)
def test_a_secret_is_masked_however_it_is_escaped(rest):
    mask = mask_of_variables({"ANY": (secret := f"canary{rest}")}, ())
    for spelt in (secret, json.dumps(secret), urllib.parse.quote(secret, safe=""), markdown.text(secret)):
        assert "canary" not in mask(f"it is {spelt}")


def test_a_line_that_was_cut_inside_a_long_token_keeps_no_usable_part():
    token = "".join(f"{number:03x}" for number in range(200))
    assert len(mask_of_variables({"JWT": token}, ())(token[-301:]).replace("*", "")) < 12


def test_only_hashes_under_one_key_tell_of_a_change(home):
    def changes(old, new):
        return bool(changed_fields({"variables": f"A={old} GGML_X=1"}, {"variables": f"A={new} GGML_X=1"}))

    one, other = keyed_hash("1"), keyed_hash("2")
    assert changes(one, other) and not changes(one, keyed_hash("1"))
    assert stat.S_IMODE((home / KEY_FILE).stat().st_mode) == 0o600
    (home / KEY_FILE).write_bytes(b"")
    assert one[-8:] != (anew := keyed_hash("1"))[-8:]
    assert not any(changes(one, new) for new in (anew, "1", "***"))
    assert changes(one, f"{anew} B=1") and changes(f"{one} B=1", f"{anew} B=2")
    assert changed_fields({"build_options": "make"}, {"build_options": name_and_hash("make fast")})


def test_the_state_folder_is_private_even_if_an_earlier_release_left_it_open(home):
    home.mkdir()
    home.chmod(0o755)
    state_folder("spool")
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


def test_a_folder_that_everybody_shares_is_left_open_and_doctor_says_so(home):
    home.mkdir()
    home.chmod(0o1777)
    assert [check for check in check_spool() if "other users" in check.finding]
    assert stat.S_IMODE(home.stat().st_mode) == 0o1777


@pytest.mark.parametrize("password", ["!canary", "*canary", "!a!canary"])
def test_a_password_that_yaml_cannot_read_is_not_quoted(tmp_path, password):
    (path := tmp_path / "gpubench.yaml").write_text(f"x-a:\n  DB_PASS: {password}\n")
    with pytest.raises(InputError, match=r":2: .*in quotes") as error:
        load_config(path)
    assert "canary" not in str(error.value).replace(str(path), "")


def test_a_databases_user_is_no_secret_but_a_token_in_its_place_is():
    urls = {"A": "postgresql+psycopg://gpubench@127.0.0.1/db", "B": "https://t0ken-of-mine@127.0.0.1/repo"}
    assert mask_of_variables(urls, (), inherited=True)("gpubench t0ken-of-mine") == "gpubench ***"
