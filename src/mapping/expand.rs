//! Runs a family's statements, which yields its layout.

use std::collections::HashMap;

use super::algebra;
use super::eval::{Evaluator, Locals};
use super::layout::{
    Alias, Form, INDEX, Layer, LayerKeys, Layout, Rule, Section, Segment, Side, Slot, State,
};
use super::span::Span;
use super::syntax::{self, Body, DefinitionKind, Factor, LayerMark, Name, NamePart, Statement};
use super::value::Value;
use crate::error::Result;

/// DeepSeek-V3 has 46,000 before quantization.
const MAX_TENSORS: usize = 2_000_000;
const MAX_NAME: usize = 512;
/// What a tensor or a piece of a rule costs, in the evaluator's steps. It bounds their memory.
const PIECE_STEPS: usize = 10;

/// What the enclosing statements have settled.
#[derive(Clone, Default)]
struct Place {
    hf: String,
    sharded: String,
    section: Section,
    layer: Option<Layer>,
    /// The turns of the innermost loop.
    turns: usize,
    unchanged: bool,
}

struct Expansion<'a> {
    evaluator: Evaluator<'a>,
    stacks_layers: bool,
    preferred_form: String,
    layout: Layout,
    tensors: usize,
    /// Which rule each name of each side, at each layer of its stack, belongs to.
    owners: HashMap<(bool, String, usize), usize>,
}

pub fn expand(mut evaluator: Evaluator) -> Result<Layout> {
    let stacks_layers = match evaluator.setting.layer_keys {
        Some(keys) => keys == LayerKeys::Stacked,
        None => !evaluator.constant("per_layer_keys")?.is_true(),
    };
    let preferred_form = evaluator.constant("preferred_form")?.to_string();
    let root = evaluator.family.root(evaluator.setting.target)?;
    let (layout, owners) = Default::default();
    let mut expansion = Expansion { evaluator, stacks_layers, preferred_form, layout, tensors: 0, owners };
    expansion.call(&root.name, Vec::new(), &Place::default())?;
    Ok(expansion.layout)
}

impl<'a> Expansion<'a> {
    fn call(&mut self, name: &Span, arguments: Vec<Value>, place: &Place) -> Result<()> {
        let block = self.evaluator.family.definition(DefinitionKind::Block, name.as_str());
        let Some((block, Body::Block(body))) = block.map(|block| (block, &block.body)) else {
            return Err(name.error("there is no such block"));
        };
        let mut locals = block.parameters.iter().map(Span::as_str).zip(arguments).collect();
        self.run(body, name, &mut locals, place)
    }

    fn run(
        &mut self,
        body: &'a [Statement],
        at: &Span,
        locals: &mut Locals<'a>,
        place: &Place,
    ) -> Result<()> {
        let outer = locals.len();
        self.evaluator.enter(at)?;
        self.evaluator.spend(body.len(), at)?;
        body.iter().try_for_each(|statement| self.statement(statement, at, locals, place))?;
        self.evaluator.leave();
        locals.truncate(outer);
        Ok(())
    }

