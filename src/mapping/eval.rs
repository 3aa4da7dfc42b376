//! Evaluates expressions against a config and a setting, within a budget.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use super::definitions::Definitions;
use super::setting::Setting;
use super::span::Span;
use super::syntax::{Body, DefinitionKind, Expr, ExprKind};
use super::terms::Framework;
use super::value::{Outcome, Value};
use crate::checkpoint::Tensors;
use crate::config::{Config, as_flag};
use crate::error::{Error, Result};
use crate::settings::config::is_switch;
use crate::tensor::Tensor;

/// A model of 61 layers with 256 experts each takes about 1% of this.
const MAX_STEPS: usize = 3_000_000;
const MAX_DEPTH: usize = 128;

/// A name that zoo defines, and how it finds the value.
type Predefined = (&'static str, fn(&Config, &Setting) -> Value);

const PREDEFINED: [Predefined; 11] = [
    ("megatron", |_, setting| Value::Bool(setting.framework.parent() == Framework::Megatron)),
    ("slime", |_, setting| Value::Bool(setting.framework.parent() == Framework::Slime)),
    ("paddle", |_, setting| Value::Bool(setting.framework == Framework::Paddle)),
    ("torchtitan", |_, setting| Value::Bool(setting.framework == Framework::Torchtitan)),
    ("model_type", |config, _| Value::Text(config.model_type().unwrap_or_default().into())),
    ("vision", |_, setting| Value::Bool(setting.vision)),
    ("mtp_layers", |_, setting| Value::Number(setting.mtp_layers as f64)),
    ("TP", |_, setting| Value::Number(setting.parallelism.tp as f64)),
    ("PP", |_, setting| Value::Number(setting.parallelism.pp as f64)),
    ("EP", |_, setting| Value::Number(setting.parallelism.ep as f64)),
    ("ETP", |_, setting| Value::Number(setting.parallelism.etp as f64)),
];

pub fn is_predefined(name: &str) -> bool {
    PREDEFINED.iter().any(|(known, _)| *known == name)
}

/// The framework that `bridge` or `miles` tests for. A user's file may use these names for values of its own.
pub fn fork_named(name: &str) -> Option<Framework> {
    [Framework::Bridge, Framework::Miles].into_iter().find(|fork| fork.name() == name)
}

/// Parameters, loop indices and a block's own values, innermost last.
pub type Locals<'a> = Vec<(&'a str, Value)>;

pub struct Evaluator<'a> {
    pub family: &'a Definitions,
    config: &'a Config,
    pub setting: &'a Setting,
    /// Those of a single file, while its config is worked out.
    pub tensors: Option<&'a Tensors>,
    /// The last of them that was asked for in vain.
    pub absent_tensor: Option<String>,
    /// The predefined names, and each top-level value and key of the config once it was asked for.
    known: HashMap<&'a str, Value>,
    steps: usize,
    depth: usize,
}

impl<'a> Evaluator<'a> {
    pub fn new(family: &'a Definitions, config: &'a Config, setting: &'a Setting) -> Self {
        let known = PREDEFINED.iter().map(|(name, value)| (*name, value(config, setting))).collect();
        Self { family, config, setting, tensors: None, absent_tensor: None, known, steps: 0, depth: 0 }
    }

    pub fn error(&self, at: &Span, message: impl Display) -> Error {
        self.family.error_at(at, self.config, message)
    }

