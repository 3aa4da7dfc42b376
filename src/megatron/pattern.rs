//! Megatron's lists with an item for each layer, such as `[0]*3+[1]*58`. Megatron gives them to
//! Python's `eval`; here they are parsed.

use serde_json::Value;

use super::table::MAX_LAYERS;
use crate::error::{AddContext, Result, bail, ensure};

const MAX_DEPTH: usize = 32;

enum Term {
    Number(usize),
    List(Vec<usize>),
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

/// A number or a list of numbers.
pub fn parse(text: &str) -> Result<Value> {
    let mut parser = Parser { rest: text, depth: 0 };
    let term = parser.sum()?;
    ensure!(parser.rest.trim().is_empty(), "expected + or * before `{}`", parser.rest.trim());
    Ok(match term {
        Term::Number(number) => number.into(),
        Term::List(items) => items.into(),
    })
}

impl Parser<'_> {
    fn eat(&mut self, token: char) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn sum(&mut self) -> Result<Term> {
        self.depth += 1;
        ensure!(self.depth <= MAX_DEPTH, "it nests deeper than the limit of {MAX_DEPTH}");
        let mut sum = self.product()?;
        while self.eat('+') {
            sum = match (sum, self.product()?) {
                (Term::Number(a), Term::Number(b)) => Term::Number(a.saturating_add(b)),
                (Term::List(mut items), Term::List(more)) => {
                    check_length(items.len() + more.len())?;
                    items.extend(more);
                    Term::List(items)
                }
                _ => bail!("a number cannot be added to a list"),
            };
        }
        self.depth -= 1;
        Ok(sum)
    }

    fn product(&mut self) -> Result<Term> {
        let mut product = self.operand()?;
        while self.eat('*') {
            product = match (product, self.operand()?) {
                (Term::Number(a), Term::Number(b)) => Term::Number(a.saturating_mul(b)),
                (Term::List(items), Term::Number(times)) | (Term::Number(times), Term::List(items)) => {
                    check_length(items.len().saturating_mul(times))?;
                    Term::List(items.repeat(times.min(MAX_LAYERS)))
                }
                _ => bail!("two lists cannot be multiplied"),
            };
        }
        Ok(product)
    }

    fn operand(&mut self) -> Result<Term> {
        if self.eat('(') {
            let inner = self.sum()?;
            ensure!(self.eat(')'), "a `)` is missing");
            return Ok(inner);
        }
        if self.eat('[') {
            let mut items = Vec::new();
            while !self.eat(']') {
                let Term::Number(item) = self.sum()? else { bail!("a list cannot hold lists") };
                items.push(item);
                ensure!(self.eat(',') || self.rest.trim_start().starts_with(']'), "a `]` is missing");
            }
            return Ok(Term::List(items));
        }
        let text = self.rest.trim_start();
        let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        self.rest = rest;
        digits.parse().ok().map(Term::Number).context("expected a number or a list")
    }
}

fn check_length(length: usize) -> Result<()> {
    ensure!(length <= MAX_LAYERS, "the list is longer than the limit of {MAX_LAYERS} layers");
    Ok(())
}

/// A short way to write a list. It has no parentheses, which a shell array would trip over.
pub fn write(items: &[Value]) -> String {
    let repeated = |unit: &[Value], times: usize| {
        let list = Value::from(unit).to_string();
        if times > 1 { format!("{list}*{times}") } else { list }
    };
    let runs = items.chunk_by(|a, b| a == b).map(|run| repeated(&run[..1], run.len()));
    let runs = runs.collect::<Vec<_>>();
    if matches!(runs.len(), 1..=3) {
        return runs.join("+");
    }
    let repeats = |length: &usize| items.chunks(*length).all(|chunk| chunk == &items[..*length]);
    let period = (1..items.len()).filter(|length| items.len().is_multiple_of(*length)).find(repeats);
    period.map_or_else(|| repeated(items, 1), |length| repeated(&items[..length], items.len() / length))
}
