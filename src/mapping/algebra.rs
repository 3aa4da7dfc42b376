//! What a shape says about where its elements are.
//!
//! A shape's sums cut a tensor into pieces. An element is known by its piece's labels and by its
//! index along each named size, so two forms hold the same elements if their pieces pair up.

use super::span::Span;
use super::syntax::{Axis, Factor, Filling, Form, Part, Rule, Spare};
use crate::error::Result;
use crate::tensor::{self, Lattice, Step};

/// Sums within products multiply, so a short shape can have very many pieces.
const MAX_PIECES: usize = 64;
/// Each copy is a tensor to gather, and one to compare.
const MAX_COPIES: usize = 1024;
const MAX_ELEMENTS: usize = 1 << 48;

/// The value of a named size.
pub type Sizes<'a> = dyn FnMut(&Span) -> Result<usize> + 'a;

/// Where a piece of a form lies.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    /// Its labels, joined. Pieces with the same hold the same elements in every form of a checked rule.
    pub label: String,
    /// Which tensor of the form holds it.
    pub slot: usize,
    pub start: Vec<usize>,
    /// The length and step of each named size, in the order of their names.
    pub steps: Vec<(usize, Step)>,
    /// The same for its copies, if the form holds it several times.
    pub copies: Option<(usize, Step)>,
}

impl Piece {
    /// How its elements move to a piece of the same sizes.
    pub fn lattice(&self, to: &Self) -> Lattice {
        let steps = self.steps.iter().zip(&to.steps);
        let factors = steps.map(|(&(len, from), &(_, to))| tensor::Factor { len, from, to }).collect();
        Lattice { from: self.start.clone(), to: to.start.clone(), factors }
    }

    pub(super) fn count(&self) -> usize {
        self.copies.map_or(1, |(count, _)| count)
    }

    /// Where one of its copies starts; the first, if it has no such copy.
    pub(super) fn start_of(&self, copy: usize) -> Vec<usize> {
        let mut start = self.start.clone();
        if let Some((_, step)) = self.copies.filter(|(count, _)| copy < *count) {
            start[step.axis] += copy * step.by;
        }
        start
    }
}

/// A named size within a term.
#[derive(Clone, Copy)]
struct Size<'a> {
    name: &'a str,
    len: usize,
    step: Step,
}

/// A piece while its axes are being multiplied out.
#[derive(Clone, Default)]
struct Term<'a> {
    labels: Vec<&'a str>,
    /// The axis of each label that stands within a shape.
    cuts: Vec<(&'a str, usize)>,
    slot: usize,
    start: Vec<usize>,
    sizes: Vec<Size<'a>>,
    /// Those written with `~`.
    copies: Vec<Size<'a>>,
}

/// The terms along one axis, and its length.
struct Line<'a> {
    terms: Vec<Term<'a>>,
    len: usize,
}

/// Every pairing of a term from each list.
fn pair<'a>(
    outer: &[Term<'a>],
    inner: &[Term<'a>],
    join: impl Fn(&mut Term<'a>, &Term<'a>),
) -> Vec<Term<'a>> {
    let pairs = outer.iter().flat_map(|outer| inner.iter().map(move |inner| (outer.clone(), inner)));
    let joined = pairs.take(MAX_PIECES + 1).map(|(mut term, inner)| {
        join(&mut term, inner);
        term.labels.extend(&inner.labels);
        term.cuts.extend(&inner.cuts);
        term.sizes.extend(&inner.sizes);
        term.copies.extend(&inner.copies);
        term
    });
    joined.collect()
}

