//! Expressions, which read as Python's do.

use super::cursor::{Cursor, is_word};
use crate::error::Result;
use crate::mapping::syntax::Operator::*;
use crate::mapping::syntax::{Expr, ExprKind};

/// An operator's token, and the expression that it makes of its two sides.
type Infix = (&'static str, fn(Expr, Expr) -> ExprKind);

/// Loosest first. Within a level, a token stands before its own prefixes.
const LEVELS: [&[Infix]; 6] = [
    &[("or", ExprKind::Or)],
    &[("and", ExprKind::And)],
    &[
        ("==", |a, b| ExprKind::Binary(Equal, a, b)),
        ("!=", |a, b| ExprKind::Binary(NotEqual, a, b)),
        ("<=", |a, b| ExprKind::Binary(AtMost, a, b)),
        (">=", |a, b| ExprKind::Binary(AtLeast, a, b)),
        ("<", |a, b| ExprKind::Binary(Less, a, b)),
        (">", |a, b| ExprKind::Binary(Greater, a, b)),
        ("not in", |a, b| ExprKind::Binary(NotIn, a, b)),
        ("in", |a, b| ExprKind::Binary(In, a, b)),
    ],
    &[("??", ExprKind::IfNull)],
    &[("+", |a, b| ExprKind::Binary(Add, a, b)), ("-", |a, b| ExprKind::Binary(Subtract, a, b))],
    &[
        ("*", |a, b| ExprKind::Binary(Multiply, a, b)),
        ("//", |a, b| ExprKind::Binary(FloorDivide, a, b)),
        ("/", |a, b| ExprKind::Binary(Divide, a, b)),
        ("%", |a, b| ExprKind::Binary(Remainder, a, b)),
    ],
];
/// The level of the comparisons. `not` binds just more loosely than they do.
const COMPARISONS: usize = 2;

impl Cursor {
    pub fn expr(&mut self) -> Result<Expr> {
        self.nested(|this| {
            let start = this.start();
            let then = this.binary(0)?;
            if !this.eat("if") {
                return Ok(then);
            }
            let condition = this.binary(0)?;
            this.expect("else")?;
            let otherwise = this.expr()?;
            Ok(this.made(start, ExprKind::Choice { condition, then, otherwise }))
        })
    }

    /// The arguments after a name, if it has any.
    pub fn arguments(&mut self) -> Result<Vec<Expr>> {
        if self.eat_here("(") { self.until(")", |this| this.commas(Self::expr)) } else { Ok(Vec::new()) }
    }

    fn made(&self, start: usize, kind: ExprKind) -> Expr {
        Expr { span: self.since(start), kind: Box::new(kind) }
    }

    fn binary(&mut self, level: usize) -> Result<Expr> {
        let start = self.start();
        let Some(operators) = LEVELS.get(level) else { return self.indexed() };
        if level == COMPARISONS && self.eat("not") {
            let inner = self.nested(|this| this.binary(level))?;
            return Ok(self.made(start, ExprKind::Not(inner)));
        }
        let mut left = self.binary(level + 1)?;
        let mut is_chain = false;
        while let Some((_, join)) = operators.iter().find(|(token, _)| self.eat(token)) {
            // Python would compare each neighbouring pair, and not a result with the third value.
            if level == COMPARISONS && is_chain {
                return Err(self.since(start).error("comparisons do not chain").hint("join them with `and`"));
            }
            is_chain = true;
            self.deepen()?;
            self.skip_lines();
            let right = self.binary(level + 1)?;
            left = self.made(start, join(left, right));
        }
        Ok(left)
    }

    fn indexed(&mut self) -> Result<Expr> {
        let start = self.start();
        let kind = self.operand()?;
        let mut value = self.made(start, kind);
        while self.eat_here("[") {
            self.deepen()?;
            let index = self.until("]", Self::expr)?;
            value = self.made(start, ExprKind::Index(value, index));
        }
        Ok(value)
    }

    fn operand(&mut self) -> Result<ExprKind> {
        if self.eat("-") {
            return Ok(ExprKind::Negative(self.nested(Self::indexed)?));
        }
        if self.eat("(") {
            return Ok(*self.until(")", Self::expr)?.kind);
        }
        if self.eat("[") {
            return self.until("]", Self::list);
        }
        if self.eat("\"") {
            return self.text();
        }
        if self.rest().starts_with(|c: char| c.is_ascii_digit()) {
            return self.number();
        }
        let word = self.word("a value")?;
        Ok(match word.as_str() {
            "null" => ExprKind::Null,
            "true" => ExprKind::Bool(true),
            "false" => ExprKind::Bool(false),
            "config" if self.eat_here(".") => {
                ExprKind::Config(self.take_while(|c| is_word(c) || c == '.').as_str().to_owned())
            }
            _ => ExprKind::Name(word, self.arguments()?),
        })
    }

    fn number(&mut self) -> Result<ExprKind> {
        let start = self.at;
        let digits = self.take_while(|c| is_word(c) || c == '.');
        if digits.as_str().ends_with(['e', 'E']) && (self.eat_here("-") || self.eat_here("+")) {
            self.take_while(is_word);
        }
        let span = self.since(start);
        let number = span.as_str().replace('_', "").parse().ok().filter(|x: &f64| x.is_finite());
        number.map(ExprKind::Number).ok_or_else(|| span.error("this is not a number"))
    }

    fn list(&mut self) -> Result<ExprKind> {
        self.start();
        if self.rest().starts_with(']') {
            return Ok(ExprKind::List(Vec::new()));
        }
        let mut values = self.commas(Self::expr)?;
        if values.len() > 1 || !self.eat("for") {
            return Ok(ExprKind::List(values));
        }
        let index = self.word("a name")?;
        self.expect("in")?;
        Ok(ExprKind::Each { value: values.remove(0), index, over: self.expr()? })
    }

    fn text(&mut self) -> Result<ExprKind> {
        let mut parts = Vec::new();
        loop {
            let span = self.take_while(|c| !"\"{\n".contains(c));
            parts.push(Expr { span, kind: Box::new(ExprKind::Literal) });
            if self.eat_here("\"") {
                return Ok(ExprKind::Text(parts));
            }
            if !self.eat_here("{") {
                return Err(self.since(self.at).error("this text has no closing quote"));
            }
            parts.push(self.until("}", Self::expr)?);
        }
    }
}
