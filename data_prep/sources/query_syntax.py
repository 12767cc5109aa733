"""Inspects a --query through DuckDB's syntax tree. It can also seed SAMPLE clauses and add selected columns."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from longtail.common.text import fold_name

Node = dict[str, Any]

# For each SQL function that compares values, the slice of its arguments that it compares.
_ORDERING_FUNCTIONS = {
    **dict.fromkeys(("min", "max", "median", "quantile_disc"), slice(1)),
    **dict.fromkeys(("arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by"), slice(1, 2)),
    **dict.fromkeys(("least", "greatest"), slice(None)),
}
_ORDERING_COMPARISONS = ("COMPARE_LESSTHAN", "COMPARE_GREATERTHAN", "COMPARE_BETWEEN", "COMPARE_NOT_BETWEEN")
_NULL_AWARE_OPERATORS = ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL", "OPERATOR_COALESCE", "OPERATOR_CAST")


def sql_name(name: str) -> str:
    """Quote the name of a table or column."""
    return '"' + name.replace('"', '""') + '"'


class ParsedQuery:
    """The syntax tree of a query. Its methods return column names in lower case and without a table prefix.

    DuckDB gives a tree only for a SELECT. For anything else the tree is empty, and the query runs as it is written.
    """

    def __init__(self, database: Any, sql: str) -> None:
        self._database, self._sql = database, sql
        self._tree = self._parse(sql)
        statements = self._tree.get("statements", [])
        self._top: Node = statements[0]["node"] if len(statements) == 1 else {}
        # Every --part process runs the query and must get the same rows, so each unseeded SAMPLE clause gets a seed.
        self._unseeded = [node for node in _nodes(self._tree) if "sample_size" in node and node["seed"] == -1]
        for sample in self._unseeded:
            sample.update(seed=0, repeatable=True)

    def _parse(self, sql: str) -> Node:
        return json.loads(self._database.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])

    def _text(self, tree: Node) -> str:
        return self._database.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()[0][0]

    @property
    def is_one_select(self) -> bool:
        return bool(self._top)

    def sql(self) -> str:
        """The query, with a seed in each SAMPLE clause."""
        return self._text(self._tree) if self._unseeded and self._top else self._sql

    def alias_of(self, table: str) -> str | None:
        """Return the alias (or name) of `table` in the FROM clause of the outermost SELECT.

        Returns None if that SELECT does not read the table directly, or if it cannot take extra columns.
        """
        if self._top.get("aggregate_handling") != "STANDARD_HANDLING":
            return None
        pending = [self._top["from_table"]]
        while pending:
            source = pending.pop()
            if source["type"] == "JOIN":
                pending += [source["right"], source["left"]]
            elif source["type"] == "BASE_TABLE" and fold_name(source["table_name"]) == fold_name(table):
                return source["alias"] or source["table_name"]
        return None

    def sql_with(self, expressions: Sequence[str]) -> str:
        """Return the query's SQL with `expressions` appended to its SELECT list."""
        tree = copy.deepcopy(self._tree)
        added = self._parse(f"SELECT {', '.join(expressions)}")["statements"][0]["node"]["select_list"]
        tree["statements"][0]["node"]["select_list"] += added
        return self._text(tree)

    def strings_by_column(self) -> dict[str, set[str]]:
        """Map each column to the string literals that appear with it in a comparison or a function call."""
        strings: dict[str, set[str]] = defaultdict(set)
        for node in _nodes(self._tree):
            literals = [operand.get("literal", {}) for operand in _operands(node)]
            if texts := {literal["text"] for literal in literals if literal.get("kind") == "STRING"}:
                for column in _columns_in(node):
                    strings[column] |= texts
        return strings

    def columns_that_need_nulls(self) -> set[str]:
        """Return the columns whose missing-value markers, such as `NA`, should be loaded as NULL.

        These are the columns that the query tests for NULL, casts, or computes a value from. A column that is only
        compared is excluded, because `column != 'x'` would drop every row whose `NA` had become NULL.
        """
        columns = set()
        for node in _nodes(self._tree):
            if node.get("type") in _NULL_AWARE_OPERATORS:
                columns |= _columns_in(node)
            for selected in node.get("select_list", ()):
                if node is not self._top or selected["class"] != "COLUMN_REF":
                    columns |= _columns_in(selected)
        return columns

    def columns_ordered_as_text(self) -> set[str]:
        """Return the columns that are sorted or compared without a cast, where the order affects the result."""
        modifiers = self._top.get("modifiers", [])
        # An outermost ORDER BY with no LIMIT or DISTINCT ON changes only the order of the rows.
        picks_rows = any("LIMIT" in modifier["type"] or modifier.get("distinct_on_targets") for modifier in modifiers)
        harmless = [] if picks_rows else modifiers
        ordered: list[Node] = []
        for node in _nodes(self._tree):
            if node not in harmless:
                ordered += [order["expression"] for order in node.get("orders", ())]
            if node.get("function_name") in _ORDERING_FUNCTIONS:
                ordered += _operands(node)[_ORDERING_FUNCTIONS[node["function_name"]]]
            elif str(node.get("type")).startswith(_ORDERING_COMPARISONS):
                ordered += _operands(node)
        columns = {name for node in ordered if node["class"] == "COLUMN_REF" for name in _columns_in(node)}
        # Exclude aliases. After `votes::INTEGER AS votes` in a subquery, `votes` is a number and no longer text.
        return columns - {fold_name(node["alias"]) for node in _nodes(self._tree) if node.get("alias")}


def _nodes(tree: Any) -> Iterator[Node]:
    pending = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _operands(node: Node) -> list[Node]:
    """The expressions directly below an expression."""
    if "class" not in node:
        return []
    single = [node[key] for key in ("left", "right", "input", "lower", "upper") if node.get(key)]
    return [*(argument["expression"] for argument in node.get("arguments", ())), *node.get("children", ()), *single]


def _columns_in(expression: Node) -> set[str]:
    return {fold_name(node["column_names"][-1]) for node in _nodes(expression) if node.get("class") == "COLUMN_REF"}