fn product<'a>(part: &'a Part, axis: usize, sizes: &mut Sizes) -> Result<Line<'a>> {
    let labels = part.label.iter().map(Span::as_str).collect();
    let cuts = part.label.iter().map(|label| (label.as_str(), axis)).collect();
    let mut line = Line { terms: vec![Term { labels, cuts, start: vec![0], ..Term::default() }], len: 1 };
    for factor in &part.factors {
        let inner = match factor {
            Factor::Size(name) if name.as_str() == "1" => continue,
            Factor::Size(name) => {
                let len = sizes(name)?;
                let sizes = vec![Size { name: name.as_str(), len, step: Step { axis, by: 1 } }];
                Line { terms: vec![Term { start: vec![0], sizes, ..Term::default() }], len }
            }
            Factor::Copies(name) => {
                let len = sizes(name)?;
                if len > MAX_COPIES {
                    return Err(name.error(format!("{len} copies pass the limit of {MAX_COPIES}")));
                }
                let copies = vec![Size { name: name.as_str(), len, step: Step { axis, by: 1 } }];
                Line { terms: vec![Term { start: vec![0], copies, ..Term::default() }], len }
            }
            Factor::Sum(parts) => sum(parts, axis, sizes)?,
        };
        // A saturated length is refused once the whole shape is known.
        line.len = line.len.saturating_mul(inner.len);
        line.terms = pair(&line.terms, &inner.terms, |term, within| {
            term.start[0] = term.start[0].saturating_mul(inner.len).saturating_add(within.start[0]);
            for size in term.sizes.iter_mut().chain(&mut term.copies) {
                size.step.by = size.step.by.saturating_mul(inner.len);
            }
        });
    }
    Ok(line)
}

fn sum<'a>(parts: &'a Axis, axis: usize, sizes: &mut Sizes) -> Result<Line<'a>> {
    let mut line = Line { terms: Vec::new(), len: 0 };
    for part in parts {
        let Line { mut terms, len } = product(part, axis, sizes)?;
        terms.iter_mut().for_each(|term| term.start[0] = term.start[0].saturating_add(line.len));
        line.terms.extend(terms);
        line.terms.truncate(MAX_PIECES + 1);
        line.len = line.len.saturating_add(len);
    }
    Ok(line)
}

/// The length of one part of an axis.
pub fn length(part: &Part, sizes: &mut Sizes) -> Result<usize> {
    Ok(product(part, 0, sizes)?.len)
}

/// A form's terms, in the order of their labels.
fn terms<'a>(form: &'a Form, sizes: &mut Sizes) -> Result<Vec<Term<'a>>> {
    let mut all = Vec::new();
    for (slot, item) in form.items.iter().enumerate() {
        let labels = item.label.iter().map(Span::as_str).collect();
        let (mut terms, mut elements) = (vec![Term { labels, slot, ..Term::default() }], 1usize);
        for (axis, parts) in item.axes().enumerate() {
            let line = sum(parts, axis, sizes)?;
            terms = pair(&terms, &line.terms, |term, next| term.start.push(next.start[0]));
            elements = elements.saturating_mul(line.len);
        }
        if elements > MAX_ELEMENTS {
            return Err(item.name.span.error("this tensor is impossibly large"));
        }
        all.extend(terms);
    }
    if all.len() > MAX_PIECES {
        return Err(form.span.error(format!("this has more parts than the limit of {MAX_PIECES}")));
    }
    all.iter_mut().for_each(|term| term.labels.sort_unstable());
    all.sort_by(|a, b| a.labels.cmp(&b.labels));
    Ok(all)
}

/// A form's pieces, in the order of their labels.
pub fn pieces(form: &Form, sizes: &mut Sizes) -> Result<Vec<Piece>> {
    let pieces =
        terms(form, sizes)?.into_iter().map(|Term { labels, slot, start, mut sizes, copies, .. }| {
            sizes.sort_by_key(|size| size.name);
            let steps = sizes.into_iter().map(|size| (size.len, size.step)).collect();
            let copies = copies.first().map(|size| (size.len, size.step));
            Piece { label: labels.join(":"), slot, start, steps, copies }
        });
    Ok(pieces.collect())
}

