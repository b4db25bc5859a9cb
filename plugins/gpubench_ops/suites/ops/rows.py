"""Reads the SQL that test-backend-ops prints. Its console rounds times, and its CSV has none."""

import math
import re
from typing import NamedTuple

from gpubench_ops.llama.logs.text import plain
from gpubench_ops.records import content_id

_ROW = re.compile(r"INSERT INTO test_backend_ops \(([\w, ]+)\) VALUES \('(.*)'\);")
_SOURCE = re.compile(r"(?<!\w)(?!nb\[)(\w+)\[([\d,]+)\]")
_NODE_NAME = re.compile(r"^name=.*?,(?=type=\w+,ne=)")
_SOURCES_SHOWN = 3
# What it prints before a failed check's row.
_COMPLAINT = re.compile(
    r"\[(?P<op>\w+)\] (?:ERR = \S+ > \S+|NaN at index \d+ \([^)]*\)|inf (?:sign )?mismatch: \S+ \S+)"
    r"|sentinel mismatch: \S+"
)
_REFERENCE = re.compile(r" CPU=([^\s)]+)\)?$")
_OVERFLOW = 1e30


class OpRow(NamedTuple):
    op: str
    params: str
    supported: bool
    passed: bool
    time_us: float
    said: str = ""  # what was printed since the row before

    @property
    def name(self) -> str:
        """A model's operation is named by its inputs. Its node's name is left out, since commits renumber nodes."""
        if ",sources=" not in self.params:
            return f"{self.op}({self.params})"
        params = _NODE_NAME.sub("", self.params)
        sources = _SOURCE.findall(params.partition(",sources=")[2])[:_SOURCES_SHOWN]
        shapes = (f"{kind} {re.sub('(,1)+$', '', sizes).replace(',', 'x')}" for kind, sizes in sources)
        return f"{self.op}({', '.join(shapes)}) {content_id(params)[:6]}"

    @property
    def complaints(self) -> list[str]:
        """Says why a check failed, if it did.

        A model's operations leave the guard tensors around them uninitialised, so a NaN in one of those is no fault.
        """
        found = list(_COMPLAINT.finditer(self.said))
        if self.passed or not self.supported:
            return []
        return [one[0] for one in found if one["op"] != "NONE"] if found else ["it differs from the CPU"]

    @property
    def overflowed(self) -> bool:
        """Whether random inputs gave the CPU no number either, as they do in a long recurrence."""
        values = [found[1] for one in self.complaints if (found := _REFERENCE.search(one))]
        return bool(values) and not any(abs(_number(value)) < _OVERFLOW for value in values)


def op_of(name: str) -> str:
    return name.partition("(")[0]


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def parse_rows(stdout: str) -> list[OpRow]:
    """Returns the whole rows. Values are quoted, and nothing in them is escaped."""
    rows, end, text = [], 0, plain(stdout)
    for found in _ROW.finditer(text):
        fields = dict(zip(found[1].split(", "), found[2].split("', '"), strict=False))
        if fields.keys() >= {"op_name", "op_params", "supported", "passed", "time_us"}:
            flags = fields["supported"] == "1", fields["passed"] == "1"
            time_us = _number(fields["time_us"])
            rows.append(
                OpRow(fields["op_name"], fields["op_params"], *flags, time_us, text[end : found.start()])
            )
        end = found.end()
    return rows
