import re

import pytest
from matplotlib.image import imread

from monai_deformaug.apps.cli.main import main


def test_the_demo_shows_a_gain_and_draws_it(tmp_path, capsys):
    assert main(["demo", "--steps", "150", "--picture", str(tmp_path / "new" / "demo.png")]) == 0
    plain, augmented, with_pool = map(float, re.findall(r"Dice.*: +([\d.]+)", capsys.readouterr().out))
    assert min(augmented, with_pool) > plain + 3
    assert imread(tmp_path / "new" / "demo.png").std() > 0.1


def test_a_bad_argument_is_one_line(tmp_path, capsys):
    assert main(["demo", "--steps", "0", "--picture", str(tmp_path / "demo.png")]) == 1
    assert capsys.readouterr().err == "monai-deformaug: steps is 0, but must be a whole number of at least 1.\n"
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--picture", "demo.txt"])
