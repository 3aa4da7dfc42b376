//! The keys of `rank_pattern` and `alpha_pattern`: regular expressions for the end of a module's path.
//!
//! Adapters that choose a rank for each module have thousands, so they are not tried one by one. Each is
//! reduced to an *outline*: its plain characters, with a gap in the place of anything else. The outlines
//! share a tree, through which a path is walked once. Only where an outline says less than its pattern is
//! the pattern itself compiled and tried.

use std::cell::OnceCell;

use ahash::AHashMap;
use fancy_regex::{Assertion, Expr, Regex};

use crate::error::{AddContext, Result};

/// The roots of the outlines that start with `^`, and of those that may start after any dot.
const ANCHORED: usize = 0;
const FLOATING: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Piece {
    Character(char),
    Any,
    Gap,
}

#[derive(Default)]
struct Node {
    /// It was reached by a gap, so it also takes any further characters.
    repeats: bool,
    /// The patterns whose outlines end here.
    ends: Vec<usize>,
}

struct Pattern {
    text: String,
    /// Its outline matches the same paths.
    is_exact: bool,
    regex: OnceCell<Option<Regex>>,
}

pub struct Patterns {
    patterns: Vec<Pattern>,
    nodes: Vec<Node>,
    edges: AHashMap<(usize, Piece), usize>,
}

impl Patterns {
    pub fn new<'a>(texts: impl Iterator<Item = &'a String>) -> Result<Self> {
        let nodes = vec![Node::default(), Node::default()];
        let mut all = Self { patterns: Vec::new(), nodes, edges: AHashMap::new() };
        for text in texts {
            all.add(text)?;
        }
        Ok(all)
    }

    fn add(&mut self, text: &str) -> Result<()> {
        let tree = Expr::parse_tree(text).ok().with_context(|| not_a_regex(text))?;
        let mut parts = Vec::new();
        flatten(&tree.expr, &mut parts);
        let (mut node, parts) = match parts.as_slice() {
            [Expr::Assertion(Assertion::StartText), rest @ ..] => (ANCHORED, rest),
            all => (FLOATING, all),
        };
        let parts = parts.strip_suffix(&[&Expr::Assertion(Assertion::EndText)]).unwrap_or(parts);
        let mut is_exact = true;
        for part in parts {
            let steps = exact_steps(part);
            is_exact &= steps.is_some();
            for step in steps.unwrap_or(vec![Piece::Gap]) {
                node = self.child(node, step);
            }
        }
        self.nodes[node].ends.push(self.patterns.len());
        self.patterns.push(Pattern { text: text.into(), is_exact, regex: OnceCell::new() });
        Ok(())
    }

    fn child(&mut self, node: usize, step: Piece) -> usize {
        // Two gaps in a row are one.
        if step == Piece::Gap && self.nodes[node].repeats {
            return node;
        }
        *self.edges.entry((node, step)).or_insert_with(|| {
            self.nodes.push(Node { repeats: step == Piece::Gap, ends: Vec::new() });
            self.nodes.len() - 1
        })
    }

    pub fn text(&self, index: usize) -> &str {
        &self.patterns[index].text
    }

    /// The indices of the patterns that match a path, in order.
    pub fn matching(&self, path: &str) -> Result<Vec<usize>> {
        let mut found = Vec::new();
        for index in self.outlined(path) {
            let Pattern { text, is_exact, regex } = &self.patterns[index];
            let compile = || Regex::new(&format!(r"^(.*\.)?({text})$")).ok();
            if *is_exact
                || is_match(regex.get_or_init(compile).as_ref().with_context(|| not_a_regex(text))?, path)?
            {
                found.push(index);
            }
        }
        Ok(found)
    }

    /// The indices of the patterns whose outlines match a path, in order.
    fn outlined(&self, path: &str) -> Vec<usize> {
        if self.patterns.is_empty() {
            return Vec::new();
        }
        let mut active = self.with_gaps(vec![ANCHORED, FLOATING]);
        for character in path.chars() {
            let mut next = Vec::from_iter((character == '.').then_some(FLOATING));
            for node in active {
                next.extend(self.edges.get(&(node, Piece::Character(character))));
                next.extend(self.edges.get(&(node, Piece::Any)));
                next.extend(self.nodes[node].repeats.then_some(node));
            }
            active = self.with_gaps(next);
        }
        let mut ends: Vec<usize> = active.iter().flat_map(|&node| &self.nodes[node].ends).copied().collect();
        ends.sort_unstable();
        ends
    }

    /// The nodes, and those that an empty gap leads to, each once.
    fn with_gaps(&self, mut nodes: Vec<usize>) -> Vec<usize> {
        for at in 0..nodes.len() {
            nodes.extend(self.edges.get(&(nodes[at], Piece::Gap)));
        }
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }
}

