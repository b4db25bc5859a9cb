"""The templates here are made up, each with one habit of a real model's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.suites.output.framing import frame_for

TURNS = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
ASKED = "<user>Write a long text.</>"


def prompting(start):
    return "{% if add_generation_prompt %}" + start + "{% endif %}"


@pytest.mark.parametrize(
    ("template", "frame"),
    [
        (TURNS + prompting("<assistant>"), f"{ASKED}<assistant>"),
        (
            TURNS + prompting("<assistant><think>{{ '' if enable_thinking else '</think>' }}"),
            f"{ASKED}<assistant><think></think>",
        ),
        (TURNS + prompting("<"), f"{ASKED}<assistant>"),
        (
            TURNS.replace("{{ m.content }}", "{%- generation %}{{ m.content }}{% endgeneration -%}"),
            f"{ASKED}<assistant>",
        ),
        ("{{ strftime_now('%d %b %Y') }}" + TURNS, f"01 Jan 2026{ASKED}<assistant>"),
        ("{{ raise_exception('needs tools') }}", ""),
        ("{% for", ""),
        ("{{ messages.__class__.__mro__ }}", ""),
        (None, ""),
    ],
)
def test_the_text_follows_the_start_of_an_answer(template, frame):
    assert frame_for(template, 512) == frame


def test_a_long_system_prompt_leaves_the_scored_half_to_the_text():
    frame = frame_for("Be helpful. " * 500 + TURNS, 64)
    assert len(frame) == 64 and frame.endswith(f"{ASKED}<assistant>")


@given(st.lists(st.sampled_from(["{{", "}}", "{%", "%}", "if", "endif", "messages", "[9]", "1/0", " "])))
def test_no_template_stops_the_check(pieces):
    assert len(frame_for("".join(pieces), 64)) <= 64
