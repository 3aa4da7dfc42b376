//! What can be checked without a config: that names are defined, used and given their arguments.

use std::collections::HashSet;

use super::constants::is_read_by_zoo;
use super::eval::{fork_named, is_predefined};
use super::family::Family;
use super::span::Span;
use super::syntax::{Axis, Body, DefinitionKind, Expr, ExprKind, Factor, Name, NamePart, Statement};
use super::terms::Framework;
use super::value::FUNCTIONS;
use crate::error::Result;

const MAX_LOCALS: usize = 256;

struct Checker<'a> {
    family: &'a Family,
    locals: Vec<&'a str>,
    used: HashSet<(DefinitionKind, &'a str)>,
}

pub fn check(family: &Family) -> Result<()> {
    let mut checker = Checker { family, locals: Vec::new(), used: HashSet::new() };
    for definition in family.written() {
        checker.locals.clear();
        definition.parameters.iter().try_for_each(|name| checker.declare(name))?;
        match &definition.body {
            Body::Expr(expr) => checker.expr(expr)?,
            Body::Variant(values) => checker.exprs(values)?,
            Body::Block(body) => checker.block(body)?,
            Body::Words(_) => {}
        }
    }
    let (file, mut seen) = (family.own_file(), HashSet::new());
    for definition in &file.definitions {
        let (kind, name) = (definition.kind, definition.name.as_str());
        let is_read = match kind {
            DefinitionKind::Value => is_read_by_zoo(name),
            DefinitionKind::Block => {
                name == "model" || Framework::ALL.iter().any(|framework| framework.name() == name)
            }
            _ => true,
        };
        let problem = if !seen.insert((kind, name)) {
            "is defined twice in this file"
        } else if kind == DefinitionKind::Value && is_predefined(name) {
            "is defined by zoo"
        } else if is_read && !definition.parameters.is_empty() {
            "takes no parameters"
        } else if !is_read && !file.model_types.is_empty() && !checker.used.contains(&(kind, name)) {
            // Most likely it was meant to replace something of nearly this name.
            "is never used"
        } else {
            continue;
        };
        return Err(definition.name.error(format!("`{name}` {problem}")));
    }
    file.frameworks.iter().try_for_each(|framework| family.root(*framework).map(drop))
}

impl<'a> Checker<'a> {
    fn declare(&mut self, name: &'a Span) -> Result<()> {
        self.locals.push(name.as_str());
        if self.locals.len() > MAX_LOCALS {
            return Err(name.error(format!("this passes the limit of {MAX_LOCALS} names in a block")));
        }
        Ok(())
    }

    fn refer(&mut self, kind: DefinitionKind, name: &'a Span, arguments: usize) -> Result<()> {
        let word = name.as_str();
        let is_value = kind == DefinitionKind::Value;
        if is_value && arguments == 0 && (self.locals.contains(&word) || is_predefined(word)) {
            return Ok(());
        }
        if is_value
            && arguments == 0
            && fork_named(word).is_some()
            && (name.text.built_in || self.family.definition(kind, word).is_none())
        {
            return Ok(());
        }
        self.used.insert((kind, word));
        let built_in =
            FUNCTIONS.iter().find(|function| is_value && function.0 == word).map(|function| function.1);
        match self.family.definition(kind, word).map(|found| found.parameters.len()).or(built_in) {
            Some(wanted) if wanted == arguments => Ok(()),
            Some(wanted) => Err(name.error(format!("`{word}` takes {wanted} argument(s), not {arguments}"))),
            None if is_value => {
                let hint = format!("define it with `let`; a value of config.json is written config.{word}");
                Err(name.error(format!("`{word}` is not defined")).hint(hint))
            }
            None => Err(name.error(format!("there is no block `{word}`"))),
        }
    }

    fn block(&mut self, body: &'a [Statement]) -> Result<()> {
        let outer = self.locals.len();
        body.iter().try_for_each(|statement| self.statement(statement))?;
        self.locals.truncate(outer);
        Ok(())
    }

