//! Translates a Jinja2 template into a MiniJinja template with the same meaning.
//!
//! Raw text becomes string literals, so a marker can go anywhere without affecting whitespace control. Line
//! numbers are preserved.

mod expression;

use minijinja::machinery::ast::{Expr, ForLoop, Macro, Stmt};
use minijinja::machinery::{Span, parse};
use minijinja::{Error, ErrorKind};

use super::markers::{self, Markers};
use super::source::{GENERATION, TemplateSource};
use crate::chat::python;

pub(super) fn translate(source: &TemplateSource, markers: Markers) -> Result<String, Error> {
    let tree = parse(&source.text, "template", python::syntax()?)?;
    let mut translator = Translator {
        source,
        markers,
        out: String::new(),
        line: 1,
        depth: 0,
        is_in_chain: false,
        refusal: None,
    };
    translator.statement(&tree, Scope::default());
    match translator.refusal {
        Some(what) => Err(Error::new(ErrorKind::SyntaxError, what)),
        None => Ok(translator.out),
    }
}

struct Translator<'a> {
    source: &'a TemplateSource,
    markers: Markers,
    out: String,
    line: u16,
    depth: usize,
    is_in_chain: bool,
    refusal: Option<&'static str>,
}

/// The context in which a statement stands.
#[derive(Clone, Copy, Default)]
struct Scope<'a> {
    /// Whether the template gets what is written here as a value, as it does from a macro.
    is_captured: bool,
    is_in_loop: bool,
    /// Whether no scope has begun since the innermost loop. MiniJinja cannot jump out of one.
    can_jump: bool,
    /// The variable of the innermost loop, if its turns are marked.
    turn: Option<&'a str>,
}

impl<'a> Translator<'a> {
    fn put(&mut self, text: &str) -> &mut Self {
        self.out.push_str(text);
        self
    }

    /// Adds line breaks up to the line of `span`. Call it only inside a tag, where they have no effect.
    fn go_to(&mut self, span: Span) -> &mut Self {
        let lines = span.start_line.saturating_sub(self.line);
        self.line += lines;
        self.put(&"\n".repeat(lines.into()))
    }

    fn refuse(&mut self, reason: &'static str) -> &mut Self {
        self.refusal = Some(reason);
        self
    }

    fn literal(&mut self, text: &str) -> &mut Self {
        let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        self.put("\"").put(&escaped).put("\"")
    }

    fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        for (index, item) in items.into_iter().enumerate() {
            write(self.put(if index > 0 { ", " } else { "" }), item);
        }
        self
    }

    fn body(&mut self, statements: &[Stmt<'a>], scope: Scope<'a>) -> &mut Self {
        statements.iter().fold(self, |translator, statement| translator.statement(statement, scope))
    }

    /// Writes the body and the end tag of a `with` block.
    fn with_body(&mut self, statements: &[Stmt<'a>], scope: Scope<'a>) -> &mut Self {
        self.body(statements, Scope { can_jump: false, ..scope }).put("{% endwith %}")
    }

    /// Writes a body whose output becomes a value, and whose variables are local.
    fn captured(&mut self, statements: &[Stmt<'a>], scope: Scope<'a>) -> &mut Self {
        self.put("{% with %}").with_body(statements, Scope { is_captured: true, ..scope })
    }

    fn statement(&mut self, statement: &Stmt<'a>, scope: Scope<'a>) -> &mut Self {
        match statement {
            Stmt::Template(template) => self.body(&template.children, scope),
            Stmt::EmitRaw(text) => self.put("{{ ").literal(text.raw).put(" }}"),
            Stmt::EmitExpr(emit) => self.put("{{ ").go_to(emit.span()).expression(&emit.expr).put(" }}"),
            Stmt::IfCond(first) => {
                let mut branch = first;
                self.put("{% if ");
                loop {
                    self.go_to(branch.span())
                        .expression(&branch.expr)
                        .put(" %}")
                        .body(&branch.true_body, scope);
                    match &branch.false_body[..] {
                        [] => break,
                        [Stmt::IfCond(next)] => branch = next,
                        otherwise => {
                            self.put("{% else %}").body(otherwise, scope);
                            break;
                        }
                    }
                    self.put("{% elif ");
                }
                self.put("{% endif %}")
            }
            Stmt::ForLoop(each) => self.put("{% for ").go_to(each.span()).for_loop(each, scope),
            Stmt::Continue(_) | Stmt::Break(_) if !scope.can_jump => {
                self.refuse("`break` and `continue` cannot leave a block other than `if`")
            }
            Stmt::Continue(_) => self.mark_turn(scope.turn, false).put("{% continue %}"),
            Stmt::Break(_) => self.mark_turn(scope.turn, false).put("{% break %}"),
            Stmt::Set(set) => {
                self.put("{% set ").go_to(set.span()).assignment(&set.target, &set.expr).put(" %}")
            }
            Stmt::WithBlock(with) => {
                self.put("{% with ").list(&with.assignments, |translator, (target, value)| {
                    translator.assignment(target, value)
                });
                self.put(" %}").with_body(&with.body, scope)
            }
            Stmt::SetBlock(set) => {
                self.put("{% set ").target(&set.target);
                if let Some(filters) = &set.filter {
                    self.put("|").filters(filters);
                }
                self.put(" %}").captured(&set.body, scope).put("{% endset %}")
            }
            Stmt::FilterBlock(block) if matches!(&block.filter, Expr::Filter(filter) if filter.name == GENERATION) =>
            {
                let [start, end] = markers::around_generation(self.markers);
                self.put(&start).put("{% with %}").with_body(&block.body, scope).put(&end)
            }
            Stmt::FilterBlock(block) => {
                self.put("{% filter ").filters(&block.filter).put(" %}");
                self.captured(&block.body, scope).put("{% endfilter %}")
            }
            Stmt::Macro(definition) => {
                self.put("{% macro ").put(definition.name).parameters(definition).put(" %}");
                self.macro_body(definition, scope).put("{% endmacro %}")
            }
            Stmt::CallBlock(block) => {
                self.put("{% call").parameters(&block.macro_decl).call(&block.call).put(" %}");
                self.macro_body(&block.macro_decl, scope).put("{% endcall %}")
            }
            Stmt::AutoEscape(_) => self.refuse("autoescape is not supported"),
            Stmt::Do(_) => self.refuse("transformers has no `do` tag"),
        }
    }

    fn for_loop(&mut self, each: &ForLoop<'a>, scope: Scope<'a>) -> &mut Self {
        self.target(&each.target).put(" in ").expression(&each.iter).put("|_iterable");
        if let Some(condition) = &each.filter_expr {
            self.put(" if ").expression(condition);
        }
        self.put(if each.recursive { " recursive %}" } else { " %}" });
        let is_captured = scope.is_captured || each.recursive;
        let is_marked = match self.markers {
            Markers::Turns => !is_captured,
            Markers::CapturedTurns => true,
            Markers::None | Markers::Generation => false,
        };
        let turn = match &each.target {
            Expr::Var(variable) if is_marked && !scope.is_in_loop => Some(variable.id),
            _ => None,
        };
        let inside = Scope { is_captured, is_in_loop: true, can_jump: true, turn };
        self.mark_turn(turn, true).body(&each.body, inside).mark_turn(turn, false);
        if !each.else_body.is_empty() {
            self.put("{% else %}").body(&each.else_body, scope);
        }
        self.put("{% endfor %}")
    }

    fn mark_turn(&mut self, variable: Option<&str>, is_start: bool) -> &mut Self {
        self.put(&variable.map(|variable| markers::of_turn(variable, is_start)).unwrap_or_default())
    }

    fn parameters(&mut self, definition: &Macro<'a>) -> &mut Self {
        self.put("(").list(&definition.args, Self::target).put(") ")
    }

    /// Writes a macro's body. Defaults are assigned inside it, so that they can refer to earlier parameters.
    fn macro_body(&mut self, definition: &Macro<'a>, scope: Scope<'a>) -> &mut Self {
        if self.source.macros_with_defaults.contains(definition.name) || !definition.defaults.is_empty() {
            let required = definition.args.len() - definition.defaults.len();
            for (index, name) in definition.args.iter().enumerate() {
                self.put("{% set ").assignment(name, name).put("|_parameter");
                if let Some(default) = index.checked_sub(required).map(|index| &definition.defaults[index]) {
                    self.put(" if ").target(name).put(" is defined else ").expression(default);
                }
                self.put(" %}");
            }
        }
        self.body(&definition.body, Scope { is_captured: true, can_jump: false, ..scope })
    }

    fn assignment(&mut self, target: &Expr<'a>, value: &Expr<'a>) -> &mut Self {
        self.target(target).put(" = ").expression(value)
    }

    fn target(&mut self, target: &Expr<'a>) -> &mut Self {
        match target {
            Expr::List(names) => self.put("(").list(&names.items, Self::target).put(",)"),
            Expr::GetAttr(field) => self.target(&field.expr).put(".").put(field.name),
            name => self.expression(name),
        }
    }
}
