import pytest

from tests.support import processes


@pytest.fixture(autouse=True)
def _no_process(monkeypatch):
    def refuse(self):
        pytest.fail("a test that starts a process belongs in tests/integration")

    monkeypatch.setattr(processes._Running, "__init__", refuse)
