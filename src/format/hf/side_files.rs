//! The files that travel with the weights, and the account of those that do not.
//!
//! [`file_kinds`] sorts them by path. Here the folder is walked, and the few that a path cannot settle
//! are looked into.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::file_kinds::{self, Kind, Reason, is_diffusers_weights, is_needed, is_other_weights, is_shard};
use super::pipeline::{MODEL_INDEX, own_folder};
use super::weights::index_file;
use super::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Folder, INDEX, PICKLED_ADAPTER_WEIGHTS, PICKLED_INDEX,
    weight_files,
};
use crate::checkpoint::Tensors;
use crate::config::{Config, parse_json};
use crate::error::{AddContext, Result, bail, ensure, many_of};
use crate::format::dcp::METADATA;
use crate::format::files::{all_names_in, refuse_pointer};
use crate::format::megatron::TRACKER;
use crate::format::safetensors;
use crate::option::ADAPTER;
use crate::tensor::Tensor;

const MOST_FILES: usize = 10_000;
const ADAPTER_FILES: [&str; 3] = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS];
/// Where ModelOpt, AutoGPTQ, AutoAWQ, AutoRound, msModelSlim and others say how the weights are quantized.
const QUANTIZATION_FILES: [&str; 8] = [
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quant_model_description.json",
    "angelslim_config.json",
    "quant_log.csv",
    ".quant_summary.txt",
];
/// llm-compressor's record of what it did. Other tools use the name for other things.
const RECIPES: [&str; 2] = ["recipe.yaml", "recipe.yml"];
const LONGEST_RECIPE: usize = 1 << 20;

/// The files of a folder that no output gets. A folder's path ends in a slash.
#[derive(Clone, Debug, Default)]
pub struct LeftBehind(BTreeMap<Reason, Vec<String>>);

impl LeftBehind {
    pub fn copies_of_weights(&self) -> &[String] {
        self.0.get(&Reason::CopyOfWeights).map_or(&[], Vec::as_slice)
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(reason, paths)| format!("left behind {}: {}", reason.describe(), many_of(paths)))
    }

    /// Fails if an output would lack weights that are neither read nor carried.
    pub fn check_nothing_is_lost(&self) -> Result<()> {
        let Some(shards) = self.0.get(&Reason::UnlistedShard) else { return Ok(()) };
        bail!(
            "the source has {}: {}", Reason::UnlistedShard.describe(), many_of(shards);
            "list their tensors in {INDEX}, or move them out of the folder"
        )
    }

    /// For an origin, which lends only its side files: its `optimizer.pt` or `model.gguf` needs no mention.
    pub fn of_an_origin(mut self) -> Self {
        self.0.retain(|reason, _| ![Reason::CopyOfWeights, Reason::TrainingState].contains(reason));
        self
    }
}

/// The side files of a model that has these tensors, and what else its folder holds.
pub(super) fn survey(
    folder: &Folder,
    config: &Config,
    is_models: impl Fn(&str) -> bool,
) -> Result<(Tensors, LeftBehind)> {
    let mut kinds = kinds_in(folder)?;
    let (_, prefix) = own_folder(folder);
    let own_files = [weight_files(folder)?, vec![index_file(folder)?, format!("{prefix}{CONFIG}")]].concat();
    for own in own_files.iter().map(String::as_str).chain([INDEX, PICKLED_INDEX]) {
        kinds.remove(own.trim_start_matches("./"));
    }
    let has_adapter = has_adapter(folder);
    // The shards of an earlier save share names with the model. Any others hold more of it.
    let is_foreign = |path: &String| {
        tensor_names(folder, path).is_some_and(|names| !names.iter().any(|name| is_models(name)))
    };
    let are_shards_foreign = kinds.keys().filter(|path| is_shard(path)).all(is_foreign);
    let (mut side_files, mut left) = (Tensors::new(), LeftBehind::default());
    for (path, kind) in kinds {
        let kind = match kind {
            _ if ADAPTER_FILES.contains(&path.as_str()) && !has_adapter => Kind::Left(Reason::HalfAnAdapter),
            _ if is_shard(&path) && are_shards_foreign => Kind::Left(Reason::UnlistedShard),
            _ if config.is_diffusers() && path.strip_prefix(&prefix).is_some_and(is_diffusers_weights) => {
                Kind::Left(Reason::CopyOfWeights)
            }
            Kind::OtherWeights if repeats_model(folder, &path, &is_models) => {
                Kind::Left(Reason::CopyOfWeights)
            }
            kind => kind,
        };
        match kind {
            Kind::Side | Kind::OtherWeights => drop(side_files.insert(path.clone(), open(folder, &path)?)),
            Kind::Left(reason) => left.0.entry(reason).or_default().push(path),
            Kind::Clutter => {}
        }
    }
    Ok((side_files, left))
}

