//! Expressions, in which Python's operators become the filters and tests of `python::operators`.

use minijinja::machinery::ast::{BinOp, BinOpKind, Call, CallArg, Compare, CompareOpKind, Expr, UnaryOpKind};

use super::Translator;
use crate::chat::python;

/// MiniJinja's parser accepts no deeper nesting.
const MAX_DEPTH: usize = 150;

impl<'a> Translator<'a> {
    /// Writes an expression. Every operation is parenthesized, so anything may follow it.
    pub(super) fn expression(&mut self, expression: &Expr<'a>) -> &mut Self {
        if self.depth == MAX_DEPTH {
            return self.refuse("an expression is nested too deeply");
        }
        self.depth += 1;
        self.go_to(expression.span());
        match expression {
            Expr::Var(variable) => self.put(variable.id),
            Expr::Const(constant) => match constant.value.as_str() {
                Some(text) => self.literal(text),
                None => self.put(&format!("({:?})", constant.value).replace("inf", "1e999")),
            },
            Expr::List(list) => self.put("[").list(&list.items, Self::expression).put("]"),
            Expr::Tuple(tuple) => self
                .put("(")
                .list(&tuple.items, Self::expression)
                .put(if tuple.items.len() == 1 { ",)" } else { ")" }),
            Expr::Map(map) => {
                let pairs = map.keys.iter().zip(&map.values);
                self.put("{").list(pairs, |translator, (key, value)| {
                    translator.expression(key).put(": ").expression(value)
                });
                self.put("}")
            }
            Expr::GetAttr(get) if python::is_method_name(get.name) => {
                self.put("(").expression(&get.expr).put("|_attribute(").literal(get.name).put("))")
            }
            Expr::GetAttr(get) => self.expression(&get.expr).put(".").put(get.name),
            Expr::GetItem(get) if is_plain_key(&get.subscript_expr) => {
                self.expression(&get.expr).put("[").expression(&get.subscript_expr).put("]")
            }
            Expr::GetItem(get) => self.apply(&get.expr, "|_item", vec![&get.subscript_expr]),
            Expr::Slice(slice) => {
                self.apply(&slice.expr, "|_sliceable", Vec::new());
                for (sign, bound) in [("[", &slice.start), (":", &slice.stop), (":", &slice.step)] {
                    bound.iter().fold(self.put(sign), Self::expression);
                }
                self.put("]")
            }
            Expr::Call(call) => self.call(call),
            Expr::Filter(_) => self.put("(").filters(expression).put(")"),
            Expr::Test(test) => self
                .put("(")
                .expression(&test.expr)
                .put(" is ")
                .put(test.name)
                .arguments(&test.args, "")
                .put(")"),
            Expr::UnaryOp(unary) => {
                let sign = if matches!(unary.op, UnaryOpKind::Not) { "(not " } else { "(-" };
                self.put(sign).expression(&unary.expr).put(")")
            }
            Expr::BinOp(binary) => self.operation(binary),
            Expr::Compare(chain) => self.comparisons(chain),
            Expr::IfExpr(choice) => {
                self.put("(").expression(&choice.true_expr).put(" if ").expression(&choice.test_expr);
                let otherwise = choice.false_expr.iter();
                otherwise
                    .fold(&mut *self, |translator, value| translator.put(" else ").expression(value))
                    .put(")")
            }
        };
        self.depth -= 1;
        self
    }

    /// Writes `(value|filter(arguments))`, or the same with a test.
    fn apply(&mut self, value: &Expr<'a>, name: &str, arguments: Vec<&Expr<'a>>) -> &mut Self {
        self.put("(").expression(value).put(name).put("(").list(arguments, Self::expression).put("))")
    }

    fn operation(&mut self, last: &BinOp<'a>) -> &mut Self {
        let sign = operator(last.op);
        // `a + b + c` becomes one call, so that it adds no nesting and builds one string.
        let is_chained = |link: &BinOp| {
            operator(link.op) == sign && ["|_add", "|_concatenate", " and ", " or "].contains(&sign)
        };
        let (mut first, mut rest) = (&last.left, vec![&last.right]);
        while let Expr::BinOp(link) = first
            && is_chained(link)
        {
            rest.push(&link.right);
            first = &link.left;
        }
        rest.reverse();
        self.operate(first, sign, rest)
    }

