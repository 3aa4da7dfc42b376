//! Reads a user's mapping files, and `zoo mapping check`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::config::Config;
use crate::error::{Context, Error, Result, ensure};
use crate::mapping::{Library, MAX_FILE_BYTES, Setting, Target};

fn name_of(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn read(path: &Path) -> Result<String> {
    ensure!(
        path.is_file(),
        "the mapping file {} does not exist", path.display();
        "give the path of a .zoo file; the families that `zoo models` lists need none"
    );
    let mut bytes = Vec::new();
    let file = File::open(path).context(path.display())?;
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).context(path.display())?;
    ensure!(
        bytes.len() <= MAX_FILE_BYTES,
        "{} is larger than the limit of {MAX_FILE_BYTES} bytes",
        path.display()
    );
    String::from_utf8(bytes).map_err(|_| Error::new(format!("{} is not UTF-8 text", path.display())))
}

/// The built-in mappings behind these files and those that they include from their own folders,
/// and the paths of all that was read.
pub fn load(paths: &[PathBuf]) -> Result<(Library, Vec<PathBuf>)> {
    let (mut library, mut files) = (Library::default(), paths.to_vec());
    let (mut loaded, mut next) = (BTreeMap::<String, (PathBuf, String)>::new(), 0);
    while let Some(path) = files.get(next).cloned() {
        next += 1;
        let (name, content) = (name_of(&path), read(&path)?);
        if let Some((earlier, earlier_content)) = loaded.get(&name) {
            ensure!(
                *earlier_content == content,
                "{} and {} are both the mapping `{name}`", earlier.display(), path.display();
                "rename one of them"
            );
            continue;
        }
        let includes = library.add(&name, &path.display().to_string(), &content)?;
        loaded.insert(name, (path.clone(), content));
        let siblings = includes.iter().map(|name| path.with_file_name(format!("{name}.zoo")));
        files.extend(siblings.filter(|sibling| sibling.is_file()));
    }
    Ok((library, files))
}

#[derive(Serialize)]
pub struct Checked {
    pub model_types: Vec<String>,
    pub targets: Vec<Target>,
    /// How many rules each target expands to, where there was a config to expand with.
    pub rules: Option<BTreeMap<Target, usize>>,
}

/// Checks a file's syntax, names and algebra, and with a config, all that it expands to.
pub fn check(path: &Path, config: Option<&Config>) -> Result<Checked> {
    let family = load(&[path.to_owned()])?.0.load(&name_of(path))?;
    let expand = |config: &Config| {
        let config = family.complete(config)?;
        let (mtp_layers, vision) = (family.announced_mtp_layers(&config)?, family.has_vision(&config)?);
        let count = |&target: &Target| -> Result<(Target, usize)> {
            let setting = Setting { target, mtp_layers, vision, ..Setting::default() };
            let layout = family.expand(&config, &setting)?;
            family.flags(&config, &setting)?;
            layout.stored()?;
            Ok((target, layout.rules.len()))
        };
        family.targets().iter().map(count).collect()
    };
    Ok(Checked {
        model_types: family.model_types().map(str::to_owned).collect(),
        targets: family.targets().to_vec(),
        rules: config.map(expand).transpose()?,
    })
}
