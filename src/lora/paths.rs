//! From a module's path in transformers' model to its name in the checkpoint.
//!
//! A path is a *prefix* and a *tail*: `model.` and `layers.0.mlp.gate`. The base's mapping may know either
//! under another name. Where it does not, a prefix is found by its likeness, and a tail by [`USUAL_RENAMES`].

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::experts::Experts;
use crate::error::{Result, bail, some_of};

/// Levels that only wrap the rest, and that differ between classes and versions of transformers.
const WRAPPERS: [&str; 5] = ["model", "base_model", "language_model", "vision_model", "transformer"];

/// A level with one of these in its name holds other weights, so it is never added or dropped.
const OTHER_PARTS: [&str; 5] = ["mtp", "vis", "audio", "draft", "projector"];

/// Blocks that transformers renames as it loads: the name in memory, and the one in the file.
const USUAL_RENAMES: [(&str, &str); 3] =
    [(".mlp", ".block_sparse_moe"), (".block_sparse_moe", ".mlp"), (".gate.moe_statics", ".moe_statics")];

/// The modules of a checkpoint.
pub struct Paths<'b> {
    modules: HashSet<String>,
    prefixes: BTreeSet<String>,
    experts: &'b Experts,
    /// The mapping's: from another name of a module to the checkpoint's.
    renames: &'b HashMap<String, String>,
    /// The same, by the checkpoint's prefix and the other name's tail.
    renamed_tails: HashMap<(&'b str, &'b str), &'b String>,
}

/// Where an adapter's modules lie in a checkpoint.
pub struct Resolved {
    pub names: BTreeMap<String, String>,
    /// The prefixes that had to change: the adapter's and the checkpoint's.
    pub moved: Vec<(String, String)>,
}

/// A module of the adapter, among those that share its prefix.
struct Member<'a> {
    /// Its path after the prefix.
    tail: &'a str,
    /// One of its keys, for messages.
    key: &'a str,
}

/// A prefix of the checkpoint that is near one of the adapter's.
struct Candidate<'a> {
    prefix: &'a str,
    nearness: Nearness,
    /// The keys that would match nothing under it.
    unmatched: Vec<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
enum Nearness {
    /// One can stand for the other.
    Alike,
    /// One is another part of the model, as `mtp.` is. It is never chosen, but if it fits, the choice is ambiguous.
    Rival,
}

impl<'b> Paths<'b> {
    pub fn new<'a>(
        tensor_names: impl Iterator<Item = &'a String>,
        experts: &'b Experts,
        renames: &'b HashMap<String, String>,
    ) -> Self {
        let mut modules = HashSet::new();
        for name in tensor_names {
            for (end, _) in name.rmatch_indices('.') {
                if !modules.insert(name[..end].to_owned()) {
                    break;
                }
            }
        }
        let prefixes = modules.iter().map(|module| split(module).0.to_owned()).collect();
        let renamed_tails =
            renames.iter().map(|(other, own)| ((split(own).0, split(other).1), own)).collect();
        Self { modules, prefixes, experts, renames, renamed_tails }
    }

    /// Finds every path, given with one of its keys. Paths that share a prefix move together or not at all.
    pub fn resolve<'a>(&self, paths: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Resolved> {
        let mut groups = BTreeMap::<&str, Vec<Member>>::new();
        for (path, key) in paths {
            let (prefix, tail) = split(path);
            groups.entry(prefix).or_default().push(Member { tail, key });
        }
        let mut resolved = Resolved { names: BTreeMap::new(), moved: Vec::new() };
        let mut taken = BTreeMap::new();
        for (prefix, members) in &groups {
            let place = self.place(prefix, members)?;
            if let Some((other, other_key)) = taken.insert(place, (*prefix, members[0].key)) {
                let stray = if other == place { members[0].key } else { other_key };
                bail!(
                    "{stray} matches nothing in the base, and its prefix differs from that of the other keys"
                );
            }
            for Member { tail, .. } in members {
                resolved.names.extend(self.find(place, tail).map(|name| (format!("{prefix}{tail}"), name)));
            }
            if place != *prefix {
                resolved.moved.push((prefix.to_string(), place.to_owned()));
            }
        }
        Ok(resolved)
    }

    /// The checkpoint's prefix for the paths under one of the adapter's.
    fn place<'a>(&'a self, prefix: &'a str, members: &[Member<'a>]) -> Result<&'a str> {
        let unmatched_under = |place: &str| -> Vec<&str> {
            let unmatched = members.iter().filter(|member| self.find(place, member.tail).is_none());
            unmatched.map(|member| member.key).collect()
        };
        let mut unmatched = unmatched_under(prefix);
        if unmatched.is_empty() {
            return Ok(prefix);
        }
        if unmatched.len() == members.len() {
            let stated = self.renames.get(&format!("{prefix}{}", members[0].tail)).map(|own| split(own).0);
            if let Some(place) = stated.filter(|place| unmatched_under(place).is_empty()) {
                return Ok(place);
            }
            let candidate = |place: &'a String| {
                Some(Candidate {
                    prefix: place,
                    nearness: nearness(prefix, place)?,
                    unmatched: unmatched_under(place),
                })
            };
            let near: Vec<_> = self.prefixes.iter().filter_map(candidate).collect();
            let fitting: Vec<_> = near.iter().filter(|place| place.unmatched.is_empty()).collect();
            match fitting[..] {
                [only] if only.nearness == Nearness::Alike => return Ok(only.prefix),
                [_, _, ..] => bail!(
                    "{} matches nothing in the base, and its prefix is ambiguous: it fits under {}",
                    members[0].key,
                    some_of(fitting.iter().map(|place| format!("{:?}", place.prefix)));
                    "rename the adapter's keys to the module that it was trained on"
                ),
                _ => {}
            }
            // Blame only the keys that would still match nothing under the best prefix.
            let alike = near.into_iter().filter(|place| place.nearness == Nearness::Alike);
            unmatched = alike.map(|place| place.unmatched).min_by_key(Vec::len).unwrap_or(unmatched);
        }
        bail!(
            "nothing in the base matches {}", some_of(unmatched);
            "give the base that the adapter was trained on: base_model_name_or_path in adapter_config.json"
        )
    }

    fn find(&self, prefix: &str, tail: &str) -> Option<String> {
        let path = format!("{prefix}{tail}");
        if self.holds(&path) {
            return Some(path);
        }
        let stated = self.renamed_tails.get(&(prefix, tail)).map(|own| own.to_string());
        let usual = USUAL_RENAMES.iter().map(|(ours, theirs)| {
            format!("{path}.")
                .replacen(&format!("{ours}."), &format!("{theirs}."), 1)
                .trim_end_matches('.')
                .to_owned()
        });
        stated.into_iter().chain(usual).find(|path| self.holds(path))
    }

    fn holds(&self, path: &str) -> bool {
        let in_halves =
            || halves(path).is_some_and(|both| both.iter().all(|half| self.modules.contains(half)));
        self.modules.contains(path) || self.experts.has_module(path) || in_halves()
    }
}

