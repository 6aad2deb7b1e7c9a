"""The table of commands, and what starting one imports."""

import subprocess
import sys

import pytest

from tierline.cli.main import COMMANDS, cli


def test_each_entry_loads_the_command_of_its_name():
    assert [command.name for command in cli.commands.values()] == list(COMMANDS)


def test_a_nested_command_takes_config_once_however_often_it_is_looked_up():
    for _ in range(2):
        start = cli.commands["policy"].commands["canary"].commands["start"]
        assert [parameter.name for parameter in start.params].count("config") == 1


@pytest.mark.parametrize(
    ("names", "unwanted"),
    [
        ("env worker init report", "httpx2 numpy sqlalchemy"),
        ("submit list show signal", "numpy psycopg sqlalchemy"),
    ],
)
def test_everyday_commands_import_only_what_they_need(names, unwanted):
    program = (
        f"import sys; from tierline.cli.main import cli; [cli.commands[n] for n in {names.split()}]"
        f"; print(*sys.modules.keys() & {unwanted.split()})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
