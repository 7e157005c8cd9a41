"""An option that is declared once is a flag, a keyword and a line of the help."""

import pytest

from sluice.cli import main
from sluice.sampling.options import SAMPLING_OPTIONS
from sluice.settings import SETTINGS


@pytest.mark.parametrize(("command", "table"), [("serve", SETTINGS), ("generate", SAMPLING_OPTIONS)])
def test_every_option_is_a_flag_in_the_help(capsys, command, table):
    assert main([command, "--help"]) == 0
    text = capsys.readouterr().out
    assert "{default}" not in text
    for name, option in table.items():
        assert f"--{name.replace('_', '-')}" in text and option.panel in text


@pytest.mark.parametrize("name", [name for name, setting in SETTINGS.items() if setting.needs])
def test_a_flag_is_refused_without_the_one_that_it_needs(capsys, name):
    flag, setting = f"--{name.replace('_', '-')}", SETTINGS[name]
    assert main(["bench", "-m", "unused", flag, "1"]) == 2
    assert f"{flag} has no effect without --{setting.needs.replace('_', '-')}" in capsys.readouterr().err
    assert setting.refusal
