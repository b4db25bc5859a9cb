"""How a search and a paired job are drawn."""

import re

from gpubench_ops.records import Purpose, Status
from gpubench_ops.records.bisection import Bisection, BisectionStep
from gpubench_ops.records.job import PairPosition
from gpubench_ops.warehouse.tables.alerts import Alert, BisectionRow, CommitRange
from tests import made
from tests.alerts.histories import add, checked, switching
from tests.web.reading import links_of, text_of

C = [str(number) * 40 for number in range(9)]


def _step(old, new, verdict):
    speeds = tuple(100.0 if at < 3 else 90.0 for at in (old, new))
    return BisectionStep(commit=C[new], against=C[old], verdict=verdict, pairs=[speeds] * 2)


def test_each_commit_is_drawn_once_in_order_with_or_without_its_range(warehouse, client):
    add(warehouse, [100, 101, 30], fingerprint=switching(2, driver=("1", "2")))
    checked(warehouse)
    # The last step finds that nothing more was lost after commit 4, and so calls a slow commit good.
    steps = [_step(0, 4, "bad"), _step(0, 2, "good"), _step(0, 3, "bad"), _step(4, 8, "good")]
    case = f"radv / qwen / {made.PP512.label}"
    search = Bisection(case=case, good=C[0], bad=C[8], steps=steps, proof=_step(2, 3, "bad"))
    with warehouse.writing() as session:
        session.get_one(Alert, 1).bisection = BisectionRow(id="1", document=search.model_dump(mode="json"))

    def drawn():
        return text_of(client.get("alerts/1").text).partition("oldest first")[2].partition("comparisons")[0]

    wanted = [("0", "before", "100"), ("2", "before", "100"), ("3", "at fault", "90"), ("4", "after", "90")]
    wanted.append(("8", "after", "90"))
    assert re.findall(r"(\d)\d{11} (\D+) (\d+)", drawn()) == wanted
    with warehouse.writing() as session:
        commits = [[commit, commit, "title"] for commit in C]
        session.add(CommitRange(environment="box / radv", old=C[0], new=C[8], commits=commits))
    assert re.findall(r"(\d)\d{11} title (\D+) (\d+)", drawn()) == wanted
    assert "tokens/s" in drawn() and "3 commits not run 8888" in drawn()
    (run,) = add(warehouse, [90], purpose=Purpose.BISECTION, fingerprint=lambda _: {"build": C[3]})
    link = next(link for link in links_of(client.get("alerts/1").text) if "q=3333" in link)
    assert set(re.findall(r"results/(\w{32})", client.get(f"http://testserver{link}").text)) == {run.id}


def test_a_paired_job_is_listed_once_with_its_time_and_its_repeats_numbered(warehouse, client, read):
    def result(minute, pair, side, value=100, repeats=1, seconds=30):
        purpose = Purpose.CONTROL if side == "old" else Purpose.NIGHTLY
        job = made.job(purpose=purpose, position=PairPosition(experiment="night", pair=pair, side=side))
        runs = [{"label": "pp512 #1", "status": "ok", "log": f"{n + 1}-0.log"} for n in range(repeats)]
        return made.result(job, [value], minute=minute, seconds=seconds, runs=runs)

    def listed(words=""):
        return set(re.findall(r"results/(\w{32})", client.get("results", params={"q": words}).text))

    parts = [result(0, 0, "old"), result(1, 0, "new"), result(2, 1, "new"), result(3, 1, "old")]
    pooled = result(4, None, "new", repeats=2, seconds=0)
    made.store(warehouse, [*parts, pooled])
    assert listed() == {pooled.id} and listed("control") == {parts[3].id}
    assert listed(parts[1].id) == {parts[1].id}
    page = read(f"results/{pooled.id}")
    assert f"{parts[0].started_at:%H:%M} UTC · 4 min" in page and re.findall(r"#\d", page) == ["#1", "#2"]
    assert "pair 1, control" in page and "pp512 #2" in read(f"results/{parts[2].id}")
    made.store(warehouse, [crash := result(5, 2, "old", Status.CRASHED)])
    assert listed() == {pooled.id, crash.id}
