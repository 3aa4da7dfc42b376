//! Reads a user's mapping files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::{AddContext, Error, Result, ensure};
use crate::mapping::{Library, MAX_FILE_BYTES};

/// The name by which other files include a mapping file.
pub fn name_of(path: &Path) -> String {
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
