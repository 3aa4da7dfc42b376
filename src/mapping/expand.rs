//! Runs a family's statements, which yields its layout.

use std::collections::HashMap;

use super::algebra;
use super::eval::{Evaluator, Locals};
use super::layout::{Alias, ExtraState, Form, INDEX, Ignored, Initial, Layout, Rule, Slot};
use super::span::Span;
use super::syntax::{self, Body, DefinitionKind, Expr, Factor, LayerMark, Name, NamePart, Statement};
use super::terms::{Head, Layer, LayerKeys, Section, Segment, Side};
use super::value::Value;
use crate::error::{Error, Result};

/// The block of `heads.zoo` that states the other heads.
const OTHER_HEAD: &str = "head_in_place_of_vocabulary";
/// A model of 61 layers with 256 experts each has 46,000 before quantization.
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

/// What only one rule may name.
#[derive(PartialEq, Eq, Hash)]
struct Claim {
    side: Side,
    name: String,
    /// The place in its stack, if it is one.
    layer: usize,
}

struct Expansion<'a> {
    evaluator: Evaluator<'a>,
    stacks_layers: bool,
    preferred_form: String,
    layout: Layout,
    tensors: usize,
    /// By the number of rules and initial tensors before the owner.
    owners: HashMap<Claim, usize>,
    /// Where each alias of the layout names its original.
    originals: Vec<&'a Span>,
}

pub fn expand(mut evaluator: Evaluator, head: Head) -> Result<Layout> {
    let framework = evaluator.setting.framework;
    let root = evaluator.family.root(framework)?;
    let mut expansion = Expansion {
        stacks_layers: match evaluator.setting.layer_keys {
            Some(keys) => keys == LayerKeys::Stacked,
            None => !evaluator.constant("per_layer_keys")?.is_true(),
        },
        preferred_form: evaluator.constant("preferred_form")?.to_string(),
        layout: Layout {
            framework,
            memory: evaluator.family.memory.of(framework).into(),
            ..Layout::default()
        },
        evaluator,
        tensors: 0,
        owners: HashMap::new(),
        originals: Vec::new(),
    };
    expansion.call(&root.name, Vec::new(), &Place::default())?;
    expansion.check_originals()?;
    expansion.replace_head(head)?;
    if expansion.evaluator.setting.bare {
        let prefix = expansion.evaluator.constant("backbone_prefix")?.to_string();
        expansion.layout.make_bare(&prefix);
    }
    expansion.layout.find_queries_and_keys();
    Ok(expansion.layout)
}

