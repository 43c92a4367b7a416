"""A GraphQL parser that answers field by field.

Operation and variable names, aliases and fragments are therefore the client's choice.
"""

import json
import re
from typing import Any

from standins.wandb.validation import Json, Refused, need

Selections = list[tuple[Any, Any, Json, Any]]


class Document:
    """One GraphQL request, with variables substituted while it is parsed."""

    TOKEN = re.compile(r'#[^\n]*|"(?:\\.|[^"\\])*"|\.\.\.|-?\d[\d.eE+-]*|\w+|[^\s,]')

    def __init__(self, query: str, variables: Json, operation_name: str | None) -> None:
        self.tokens: list[str] = [t for t in self.TOKEN.findall(query) if t[0] != "#"][::-1]
        self.variables = dict(variables)
        self.fragments: dict[str | None, Selections] = {}
        self.declared: set[str] = set()
        self.used: set[str] = set()
        operations = {}
        while self.tokens:
            kind = "query" if self.tokens[-1] == "{" else self.next()
            need(kind in ("query", "mutation", "fragment"), f"syntax error at {kind!r}")
            name = None if self.tokens[-1] in "({" else self.next()
            if kind == "fragment":
                need(self.take("on") and self.next(), "fragment without a type")
                self.fragments[name] = self.selections()
                continue
            if self.take("("):
                while not self.take(")"):
                    self.declaration()
            operations[name] = kind, self.selections()
        need(len(operations) == 1, "send exactly one operation")
        need(not operation_name or operation_name in operations, "operationName does not match")
        need(self.declared == self.used, f"undeclared or unused variables {sorted(self.declared ^ self.used)}")
        ((self.kind, self.root),) = operations.values()

    def next(self) -> str:
        need(self.tokens, "syntax error: the query ends early")
        return self.tokens.pop()

    def take(self, token: str) -> bool:
        return bool(self.tokens) and self.tokens[-1] == token and bool(self.next())

    def expect(self, token: str) -> None:
        need(self.take(token), f"syntax error: expected {token!r}")

    def type(self) -> bool:
        """Skips a type, and returns whether it is non-null."""
        if self.next() == "[":
            self.type()
            self.expect("]")
        return self.take("!")

    def declaration(self) -> None:
        self.expect("$")
        name = self.next()
        self.expect(":")
        required = self.type()
        if self.take("="):
            self.variables.setdefault(name, self.value())
        need(not required or self.variables.get(name) is not None, f"${name} is required")
        self.declared.add(name)

    def value(self) -> Any:
        token = self.next()
        if token == "$":
            self.used.add(name := self.next())
            return self.variables.get(name)
        if token == "{":
            return self.pairs("}")
        if token == "[":
            items = []
            while not self.take("]"):
                items.append(self.value())
            return items
        literal = token[0] in '"-0123456789' or token in ("true", "false", "null")
        return json.loads(token) if literal else token

    def pairs(self, closer: str) -> Json:
        pairs = {}
        while not self.take(closer):
            key = self.next()
            self.expect(":")
            pairs[key] = self.value()
        return pairs

    def included(self) -> bool:
        keep = True
        while self.take("@"):
            directive = self.next()
            self.expect("(")
            keep &= bool(self.pairs(")")["if"]) == (directive == "include")
        return keep

    def selections(self) -> Selections:
        """Returns a list of (alias, field, arguments, selections). A fragment has no alias."""
        self.expect("{")
        found = []
        while not self.take("}"):
            alias, name, args = None, None, {}
            if not self.take("..."):
                alias = self.next()
                name = self.next() if self.take(":") else alias
                args = self.pairs(")") if self.take("(") else {}
            elif self.take("on"):
                self.next()
            elif self.tokens[-1] not in "{@":
                name = self.next()
            keep = self.included()
            inner = self.selections() if self.tokens[-1] == "{" else None
            if keep:
                found.append((alias, name, args, inner))
        return found

    def answer(self, node: Any, selections: Selections | None) -> Any:
        """Reduces `node` to what was asked for. A callable is a field with arguments."""
        if isinstance(node, list):
            return [self.answer(item, selections) for item in node]
        if not isinstance(node, dict):
            need(node is None or not selections, "a scalar has no fields")
            return node
        if selections is None:
            raise Refused("an object needs a selection of fields", 400)
        out: Json = {}
        for alias, name, args, inner in selections:
            if alias is None:
                out.update(self.answer(node, inner or self.fragments[name]))
            else:
                need(name in node, f"unknown field {name!r}")
                need(callable(node[name]) or not args, f"{name!r} takes no arguments")
                value = node[name](**args) if callable(node[name]) else node[name]
                out[alias] = self.answer(value, inner)
        return out
