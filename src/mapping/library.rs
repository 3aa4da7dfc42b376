//! The built-in mapping files, and a user's own in front of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use super::check::check;
use super::definitions::Definitions;
use super::family::Family;
use super::parse::parse;
use super::syntax::File;
use super::terms::Framework;
use crate::config::Config;
use crate::error::{Error, Result, bail};
use crate::option::{MAPPING, MAPPING_FILE};

const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/mappings.rs"));
/// The built-in files that every family includes first, without saying so.
const PRELUDE: [&str; 2] = ["in_memory", "heads"];
const MAX_FILES: usize = 64;

type Files = BTreeMap<String, Arc<File>>;

static PARSED: LazyLock<Result<Files>> = LazyLock::new(|| {
    let parsed = |&(name, text): &(&str, &str)| {
        Ok((name.into(), Arc::new(parse(&format!("{name}.zoo"), text, true)?)))
    };
    BUILT_IN.iter().map(parsed).collect()
});

/// Mapping files by name. The default one has those that are built in.
#[derive(Clone, Default)]
pub struct Library {
    own: Files,
}

impl Library {
    /// Adds a file, which stands in for a built-in one of that name, and lists what it includes.
    pub fn add(&mut self, name: &str, path: &str, content: &str) -> Result<Vec<String>> {
        if self.own.len() == MAX_FILES {
            bail!("{path}: there are more mapping files than the limit of {MAX_FILES}");
        }
        let file = parse(path, content, false)?;
        let includes = file.includes.iter().map(|name| name.as_str().to_owned()).collect();
        self.own.insert(name.to_owned(), Arc::new(file));
        Ok(includes)
    }

    pub fn has_any_own(&self) -> bool {
        !self.own.is_empty()
    }

    /// The user's files, and then the built-in ones.
    fn files(&self) -> Result<impl Iterator<Item = (&String, &Arc<File>)>> {
        Ok(self.own.iter().chain(PARSED.as_ref().map_err(Error::clone)?))
    }

    /// A file with all that it includes, checked.
    pub fn load(&self, name: &str) -> Result<Family> {
        match self.files()?.find(|(known, _)| *known == name) {
            Some((_, file)) => self.assemble(file),
            None => bail!("there is no mapping file {name}"),
        }
    }

    fn assemble(&self, file: &Arc<File>) -> Result<Family> {
        let built_in = PARSED.as_ref().map_err(Error::clone)?;
        let mut files: Vec<_> = PRELUDE.iter().filter_map(|name| built_in.get(*name)).cloned().collect();
        self.gather(file, &mut Vec::new(), &mut files)?;
        let family = Family(Arc::new(Definitions::new(files)?));
        check(&family)?;
        Ok(family)
    }

    /// Lists a file after those that it includes, each once.
    fn gather(&self, file: &Arc<File>, open: &mut Vec<Arc<File>>, done: &mut Vec<Arc<File>>) -> Result<()> {
        open.push(file.clone());
        for include in &file.includes {
            // So a user's `decoder.zoo` can include the built-in `decoder`.
            let mut named = self.files()?.filter(|(name, _)| *name == include.as_str()).peekable();
            let problem = if named.peek().is_some() { "includes itself" } else { "is not there" };
            let Some((_, next)) = named.find(|(_, next)| !among(open, next)) else {
                let error = include.error(format!("the mapping file {include:?} {problem}"));
                return Err(error.hint("a file can include a built-in one, or NAME.zoo in its own folder"));
            };
            if !among(done, next) {
                self.gather(next, open, done)?;
            }
        }
        done.extend(open.pop());
        Ok(())
    }

    /// Every family of language models, the user's first.
    pub fn families(&self) -> Result<Vec<Family>> {
        Ok(self.families_by_file()?.into_iter().map(|(_, family)| family).collect())
    }

    /// The same, each with the name that includes it.
    pub fn families_by_file(&self) -> Result<Vec<(String, Family)>> {
        let files = self.files()?.filter(|(_, file)| !file.model_types.is_empty() && !is_diffusion(file));
        files.map(|(name, file)| Ok((name.clone(), self.assemble(file)?))).collect()
    }

    /// Every family of diffusion models, the user's first.
    pub fn diffusion_families(&self) -> Result<Vec<Family>> {
        self.files()?.filter(|(_, file)| is_diffusion(file)).map(|(_, file)| self.assemble(file)).collect()
    }

    /// The family of a config's `model_type`.
    pub fn find(&self, config: &Config) -> Result<Family> {
        let wanted = config.model_type()?;
        let maps = |file: &File| file.model_types.iter().any(|name| name.as_str() == wanted);
        let Some((_, file)) = self.files()?.find(|(_, file)| maps(file)) else {
            bail!(
                "unknown family: no mapping has the model_type {wanted}";
                "`zoo models` lists the families; `zoo mapping suggest MODEL` drafts one of your own, and {MAPPING_FILE} adds it"
            );
        };
        let family = self.assemble(file)?;
        let is_used = |file: &Arc<File>| among(&family.files, file);
        if !self.own.is_empty() && !self.own.values().any(is_used) {
            let types = self.own.values().flat_map(|file| &file.model_types);
            let types: BTreeSet<&str> = types.map(|name| name.as_str()).collect();
            bail!(
                "the given mapping is for {types:?}, but the model_type is {wanted}";
                "add {wanted} to its `family` line, or leave {MAPPING} out"
            );
        }
        Ok(family)
    }
}

fn is_diffusion(file: &File) -> bool {
    file.frameworks.contains(&Framework::Comfyui)
}

fn among(files: &[Arc<File>], file: &Arc<File>) -> bool {
    files.iter().any(|other| Arc::ptr_eq(other, file))
}
