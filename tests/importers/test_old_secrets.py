from gpubench_ops.cli.main import main
from gpubench_ops.records import Environment, Place, Run
from gpubench_ops.warehouse import open_warehouse
from tests import made
from tests.privacy.searching import in_rows
from tests.releases import every_row


def test_an_earlier_releases_result_file_is_imported_without_its_secrets(tmp_path):
    job = made.job(environment=Environment(name="radv", place=Place(variables={"DB_PASS": "canary1"})))
    runs = [Run(label="a", status="ok", log="a.log")]
    result = made.result(job, [7], fingerprint={"variables": "DB_PASS=canary1"}, runs=runs)
    (tmp_path / "result.json").write_text(result.model_dump_json())
    (tmp_path / "a.log").write_text("it is canary1")
    assert main(["import", str(tmp_path / "result.json")]) == 0
    assert len(every_row(open_warehouse())["logs"]) == 1 and in_rows(open_warehouse()) == {}
