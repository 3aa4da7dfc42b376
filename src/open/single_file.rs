//! A diffusion model in one file, as ComfyUI has it, put under diffusers' names.
//!
//! Its config is the first of these that there is: the origin's, the one that zoo left in the header, the
//! `config.json` beside a file of diffusers' own, and the one that follows from the shapes.

use std::path::Path;

use super::OpenOptions;
use super::glu_rows::Interleaved;
use super::model::{Mapped, Model};
use super::origin::Origin;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::Config;
use crate::error::{Result, bail, ensure, many_of};
use crate::format::hf::{self, Folder};
use crate::format::{Format, comfyui};
use crate::mapping::{Framework, Inferred, Library, Setting, Side};
use crate::option::ORIGIN;

pub fn open(file: &Path, options: &OpenOptions) -> Result<Model> {
    let mut stored = comfyui::read(file)?;
    let mut tensors = comfyui::unwrapped(&stored.tensors)?;
    let origin = options.origin.as_deref().map(|given| Origin::find(Some(given), file)).transpose()?;
    let Inferred { config, assumed } = match &origin {
        Some(origin) => Inferred { config: origin.checkpoint.config.clone(), assumed: Vec::new() },
        None => find_config(file, &tensors, &options.library)?,
    };
    ensure!(config.is_diffusers(), "{NOT_A_FOLDER}"; "{GIVE_THE_FOLDER}");
    let family = options.library.find(&config)?;
    let config = family.complete(&config)?;
    let setting = Setting { framework: Framework::Comfyui, ..Setting::default() };
    let layout = family.expand(&config, &setting)?;

    let mut warnings = family.warnings(&config)?;
    if !assumed.is_empty() {
        let way_out = format!("{ORIGIN} takes the config from the model's folder in diffusers' form");
        layout.admissible().map_err(|error| error.context("it has no config").hint(&way_out))?;
        let stated = |key: &String| format!("{key} = {}", config.json()[key]);
        let stated = many_of(assumed.iter().map(stated));
        warnings
            .push(format!("the file has no config, and its shapes do not show these: {stated}; {way_out}"));
        stored.has_assumed_config = true;
    }
    for marker in family.markers(&config)? {
        tensors.remove(&marker);
    }
    layout.check(Side::Sharded, &tensors).map_err(|error| match stored.has_assumed_config {
        true => error.context("under the config that follows from its shapes"),
        false => error,
    })?;
    let tensors = layout.to_hf(&tensors, &Tensors::new())?;

    // The origin lends its files, and not its dtypes: the file's own are no trainer's working precision.
    let mut side_files = Tensors::new();
    if let Some(origin) = origin {
        side_files = origin.checkpoint.side_files;
        stored.left_behind = origin.left_behind;
        stored.notes.extend(origin.note);
    }
    Ok(Model {
        format: Format::Comfyui,
        checkpoint: Checkpoint { tensors, config, side_files },
        notes: std::mem::take(&mut stored.notes),
        stored,
        quantization: None,
        quantization_faults: Vec::new(),
        mapped: Ok(Mapped { family, setting, layout }),
        origin: None,
        disagreements: Vec::new(),
        warnings,
        interleaved: Interleaved::default(),
    })
}

const NOT_A_FOLDER: &str = "it is not a folder, and no single file of a diffusion model that zoo knows";
const GIVE_THE_FOLDER: &str = "give the folder that holds it";

/// Its config where no origin is given.
pub fn config(file: &Path) -> Result<Config> {
    let tensors = comfyui::unwrapped(&comfyui::read(file)?.tensors)?;
    Ok(find_config(file, &tensors, &Library::default())?.config)
}

fn find_config(file: &Path, tensors: &Tensors, library: &Library) -> Result<Inferred> {
    if let Some(config) = comfyui::read_config(file)?.map(Ok).or_else(|| config_beside(file)) {
        return Ok(Inferred { config: config?, assumed: Vec::new() });
    }
    let Some(family) = library.recognise(tensors)? else {
        ensure!(
            !tensors.keys().any(|name| name.contains(".lora")),
            "it is a LoRA, and no whole model"; "merge it into its base with `zoo merge lora`"
        );
        bail!("{NOT_A_FOLDER}"; "{GIVE_THE_FOLDER}");
    };
    family.infer_config(tensors)
}

fn config_beside(file: &Path) -> Option<Result<Config>> {
    let folder = Folder::from(file.parent()?);
    let is_its_own = hf::is_diffusers_weights(file.file_name()?.to_str()?) && folder.has(hf::CONFIG);
    is_its_own.then(|| hf::read_config(&folder))
}