impl Term<'_> {
    fn describe(&self) -> String {
        match self.labels.is_empty() {
            true => "the part without a label".to_owned(),
            false => format!("the part `{}`", self.labels.join(":")),
        }
    }

    fn names(&self) -> Vec<&str> {
        self.sizes.iter().map(|size| size.name).collect()
    }

    /// Why this term does not hold the same elements as `other`, if it does not.
    fn difference(&self, other: &Self, its_form: &str) -> Option<String> {
        let (ours, theirs) = (self.names(), other.names());
        // Sizes of one name pair up by their order, which would pass over a transpose.
        let moved =
            |&(label, axis): &(&str, usize)| other.cuts.iter().any(|cut| cut.0 == label && cut.1 != axis);
        if ours == theirs && !self.cuts.iter().any(moved) {
            return None;
        }
        let mut sorted = [ours.clone(), theirs.clone()];
        sorted.iter_mut().for_each(|names| names.sort_unstable());
        if sorted[0] != sorted[1] {
            let (part, ours, theirs) = (self.describe(), ours.join("*"), theirs.join("*"));
            return Some(format!("{part} is {ours} here, but {theirs} in {its_form}"));
        }
        let twice = sorted[0].windows(2).find(|pair| pair[0] == pair[1])?[0];
        Some(format!("{twice} stands twice in {}, so give one of them another name", self.describe()))
    }
}

/// Checks that each spare part exists, and has the sizes of the part that it copies.
fn check_spares(rule: &Rule, all: &[Term]) -> Result<()> {
    let find = |label: &str| {
        let term = all.iter().find(|term| term.labels == [label]);
        term.ok_or_else(|| rule.span.error(format!("the sharded side has no part `{label}`")))
    };
    for (index, Spare { label, filling }) in rule.spares.iter().enumerate() {
        let is_later =
            |label: &String, from: usize| rule.spares[from..].iter().any(|spare| spare.label == *label);
        let sizes = find(label)?.names();
        let problem = match filling {
            _ if is_later(label, index + 1) => "is spare twice",
            Filling::Copy(original) if is_later(original, index) => {
                "copies a part that is spare, and not listed before it"
            }
            Filling::Copy(original) if find(original)?.names() != sizes => {
                "has other sizes than the part that it copies"
            }
            _ => continue,
        };
        return Err(rule.span.error(format!("the part `{label}` {problem}")));
    }
    Ok(())
}

/// Checks that every form of a rule lists the same elements, each once, whatever the sizes are.
/// Only a Hugging Face form may lack a spare part.
pub fn check(rule: &Rule) -> Result<()> {
    let (fullest, called) = match rule.spares.is_empty() {
        true => (&rule.hf[0], "the rule's first form"),
        false => (&rule.sharded[0], "the first form on the right"),
    };
    let first = terms(fullest, &mut |_| Ok(1))?;
    check_spares(rule, &first)?;
    for (index, form) in rule.hf.iter().chain(&rule.sharded).enumerate() {
        let is_spare = |term: &Term| {
            index < rule.hf.len() && rule.spares.iter().any(|spare| term.labels == [&*spare.label])
        };
        let ours = terms(form, &mut |_| Ok(1))?;
        if ours.iter().any(|term| term.copies.len() > usize::from(index >= rule.hf.len())) {
            return Err(form.span.error("a part may have one `~`, and only on the right of `<=>`"));
        }
        let lacks = |terms: &[Term], term: &Term| terms.iter().all(|other| other.labels != term.labels);
        let problem = if let Some(pair) = ours.windows(2).find(|pair| pair[0].labels == pair[1].labels) {
            Some(format!("{} stands twice: give each part a label of its own", pair[0].describe()))
        } else if let Some(extra) = ours.iter().find(|term| lacks(&first, term)) {
            Some(format!("{} is not in {called}", extra.describe()))
        } else if let Some(absent) = first.iter().find(|term| lacks(&ours, term) && !is_spare(term)) {
            Some(format!("{} is missing here", absent.describe()))
        } else {
            let present = first.iter().filter(|term| !lacks(&ours, term));
            ours.iter().zip(present).find_map(|(ours, theirs)| ours.difference(theirs, called))
        };
        if let Some(problem) = problem {
            return Err(form.span.error(problem).hint("both sides must list every element exactly once"));
        }
    }
    Ok(())
}
