import pytest
from fastapi import FastAPI, Request
from fastapi.testclient import TestClient

from gpubench_ops.web.app import create_app
from gpubench_ops.web.visit import Visitor
from tests.web import lab
from tests.web.reading import text_of


def _admit(request: Request):
    return Visitor("ann", may_edit="x-reader" not in request.headers)


@pytest.fixture
def client(tmp_path, monkeypatch):
    """The app without Airflow, mounted as Airflow mounts it."""
    monkeypatch.chdir(tmp_path)
    server = FastAPI()
    server.mount("/gpubench", create_app(_admit))
    with TestClient(server, base_url="http://testserver/gpubench/") as client:
        yield client


@pytest.fixture
def filled(warehouse, gdn_model):
    lab.fill(warehouse, gdn_model)
    return warehouse


@pytest.fixture
def read(client):
    def read(path, status=200, **query):
        answer = client.get(path, params=query or None)
        assert answer.status_code == status, answer.text
        return text_of(answer.text)

    return read