/// The two modules that transformers may join into this one as it loads them.
pub fn halves(module: &str) -> Option<[String; 2]> {
    let mlp = module.strip_suffix(".gate_up_proj")?;
    Some(["gate", "up"].map(|half| format!("{mlp}.{half}_proj")))
}

/// Cuts a path before its list of layers, or else before its last level.
fn split(path: &str) -> (&str, &str) {
    let words: Vec<&str> = path.split('.').collect();
    let index = words.iter().position(|word| word.parse::<usize>().is_ok()).unwrap_or(words.len());
    path.split_at(words[..index.saturating_sub(1)].iter().map(|word| word.len() + 1).sum())
}

/// None if two prefixes are more than one level apart, wrappers aside.
fn nearness(ours: &str, theirs: &str) -> Option<Nearness> {
    let levels = |prefix: &str| -> Vec<String> {
        prefix.split_terminator('.').filter(|level| !WRAPPERS.contains(level)).map(String::from).collect()
    };
    let mut both = [levels(ours), levels(theirs)];
    both.sort_by_key(Vec::len);
    let [short, mut long] = both;
    if short == long {
        return Some(Nearness::Alike);
    }
    let extra = long.remove(short.iter().zip(&long).take_while(|(a, b)| a == b).count());
    if short != long {
        return None;
    }
    if !OTHER_PARTS.iter().any(|part| extra.contains(part)) {
        return Some(Nearness::Alike);
    }
    // `mtp.` is a rival of its parent, the empty prefix, but not of its sibling `model.`.
    let is_parent = ours.matches('.').count().abs_diff(theirs.matches('.').count()) == 1;
    is_parent.then_some(Nearness::Rival)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(tensors: &[&str], path: &str) -> Result<String> {
        let tensors: Vec<String> = tensors.iter().map(|name| format!("{name}.weight")).collect();
        let (experts, renames) = Default::default();
        Ok(Paths::new(tensors.iter(), &experts, &renames).resolve([(path, path)].into_iter())?.names[path]
            .clone())
    }

    #[test]
    fn wrappers_and_one_other_level_may_differ() {
        let llava = ["language_model.model.layers.0.q", "vision_tower.vision_model.encoder.layers.0.q"];
        assert_eq!(resolve(&llava, "model.language_model.layers.0.q").unwrap(), llava[0]);
        assert_eq!(resolve(&llava, "model.vision_tower.encoder.layers.0.q").unwrap(), llava[1]);
        assert_eq!(resolve(&["model.layers.0.q"], "policy.model.layers.0.q").unwrap(), "model.layers.0.q");
        assert!(resolve(&["model.layers.0.q"], "a.b.layers.0.q").is_err());
    }

    #[test]
    fn another_part_of_the_model_is_never_taken_for_the_decoder() {
        assert!(resolve(&["model.layers.0.q"], "mtp.layers.0.q").is_err());
        assert!(resolve(&["model.layers.0.q"], "model.visual.layers.0.q").is_err());
        assert!(resolve(&["mtp.layers.0.q"], "layers.0.q").is_err());
        let both = resolve(&["model.layers.0.q", "mtp.layers.0.q"], "layers.0.q").unwrap_err();
        assert!(both.to_string().contains("ambiguous"), "{both}");
    }
}
