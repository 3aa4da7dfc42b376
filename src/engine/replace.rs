//! What `--force` does to a folder: it replaces the model in it, and nothing else.
//!
//! The *model* is the weights and the files that a loader reads with them, since one of those that
//! stayed would pass for the new model's. They *go*, as does a file whose name the output takes. All
//! else *stays*: it is linked into the output just before the two change places, so it is never
//! anywhere but in the destination. A folder that a training run needs as it is, is refused.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Plan;
use super::disk::entries;
use crate::error::{AddContext, Result, bail, ensure, many_of};
use crate::file_names::Names;

const TRACKER: &str = "latest_checkpointed_iteration.txt";
const RELEASE: &str = "release";

// The name of a folder ends in a slash.

/// The weights of a Hugging Face model or of an adapter.
static WEIGHTS: Names =
    Names::new(r"(model|pytorch_model|adapter_model) (-\d+-of-\d+)? \.(safetensors|bin) (\.index\.json)?");
static PADDLE_WEIGHTS: Names = Names::new(r"\d+\.metadata | \d+_\d+\.(distcp|safetensors)");
/// What transformers, PEFT, sentence-transformers, the engines and Megatron read beside the weights.
static LOADED: Names = Names::new(
    r"(adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_|sentence_bert_)?config\.json
    | (hf_quant|quant|quantize|quantization)_config\.json | recipe\.yaml
    | (tokenizer|special_tokens_map|added_tokens|vocab|tekken|modules|config_sentence_transformers)\.json
    | (tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model | (vocab|merges)\.txt | .*\.tiktoken
    | chat_template\.(jinja|json) | additional_chat_templates/
    | zoo-origin\.json | latest_checkpointed_iteration\.txt | latest_train_state\.pt",
);
/// What Megatron reads in the folder of one save.
static IN_SAVE: Names = Names::new(
    r"__\d+_\d+\.distcp | \.metadata | metadata\.json | common\.pt | train_state\.pt | run_config\.yaml
    | model_optim_rng\.pt | (mp_rank_[\d_]+|origin|modelopt_state)/",
);
/// What a run resumes from, and would resume from wrongly beside other weights or another tracker.
static RUN_STATE: Names = Names::new(
    r"(iter_\d+|mp_rank_[\d_]+|global_step_?\d+|optimizer_state|master_weight)/ | __\d+_\d+\.distcp
    | (optimizer|scheduler|rng_state(_\d+)?)\.(pt|pth|bin|safetensors)",
);

/// Whether a loader reads a file of this name, if it lies in a checkpoint's folder.
pub fn is_loaded(name: &str) -> bool {
    [&WEIGHTS, &PADDLE_WEIGHTS, &LOADED, &IN_SAVE].iter().any(|names| names.is_match(name))
}

/// What becomes of the contents of a destination. Paths are within it.
#[derive(Debug, Default)]
pub struct Replacement {
    goes: Vec<Entry>,
    stays: Vec<Entry>,
}

#[derive(Debug)]
struct Entry {
    path: PathBuf,
    /// Without its folder, and with a slash after it if it is a folder itself.
    name: String,
    is_folder: bool,
}

/// The entries of `root/below`. A link counts as a file, whatever it leads to.
fn list(root: &Path, below: &Path) -> Result<Vec<Entry>> {
    let describe = |found: fs::DirEntry| {
        let is_folder = found.file_type().context(found.path().display())?.is_dir();
        let name = format!("{}{}", found.file_name().display(), if is_folder { "/" } else { "" });
        Ok(Entry { path: below.join(found.file_name()), name, is_folder })
    };
    entries(&root.join(below))?.into_iter().map(describe).collect()
}

fn shown<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> String {
    many_of(entries.into_iter().map(|entry| entry.path.with_file_name(&entry.name).display().to_string()))
}

/// Fails unless a folder holds a model that can be replaced. `name` is what messages call it.
pub(super) fn check_replaceable(folder: &Path, name: &str) -> Result<()> {
    let top = list(folder, Path::new(""))?;
    let has = |wanted: &str| top.iter().any(|entry| entry.name == wanted);
    let has_any = |names: &Names| top.iter().any(|entry| names.is_match(&entry.name));
    let state: Vec<&Entry> = top.iter().filter(|entry| RUN_STATE.is_match(&entry.name)).collect();
    ensure!(
        state.is_empty(),
        "{name} already exists and holds what a training run saved ({}), so even --force will not replace it",
        shown(state);
        "choose another folder, or remove it yourself"
    );
    // Without a config, Paddle's files may be an optimizer's.
    let is_model = has_any(&WEIGHTS)
        || (has(TRACKER) && has("release/"))
        || (has_any(&PADDLE_WEIGHTS) && has("config.json"));
    ensure!(
        is_model,
        "{name} already exists and does not look like a checkpoint, so even --force will not replace it";
        "choose another folder, or remove it yourself"
    );
    Ok(())
}

/// The folders that sentence-transformers' `modules.json` lists, such as `2_Dense`. None if it cannot be read.
fn listed_modules(root: &Path) -> Vec<String> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
    }
    let path = root.join("modules.json");
    let file = Some(&path).filter(|path| path.is_file()).and_then(|path| fs::File::open(path).ok());
    let modules: Option<Vec<Module>> =
        file.and_then(|file| serde_json::from_reader(io::BufReader::new(file)).ok());
    modules.into_iter().flatten().map(|module| module.path).collect()
}

