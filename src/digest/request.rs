//! What to digest, and the results, as the library has them.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Comparison, Digests, List};
use crate::context::{self, Context, Event, Task};
use crate::device::{self, DeviceChoice, Precision};
use crate::error::{Result, ensure};
use crate::job::{Part, Source};
use crate::option::{JOIN, LOGITS, PART, PRECISION, STORED};

/// Digests a checkpoint, to make a list or to check one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Digest {
    /// The checkpoint.
    pub source: Source,
    /// Add a fingerprint of the forward pass. A check compares it whenever the list has one.
    pub logits: bool,
    /// Take the tensors as the files hold them: a trainer's keys, or codes and scales.
    pub stored: bool,
    /// Digest only this share.
    pub part: Option<Part>,
    /// Where the forward pass runs.
    pub device: DeviceChoice,
    #[serde(skip)]
    pub(crate) precision: Precision,
}

/// A digest for each tensor, and one for the model. It displays, and is serialized, as the command prints it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DigestList(List);

/// How a checkpoint differs from a saved list. Serialized, it has the findings of the command's JSON.
#[derive(Debug, Serialize)]
pub struct DigestCheck(pub(crate) Comparison);

impl Digest {
    /// Digests the weights of `source`.
    pub fn new(source: impl Into<Source>) -> Self {
        Self { source: source.into(), ..Self::default() }
    }

    /// Makes the list. A damaged checkpoint is an error.
    pub fn run(&self, context: &Context) -> Result<DigestList> {
        let Digests { list, damage, .. } = self.compute(context)?;
        damage.into_iter().next().map_or(Ok(DigestList(list)), Err)
    }

    /// Compares the checkpoint with the list in a file. Damage is a finding.
    pub fn check(&self, file: impl AsRef<Path>, context: &Context) -> Result<DigestCheck> {
        let (saved, file) = (read_whole_list(file.as_ref())?, file.as_ref().display());
        ensure!(!self.logits || saved.logits.is_some(), "{file} has no logits"; "write it again with {LOGITS}");
        ensure!(!self.stored || saved.stored, "{file} was not written with {STORED}"; "leave {STORED} out");
        let logits = self.logits || (self.part.is_none() && saved.logits.is_some());
        if saved.logits.is_some() && !logits {
            context.tell(Event::Note(LOGITS_NOT_COMPARED));
        }
        match (Self { logits, stored: saved.stored, ..self.clone() }).compute(context) {
            Err(error) if error.is_damage() => {
                Ok(DigestCheck(Comparison { problems: vec![error], ..Comparison::default() }))
            }
            digests => Ok(DigestCheck(digests?.check(&saved))),
        }
    }

    fn compute(&self, context: &Context) -> Result<Digests> {
        let Self { logits, part, .. } = *self;
        part.map_or(Ok(()), Part::check)?;
        ensure!(!logits || part.is_none(), "a forward pass cannot be split into parts");
        ensure!(!logits || self.precision == Precision::F32, "a fingerprint needs f32"; "leave {PRECISION} out");
        let digests = context.enter(|| {
            let device = logits.then(|| device::open(self.device, Precision::F32)).transpose()?;
            context::during(Task::Reading, |_| Digests::of(self, device.as_deref()))
        })?;
        digests.warnings.iter().for_each(|warning| context.tell(Event::Warning(warning)));
        digests.notes.iter().for_each(|note| context.tell(Event::Note(note)));
        Ok(digests)
    }
}

const LOGITS_NOT_COMPARED: &str = "the list's logits are not compared when the work is split";

fn read_whole_list(file: &Path) -> Result<List> {
    let saved = List::read(file)?;
    ensure!(
        saved.part.is_none(),
        "{} lists only a part of a model", file.display(); "put the parts together with {JOIN}"
    );
    Ok(saved)
}

impl DigestList {
    /// The whole list, from the files in which all the parts' lists were saved.
    pub fn join(files: &[PathBuf]) -> Result<Self> {
        let read = |file: &PathBuf| {
            let list = List::read(file)?;
            ensure!(
                list.part.is_some(),
                "{} lists a whole model, and not a part", file.display();
                "give {JOIN} the lists that were made with {PART}"
            );
            Ok(list)
        };
        List::join(files.iter().map(read).collect::<Result<_>>()?).map(Self)
    }

    /// Compares it with the list in a file, which a caller that has joined it cannot do with [`Digest::check`].
    pub fn check(&self, file: impl AsRef<Path>, context: &Context) -> Result<DigestCheck> {
        let saved = read_whole_list(file.as_ref())?;
        if saved.logits.is_some() && self.0.logits.is_none() {
            context.tell(Event::Note(LOGITS_NOT_COMPARED));
        }
        Ok(DigestCheck(Digests { list: self.0.clone(), ..Digests::default() }.check(&saved)))
    }

    /// The digest of the whole model. The list of a part has none.
    pub fn model(&self) -> Option<String> {
        self.0.digest.map(|digest| digest.to_string())
    }
}

impl fmt::Display for DigestList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl DigestCheck {
    /// Whether the checkpoint is what the list says.
    pub fn passed(&self) -> bool {
        self.0.matches
    }

    /// The tensors that have other values or shapes, that are gone, and that are new.
    pub fn differing(&self) -> impl Iterator<Item = &str> {
        let Comparison { changed, missing, added, .. } = &self.0;
        changed.iter().map(|change| &change.name).chain(missing).chain(added).map(String::as_str)
    }
}
