import json

import pytest

from worldmodel._app.cli import main


@pytest.fixture
def experiment(tmp_path):
    """Runs a bundled config into `tmp_path / "out"`, and gives its metrics."""

    def run(name, *overrides):
        assert main(["run", name, f"--out={tmp_path}/out", *(f"--set={each}" for each in overrides)]) == 0
        return json.loads((tmp_path / "out/metrics.json").read_text())

    return run


@pytest.fixture
def refusal(tmp_path, capsys):
    """The message with which a bundled config is refused."""

    def run(name, *overrides):
        assert main(["run", name, f"--out={tmp_path}/out", *(f"--set={each}" for each in overrides)]) == 2
        assert not list(tmp_path.glob("out/*"))
        return " ".join(capsys.readouterr().err.split())

    return run