    fn statement(
        &mut self,
        statement: &'a Statement,
        at: &Span,
        locals: &mut Locals<'a>,
        place: &Place,
    ) -> Result<()> {
        let Place { section, layer, .. } = *place;
        match statement {
            Statement::Let { name, value } => {
                let value = self.evaluator.eval(value, locals)?;
                locals.push((name.as_str(), value));
            }
            Statement::Use { block, arguments } => {
                let arguments = self.evaluator.eval_all(arguments, locals)?;
                self.call(block, arguments, place)?;
            }
            Statement::If { condition, then, otherwise } => {
                let body = if self.evaluator.eval(condition, locals)?.is_true() { then } else { otherwise };
                self.run(body, &condition.span, locals, place)?;
            }
            Statement::For { index, over, body } => {
                let items = self.evaluator.items(over, locals)?;
                let place = Place { turns: items.len(), ..place.clone() };
                for item in items {
                    locals.push((index.as_str(), item));
                    self.run(body, index, locals, &place)?;
                    locals.pop();
                }
            }
            Statement::Under { hf, sharded, body } => {
                let mut inner = place.clone();
                inner.hf = self.name(&place.hf, hf, locals, None)?;
                inner.sharded = match place.unchanged {
                    true => self.name(&place.sharded, hf, locals, None)?,
                    false => self.name(&place.sharded, sharded, locals, Some(&mut inner))?,
                };
                self.run(body, &hf.span, locals, &inner)?;
            }
            Statement::Section { section, body } => {
                self.run(body, at, locals, &Place { section: *section, ..place.clone() })?;
            }
            Statement::Unchanged(body) => {
                self.run(body, at, locals, &Place { unchanged: true, ..place.clone() })?
            }
            Statement::Require { condition, message } => {
                if !self.evaluator.eval(condition, locals)?.is_true() && self.layout.refusal.is_none() {
                    self.layout.refusal = Some(crate::Error::new(self.evaluator.eval(message, locals)?));
                }
            }
            Statement::Note(message) => {
                let note = self.evaluator.eval(message, locals)?.to_string();
                self.evaluator.spend(self.layout.notes.len() + note.len(), at)?;
                if !self.layout.notes.contains(&note) {
                    self.layout.notes.push(note);
                }
            }
            &Statement::Copy { side, optional, ref name, ref of } => {
                let prefix = if side == Side::Hf { &place.hf } else { &place.sharded };
                let (name, of) = (self.name(prefix, name, locals, None)?, self.name("", of, locals, None)?);
                self.layout.aliases.push(Alias { side, name, of, section, optional });
            }
            Statement::Ignore(pattern) => {
                let pattern = self.name(&place.hf, pattern, locals, None)?;
                self.layout.ignored.push((pattern, section));
            }
            Statement::State(_) if place.unchanged => {}
            Statement::State(module) => {
                let module = self.name(&place.sharded, module, locals, None)?;
                self.layout.states.push(State { module, section, layer });
            }
            Statement::Rule(rule) => self.rule(rule, locals, place)?,
        }
        Ok(())
    }

    /// A name after its prefix. A mark in it sets the layer of `place`, if there is one.
    fn name(
        &mut self,
        prefix: &str,
        name: &'a Name,
        locals: &mut Locals<'a>,
        mut place: Option<&mut Place>,
    ) -> Result<String> {
        let mut text = format!("{prefix}.");
        for part in &name.parts {
            match part {
                NamePart::Text(span) => text.push_str(span.as_str()),
                NamePart::Axis(_) => text.push(INDEX),
                NamePart::Value(expr, mark) => {
                    let value = self.evaluator.eval(expr, locals)?;
                    if let Some((mark, place)) = mark.zip(place.as_deref_mut()) {
                        let (index, count) = (expr.span.blame(value.count())?, place.turns);
                        if place.layer.is_some() || index >= count {
                            return Err(expr
                                .span
                                .error("a marked index must be that of one loop over layers"));
                        }
                        let pipelined = mark == LayerMark::Pipeline;
                        let stacked = !pipelined || self.stacks_layers;
                        place.layer = Some(Layer { index, count, pipelined, stacked });
                        if stacked {
                            continue;
                        }
                    }
                    text.push_str(&expr.span.blame(value.in_name())?);
                }
            }
            if text.len() > MAX_NAME {
                return Err(name
                    .span
                    .error(format!("this name is longer than the limit of {MAX_NAME} bytes")));
            }
        }
        self.evaluator.spend(2 + text.len() / 16, &name.span)?;
        Ok(text.split('.').filter(|segment| !segment.is_empty()).collect::<Vec<_>>().join("."))
    }