/// Those side files whose path is `wanted`.
pub fn read_side_files(folder: &Folder, wanted: impl Fn(&str) -> bool) -> Result<Tensors> {
    let mut kinds = kinds_in(folder)?;
    kinds.retain(|path, kind| matches!(kind, Kind::Side | Kind::OtherWeights) && wanted(path));
    kinds.into_keys().map(|path| Ok((path.clone(), open(folder, &path)?))).collect()
}

fn open(folder: &Folder, path: &str) -> Result<Tensor> {
    let source = folder.open(path)?;
    // Without its tokenizer a model is useless; without the pictures of its README it is not.
    let is_vital = ["token", "vocab"].iter().any(|word| path.contains(word)) || is_other_weights(path);
    if is_vital && !folder.remote.contains_key(path) {
        refuse_pointer(source.as_ref())?;
    }
    Ok(Tensor::from_source(source))
}

/// Whether transformers could load an adapter from this folder on top of the model. It does so unasked.
fn has_adapter(folder: &Folder) -> bool {
    let has_config = || folder.read(ADAPTER_CONFIG).is_ok_and(|text| parse_json(&text).is_ok());
    (folder.has(ADAPTER_WEIGHTS) || folder.has(PICKLED_ADAPTER_WEIGHTS)) && has_config()
}

/// Whether a file beside the model's weights holds only tensors that the model has too.
fn repeats_model(folder: &Folder, path: &str, is_models: impl Fn(&str) -> bool) -> bool {
    let is_beside = !path.contains('/') && path.ends_with(".safetensors");
    is_beside && tensor_names(folder, path).is_some_and(|names| names.iter().all(|name| is_models(name)))
}

/// The tensors of a safetensors file, if it can be read and has any.
fn tensor_names(folder: &Folder, path: &str) -> Option<Vec<String>> {
    let tensors = folder.open(path).and_then(safetensors::read).ok()?;
    (!tensors.is_empty()).then(|| tensors.into_keys().collect())
}

/// What to say of the weights among the side files, which are copied and not converted.
pub fn note_on_other_weights(side_files: &Tensors) -> Option<String> {
    let paths: Vec<&String> = side_files.keys().filter(|path| is_other_weights(path)).collect();
    if paths.is_empty() {
        return None;
    }
    if side_files.contains_key(MODEL_INDEX) {
        let mut places: Vec<&str> = paths.iter().filter_map(|path| path.split('/').next()).collect();
        places.dedup();
        return Some(format!("the pipeline's other weights are carried unchanged: {}", many_of(places)));
    }
    let paths = many_of(paths);
    let mut note =
        format!("files of weights that are not listed as the model's are carried unchanged: {paths}");
    if side_files.contains_key(ADAPTER_CONFIG) {
        note += ". transformers applies the adapter as it loads the folder, and trainers do not; ";
        note += &format!("{ADAPTER} merges it");
    }
    Some(note)
}

