//! A series of files with one for each rank, such as `model_world_size_4_rank_R.pt`.

use std::path::Path;

use crate::checkpoint::MAX_RANKS;
use crate::error::{AddContext, Error, Result, counted, ensure, some_of};
use crate::format::files::read_each;
use crate::format::torch_save::Loaded;
use crate::tensor::FileSource;

/// The names of the files of ranks 0 to `count - 1`. A rank whose file is absent is named in the error.
pub fn list(dir: &Path, count: usize, name_of: impl Fn(usize) -> String) -> Result<Vec<String>> {
    ensure!(
        (1..=MAX_RANKS).contains(&count),
        "{}: the run had {count} ranks, and the limit is 1 to {MAX_RANKS}",
        dir.display()
    );
    let names: Vec<String> = (0..count).map(name_of).collect();
    let absent = names.iter().enumerate().filter(|(_, name)| !dir.join(name).exists());
    let absent: Vec<String> = absent.map(|(rank, name)| format!("rank {rank} ({name})")).collect();
    if absent.is_empty() {
        return Ok(names);
    }
    let (dir, ranks, absent) = (dir.display(), counted(count, "rank"), some_of(absent));
    Err(Error::damaged(format!("{dir}: the run had {ranks}, and these are missing: {absent}"))
        .hint("each machine may have saved to its own disk; copy the files of all ranks into one folder"))
}

/// Takes what is needed from each file. Only a few pickles are in memory at a time.
pub fn read<T: Send>(
    dir: &Path,
    names: &[String],
    take: impl Fn(&Loaded) -> Result<T> + Send + Sync,
) -> Result<Vec<T>> {
    read_each(names, |name| {
        let path = dir.join(name);
        take(&Loaded::open(FileSource::open(&path)?)?).context(path.display())
    })
}

/// The size of these files together.
pub fn bytes_of<'a>(dir: &Path, names: impl IntoIterator<Item = &'a String>) -> u64 {
    names.into_iter().filter_map(|name| dir.join(name).metadata().ok()).map(|file| file.len()).sum()
}

/// The number between two texts: 3 in `rank_3.pt`.
pub fn number_between(name: &str, before: &str, after: &str) -> Option<usize> {
    let (_, rest) = name.split_once(before)?;
    rest.split_once(after)?.0.parse().ok()
}
