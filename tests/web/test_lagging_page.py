from tests.alerts.test_lagging import alerts, fleet
from tests.web.reading import figure_of, text_of


def test_a_lagging_host_is_drawn_beside_those_ahead_of_it(warehouse, client):
    fleet(warehouse, [100, 100, 85], 5, fields={"driver": "<b>570"})
    (alert,) = alerts(warehouse)
    page = client.get(f"alerts/{alert.id}").text
    assert "Sets it apart driver <b>570 against 580" in text_of(page)
    lines = [line["name"] for line in figure_of(page)["data"] if line.get("name", "").startswith("n")]
    assert [name for name in lines if name != "noise band"] == ["n1", "n2", "n3"]