/// Lists the parts of a pattern that follow one another.
fn flatten<'a>(expr: &'a Expr, parts: &mut Vec<&'a Expr>) {
    match expr {
        Expr::Concat(items) => items.iter().for_each(|item| flatten(item, parts)),
        Expr::Group(inner) => flatten(inner, parts),
        other => parts.push(other),
    }
}

fn exact_steps(part: &Expr) -> Option<Vec<Piece>> {
    match part {
        Expr::Literal { val, casei: false } => Some(val.chars().map(Piece::Character).collect()),
        Expr::Any { .. } => Some(vec![Piece::Any]),
        Expr::Repeat { child, lo: 0, hi: usize::MAX, .. } if matches!(**child, Expr::Any { .. }) => {
            Some(vec![Piece::Gap])
        }
        _ => None,
    }
}

fn not_a_regex(text: &str) -> String {
    format!("{text:?} is not a regular expression")
}

/// The pattern for all of a text, as Python's `fullmatch` has it.
pub fn whole(text: &str) -> Result<Regex> {
    Regex::new(&format!("^(?:{text})$")).ok().with_context(|| not_a_regex(text))
}

pub fn is_match(regex: &Regex, path: &str) -> Result<bool> {
    regex.is_match(path).ok().with_context(|| format!("the pattern {:?} is too complex", regex.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tree_finds_what_each_pattern_alone_does() {
        let parts = ["a", "b", "1", ".", r"\.", ".*", r"\d+", "(a|b1)", "^", "$", "|", "(?!a)", "b?", "(a.)"];
        let mut random = fastrand::Rng::with_seed(0);
        let mut join = |parts: &[&str], most| -> String {
            (0..random.usize(1..most)).map(|_| parts[random.usize(..parts.len())]).collect()
        };
        let texts: Vec<String> = (0..300).map(|_| join(&parts, 5)).collect();
        let regex = |text| Regex::new(&format!(r"^(.*\.)?({text})$")).unwrap();
        let regexes: Vec<Regex> = texts.iter().map(regex).collect();
        let patterns = Patterns::new(texts.iter()).unwrap();
        for path in (0..200).map(|_| join(&["a", "b", "1", "."], 7)) {
            let expected = (0..texts.len()).filter(|&index| regexes[index].is_match(&path).unwrap());
            assert_eq!(patterns.matching(&path).unwrap(), Vec::from_iter(expected), "{path}");
        }
    }

    #[test]
    fn a_path_meets_only_its_own_pattern_among_thousands() {
        for form in
            ["model.layers.L.experts.E.up", r"^model\.layers\.L\..*\.E\.up$", r"\w+\.L\.\w+\.E\.(up|down)"]
        {
            let text =
                |at: usize| form.replace('L', &(at / 100).to_string()).replace('E', &(at % 100).to_string());
            let texts: Vec<String> = (0..4800).map(text).collect();
            assert_eq!(
                Patterns::new(texts.iter()).unwrap().outlined("model.layers.12.experts.34.up"),
                [1234]
            );
        }
    }
}
