"""Reads a dataset by the rules of Composable Kernel's loader, sharing no code with the writer."""

import re


def stoi(cell):
    digits = re.match(rb"\s*[+-]?\d+", cell)
    if not digits or not -(2**31) <= int(digits[0]) < 2**31:
        raise ValueError(cell)
    return int(digits[0])


def load(data, ndim):
    """The problems that it would test, and the lines that it would skip with a message."""
    problems, skipped = [], []
    for line in data.split(b"\n"):
        if not line or line[:1] == b"#" or b"NDim,Groups,BatchSize" in line:
            continue
        cells = line.split(b",")
        try:
            if len(cells) < {2: 19, 3: 26}[ndim] or stoi(cells[0]) != ndim:
                raise ValueError(line)
            problem = dict(zip("GNKC", map(stoi, cells[1:5]), strict=True))
            for block, name in enumerate(["kernel", "input", None, "stride", "dilation", "left", "right"]):
                if name:
                    problem[name] = tuple(map(stoi, cells[5 + block * ndim : 5 + (block + 1) * ndim]))
            problems.append(problem)
        except ValueError:
            skipped.append(line)
    return problems, skipped
