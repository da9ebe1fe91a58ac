import pytest

from tailrace.testing import serve
from tests.check.servers import LEADING_TEXT, REASONING, FakeModel


@pytest.fixture(scope="session")
def plain_url():
    """The URL of a tailrace server whose model generates only the call."""
    with serve(FakeModel()) as url:
        yield url


@pytest.fixture(scope="session")
def reasoning_url():
    """The URL of a tailrace server whose model generates reasoning and text before the call."""
    with serve(FakeModel(f"<think>\n{REASONING}\n</think>\n\n{LEADING_TEXT}\n")) as url:
        yield url
