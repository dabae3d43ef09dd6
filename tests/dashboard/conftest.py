import pytest
from sqlalchemy.orm import Session
from werkzeug.test import Client

from durable.dashboard import create_dashboard
from durable.testing.factories import ExecutionFactory, saving_to
from tests.dashboard.reading import Page


class Operator:
    """Uses the dashboard as a browser on its pages would."""

    def __init__(self, site):
        self.client = Client(site)

    def get(self, path, **query):
        return Page(self.client.get(path, query_string=query or None))

    def post(self, path, **form):
        headers = {"Sec-Fetch-Site": "same-origin"}
        return Page(self.client.post(path, data=form, headers=headers, follow_redirects=True))

    def open(self, execution, **query):
        return self.get(f"/executions/{execution.id}", **query)


@pytest.fixture
def operator(app):
    return Operator(create_dashboard(app, authorize=lambda request: True))


@pytest.fixture
def make(engine):
    def make(**fields):
        with Session(engine, expire_on_commit=False) as session, saving_to(session):
            made = ExecutionFactory(**fields)
            session.commit()
        return made

    return make


def submit(operator, page, button):
    [action] = page.actions(button)
    hidden = page.root.iterfind(".//input[@type='hidden']")
    return operator.post(action, **{each.get("name"): each.get("value") for each in hidden})
