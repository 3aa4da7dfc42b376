//! Rules, with their tensor names and shapes.

use super::cursor::{Cursor, is_word};
use crate::error::Result;
use crate::mapping::algebra;
use crate::mapping::span::Span;
use crate::mapping::syntax::{
    Axis, Factor, Filling, Form, Item, LayerMark, Name, NamePart, Part, Rule, Spare,
};
use crate::mapping::terms::{Mark, Role};

const MARKS: [(&str, Mark); 4] =
    [("tp", Mark::Tp), ("etp", Mark::Etp), ("ep", Mark::Ep), ("vocab", Mark::Vocab)];
const LAYER_MARKS: [(&str, LayerMark); 2] = [("pp", LayerMark::Pipeline), ("stack", LayerMark::Stack)];
/// Of forms on a side, of tensors in a form, of axes in a shape and of factors in a product.
const MAX_COUNT: usize = 16;

impl Cursor {
    /// What follows a role.
    pub fn rule(&mut self, role: Role) -> Result<Rule> {
        let start = self.start();
        let mut hf = self.forms()?;
        let mut sharded = if self.eat_joint("<=>") { self.forms()? } else { hf[..1].to_vec() };
        let minus_one = self.eat("minus");
        if minus_one {
            self.expect("1")?;
        }
        let spares = if self.eat_joint("spare") { self.commas(Self::spare)? } else { Vec::new() };
        let (given_hf, given_sharded) = (hf.clone(), sharded.clone());
        fill_shapes(&mut hf, [&given_hf, &given_sharded])?;
        fill_shapes(&mut sharded, [&given_sharded, &given_hf])?;
        // Passed over, it would leave every rank with all of a tensor that the author meant to cut.
        if let Some(marked) = hf.iter().find(|form| form.has_mark() && !sharded[0].has_mark()) {
            return Err(marked.span.error("a mark such as @tp belongs on the right of `<=>`"));
        }
        let rule = Rule { span: self.since(start), role, hf, sharded, minus_one, spares };
        algebra::check(&rule)?;
        Ok(rule)
    }

    fn spare(&mut self) -> Result<Spare> {
        let label = self.word("a part's label")?.as_str().to_owned();
        self.expect("=")?;
        let filling = match self.word("0, 1 or another part's label")?.as_str() {
            "0" => Filling::Number(0.0),
            "1" => Filling::Number(1.0),
            other => Filling::Copy(other.to_owned()),
        };
        Ok(Spare { label, filling })
    }

    /// One tensor with its shape, as a rule that keeps it as it is.
    pub fn lone_tensor(&mut self) -> Result<Rule> {
        let start = self.start();
        let item = self.item()?;
        let span = self.since(start);
        let is_indexed = item.name.parts.iter().any(|part| matches!(part, NamePart::Axis(_)));
        if item.shape.is_none() || is_indexed || item.axes().count() > MAX_COUNT {
            return Err(
                span.error(format!("this needs a plain name, and a shape of at most {MAX_COUNT} axes"))
            );
        }
        let forms = vec![Form { span: span.clone(), name: None, items: vec![item] }];
        let rule = Rule {
            span,
            role: Role::Param,
            hf: forms.clone(),
            sharded: forms,
            minus_one: false,
            spares: Vec::new(),
        };
        algebra::check(&rule)?;
        Ok(rule)
    }

    fn forms(&mut self) -> Result<Vec<Form>> {
        let mut forms = Vec::new();
        loop {
            let start = self.start();
            let items = self.commas(Self::item)?;
            let span = self.since(start);
            let long = |item: &Item| item.axes().count() > MAX_COUNT;
            if forms.len() == MAX_COUNT || items.len() > MAX_COUNT || items.iter().any(long) {
                return Err(
                    span.error(format!("this passes the limit of {MAX_COUNT} forms, tensors or axes"))
                );
            }
            let name = if self.eat("as") { Some(self.word("a name for this form")?) } else { None };
            forms.push(Form { span, name, items });
            if !self.eat_joint("or") {
                return Ok(forms);
            }
        }
    }