impl<'a> Expansion<'a> {
    /// Puts another head in the place of the language model's, unless the family states a classifier itself.
    fn replace_head(&mut self, head: Head) -> Result<()> {
        let (labels, bias) = match head {
            Head::Vocabulary => return Ok(()),
            Head::Scores { labels, bias } => (labels, bias),
            Head::Absent => (0, false),
        };
        let module = self.evaluator.constant("classifier_module")?.to_string();
        let block = self.evaluator.family.definition(DefinitionKind::Block, OTHER_HEAD);
        let embedding = self.layout.prefix_and_width().filter(|_| !self.layout.states_classifier(&module));
        let Some((block, (prefix, width))) = block.zip(embedding) else { return Ok(()) };
        self.layout.remove_vocabulary_head(head);
        // The new head may take the key of the old one.
        self.owners.clear();
        let [labels, width] = [labels, width].map(|size| Value::Number(size as f64));
        let arguments = vec![Value::Text(prefix.into()), labels, width, Value::Bool(bias)];
        self.call(&block.name, arguments, &Place::default())
    }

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
                let inner = self.under(hf, sharded, locals, place)?;
                self.run(body, &hf.span, locals, &inner)?;
            }
            Statement::Section { section, body } => {
                self.run(body, at, locals, &Place { section: *section, ..place.clone() })?;
            }
            Statement::Unchanged(body) => {
                self.run(body, at, locals, &Place { unchanged: true, ..place.clone() })?
            }
            Statement::Stack { kinds, body } => {
                let layer = Some(self.among_its_kind(layer, kinds, locals)?);
                self.run(body, &kinds.span, locals, &Place { layer, ..place.clone() })?;
            }
            Statement::Require { condition, message, way_out } => {
                let is_first = self.layout.refusals.iter().all(|(refused, _)| *refused != section);
                if !self.evaluator.eval(condition, locals)?.is_true() && is_first {
                    let mut refusal = Error::new(self.evaluator.eval(message, locals)?);
                    if let Some(way_out) = way_out {
                        refusal = refusal.hint(self.evaluator.eval(way_out, locals)?);
                    }
                    self.layout.refusals.push((section, refusal));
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
                self.originals.push(&of.span);
                let (name, of) = (self.name(prefix, name, locals)?, self.name("", of, locals)?);
                self.layout.aliases.push(Alias { side, name, of, section, layer, optional });
            }
            Statement::Ignore(pattern) => {
                let pattern = self.name(&place.hf, pattern, locals)?;
                self.layout.ignored.push(Ignored { pattern, section, is_leftover: false });
            }
            Statement::ExtraState(_) if place.unchanged => {}
            Statement::ExtraState(module) => {
                let module = self.name(&place.sharded, module, locals)?;
                self.layout.states.push(ExtraState { module, section, layer, experts: None });
            }
            Statement::Initial { rule, value } => self.initial(rule, value, locals, place)?,
            Statement::Rule(rule) => self.rule(rule, locals, place)?,
        }
        Ok(())
    }

    /// The layer within `stack by`.
    fn among_its_kind(
        &mut self,
        layer: Option<Layer>,
        kinds: &'a Expr,
        locals: &mut Locals<'a>,
    ) -> Result<Layer> {
        let layer = layer.ok_or_else(|| {
            kinds.span.error("`stack by` stands within a layer that has a mark such as @pp")
        })?;
        let value = self.evaluator.eval(kinds, locals)?;
        self.evaluator.spend(value.cost(), &kinds.span)?;
        let all = self.evaluator.blame(&kinds.span, value.list())?;
        if all.len() != layer.count {
            let message = format!("this lists {} layers, and there are {}", all.len(), layer.count);
            return Err(self.evaluator.error(&kinds.span, message));
        }
        let own = all[layer.index].to_json();
        let count = |some: &[Value]| some.iter().filter(|kind| kind.to_json() == own).count();
        Ok(Layer { place: count(&all[..layer.index]), height: count(all), ..layer })
    }

    /// The place within `under`.
    fn under(
        &mut self,
        hf: &'a Name,
        sharded: &'a Name,
        locals: &mut Locals<'a>,
        place: &Place,
    ) -> Result<Place> {
        let mut inner = Place { hf: self.name(&place.hf, hf, locals)?, ..place.clone() };
        if place.unchanged {
            return Ok(Place { sharded: self.name(&place.sharded, hf, locals)?, ..inner });
        }
        let mut kept = Vec::new();
        for part in &sharded.parts {
            if let NamePart::Value(expr, Some(mark)) = part {
                let index = self.evaluator.eval(expr, locals)?.count();
                let index = self.evaluator.blame(&expr.span, index)?;
                if inner.layer.is_some() || index >= place.turns {
                    return Err(expr.span.error("a marked index must be that of one loop over layers"));
                }
                let count = place.turns;
                let pipelined = *mark == LayerMark::Pipeline;
                let stacked = !pipelined || self.stacks_layers;
                let numbered =
                    self.spell(&place.sharded, kept.iter().copied().chain([part]), &sharded.span, locals)?;
                let offset = numbered.len() - index.to_string().len();
                inner.layer =
                    Some(Layer { index, count, pipelined, stacked, offset, place: index, height: count });
                if stacked {
                    continue;
                }
            }
            kept.push(part);
        }
        Ok(Place { sharded: self.spell(&place.sharded, kept, &sharded.span, locals)?, ..inner })
    }

    /// A name after its prefix.
    fn name(&mut self, prefix: &str, name: &'a Name, locals: &mut Locals<'a>) -> Result<String> {
        self.spell(prefix, &name.parts, &name.span, locals)
    }

    fn spell(
        &mut self,
        prefix: &str,
        parts: impl IntoIterator<Item = &'a NamePart>,
        at: &Span,
        locals: &mut Locals<'a>,
    ) -> Result<String> {
        let mut text = format!("{prefix}.");
        for part in parts {
            match part {
                NamePart::Text(span) => text.push_str(span.as_str()),
                NamePart::Axis(_) => text.push(INDEX),
                NamePart::Value(expr, _) => {
                    let word = self.evaluator.eval(expr, locals)?.in_name();
                    text.push_str(&self.evaluator.blame(&expr.span, word)?);
                }
            }
            if text.len() > MAX_NAME {
                return Err(at.error(format!("this name is longer than the limit of {MAX_NAME} bytes")));
            }
        }
        self.evaluator.spend(2 + text.len() / 16, at)?;
        Ok(text.split('.').filter(|segment| !segment.is_empty()).collect::<Vec<_>>().join("."))
    }

    fn rule(&mut self, rule: &'a syntax::Rule, locals: &mut Locals<'a>, place: &Place) -> Result<()> {
        let mut written: Vec<&syntax::Form> = rule.hf.iter().collect();
        // The preferred form goes first, and the others keep their order.
        written
            .sort_by_key(|form| form.name.as_ref().is_none_or(|name| name.as_str() != self.preferred_form));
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
        let made = Rule {
            role: rule.role,
            section,
            layer,
            hf,
            sharded,
            minus_one,
            spares: rule.spares.clone(),
            unchanged,
        };
        self.claim(&made, &rule.span)?;
        self.layout.rules.push(made);
        Ok(())
    }

    fn initial(
        &mut self,
        rule: &'a syntax::Rule,
        value: &'a Expr,
        locals: &mut Locals<'a>,
        place: &Place,
    ) -> Result<()> {
        let Place { section, layer, .. } = *place;
        if layer.is_some_and(|layer| layer.stacked) {
            return Err(rule.span.error("an initial tensor cannot be in stacked layers"));
        }
        let Value::Number(number) = self.evaluator.eval(value, locals)? else {
            return Err(value.span.error("an initial value must be a number"));
        };
        let sharded = self.forms(&rule.sharded, &place.sharded, locals)?;
        let made = Rule {
            role: rule.role,
            section,
            layer,
            hf: Vec::new(),
            sharded,
            minus_one: false,
            spares: Vec::new(),
            unchanged: false,
        };
        self.claim(&made, &rule.span)?;
        self.layout.initials.push(Initial { rule: made, value: number as f32 });
        Ok(())
    }

    /// Refuses a rule that names a tensor of another rule, or one of its own twice.
    fn claim(&mut self, rule: &Rule, span: &Span) -> Result<()> {
        let number = self.layout.rules.len() + self.layout.initials.len();
        for side in [Side::Hf, Side::Sharded] {
            let layer = rule.stack(side).map_or(0, |layer| layer.index);
            for form in rule.forms(side) {
                for (index, slot) in form.slots.iter().enumerate() {
                    let owner =
                        *self.owners.entry(Claim { side, name: slot.name(0), layer }).or_insert(number);
                    let repeated = form.slots[..index].iter().any(|other| other.pattern == slot.pattern);
                    if owner != number || repeated {
                        return Err(span.error(format!("{} is mapped twice", slot.name(0))));
                    }
                    self.tensors = self.tensors.saturating_add(slot.count());
                }
            }
        }
        if self.tensors > MAX_TENSORS {
            let message = format!("this expands beyond the limit of {MAX_TENSORS} tensors");
            return Err(self.evaluator.error(span, message));
        }
        Ok(())
    }

    /// A copy of what no rule knows would be dropped without being compared, and never restored.
    fn check_originals(&self) -> Result<()> {
        for (Alias { side, of, .. }, span) in self.layout.aliases.iter().zip(&self.originals) {
            if !self.owners.contains_key(&Claim { side: *side, name: of.clone(), layer: 0 }) {
                return Err(span.error(format!("no rule maps {of}")).hint("give the original's full name"));
            }
        }
        Ok(())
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
        let names = form.items.iter().map(|item| self.name(prefix, &item.name, locals));
        let names: Vec<String> = names.collect::<Result<_>>()?;
        let mut sizes = |name: &Span| self.size(name, locals);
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
        let steps: usize = pieces.iter().map(|piece| (PIECE_STEPS + piece.steps.len()) * piece.count()).sum();
        self.evaluator.spend(steps, &form.span)?;
        Ok(Form { slots, pieces })
    }

    /// The value of a name or a number in a shape.
    fn size(&mut self, name: &Span, locals: &Locals<'a>) -> Result<usize> {
        self.evaluator.spend(1, name)?;
        let value = match name.as_str().parse::<u32>() {
            Ok(number) => Value::Number(number.into()),
            Err(_) => self.evaluator.lookup(name, Vec::new(), locals)?,
        };
        let error = match (value.count(), &value) {
            (Ok(size @ 1..), _) => return Ok(size),
            (Err(absent), Value::Null(Some(_))) => return Err(self.evaluator.error(name, absent)),
            _ if name.text.built_in => {
                return Err(self.evaluator.error(name, format!("a size would be {}", value.to_json())));
            }
            _ => name.error(format!("by config.json, {name:?} is {}, which is not a size", value.to_json())),
        };
        let is_local = locals.iter().any(|(local, _)| *local == name.as_str());
        Err(match self.evaluator.family.definition(DefinitionKind::Value, name.as_str()).map(|it| &it.body) {
            Some(Body::Expr(expr)) if !is_local => {
                error.hint(format!("check the values in {name:?} = {:?}", expr.span))
            }
            _ => error,
        })
    }
}
