//! The saved form of digests: sorted lines that `diff` can compare, or the same as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::hash::Hash;
use crate::config::parse_json;
use crate::engine::Part;
use crate::error::{AddContext, Error, Result, bail, ensure, some_of};

const MAGIC: &str = "zoo-digest";
const VERSION: u64 = 1;
/// A trillion parameters in FP8, with 140,000 stored tensors, take 30 MB as JSON.
const LARGEST: u64 = 128 << 20;

/// The digests of a model, or of one part of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct List {
    version: u64,
    /// Of all the tensors. A part has none.
    pub digest: Option<Hash>,
    /// Whether the tensors are those of the files rather than those of the model.
    pub stored: bool,
    pub part: Option<Share>,
    pub tensors: BTreeMap<String, Entry>,
    pub logits: Option<Fingerprint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub digest: Hash,
    pub shape: Vec<usize>,
}

/// Which share of which model a partial list holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub index: usize,
    pub count: usize,
    /// Of the names and shapes that were shared out, and of a sample of the values.
    pub plan: Hash,
}

impl Share {
    /// Reads `I/N DIGEST`.
    fn parse(text: &str) -> Option<Self> {
        let (part, plan) = text.split_once(' ')?;
        let (index, count) = part.split_once('/')?;
        Some(Self { index: index.parse().ok()?, count: count.parse().ok()?, plan: plan.parse().ok()? })
    }
}

impl List {
    pub fn new(tensors: BTreeMap<String, Entry>, stored: bool, part: Option<Share>) -> Self {
        let mut list = Self { version: VERSION, digest: None, stored, part, tensors, logits: None };
        list.digest = part.is_none().then(|| list.digest_of_lines());
        list
    }

    pub fn digest_of_lines(&self) -> Hash {
        Hash::of_text(&self.lines())
    }

    fn lines(&self) -> String {
        self.tensors.iter().fold(String::new(), |mut lines, (name, Entry { digest, shape })| {
            let plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_graphic() && c != '"');
            let name = if plain { name.clone() } else { serde_json::Value::from(name.as_str()).to_string() };
            let _ = writeln!(lines, "{digest} {name} {shape:?}");
            lines
        })
    }

    /// The list of the whole model from those of all its parts.
    pub fn join(parts: Vec<Self>) -> Result<Self> {
        let shares: Vec<Share> = parts.iter().filter_map(|list| list.part).collect();
        let Share { count, plan, .. } = *shares.first().context("there are no parts to join")?;
        let stored = parts[0].stored;
        ensure!(
            shares.iter().all(|share| (share.count, share.plan) == (count, plan)),
            "the lists are parts of different models or runs"; "give every part the same checkpoint, options and N"
        );
        let mut given = BTreeSet::new();
        for Share { index, .. } in shares {
            ensure!(given.insert(index), "part {index} is given twice");
        }
        ensure!(
            given.len() == count,
            "of {count} parts, these are missing: {}",
            some_of((0..count).filter(|index| !given.contains(index)))
        );
        Ok(Self::new(parts.into_iter().flat_map(|list| list.tensors).collect(), stored, None))
    }

    /// Reads a file, or a pipe.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(LARGEST + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= LARGEST, "it is too large to be a list of digests");
            Self::parse(&bytes)
        };
        read().context(path.display())
    }

    /// Reads what `Display` or `Serialize` wrote.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).unwrap_or_default().trim_start_matches('\u{feff}');
        let list = if text.trim_start().starts_with('{') {
            let json = parse_json(bytes)?;
            check_version(json["version"].as_u64())?;
            serde_json::from_value(json).context("not a list of digests")?
        } else {
            Self::parse_text(text)?
        };
        match (list.digest, list.part) {
            (None, None) => bail!("the list has no digest of the model"; "write it again"),
            (Some(_), Some(_)) => bail!("the list is both of a part and of a whole model"; "write it again"),
            (_, Some(Share { index, count, .. })) if (Part { index, count }).check().is_err() => {
                bail!("there is no part {index} of {count}")
            }
            _ => Ok(list),
        }
    }

    fn parse_text(text: &str) -> Result<Self> {
        let numbered = (1..).zip(text.lines().map(str::trim));
        let mut lines = numbered.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        check_version(lines.next().and_then(|(_, line)| line.strip_prefix(MAGIC)?.trim().parse().ok()))?;
        let mut list = Self { version: VERSION, ..Self::default() };
        let mut ended = false;
        for (number, line) in lines {
            ended = line == "end";
            if !ended {
                list.parse_line(line).with_context(|| format!("line {number}"))?;
            }
        }
        // A whole list has the model's digest to show that a line was lost.
        ensure!(ended || list.part.is_none(), "the list is cut short"; "run that part again");
        Ok(list)
    }

    fn parse_line(&mut self, line: &str) -> Result<()> {
        let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
        match first {
            "model" => self.digest = Some(rest.parse()?),
            "stored" => self.stored = true,
            "part" => self.part = Some(Share::parse(rest).context("expected `part I/N DIGEST`")?),
            "logits" => self.logits.get_or_insert_default().parse_line(rest)?,
            _ => {
                let digest = first.parse()?;
                let (name, shape) =
                    rest.split_at(rest.rfind(" [").context("expected `DIGEST NAME [SHAPE]`")?);
                let name = if name.starts_with('"') { serde_json::from_str(name)? } else { name.to_owned() };
                let entry = Entry { digest, shape: serde_json::from_str(shape).context("the shape")? };
                ensure!(self.tensors.insert(name, entry).is_none(), "this tensor is listed twice");
            }
        }
        Ok(())
    }
}

