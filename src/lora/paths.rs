//! From a module's path in transformers' model to its name in the checkpoint.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::error::{Result, bail, some_of};

/// Levels that only wrap the rest, and that differ between classes and versions of transformers.
const WRAPPERS: [&str; 5] = ["model", "base_model", "language_model", "vision_model", "transformer"];

/// A level with one of these in its name holds other weights, so it is never added or dropped.
const OTHER_PARTS: [&str; 5] = ["mtp", "vis", "audio", "draft", "projector"];

/// Blocks that transformers renames as it loads: the name in memory, and the one in the file.
const RENAMED: [(&str, &str); 3] =
    [(".mlp", ".block_sparse_moe"), (".block_sparse_moe", ".mlp"), (".gate.moe_statics", ".moe_statics")];

/// The modules of a checkpoint.
pub struct Paths {
    modules: HashSet<String>,
    prefixes: BTreeSet<String>,
}

/// Where an adapter's modules lie in a checkpoint.
pub struct Resolved {
    pub names: BTreeMap<String, String>,
    /// The prefixes that had to change: the adapter's and the checkpoint's.
    pub moved: Vec<(String, String)>,
}

impl Paths {
    pub fn new<'a>(tensor_names: impl Iterator<Item = &'a String>) -> Self {
        let mut modules = HashSet::new();
        for name in tensor_names {
            for (end, _) in name.rmatch_indices('.') {
                if !modules.insert(name[..end].to_owned()) {
                    break;
                }
            }
        }
        let prefixes = modules.iter().map(|module| split(module).0.to_owned()).collect();
        Self { modules, prefixes }
    }

    /// Finds every path, given with one of its keys. Paths that share a prefix move together or not at all.
    pub fn resolve<'a>(&self, paths: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Resolved> {
        let mut groups = BTreeMap::<&str, Vec<(&str, &str)>>::new();
        for (path, key) in paths {
            let (prefix, tail) = split(path);
            groups.entry(prefix).or_default().push((tail, key));
        }
        let mut resolved = Resolved { names: BTreeMap::new(), moved: Vec::new() };
        let mut taken = BTreeMap::new();
        for (prefix, members) in &groups {
            let place = self.place(prefix, members)?;
            if let Some((other, other_key)) = taken.insert(place, (*prefix, members[0].1)) {
                let stray = if other == place { members[0].1 } else { other_key };
                bail!(
                    "{stray} matches nothing in the base, and its prefix differs from that of the other keys"
                );
            }
            for (tail, _) in members {
                resolved.names.extend(self.find(place, tail).map(|name| (format!("{prefix}{tail}"), name)));
            }
            if place != *prefix {
                resolved.moved.push((prefix.to_string(), place.to_owned()));
            }
        }
        Ok(resolved)
    }

    /// The checkpoint's prefix for the paths under one of the adapter's.
    fn place<'a>(&'a self, prefix: &'a str, members: &[(&str, &str)]) -> Result<&'a str> {
        let missing = |place: &str| -> Vec<&str> {
            members
                .iter()
                .filter(|(tail, _)| self.find(place, tail).is_none())
                .map(|member| member.1)
                .collect()
        };
        let mut unmatched = missing(prefix);
        if unmatched.is_empty() {
            return Ok(prefix);
        }
        if unmatched.len() == members.len() {
            let near =
                self.prefixes.iter().filter_map(|place| Some((place.as_str(), nearness(prefix, place)?)));
            let near: Vec<_> = near.map(|(place, safe)| (place, safe, missing(place))).collect();
            let fitting: Vec<_> = near.iter().filter(|(_, _, missing)| missing.is_empty()).collect();
            match fitting[..] {
                [(place, true, _)] => return Ok(place),
                [_, _, ..] => bail!(
                    "{} matches nothing in the base, and its prefix is ambiguous: it fits under {}",
                    members[0].1,
                    some_of(fitting.iter().map(|(place, ..)| format!("{place:?}")));
                    "rename the adapter's keys to the module that it was trained on"
                ),
                _ => {}
            }
            // Blame only the keys that would still match nothing under the best prefix.
            let others = near.into_iter().filter(|(_, safe, _)| *safe).map(|(_, _, missing)| missing);
            unmatched = others.min_by_key(Vec::len).unwrap_or(unmatched);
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
        let renamed = RENAMED.iter().map(|(ours, theirs)| {
            format!("{path}.")
                .replacen(&format!("{ours}."), &format!("{theirs}."), 1)
                .trim_end_matches('.')
                .to_owned()
        });
        renamed.into_iter().find(|path| self.holds(path))
    }

    /// One expert's projection counts as there when the experts are fused.
    fn holds(&self, path: &str) -> bool {
        let fused =
            |experts: &str| self.modules.contains(experts) && !self.modules.contains(&format!("{experts}.0"));
        self.modules.contains(path) || super::experts::parse(path).is_some_and(|(experts, ..)| fused(experts))
    }
}

/// Cuts a path before its list of layers, or else before its last level.
fn split(path: &str) -> (&str, &str) {
    let words: Vec<&str> = path.split('.').collect();
    let index = words.iter().position(|word| word.parse::<usize>().is_ok()).unwrap_or(words.len());
    path.split_at(words[..index.saturating_sub(1)].iter().map(|word| word.len() + 1).sum())
}

/// Whether two prefixes are at most one level apart, wrappers aside, and then whether one can stand
/// for the other.
fn nearness(ours: &str, theirs: &str) -> Option<bool> {
    let levels = |prefix: &str| -> Vec<String> {
        prefix.split_terminator('.').filter(|level| !WRAPPERS.contains(level)).map(String::from).collect()
    };
    let mut both = [levels(ours), levels(theirs)];
    both.sort_by_key(Vec::len);
    let [short, mut long] = both;
    if short == long {
        return Some(true);
    }
    let extra = long.remove(short.iter().zip(&long).take_while(|(a, b)| a == b).count());
    let is_other_part = OTHER_PARTS.iter().any(|part| extra.contains(part));
    // Next to a named part, a prefix of wrappers alone is a rival only if it is that part's parent.
    let direct = ours.matches('.').count().abs_diff(theirs.matches('.').count()) == 1;
    (short == long && (direct || !is_other_part)).then_some(!is_other_part)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(tensors: &[&str], path: &str) -> Result<String> {
        let tensors: Vec<String> = tensors.iter().map(|name| format!("{name}.weight")).collect();
        Ok(Paths::new(tensors.iter()).resolve([(path, path)].into_iter())?.names[path].clone())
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