/// The paths that a plan takes.
struct Taken<'a> {
    files: HashSet<&'a Path>,
    folders: HashSet<&'a Path>,
}

impl<'a> Taken<'a> {
    fn by(plan: &'a Plan) -> Self {
        let files: HashSet<&Path> = plan.files.iter().map(|file| Path::new(&file.path)).collect();
        let folders = files.iter().flat_map(|file| file.ancestors().skip(1)).collect();
        Self { files, folders }
    }

    fn has(&self, path: &Path) -> bool {
        self.files.contains(path) || self.folders.contains(path)
    }
}

impl Replacement {
    /// Sorts the contents of a folder that has passed [`check_replaceable`].
    pub(super) fn of(folder: &Path, plan: &Plan, name: &str) -> Result<Self> {
        let mut sorted = Self::default();
        sorted.sort(folder, Path::new(""), &Taken::by(plan))?;
        let is_adapter = |path: &Path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"adapter_model"))
        };
        ensure!(
            !sorted.goes.iter().any(|entry| is_adapter(&entry.path)) || plan.files.iter().any(|file| is_adapter(Path::new(&file.path))),
            "{name} holds an adapter, and the output has none to take its place";
            "choose another folder, or move the adapter away"
        );
        // Engines load every safetensors file of a folder that has no index.
        let is_stray =
            |entry: &&Entry| entry.path == Path::new(&entry.name) && entry.name.ends_with(".safetensors");
        let strays: Vec<&Entry> = sorted.stays.iter().filter(is_stray).collect();
        ensure!(
            strays.is_empty(),
            "{name} holds weights beside its model ({}), which would pass for the new model's", shown(strays);
            "move them out of that folder, or remove them"
        );
        Ok(sorted)
    }

    fn sort(&mut self, root: &Path, below: &Path, taken: &Taken) -> Result<()> {
        let found = list(root, below)?;
        let has = |wanted: &str| found.iter().any(|entry| entry.name == wanted);
        let (is_top, has_tracker) = (below == Path::new(""), has(TRACKER));
        let modules = if is_top { listed_modules(root) } else { Vec::new() };
        let is_model = |name: &str| match is_top {
            true => {
                [&WEIGHTS, &PADDLE_WEIGHTS, &LOADED].iter().any(|names| names.is_match(name))
                    || modules.iter().any(|module| name.strip_suffix('/') == Some(module))
            }
            false => below == Path::new(RELEASE) && IN_SAVE.is_match(name),
        };
        for entry in found {
            let is_save = has_tracker && entry.path == Path::new(RELEASE);
            if is_model(&entry.name) || (!entry.is_folder && taken.has(&entry.path)) {
                self.goes.push(entry);
            } else if entry.is_folder && taken.files.contains(entry.path.as_path()) {
                let path = root.join(&entry.path);
                bail!("{} is a folder, and the output has a file of that name", path.display(); "move it away");
            } else if entry.is_folder && (is_save || taken.has(&entry.path)) {
                self.sort(root, &entry.path, taken)?;
            } else {
                self.stays.push(entry);
            }
        }
        Ok(())
    }

    /// What goes and what stays, in words.
    pub fn notes(&self) -> Vec<String> {
        let lists = [("replaces", &self.goes), ("keeps", &self.stays)];
        let filled = lists.into_iter().filter(|(_, entries)| !entries.is_empty());
        filled
            .map(|(verb, entries)| format!("in the destination, --force {verb}: {}", shown(entries)))
            .collect()
    }

    /// Gives `output`, which `plan` filled, the files of `folder` that stay.
    pub(super) fn carry_over(&self, folder: &Path, output: &Path, plan: &Plan) -> Result<()> {
        remove_unplanned(output, Path::new(""), &Taken::by(plan))?;
        for Entry { path, .. } in &self.stays {
            let (from, to) = (folder.join(path), output.join(path));
            let linked = fs::create_dir_all(to.with_file_name("")).and_then(|()| link(&from, &to));
            linked
                .with_context(|| format!("cannot keep {}, for which zoo makes hard links", from.display()))
                .map_err(|error| error.hint("move it out of that folder, and run the same command again"))?;
        }
        Ok(())
    }
}

/// Removes the links of a commit that was cut short. Their files may have changed or gone since.
fn remove_unplanned(root: &Path, below: &Path, taken: &Taken) -> Result<()> {
    for Entry { path, is_folder, .. } in list(root, below)? {
        let whole = root.join(&path);
        match (taken.has(&path), is_folder) {
            (true, true) => remove_unplanned(root, &path, taken)?,
            (true, false) => {}
            (false, true) => fs::remove_dir_all(&whole).context(whole.display())?,
            (false, false) => fs::remove_file(&whole).context(whole.display())?,
        }
    }
    Ok(())
}

/// Makes `to` a hard link to a file, or a folder of such links.
fn link(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    if !found.is_dir() {
        return fs::hard_link(from, to);
    }
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        link(&from.join(&name), &to.join(&name))?;
    }
    fs::set_permissions(to, found.permissions())
}
