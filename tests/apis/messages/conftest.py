import pytest

from tests.apis.messages.client import TEMPLATE, serve_scripted_messages


@pytest.fixture(scope="package")
def client():
    with serve_scripted_messages(chat_template=TEMPLATE) as client:
        yield client
