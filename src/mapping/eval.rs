//! Evaluates expressions against a config and a setting, within a budget.

use std::collections::HashMap;

use super::family::{Family, Setting, Target};
use super::span::Span;
use super::syntax::{Body, DefinitionKind, Expr, ExprKind};
use super::value::{Outcome, Value};
use crate::config::Config;
use crate::error::Result;

/// DeepSeek-V3 takes about 1% of this.
const MAX_STEPS: usize = 3_000_000;
const MAX_DEPTH: usize = 128;

/// The names that zoo defines.
pub const CONTEXT: [&str; 10] =
    ["megatron", "slime", "paddle", "model_type", "vision", "mtp_layers", "TP", "PP", "EP", "ETP"];

/// Parameters, loop indices and a block's own values, innermost last.
pub type Locals<'a> = Vec<(&'a str, Value)>;

pub struct Evaluator<'a> {
    pub family: &'a Family,
    config: &'a Config,
    pub setting: &'a Setting,
    known: HashMap<&'a str, Value>,
    steps: usize,
    depth: usize,
}

impl Span {
    /// Gives an outcome this place.
    pub fn blame<T>(&self, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|message| self.error(message))
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(family: &'a Family, config: &'a Config, setting: &'a Setting) -> Self {
        let (is, count) = (|target| Value::Bool(setting.target == target), |n| Value::Number(n as f64));
        let sizes = &setting.parallelism;
        let context = [
            is(Target::Megatron),
            is(Target::Slime),
            is(Target::Paddle),
            Value::Text(config.model_type().unwrap_or_default().into()),
            Value::Bool(setting.vision),
            count(setting.mtp_layers),
            count(sizes.tp),
            count(sizes.pp),
            count(sizes.ep),
            count(sizes.etp),
        ];
        Self {
            family,
            config,
            setting,
            known: CONTEXT.into_iter().zip(context).collect(),
            steps: 0,
            depth: 0,
        }
    }

    pub fn spend(&mut self, steps: usize, at: &Span) -> Result<()> {
        self.steps = self.steps.saturating_add(steps);
        match self.steps > MAX_STEPS {
            true => Err(at.error(format!("this expands beyond the limit of {MAX_STEPS} steps"))),
            false => Ok(()),
        }
    }