fn check_version(version: Option<u64>) -> Result<()> {
    match version {
        Some(VERSION) => Ok(()),
        Some(other) => bail!(
            "the list has version {other}, and this zoo reads version {VERSION}";
            "use the zoo that wrote it, or write the list again"
        ),
        None => {
            Err(Error::new("not a list of digests").hint("write one with `zoo digest CHECKPOINT > FILE`"))
        }
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{MAGIC} {}", self.version)?;
        if self.stored {
            writeln!(f, "stored")?;
        }
        if let Some(digest) = self.digest {
            writeln!(f, "model {digest}")?;
        }
        if let Some(Share { index, count, plan }) = self.part {
            writeln!(f, "part {index}/{count} {plan}")?;
        }
        // No digest covers these, so they stand where a cut cannot take them alone.
        for line in self.logits.iter().flat_map(Fingerprint::lines) {
            writeln!(f, "logits {line}")?;
        }
        f.write_str(&self.lines())?;
        if self.part.is_some() {
            writeln!(f, "end")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(names: &[&str], part: Option<(usize, usize)>) -> List {
        let entry =
            |name: &&str| (name.to_string(), Entry { digest: Hash::of_text(name), shape: vec![2, 3] });
        let share = part.map(|(index, count)| Share { index, count, plan: Hash::of_text("plan") });
        List::new(names.iter().map(entry).collect(), false, share)
    }

    #[test]
    fn any_name_survives_text_json_and_a_windows_checkout() {
        let list = list(&["plain.weight", "a b [1]", "line\nbreak", "\"quoted\"", "é", ""], None);
        let windows = format!("\u{feff}# saved by CI\n{list}").replace('\n', "\r\n");
        for saved in [list.to_string(), windows, serde_json::to_string(&list).unwrap()] {
            assert_eq!(List::parse(saved.as_bytes()).unwrap(), list);
        }
    }

    #[test]
    fn parts_join_only_when_all_are_there_once() {
        let (first, second) = (list(&["b"], Some((0, 2))), list(&["a", "c"], Some((1, 2))));
        let read = List::parse(second.to_string().as_bytes()).unwrap();
        assert_eq!(List::join(vec![read, first.clone()]).unwrap(), list(&["a", "b", "c"], None));
        assert!(List::join(vec![first.clone()]).unwrap_err().to_string().contains("missing: 1"));
        assert!(List::join(vec![first.clone(), first.clone()]).is_err());
        assert!(List::join(vec![first, list(&["a"], Some((1, 3)))]).is_err());
        let cut: String = second.to_string().split_inclusive('\n').take(3).collect();
        assert!(List::parse(cut.as_bytes()).unwrap_err().to_string().contains("cut short"));
    }

    #[test]
    fn a_part_that_no_run_has_is_refused_in_both_forms() {
        for part in [(2, 2), (0, usize::MAX)] {
            let list = list(&["a"], Some(part));
            for saved in [list.to_string(), serde_json::to_string(&list).unwrap()] {
                assert!(List::parse(saved.as_bytes()).unwrap_err().to_string().contains("there is no part"));
            }
        }
    }
}
