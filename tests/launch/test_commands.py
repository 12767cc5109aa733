import json
import re
from inspect import signature

import pytest
import typer

import longtail
from longtail.launch.cli import COMMANDS, app

BUILT = typer.main.get_command(app).commands


@pytest.mark.parametrize(
    "name", ["shard", "train", "compare", "evaluate", "predict", "export", "audit", "suggest", "status", "report"]
)
def test_a_command_has_every_option_of_its_function(name):
    options = {option.name for option in BUILT["eval" if name == "evaluate" else name].params}
    assert set(signature(getattr(longtail, name)).parameters) - options <= {"stop", "settings"}


@pytest.mark.parametrize("name", BUILT)
def test_every_option_has_help_that_suits_the_command_line(name):
    for option in BUILT[name].params:
        assert option.help, option.name
        assert not re.search("As for|In Python", option.help)


def test_help_groups_the_commands_and_describes_each_in_its_own_words(cli):
    text = " ".join(cli("--help").out.split())
    assert text.index("Prepare data: shard") < text.index("Run on a cluster: submit") < text.index("submit shard")
    summaries = [command.get_short_help_str(999) for command in BUILT.values()]
    assert len(set(summaries)) == sum(map(len, COMMANDS.values()))
    assert all(summary in text.replace("- ", "-") for summary in summaries)


def test_recipes_lists_a_few_unless_all_are_wanted(cli):
    every = [recipe["name"] for recipe in json.loads(cli("recipes", "--json").out)]
    shown = re.findall(r"^  (\S+)", cli("recipes").out, re.MULTILINE)
    assert len(shown) == 8
    assert set(shown) < set(every) <= set(cli("recipes", "--all").out.split())


def test_a_limit_holds_on_the_command_line_and_in_python(cli, tmp_path):
    cli("audit", "run", "--data", "set", "--top", "0", fails="top must be a whole number, 1 or more, not 0")
    cli("submit", "ce", "--data", "set", "--out", tmp_path, "--gpus-per-node", "-1", fails="0 or more")
    cli("bench", "ce", "--data", "set", "--seconds", "nan", fails="0 or more")
    with pytest.raises(longtail.UserError, match="from 1 to 2, not 3"):
        longtail.train("ce", data="set", out=tmp_path, zero=3)
    with pytest.raises(longtail.UserError, match="'fp32' or 'half', not 'auto'"):
        longtail.predict("run", "photos", out=tmp_path / "rows.csv", precision="auto")
