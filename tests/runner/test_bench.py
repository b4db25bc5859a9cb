from datetime import date

from gpubench_ops.host.supervisor import supervise
from gpubench_ops.records import Environment, Job, Model
from gpubench_ops.runner.bench import Bench
from tests.host.watching import HOST, Sleep, interrupted_at_the_start_of


def test_an_interrupt_while_a_server_starts_ends_it(tmp_path):
    sleep = Sleep()
    job = Job(
        suite="any",
        purpose="manual",
        night=date(2026, 1, 1),
        host="box",
        environment=Environment(name="host"),
        model=Model(name="m"),
    )
    with (
        supervise(HOST, None, whole_host=False) as supervisor,
        interrupted_at_the_start_of(sleep),
        Bench(job, supervisor, tmp_path, tmp_path).serve(["sh", "-c", str(sleep)], label="server"),
    ):
        pass
    assert not sleep.running()