    fn operate(&mut self, first: &Expr<'a>, sign: &str, rest: Vec<&Expr<'a>>) -> &mut Self {
        if sign.starts_with('|') || sign.starts_with(" is ") {
            return self.apply(first, sign, rest);
        }
        self.put("(").expression(first);
        rest.into_iter().fold(self, |translator, operand| translator.put(sign).expression(operand)).put(")")
    }

    /// Writes `a < b < c` as `a < b and b < c`.
    fn comparisons(&mut self, chain: &Compare<'a>) -> &mut Self {
        // Each chain within another would double the text.
        if std::mem::replace(&mut self.is_in_chain, true) {
            return self.refuse("a chain of comparisons within another is not supported");
        }
        let mut left = &chain.expr;
        for (index, link) in chain.ops.iter().enumerate() {
            self.put(if index > 0 { " and " } else { "(" });
            self.put(if matches!(link.op, CompareOpKind::NotIn) { "not " } else { "" });
            self.operate(left, operator(comparison(link.op)), vec![&link.expr]);
            left = &link.expr;
        }
        self.is_in_chain = false;
        self.put(")")
    }

    /// Writes a chain of filters. In a block's tag, the chain has no value before it.
    pub(super) fn filters(&mut self, mut chain: &Expr<'a>) -> &mut Self {
        let mut filters = Vec::new();
        while let Expr::Filter(filter) = chain {
            filters.push(filter);
            match &filter.expr {
                Some(earlier @ Expr::Filter(_)) => chain = earlier,
                value => {
                    value.iter().fold(&mut *self, |translator, value| translator.expression(value).put("|"));
                    break;
                }
            }
        }
        for (index, filter) in filters.into_iter().rev().enumerate() {
            self.put(if index > 0 { "|" } else { "" }).put(filter.name).arguments(&filter.args, "");
        }
        self
    }

    pub(super) fn call(&mut self, call: &Call<'a>) -> &mut Self {
        match &call.expr {
            Expr::GetAttr(method) => {
                self.expression(&method.expr).put(".").put(method.name).arguments(&call.args, "")
            }
            Expr::Var(name) if self.source.macros_with_defaults.contains(name.id) => {
                self.put(name.id).arguments(&call.args, "|_argument")
            }
            callee => self.expression(callee).arguments(&call.args, ""),
        }
    }

    fn arguments(&mut self, arguments: &[CallArg<'a>], filter: &str) -> &mut Self {
        self.put("(").list(arguments, |translator, argument| match argument {
            CallArg::Pos(value) => translator.expression(value).put(filter),
            CallArg::Kwarg(name, value) => translator.put(name).put("=").expression(value).put(filter),
            CallArg::PosSplat(values) => translator.put("*").expression(values),
            CallArg::KwargSplat(values) => translator.put("**").expression(values),
        });
        self.put(")")
    }
}

/// Whether it is a string that names no method, as nearly every key is.
fn is_plain_key(key: &Expr) -> bool {
    matches!(key, Expr::Const(key) if key.value.as_str().is_some_and(|key| !python::is_method_name(key)))
}

/// MiniJinja's own operator, or the filter or test that takes its place.
fn operator(kind: BinOpKind) -> &'static str {
    match kind {
        BinOpKind::Add => "|_add",
        BinOpKind::Concat => "|_concatenate",
        BinOpKind::Rem => "|_modulo",
        BinOpKind::Lt => " is lt",
        BinOpKind::Lte => " is le",
        BinOpKind::Gt => " is gt",
        BinOpKind::Gte => " is ge",
        BinOpKind::In => " is in",
        BinOpKind::Eq => " == ",
        BinOpKind::Ne => " != ",
        BinOpKind::ScAnd => " and ",
        BinOpKind::ScOr => " or ",
        BinOpKind::Sub => " - ",
        BinOpKind::Mul => " * ",
        BinOpKind::Div => " / ",
        BinOpKind::FloorDiv => " // ",
        BinOpKind::Pow => " ** ",
    }
}

fn comparison(kind: CompareOpKind) -> BinOpKind {
    match kind {
        CompareOpKind::Eq => BinOpKind::Eq,
        CompareOpKind::Ne => BinOpKind::Ne,
        CompareOpKind::Lt => BinOpKind::Lt,
        CompareOpKind::Lte => BinOpKind::Lte,
        CompareOpKind::Gt => BinOpKind::Gt,
        CompareOpKind::Gte => BinOpKind::Gte,
        CompareOpKind::In | CompareOpKind::NotIn => BinOpKind::In,
    }
}