    /// Goes one level deeper, until [`Evaluator::leave`].
    pub fn enter(&mut self, at: &Span) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            let error = at.error(format!("this nests deeper than the limit of {MAX_DEPTH}"));
            return Err(error.hint("a definition may not depend on itself"));
        }
        self.spend(1, at)
    }

    pub fn leave(&mut self) {
        self.depth -= 1;
    }

    /// A value that the mapping may define for zoo to read; null if it does not.
    pub fn constant(&mut self, name: &str) -> Result<Value> {
        match self.family.definition(DefinitionKind::Value, name) {
            Some(definition) => self.lookup(&definition.name, Vec::new(), &Vec::new()),
            None => Ok(Value::Null(None)),
        }
    }

    pub fn lookup(&mut self, name: &Span, arguments: Vec<Value>, locals: &Locals<'a>) -> Result<Value> {
        let word = name.as_str();
        if arguments.is_empty() {
            let local = locals.iter().rfind(|(local, _)| *local == word).map(|(_, value)| value);
            if let Some(value) = local.or_else(|| self.known.get(word)) {
                return Ok(value.clone());
            }
        }
        let Some(definition) = self.family.definition(DefinitionKind::Value, word) else {
            return name.blame(Value::call(word, &arguments));
        };
        let expr = match &definition.body {
            Body::Expr(expr) => expr,
            Body::Variant(values) => {
                let chosen = self.setting.variants.get(word).and_then(|&index| values.get(index));
                chosen.unwrap_or(&values[0])
            }
            Body::Block(_) => return Err(name.error("a block is not a value")),
        };
        let mut inner: Locals = definition.parameters.iter().map(Span::as_str).zip(arguments).collect();
        let value = self.eval(expr, &mut inner)?;
        if definition.parameters.is_empty() {
            self.known.insert(definition.name.as_str(), value.clone());
        }
        Ok(value)
    }

    pub fn eval_all(&mut self, exprs: &'a [Expr], locals: &mut Locals<'a>) -> Result<Vec<Value>> {
        exprs.iter().map(|expr| self.eval(expr, locals)).collect()
    }

    /// What a loop goes through: a list's items, or the whole numbers below a count.
    pub fn items(&mut self, over: &'a Expr, locals: &mut Locals<'a>) -> Result<Vec<Value>> {
        match self.eval(over, locals)? {
            Value::List(items) => Ok(items.to_vec()),
            value => {
                let count = over.span.blame(value.count())?;
                self.spend(count, &over.span)?;
                Ok((0..count).map(|index| Value::Number(index as f64)).collect())
            }
        }
    }

    pub fn eval(&mut self, expr: &'a Expr, locals: &mut Locals<'a>) -> Result<Value> {
        self.enter(&expr.span)?;
        let value = self.compute(expr, locals)?;
        self.leave();
        // An item of a list is found at once, so `layer_types[l]` does not pay for every layer.
        let looked_up = matches!(*expr.kind, ExprKind::Config(_) | ExprKind::Name(..));
        let weight = if looked_up { value.weight() / 64 } else { value.weight() };
        self.spend(weight + locals.len() / 16, &expr.span)?;
        Ok(value)
    }

    fn compute(&mut self, expr: &'a Expr, locals: &mut Locals<'a>) -> Result<Value> {
        let span = &expr.span;
        Ok(match &*expr.kind {
            ExprKind::Null => Value::Null(None),
            ExprKind::Bool(flag) => Value::Bool(*flag),
            ExprKind::Number(number) => Value::Number(*number),
            ExprKind::Literal => Value::Text(span.as_str().into()),
            ExprKind::Text(parts) => {
                let parts = self.operands(parts, locals)?;
                Value::Text(parts.iter().map(Value::to_string).collect::<String>().into())
            }
            ExprKind::Config(path) => {
                // The span is `config.…`, which no other name can be.
                let absent = || Value::Null(Some(path.as_str().into()));
                let read = || self.config.get(path).map_or_else(absent, Value::from_json);
                self.known.entry(span.as_str()).or_insert_with(read).clone()
            }
            ExprKind::Name(name, arguments) => {
                let arguments = self.operands(arguments, locals)?;
                self.lookup(name, arguments, locals)?
            }
            ExprKind::List(items) => list(self.eval_all(items, locals)?, span)?,
            ExprKind::Each { value, index, over } => {
                let mut values = Vec::new();
                for item in self.items(over, locals)? {
                    locals.push((index.as_str(), item));
                    values.push(self.eval(value, locals)?);
                    locals.pop();
                }
                list(values, span)?
            }
            ExprKind::Index(list, index) => {
                span.blame(self.eval(list, locals)?.index(&self.eval(index, locals)?))?
            }
            ExprKind::Not(inner) => Value::Bool(!self.eval(inner, locals)?.is_true()),
            ExprKind::Negative(inner) => Value::Number(-span.blame(self.eval(inner, locals)?.number())?),
            ExprKind::Binary(operator, left, right) => match (*operator, self.eval(left, locals)?) {
                ("??", Value::Null(_)) => self.eval(right, locals)?,
                ("??", left) => left,
                ("or" | "and", left) if left.is_true() == (*operator == "or") => left,
                ("or" | "and", _) => self.eval(right, locals)?,
                (_, left) => {
                    let right = self.eval(right, locals)?;
                    self.spend((left.weight() + right.weight()) / 4, span)?;
                    span.blame(left.binary(operator, &right))?
                }
            },
            ExprKind::Choice { condition, then, otherwise } => {
                let chosen = if self.eval(condition, locals)?.is_true() { then } else { otherwise };
                self.eval(chosen, locals)?
            }
        })
    }

    /// Values that are about to be gone through in full.
    fn operands(&mut self, exprs: &'a [Expr], locals: &mut Locals<'a>) -> Result<Vec<Value>> {
        let values = self.eval_all(exprs, locals)?;
        exprs.iter().zip(&values).try_for_each(|(expr, value)| self.spend(value.weight(), &expr.span))?;
        Ok(values)
    }
}

fn list(items: Vec<Value>, span: &Span) -> Result<Value> {
    match items.iter().any(|item| matches!(item, Value::List(_))) {
        true => Err(span.error("a list cannot hold lists")),
        false => Ok(Value::List(items.into())),
    }
}