    fn statement(&mut self, statement: &'a Statement) -> Result<()> {
        match statement {
            Statement::Let { name, value } => self.expr(value).and_then(|()| self.declare(name)),
            Statement::Use { block, arguments } => {
                self.refer(DefinitionKind::Block, block, arguments.len())?;
                self.exprs(arguments)
            }
            Statement::If { condition, then, otherwise } => {
                self.expr(condition)?;
                self.block(then)?;
                self.block(otherwise)
            }
            Statement::For { index, over, body } => self.each(index, over, |this| this.block(body)),
            Statement::Under { hf, sharded, body } => {
                self.prefix(hf)?;
                self.prefix(sharded)?;
                self.block(body)
            }
            Statement::Section { body, .. } | Statement::Unchanged(body) => self.block(body),
            Statement::Stack { kinds, body } => self.expr(kinds).and_then(|()| self.block(body)),
            Statement::Require { condition, message, way_out } => {
                self.exprs([condition, message].into_iter().chain(way_out))
            }
            Statement::Note(message) => self.expr(message),
            Statement::Copy { name, of, .. } => self.name(name).and_then(|()| self.name(of)),
            Statement::Ignore(name) | Statement::ExtraState(name) => self.name(name),
            Statement::Initial { rule, value } => {
                let item = &rule.sharded[0].items[0];
                self.name(&item.name)?;
                item.axes().try_for_each(|axis| self.axis(axis))?;
                self.expr(value)
            }
            Statement::Rule(rule) => {
                rule.hf.iter().chain(&rule.sharded).flat_map(|form| &form.items).try_for_each(|item| {
                    self.name(&item.name)?;
                    item.axes().try_for_each(|axis| self.axis(axis))
                })
            }
        }
    }

    fn each(
        &mut self,
        index: &'a Span,
        over: &'a Expr,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.expr(over)?;
        self.declare(index)?;
        body(self)?;
        self.locals.pop();
        Ok(())
    }

    fn name(&mut self, name: &'a Name) -> Result<()> {
        if name.marks_layer() {
            return Err(name.span.error("a layer is marked in the prefix that `under` gives"));
        }
        self.prefix(name)
    }

    fn prefix(&mut self, name: &'a Name) -> Result<()> {
        name.parts.iter().try_for_each(|part| match part {
            NamePart::Value(expr, _) => self.expr(expr),
            _ => Ok(()),
        })
    }

    fn axis(&mut self, axis: &'a Axis) -> Result<()> {
        axis.iter().flat_map(|part| &part.factors).try_for_each(|factor| match factor {
            Factor::Size(name) | Factor::Copies(name) if name.as_str().parse::<u32>().is_ok() => Ok(()),
            Factor::Size(name) | Factor::Copies(name) => self.refer(DefinitionKind::Value, name, 0),
            Factor::Sum(inner) => self.axis(inner),
        })
    }

    fn exprs(&mut self, exprs: impl IntoIterator<Item = &'a Expr>) -> Result<()> {
        exprs.into_iter().try_for_each(|expr| self.expr(expr))
    }

    fn expr(&mut self, expr: &'a Expr) -> Result<()> {
        match &*expr.kind {
            ExprKind::Null
            | ExprKind::Bool(_)
            | ExprKind::Number(_)
            | ExprKind::Literal
            | ExprKind::Config(_) => Ok(()),
            ExprKind::Text(parts) | ExprKind::List(parts) => self.exprs(parts),
            ExprKind::Name(name, arguments) => {
                self.refer(DefinitionKind::Value, name, arguments.len())?;
                self.exprs(arguments)
            }
            ExprKind::Each { value, index, over } => self.each(index, over, |this| this.expr(value)),
            ExprKind::Not(inner) | ExprKind::Negative(inner) => self.expr(inner),
            ExprKind::Index(left, right)
            | ExprKind::Or(left, right)
            | ExprKind::And(left, right)
            | ExprKind::IfNull(left, right)
            | ExprKind::Binary(_, left, right) => self.exprs([left, right]),
            ExprKind::Choice { condition, then, otherwise } => self.exprs([condition, then, otherwise]),
        }
    }
}