    fn item(&mut self) -> Result<Item> {
        let label = self.label();
        let name = self.name_with_axes(1)?;
        let axes = |this: &mut Self| {
            this.start();
            if this.rest().starts_with(']') { Ok(Vec::new()) } else { this.commas(Self::axis) }
        };
        let shape = if self.eat("[") { Some(self.until("]", axes)?) } else { None };
        Ok(Item { label, name, shape })
    }

    fn label(&mut self) -> Option<Span> {
        let start = self.start();
        let word = self.take_while(is_word);
        if !word.range.is_empty() && self.eat_here(":") {
            return Some(word);
        }
        self.at = start;
        None
    }

    /// A tensor's name or the start of one. `_` is the empty name.
    pub fn name(&mut self) -> Result<Name> {
        self.name_with_axes(0)
    }

    fn name_with_axes(&mut self, most_axes: usize) -> Result<Name> {
        let start = self.start();
        let (mut parts, mut axes) = (Vec::new(), 0);
        loop {
            let text = self.take_while(|c| is_word(c) || ".-/*".contains(c));
            let axis_may_follow = text.as_str().ends_with('.')
                || (text.as_str().ends_with('_') && self.has_name_after_brackets());
            if !text.range.is_empty() && (text.as_str() != "_" || !parts.is_empty()) {
                parts.push(NamePart::Text(text));
            }
            if self.eat_here("{") {
                parts.push(self.until("}", |this| {
                    let value = this.expr()?;
                    let mark = if this.eat("@") { Some(this.one_of(&LAYER_MARKS)?) } else { None };
                    Ok(NamePart::Value(value, mark))
                })?);
            } else if axis_may_follow && self.eat_here("[") {
                parts.push(NamePart::Axis(self.until("]", Self::axis)?));
                axes += 1;
            } else {
                break;
            }
        }
        if self.at == start {
            return Err(self.expected("a tensor's name"));
        }
        let span = self.since(start);
        if axes > most_axes {
            return Err(span.error("only a tensor of a rule may have an axis in its name, and only one"));
        }
        Ok(Name { span, parts })
    }

    /// Tells the axis in `part_[N].weight` from the shape in `weight_[N]`.
    fn has_name_after_brackets(&self) -> bool {
        let inner = self.rest().strip_prefix('[').and_then(|rest| rest.split_once(']'));
        inner.is_some_and(|(_, after)| after.starts_with('.'))
    }

    fn axis(&mut self) -> Result<Axis> {
        let mut parts = vec![self.part()?];
        while self.eat("+") {
            parts.push(self.part()?);
        }
        Ok(parts)
    }

    fn part(&mut self) -> Result<Part> {
        let label = self.label();
        let mut factors = Vec::new();
        while factors.is_empty() || self.eat("*") {
            let start = self.start();
            if factors.len() == MAX_COUNT {
                return Err(self.since(start).error(format!("this passes the limit of {MAX_COUNT} factors")));
            }
            if self.eat("~") {
                factors.push(Factor::Copies(self.word("a number of copies, such as D")?));
                continue;
            }
            if !self.eat("(") {
                factors.push(Factor::Size(self.word("a size, such as H")?));
                continue;
            }
            let sum = self.until(")", Self::axis)?;
            if sum.iter().any(|part| part.mark.is_some()) {
                return Err(self.since(start).error("a mark cannot stand inside parentheses"));
            }
            factors.push(Factor::Sum(sum));
        }
        let mark = if self.eat("@") { Some(self.one_of(&MARKS)?) } else { None };
        Ok(Part { label, factors, mark })
    }
}

/// Gives a tensor without a shape that of the first tensor with its label that has one.
fn fill_shapes(forms: &mut [Form], donors: [&[Form]; 2]) -> Result<()> {
    for item in forms.iter_mut().flat_map(|form| &mut form.items).filter(|item| item.shape.is_none()) {
        let label = item.label.as_ref().map(Span::as_str);
        let all = donors.iter().copied().flatten().flat_map(|form| &form.items);
        let mut alike = all.filter(|donor| donor.label.as_ref().map(Span::as_str) == label);
        let shape = alike.find_map(|donor| donor.shape.clone());
        item.shape =
            Some(shape.ok_or_else(|| item.name.span.error("this tensor needs a shape, such as [F, H]"))?);
    }
    Ok(())
}