    fn rule(&mut self, rule: &'a syntax::Rule, locals: &mut Locals<'a>, place: &Place) -> Result<()> {
        let mut written: Vec<&syntax::Form> = rule.hf.iter().collect();
        written.sort_by_key(|form| {
            form.called.as_ref().is_none_or(|called| called.as_str() != self.preferred_form)
        });
        let hf = self.forms(written.iter().copied(), &place.hf, locals)?;
        let sharded = if place.unchanged {
            let mut forms = self.forms(written, &place.sharded, locals)?;
            let segments = forms.iter_mut().flat_map(|form| &mut form.slots).flat_map(|slot| &mut slot.axes);
            segments.flatten().for_each(|segment| segment.mark = None);
            forms
        } else {
            self.forms(&rule.sharded, &place.sharded, locals)?
        };
        let Place { section, layer, unchanged, .. } = *place;
        let minus_one = rule.minus_one && !unchanged;
        let made = Rule { role: rule.role, section, layer, hf, sharded, minus_one, unchanged };
        self.claim(&made, &rule.span)?;
        self.layout.rules.push(made);
        Ok(())
    }

    /// Refuses a rule that names a tensor of another rule, or one of its own twice.
    fn claim(&mut self, rule: &Rule, span: &Span) -> Result<()> {
        let number = self.layout.rules.len();
        for side in [Side::Hf, Side::Sharded] {
            let layer = rule.stack(side).map_or(0, |layer| layer.index);
            for form in rule.forms(side) {
                for (index, slot) in form.slots.iter().enumerate() {
                    let owner = *self.owners.entry((side == Side::Hf, slot.name(0), layer)).or_insert(number);
                    if owner != number
                        || form.slots[..index].iter().any(|other| other.pattern == slot.pattern)
                    {
                        return Err(span.error(format!("{} is mapped twice", slot.name(0))));
                    }
                    self.tensors = self.tensors.saturating_add(slot.count());
                }
            }
        }
        match self.tensors > MAX_TENSORS {
            true => Err(span.error(format!("this expands beyond the limit of {MAX_TENSORS} tensors"))),
            false => Ok(()),
        }
    }

    fn forms(
        &mut self,
        forms: impl IntoIterator<Item = &'a syntax::Form>,
        prefix: &str,
        locals: &mut Locals<'a>,
    ) -> Result<Vec<Form>> {
        forms.into_iter().map(|form| self.form(form, prefix, locals)).collect()
    }

    fn form(&mut self, form: &'a syntax::Form, prefix: &str, locals: &mut Locals<'a>) -> Result<Form> {
        let names = form.items.iter().map(|item| self.name(prefix, &item.name, locals, None));
        let names: Vec<String> = names.collect::<Result<_>>()?;
        let mut sizes = |name: &Span| {
            self.evaluator.spend(1, name)?;
            let value = match name.as_str().parse::<u32>() {
                Ok(number) => Value::Number(number.into()),
                Err(_) => self.evaluator.lookup(name, Vec::new(), locals)?,
            };
            match (value.count(), &value) {
                (Ok(size @ 1..), _) => Ok(size),
                (Err(absent), Value::Null(Some(_))) => Err(name.error(absent)),
                _ => Err(name.error(format!("by config.json, {name:?} is {value}, which is not a size"))),
            }
        };
        let pieces = algebra::pieces(form, &mut sizes)?;
        let mut segment = |part: &syntax::Part| {
            let grouped = part.factors.iter().any(|factor| matches!(factor, Factor::Sum(_)));
            Ok(Segment { len: algebra::length(part, &mut sizes)?, mark: part.mark, grouped })
        };
        let mut slots = Vec::new();
        for (item, pattern) in form.items.iter().zip(names) {
            let axes = item.axes().map(|axis| axis.iter().map(&mut segment).collect());
            slots.push(Slot { pattern, axes: axes.collect::<Result<_>>()? });
        }
        let steps: usize = pieces.iter().map(|piece| PIECE_STEPS + piece.steps.len()).sum();
        self.evaluator.spend(steps, &form.span)?;
        Ok(Form { slots, pieces })
    }
}
