//! Expressions, which read as Python's do.

use super::cursor::{Cursor, is_word};
use crate::error::Result;
use crate::mapping::syntax::{Expr, ExprKind};

/// Binary operators, loosest first. Within a level, a token stands before its own prefixes.
const LEVELS: [&[&str]; 6] = [
    &["or"],
    &["and"],
    &["==", "!=", "<=", ">=", "<", ">", "not in", "in"],
    &["??"],
    &["+", "-"],
    &["*", "//", "/", "%"],
];
/// `not` binds more loosely than the operators from this level on.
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
        while let Some(operator) = operators.iter().find(|operator| self.eat(operator)) {
            self.deepen()?;
            self.skip_lines();
            let right = self.binary(level + 1)?;
            left = self.made(start, ExprKind::Binary(operator, left, right));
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
        if self.take_while(|c| is_word(c) || c == '.').as_str().ends_with('e') && self.eat_here("-") {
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
