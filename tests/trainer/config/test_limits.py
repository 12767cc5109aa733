import pytest

from longtail.common.errors import UserError
from longtail.trainer.config.recipe.documents import parse_yaml
from tests.trainer.config.test_config import load


def doubling(first, doubled, times):
    lines = [f"a0: &a0 {first}", *(f"a{n}: &a{n} {doubled.format(f'*a{n - 1}')}" for n in range(1, times + 1))]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (doubling("[x]", "[{0}, {0}]", 12) + "\n? *a12\n: 1", "a key must be plain text"),
        (doubling("[x]", "[{0}, {0}]", 60), "limit"),
        (doubling("{x: 1}", "{{<<: [{0}, {0}]}}", 18), "limit"),
        (doubling("x" * 100_000, "[{0}, {0}]", 10), "limit"),
    ],
    ids=["as a key", "in lists", "merged", "of a long text"],
)
def test_aliases_cannot_blow_a_file_up(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_yaml(text, "recipe")


@pytest.mark.parametrize("key", ["stages.0.epochs", "schedule.length", "stages.0.schedule.length", "epochs"])
def test_a_billion_epochs_are_refused(key):
    with pytest.raises(UserError, match="100000"):
        load("ce", f"{key}=1000000000")
