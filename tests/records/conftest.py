import pytest

from tailrace.cli import main


@pytest.fixture
def replay(capfd):
    """Return a function that runs `tailrace replay`, and returns its exit status and its output."""

    def run(*arguments):
        capfd.readouterr()
        status = main(["replay", *map(str, arguments)])
        return status, "".join(capfd.readouterr())

    return run
