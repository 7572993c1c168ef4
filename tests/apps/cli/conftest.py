import pytest

from monai_deformaug.apps.cli.main import main
from tests.support import write_decathlon


@pytest.fixture
def run(capsys):
    """The last line of errors, or None on success."""

    def call(*arguments):
        status = main(list(map(str, arguments)))
        errors = capsys.readouterr().err.splitlines()
        return errors[-1] if status else None

    return call


@pytest.fixture
def data(populations, tmp_path):
    return write_decathlon(populations[2][:3], tmp_path / "données du jour")


@pytest.fixture
def saved(space, tmp_path):
    space.save(tmp_path / "space.pt")
    return tmp_path / "space.pt"
