"""Turning the simplest parts of a parse tree back into SQL, which the parser's library cannot do.

Each function returns no tokens for an expression that it does not know.
"""

from collections.abc import Mapping, Sequence

from andon.sight.sql import parser
from andon.sight.sql.logic import COMPARE
from andon.sight.sql.parser import Tree
from andon.sight.sql.syntax import Tokens, joined, literal, quoted


def value(node: Tree, variables: Mapping[str, Tokens]) -> Tokens:
    """A constant, a known variable, or a call with such arguments."""
    if (constant := parser.constant(node)) is not None:
        return (literal(constant),)
    kind, fields = parser.only(node)
    if kind == "A_Const" and "boolval" in fields:
        return (str(fields["boolval"].get("boolval", False)).lower(),)
    if kind == "ColumnRef":
        return variables.get(".".join(parser.names(fields["fields"])), ())
    if kind == "TypeCast" and (inner := value(fields["arg"], variables)):
        kind = ".".join(map(quoted, parser.names(fields["typeName"]["names"])))
        # An emptied setting would fail the cast, and a type of array needs its brackets.
        is_json = "json" in kind and "arrayBounds" not in fields["typeName"]
        return (
            ("nullif", "(", *inner, "::", "text", ",", "''", ")", "::", kind) if is_json else inner
        )
    if kind == "SubLink" and fields["subLinkType"] == "EXPR_SUBLINK":
        select = fields["subselect"]["SelectStmt"]
        if select.get("targetList") and "fromClause" not in select:
            return value(select["targetList"][0]["ResTarget"]["val"], variables)
    if kind == "A_Expr" and (operator := parser.names(fields["name"])[0]) in ("->", "->>"):
        left, right = (value(fields[side], variables) for side in ("lexpr", "rexpr"))
        return ("(", *left, operator, *right, ")") if left and right else ()
    if kind == "A_Expr" and fields["kind"] == "AEXPR_NULLIF":
        return _call(("nullif",), [fields["lexpr"], fields["rexpr"]], variables)
    if kind == "FuncCall":
        name = [word for each in parser.names(fields["funcname"]) for word in (".", quoted(each))]
        return _call(tuple(name[1:]), fields.get("args", ()), variables)
    return ()


def _call(name: Tokens, arguments: Sequence[Tree], variables: Mapping[str, Tokens]) -> Tokens:
    spelled = [value(each, variables) for each in arguments]
    listed = [word for each in spelled for word in (",", *each)][1:]
    return (*name, "(", *listed, ")") if all(spelled) else ()


def row_test(node: Tree, columns: Mapping[str, str]) -> Tokens:
    """A test of one table's columns against constants or the time. `columns` are by bare name."""
    if (constant := parser.constant(node)) is not None:
        return (literal(constant),)
    kind, fields = parser.only(node)
    if kind == "ColumnRef" and (name := columns.get(parser.names(fields["fields"])[-1])):
        return (name,)
    if kind == "FuncCall" and parser.names(fields["funcname"]) == ["now"]:
        return ("now", "(", ")")
    if kind == "NullTest" and (inner := row_test(fields["arg"], columns)):
        return ("(", *inner, *fields["nulltesttype"].split("_"), ")")
    if kind == "BoolExpr" and all(parts := [row_test(each, columns) for each in fields["args"]]):
        word = fields["boolop"].removesuffix("_EXPR")
        return ("(", *((word, *parts[0]) if word == "NOT" else joined(word, parts)), ")")
    is_operator = kind == "A_Expr" and fields["kind"] == "AEXPR_OP"
    if is_operator and (operator := parser.names(fields["name"])[0]) in COMPARE:
        left, right = (row_test(fields[side], columns) for side in ("lexpr", "rexpr"))
        return ("(", *left, operator, *right, ")") if left and right else ()
    return ()
