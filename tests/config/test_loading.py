import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpubench_ops.config import find_config, load_config, local_host
from gpubench_ops.config.schema import (
    Config,
    EnvironmentConfig,
    GpuConfig,
    HostConfig,
    RetentionConfig,
    SourceConfig,
)
from gpubench_ops.errors import InputError
from gpubench_ops.runner.suite import SuiteSettings
from gpubench_ops.shipped import INCLUDE

GOOD = """\
sources:
  upstream: {git: "https://example.invalid/llama.cpp", ref: pr/7}
hosts:
  box:
    gpus:
      gpu0: {device: 0000:01:00.0}
    models: models
    environments:
      6.40:
        backend: vulkan
        source: upstream
        cmake: {GGML_NATIVE: OFF}
      radv:
        kind: toolbox
        container: llama-radv
        backend: vulkan
suites:
  gdn:
    repeats: 2
  load_time:
"""


@pytest.fixture
def load(tmp_path):
    def loaded(content):
        (tmp_path / "gpubench.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(tmp_path / "gpubench.yaml")

    return loaded


def test_values_are_read_as_they_were_typed(load, tmp_path):
    config = load(GOOD)
    host = config.hosts["box"]
    assert host.gpus["gpu0"].device == "0000:01:00.0"
    assert host.environments["6.40"].cmake == {"GGML_NATIVE": "OFF"}
    assert host.models == (tmp_path / "models",)
    assert config.sources["upstream"].ref == "refs/pull/7/head"
    assert [suite.repeats for suite in config.suites.values()] == [2, 3]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(GOOD.replace("\n", "\r\n").encode(encoding)) == load(GOOD)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("container:", "containr:", 15, "radv.containr: unknown key; did you mean 'container'?"),
        ("hosts:", "Hosts:", 3, "Hosts: unknown key; did you mean 'hosts'?"),
        ("repeats:", "repeat:", 19, "suites.gdn.repeat: unknown key; did you mean 'repeats'?"),
        ("{device:", "{devise:", 6, "gpus.gpu0.devise: unknown key; did you mean 'device'?"),
        ("kind: toolbox", "kind: tolbox", 14, "did you mean 'toolbox'?"),
        ("vulkan\nsuites", "Vulcan\nsuites", 16, "no backend 'Vulcan'; did you mean 'vulkan'?"),
        ("vulkan\nsuites", "rocm\nsuites", 16, "no backend 'rocm'; did you mean 'hip'?"),
        ("source: upstream", "source: upstrem", 11, "there is no source 'upstrem'; did you mean 'upstream'?"),
        ("  load_time:", "  loadtime:", 20, "there is no suite 'loadtime'; did you mean 'load_time'?"),
        ("repeats: 2", "environments: [rad]", 19, "'rad' matches none; did you mean 'radv'?"),
        ("repeats: 2", "repeats: two", 19, "suites.gdn.repeats: should be a valid integer"),
        ("repeats: 2", "repeats: 0", 19, "greater than or equal to 1"),
        ("repeats: 2", "repeats:", 19, "suites.gdn.repeats: has no value"),
        ("repeats: 2", "prompts:\n      - 8\n      - x", 21, "suites.gdn.prompts.1"),
        ("repeats: 2", "models: !*BF16*", 19, "in quotes"),
        ("repeats: 2", "models: [*Q4*]", 19, "in quotes"),
        ("repeats: 2", "models: [!big]", 19, "in quotes"),
        ("kind: toolbox", "kind:\N{NO-BREAK SPACE}toolbox", 15, "line 14 has a no-break space"),
        ("      radv:", "      6.40:", 13, "given twice; first on line 9"),
        ("      radv:", "      ra/dv:", 13, "a name is letters"),
        ("        container: llama-radv\n", "", 13, "kind toolbox needs container"),
        ("    repeats", "\trepeats", 19, "indent with spaces"),
        (
            "gpu0: {device: 0000:01:00.0}",
            "a: {}\n      b: {}",
            6,
            "with several GPUs, each needs its `device`",
        ),
        ("    gpus:\n      gpu0: {device: 0000:01:00.0}\n", "", 7, "list the host's `gpus`"),
        ("suites:", "timezone: Rome\nsuites:", 17, "not a time zone"),
        ("suites:", "schedule: 61 25 * * *\nsuites:", 17, "not a cron expression"),
        ("suites:", "schedule: at one in the night\nsuites:", 17, "not a cron expression"),
    ],
)
def test_an_error_names_the_key_the_line_and_the_near_miss(load, tmp_path, old, new, line, message):
    with pytest.raises(InputError) as raised:
        load(GOOD.replace(old, new))
    assert str(raised.value).startswith(f"{tmp_path / 'gpubench.yaml'}:{line}: ")
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_near_miss_is_found_among_names_in_capitals(load):
    with pytest.raises(InputError, match="did you mean 'UPSTREAM'"):
        load(GOOD.replace("  upstream:", "  UPSTREAM:"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no settings"),
        ("- a", "should hold keys and values"),
        ("a: &a [*a]", "or a loop"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "more than"),
        ("[" * 5000, "not YAML"),
        ("#" * 2**21, "MiB"),
    ],
    ids=["empty", "list", "loop", "expanding", "deep", "huge"],
)
def test_a_file_that_is_no_config_is_refused(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_an_unknown_users_home_is_just_a_folder_that_is_not_there(load, tmp_path):
    config = load(GOOD.replace("models: models", "models: ~nobody-here/models"))
    assert config.hosts["box"].models == (tmp_path / "~nobody-here/models",)


VALUES = st.recursive(
    st.none() | st.integers() | st.text("a~/:'\" \0", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "git", "kind"]), inner),
    max_leaves=4,
)
PLACES = [
    *((key,) for key in Config.model_fields),
    *(("hosts", "h", key) for key in HostConfig.model_fields),
    *(("hosts", "h", "environments", "e", key) for key in EnvironmentConfig.model_fields),
    *(("suites", "gdn", key) for key in SuiteSettings.model_fields),
]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(place=st.sampled_from(PLACES), value=VALUES)
def test_any_value_at_any_key_is_taken_or_refused_with_its_line(load, place, value):
    document = at = {"hosts": {"h": {"environments": {"e": {}}}}, "suites": {"gdn": {}}}
    for key in place[:-1]:
        at = at[key]
    at[place[-1]] = value
    try:
        assert load(json.dumps(document)).hosts
    except InputError as error:
        assert "gpubench.yaml:1: " in str(error)