    /// Gives an outcome its place.
    pub fn blame<T>(&self, at: &Span, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|message| self.error(at, message))
    }

    /// Counts work against the budget, which bounds the time and memory that any file can take.
    pub fn spend(&mut self, steps: usize, at: &Span) -> Result<()> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS {
            return Err(self.error(at, format!("this expands beyond the limit of {MAX_STEPS} steps")));
        }
        Ok(())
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
            if let Some(fork) = fork_named(word).filter(|_| local.is_none())
                && (name.text.built_in || self.family.definition(DefinitionKind::Value, word).is_none())
            {
                return Ok(Value::Bool(self.setting.framework == fork));
            }
            if let Some(value) = local.or_else(|| self.known.get(word)) {
                return Ok(value.clone());
            }
        }
        let Some(definition) = self.family.definition(DefinitionKind::Value, word) else {
            if let ("shape_of" | "count_of", [Value::Text(path)]) = (word, &arguments[..]) {
                return self.ask_tensors(name, path);
            }
            self.spend(Value::cost_of_call(word, &arguments), name)?;
            return self.blame(name, Value::call(word, &arguments));
        };
        let expr = match &definition.body {
            Body::Expr(expr) => expr,
            Body::Variant(values) => {
                let chosen = self.setting.variants.get(word).and_then(|&index| values.get(index));
                chosen.unwrap_or(&values[0])
            }
            Body::Block(_) | Body::Words(_) => return Err(name.error("a block is not a value")),
        };
        let mut inner: Locals = definition.parameters.iter().map(Span::as_str).zip(arguments).collect();
        let value = self.eval(expr, &mut inner)?;
        if definition.parameters.is_empty() {
            self.known.insert(definition.name.as_str(), value.clone());
        }
        Ok(value)
    }

    /// A tensor's shape, or null; or how many modules a list of them has.
    fn ask_tensors(&mut self, function: &Span, path: &str) -> Result<Value> {
        let Some(tensors) = self.tensors else {
            return Err(function.error("only the values of `from_shapes` can ask about tensors"));
        };
        if function.as_str() == "shape_of" {
            let shape = |tensor: &Tensor| Value::from_json(&tensor.shape().into());
            self.absent_tensor = (!tensors.contains_key(path)).then(|| path.to_owned());
            return Ok(tensors.get(path).map_or(Value::Null(None), shape));
        }
        self.spend(tensors.len(), function)?;
        let within = tensors.keys().filter_map(|name| name.strip_prefix(path)?.strip_prefix('.'));
        let children: HashSet<_> = within.map(|rest| rest.split('.').next()).collect();
        Ok(Value::Number(children.len() as f64))
    }

    pub fn eval_all(&mut self, exprs: &'a [Expr], locals: &mut Locals<'a>) -> Result<Vec<Value>> {
        exprs.iter().map(|expr| self.eval(expr, locals)).collect()
    }

    /// What a loop goes through: a list's items, or the whole numbers below a count.
    pub fn items(&mut self, over: &'a Expr, locals: &mut Locals<'a>) -> Result<Vec<Value>> {
        match self.eval(over, locals)? {
            Value::List(items) => Ok(items.to_vec()),
            value => {
                let count = self.blame(&over.span, value.count())?;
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
        let cost = if looked_up { value.cost() / 64 } else { value.cost() };
        self.spend(cost + locals.len() / 16, &expr.span)?;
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
                let value = |json| match as_flag(json) {
                    Some(flag) if is_switch(path) => Value::Bool(flag),
                    _ => Value::from_json(json),
                };
                let read = || self.config.get(path).map_or_else(absent, value);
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
                let item = self.eval(list, locals)?.index(&self.eval(index, locals)?);
                self.blame(span, item)?
            }
            ExprKind::Not(inner) => Value::Bool(!self.eval(inner, locals)?.is_true()),
            ExprKind::Negative(inner) => {
                let number = self.eval(inner, locals)?.number();
                Value::Number(-self.blame(span, number)?)
            }
            ExprKind::Or(left, right) => match self.eval(left, locals)? {
                left if left.is_true() => left,
                _ => self.eval(right, locals)?,
            },
            ExprKind::And(left, right) => match self.eval(left, locals)? {
                left if left.is_true() => self.eval(right, locals)?,
                left => left,
            },
            ExprKind::IfNull(left, right) => match self.eval(left, locals)? {
                // Where a config has no spelling of a key, messages name the first.
                Value::Null(key) => match self.eval(right, locals)? {
                    Value::Null(other) => Value::Null(key.or(other)),
                    right => right,
                },
                left => left,
            },
            ExprKind::Binary(operator, left, right) => {
                let (left, right) = (self.eval(left, locals)?, self.eval(right, locals)?);
                self.spend((left.cost() + right.cost()) / 4, span)?;
                self.blame(span, left.binary(*operator, &right))?
            }
            ExprKind::Choice { condition, then, otherwise } => {
                let chosen = if self.eval(condition, locals)?.is_true() { then } else { otherwise };
                self.eval(chosen, locals)?
            }
        })
    }

    /// Values that are about to be gone through in full.
    fn operands(&mut self, exprs: &'a [Expr], locals: &mut Locals<'a>) -> Result<Vec<Value>> {
        let values = self.eval_all(exprs, locals)?;
        exprs.iter().zip(&values).try_for_each(|(expr, value)| self.spend(value.cost(), &expr.span))?;
        Ok(values)
    }
}

fn list(items: Vec<Value>, span: &Span) -> Result<Value> {
    if items.iter().any(|item| matches!(item, Value::List(_))) {
        return Err(span.error("a list cannot hold lists"));
    }
    Ok(Value::List(items.into()))
}