/// Takes out the adapter among the side files if it is the one in `merged`, so that it is not applied twice.
pub fn remove_merged_adapter(side_files: &mut Tensors, merged: &Folder) -> Result<()> {
    for name in [ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS].into_iter().filter(|name| merged.has(name)) {
        let Some(ours) = side_files.get(name) else { continue };
        if ours.same_bytes(&Tensor::from_source(merged.open(name)?))? {
            side_files.retain(|path, _| !ADAPTER_FILES.contains(&path.as_str()));
        }
    }
    Ok(())
}

/// Takes out the side files that declare a quantization, for an output that has another or none, and
/// returns what to say of them.
pub fn remove_quantization_files(side_files: &mut Tensors, was_quantized: bool) -> Option<String> {
    let quantizes = |recipe: &Tensor| {
        let text = (recipe.bytes() <= LONGEST_RECIPE).then(|| recipe.to_bytes().ok()).flatten();
        let text = String::from_utf8_lossy(&text.unwrap_or_default()).to_lowercase();
        ["quant", "gptq", "awq"].iter().any(|word| text.contains(word))
    };
    let declares = |path: &String, file: &mut Tensor| {
        QUANTIZATION_FILES.contains(&path.as_str())
            || (RECIPES.contains(&path.as_str()) && (was_quantized || quantizes(file)))
    };
    let paths: Vec<String> = side_files.extract_if(.., declares).map(|(path, _)| path).collect();
    (!paths.is_empty())
        .then(|| format!("left behind what describes the source's quantization: {}", many_of(paths)))
}

/// Every path in a folder with its kind. A folder that does not travel is one entry.
fn kinds_in(folder: &Folder) -> Result<BTreeMap<String, Kind>> {
    let found = folder.remote.keys().map(|path| (path.clone(), file_kinds::of_file(path))).collect();
    let mut walk = Walk { above: Vec::new(), found, travelling: 0 };
    walk.enter(&folder.path, "")?;
    Ok(walk.found)
}

/// Follows links, as the Hub's cache is made of them, but never back into a folder above.
struct Walk {
    above: Vec<PathBuf>,
    found: BTreeMap<String, Kind>,
    travelling: usize,
}

impl Walk {
    fn enter(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        let real = folder.canonicalize().context(folder.display())?;
        if self.above.iter().any(|outer| outer.starts_with(&real)) {
            return Ok(());
        }
        self.above.push(real);
        for name in all_names_in(folder)? {
            let (path, relative) = (folder.join(&name), format!("{prefix}{name}"));
            if path.is_dir() {
                self.visit_folder(&path, &name, format!("{relative}/"))?;
            } else {
                self.visit_file(&path, relative)?;
            }
        }
        self.above.pop();
        Ok(())
    }

    fn visit_folder(&mut self, path: &Path, name: &str, relative: String) -> Result<()> {
        let is_save = || [TRACKER, METADATA, "optimizer.pt"].iter().any(|mark| path.join(mark).exists());
        match file_kinds::of_folder(name).or_else(|| is_save().then_some(Kind::Left(Reason::TrainingState))) {
            Some(kind) => drop(self.found.insert(relative, kind)),
            None => self.enter(path, &relative)?,
        }
        Ok(())
    }

    fn visit_file(&mut self, path: &Path, relative: String) -> Result<()> {
        let mut kind = file_kinds::of_file(&relative);
        let is_file = match path.metadata() {
            Ok(found) => found.is_file(),
            // Opening what cannot be looked at names the cause.
            Err(_) => !path.is_symlink() || is_needed(&relative),
        };
        if matches!(kind, Kind::Side | Kind::OtherWeights) {
            self.travelling += 1;
            kind = if is_file { kind } else { Kind::Left(Reason::NoFile) };
        }
        ensure!(
            self.travelling <= MOST_FILES,
            "{} holds more than {MOST_FILES} files beside the weights", self.above[0].display();
            "move the model to a folder of its own"
        );
        self.found.insert(relative, kind);
        Ok(())
    }
}
