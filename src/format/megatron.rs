//! What Megatron's two formats share: the tracker file, and the dict that holds `args`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Saved;
use super::files::read_short_text;
use super::pickle::{Item, Writer};
use crate::config::Object;
use crate::engine::PlannedFile;
use crate::error::{Error, Result};

pub const TRACKER: &str = "latest_checkpointed_iteration.txt";
/// The folder that zoo writes. Megatron asks it for no optimizer or RNG state.
pub const RELEASE: &str = "release/";

/// The folder that the tracker in `root` selects.
pub fn tracked(root: &Path) -> Result<PathBuf> {
    let tracker = root.join(TRACKER);
    let way_out = "give the `release` or `iter_N` folder to read";
    let name = match read_short_text(&tracker)? {
        text if text == "release" => text,
        text => text.parse::<u64>().map(|iteration| format!("iter_{iteration:07}")).map_err(|_| {
            let cause = format!("{} holds {text:.40?}, not `release` or a number", tracker.display());
            Error::damaged(cause).hint(way_out)
        })?,
    };
    if !root.join(&name).is_dir() {
        let cause = format!("{} selects the folder {name}, which is missing", tracker.display());
        return Err(Error::damaged(cause).hint(way_out));
    }
    Ok(root.join(name))
}

pub fn release_tracker() -> PlannedFile {
    PlannedFile::bytes(TRACKER, b"release".into())
}

/// The `args` and the iteration in the saved dict.
pub fn read_common(dict: Item) -> Result<Saved> {
    if dict.entries().is_none() {
        return Err(Error::damaged("it does not hold the dict that Megatron saves; nothing was executed"));
    }
    let args = match dict.get("args").map(Item::to_json).transpose()? {
        Some(Value::Object(args)) => Some(args),
        _ => None,
    };
    Ok(Saved { args, iteration: iteration_of(dict), ..Saved::default() })
}

pub fn iteration_of(dict: Item) -> Option<u64> {
    dict.get("iteration")?.int()?.try_into().ok()
}

/// Writes the keys and values that every saved dict has.
pub fn write_common<'w>(w: &'w mut Writer, args: &Object) -> &'w mut Writer {
    w.text("args").instance("argparse", "Namespace").with_state(|w| w.json_object(args));
    w.text("checkpoint_version").float(3.0).text("iteration").int(0)
}