def test_where_the_file_is_looked_for(tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="gpubench init"):
        load_config()
    home.mkdir(exist_ok=True)
    for folder in (home, tmp_path):
        (folder / "gpubench.yaml").touch()
        assert find_config() == folder / "gpubench.yaml"
    monkeypatch.setenv("GPUBENCH_CONFIG", "other.yaml")
    assert (find_config(), find_config("mine.yaml")) == (tmp_path / "other.yaml", tmp_path / "mine.yaml")


def test_which_host_this_is(load, monkeypatch):
    config = load("x-h: &h {environments: {e: {}}}\nhosts: {halo: *h, tower: *h}")
    monkeypatch.setattr("socket.gethostname", lambda: "tower.lan")
    assert local_host(config) == "tower"
    with pytest.raises(InputError, match="did you mean 'halo'"):
        local_host(config, "hallo")


def test_the_strix_halo_example_has_the_five_toolboxes():
    environments = load_config(INCLUDE / "examples/strix-halo.yaml").environments("halo")
    assert {(e.place.kind, e.place.container, e.backend) for e in environments} == {
        *(("toolbox", f"llama-rocm-{version}", "hip") for version in ("6.4.4", "7.14")),
        ("toolbox", "llama-therock-nightly", "hip"),
        *(("toolbox", f"llama-vulkan-{driver}", "vulkan") for driver in ("amdvlk", "radv")),
    }


def test_the_nvidia_example_builds_both_backends():
    environments = load_config(INCLUDE / "examples/nvidia.yaml").environments("workstation")
    assert [(e.backend, e.build) for e in environments] == [("cuda", True), ("vulkan", True)]


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    sections = (
        Config,
        HostConfig,
        GpuConfig,
        EnvironmentConfig,
        SourceConfig,
        RetentionConfig,
        SuiteSettings,
    )
    assert [key for section in sections for key in section.model_fields if f"`{key}`" not in manual] == []


def test_a_time_zone_may_be_in_any_letter_case(load):
    assert load(GOOD + "timezone: europe/ROME\n").timezone == "Europe/Rome"


@pytest.mark.parametrize(
    ("alerts", "place", "advice"),
    [
        (
            "budgets: [{metric: peak_vram_mb, at_most: 1}]",
            "budgets.0.metric",
            "did you mean 'peak_vram_mib'?",
        ),
        ("min_change_pct: {token_per_s: 2}", "min_change_pct.token_per_s", "did you mean 'tokens_per_s'?"),
        ("min_change_pct: {defualt: 2}", "min_change_pct.defualt", "did you mean 'default'?"),
        ("min_change_pct: {fps: 2}", "min_change_pct.fps", "only if you import it"),
    ],
)
def test_a_metric_that_no_suite_declares_is_pointed_out_and_kept(load, caplog, alerts, place, advice):
    config = load(f"{GOOD}alerts:\n  {alerts}\n")
    (warning,) = caplog.messages
    assert f"gpubench.yaml:22: alerts.{place}: " in warning and advice in warning
    assert config.alerts.budgets or config.alerts.min_change_pct


def test_declared_metrics_load_without_a_word(load, caplog):
    load(
        GOOD
        + "alerts: {min_change_pct: {default: 2, latency_ms: 3}, budgets: [{metric: load_s, at_most: 9}]}"
    )
    assert caplog.messages == []


def test_one_machine_needs_no_hosts(load, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "tower.lan")
    machine = ["gpus: {gpu0: {}}", "models: models", "environments: {vk: {backend: vulkan, bin_dir: bin}}"]
    rest = "timezone: Europe/Rome\nsuites: {gdn: {environments: vk}}\n"
    short = load(rest + "\n".join(machine))
    assert short == load(rest + "hosts:\n  tower:\n    " + "\n    ".join(machine))
    assert short.hosts["tower"].environments["vk"].bin_dir == str(tmp_path / "bin")
    monkeypatch.setenv("GPUBENCH_HOST", "runner")
    config = load("site: {title: Ours}")
    assert local_host(config) == "runner"
    assert [environment.name for environment in config.environments("runner")] == ["local"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("timezone: UTC\nenviroments: {e: {}}", "2.*did you mean 'environments'"),
        (
            "timezone: UTC\nenvironments: {e: {backend: cuda}}",
            "2: environments.e: backend cuda runs on a GPU",
        ),
        ("hosts: {box: {environments: {e: {}}}}\nmodels: here", "2: models: unknown key"),
    ],
)
def test_without_hosts_an_error_names_the_key_as_it_was_typed(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)
