//! `zoo inspect`: what a checkpoint holds, or what a config calls for. No weight is read.

mod sizing;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

pub use self::sizing::{Share, Sizing};
use crate::checkpoint::Tensors;
use crate::config::{Config, Object};
use crate::error::{AddContext, Error, Result, ensure};
use crate::format::{Format, Saved, hf};
use crate::hub::Download;
use crate::job::Sharding;
use crate::mapping::{Framework, Head, LayerKeys, Library, Role, Section, Setting, Side};
use crate::open::{self, Mapped, Model, OpenOptions};
use crate::optimizer::{Listing, Summary};
use crate::tensor::{DType, Tensor};
use crate::verify::view;

/// The format of a source that has no weights.
pub const CONFIG_ALONE: &str = "config";

#[derive(Default, Serialize)]
pub struct Description {
    pub format: String,
    pub model_type: Option<String>,
    /// Without padding and copies, where there is a mapping to say so.
    pub parameters: usize,
    pub parameters_by_section: BTreeMap<Section, usize>,
    pub tensor_count: usize,
    /// For a config alone, as if the model were not quantized.
    pub bytes: usize,
    pub bytes_by_dtype: BTreeMap<&'static str, usize>,
    pub quantized_as: Option<String>,
    pub mtp_layers: Option<usize>,
    /// A classifier's, or 0 for a backbone.
    pub labels: Option<usize>,
    pub trainer: Option<Framework>,
    pub layer_keys: Option<LayerKeys>,
    pub iteration: Option<u64>,
    pub saved_parallelism: Option<SavedParallelism>,
    /// Of optimizer and RNG state.
    pub training_state_bytes: u64,
    pub optimizer: Option<Summary>,
    pub sizing: Option<Sizing>,
    /// The class of each component of a diffusion pipeline. All other fields are its transformer's.
    pub components: BTreeMap<String, String>,
    /// Why it could not be converted as it is.
    pub problems: Vec<Error>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub stored: Tensors,
}

/// The sizes of the run that saved a checkpoint, as far as its `args` have them.
#[derive(Serialize)]
pub struct SavedParallelism {
    pub tp: Option<u64>,
    pub pp: Option<u64>,
    pub ep: Option<u64>,
    pub etp: Option<u64>,
}

/// `asked` is the parallelism to give the bytes per rank for.
pub fn inspect(source: &Path, options: &OpenOptions, asked: Option<&Sharding>) -> Result<Description> {
    let of_config = |config: Config| of_config(&config, &options.library, asked).context(source.display());
    if open::is_config_file(source) {
        return of_config(open::config(source, None)?);
    }
    let located = open::locate(source, Download::Headers)?;
    let folder = &located.folder;
    if located.format == Format::HuggingFace && !hf::weight_files(folder)?.iter().any(|file| folder.has(file))
    {
        return of_config(located.config(None)?);
    }
    let mut description = match located.open(&OpenOptions { download: Download::Headers, ..options.clone() })
    {
        Ok(model) => of_model(&model, asked)?,
        // A file of some other model belongs to a folder.
        Err(error) if located.format == Format::Comfyui && !error.is_damage() => return Err(error),
        Err(problem) => {
            let saved = view::saved(&located, |grid, rank, chunk| format!("{}/{chunk}", grid.folder(rank)))?;
            Description { problems: vec![problem], ..of_files(located.format, saved) }
        }
    };
    if located.format == Format::TorchDist && description.training_state_bytes > 0 {
        description.optimizer = Listing::summary(&located.dir)?;
    }
    description.components = hf::components(folder)?;
    description.problems.extend(hf::other_components(folder).err());
    Ok(description)
}

fn of_model(model: &Model, asked: Option<&Sharding>) -> Result<Description> {
    let Model { format, checkpoint, quantization, .. } = model;
    let mut description = Description {
        model_type: checkpoint.config.model_type().ok().map(str::to_owned),
        parameters: checkpoint.tensors.values().map(Tensor::elements).sum(),
        quantized_as: quantization.as_ref().map(|quantization| quantization.describe()),
        warnings: model.warnings.clone(),
        ..of_files(*format, model.stored.clone())
    };
    if let Err(problem) = model.check() {
        return Ok(Description { problems: vec![problem], ..description });
    }
    let mut mapped = model.mapped()?.clone();
    let present = mapped.layout.sections_in(Side::Hf, &checkpoint.tensors);
    mapped.layout =
        mapped.layout.without(|section| section.goes_with_towers() && !present.contains(&section));
    if !matches!(format, Format::HuggingFace | Format::Comfyui) && !format.is_state_dict() {
        description.trainer = Some(mapped.setting.framework);
        description.layer_keys = (*format == Format::TorchDist).then(|| mapped.layout.layer_keys());
    }
    let largest = checkpoint.tensors.values().max_by_key(|tensor| tensor.bytes());
    description.add_layout(&mapped, &checkpoint.config, largest.map_or(DType::BF16, Tensor::dtype), asked)?;
    Ok(description)
}

fn of_files(
    format: Format,
    Saved { tensors, args, iteration, training_state_bytes, .. }: Saved,
) -> Description {
    let mut bytes_by_dtype = BTreeMap::new();
    for tensor in tensors.values() {
        *bytes_by_dtype.entry(tensor.dtype().torch_name()).or_default() += tensor.bytes();
    }
    Description {
        format: format.to_string(),
        parameters: tensors.values().map(Tensor::elements).sum(),
        tensor_count: tensors.len(),
        bytes: bytes_by_dtype.values().sum(),
        bytes_by_dtype,
        iteration,
        saved_parallelism: args.as_ref().and_then(saved_parallelism),
        training_state_bytes,
        stored: tensors,
        ..Description::default()
    }
}

fn saved_parallelism(args: &Object) -> Option<SavedParallelism> {
    let size = |kind: &str| args.get(&format!("{kind}_parallel_size"))?.as_u64();
    let [tp, pp, ep, etp] = ["tensor_model", "pipeline_model", "expert_model", "expert_tensor"].map(size);
    tp.or(pp).or(ep).or(etp).map(|_| SavedParallelism { tp, pp, ep, etp })
}

fn of_config(config: &Config, library: &Library, asked: Option<&Sharding>) -> Result<Description> {
    let family = library.find(config)?;
    let config = family.complete(config)?;
    let (mtp_layers, vision) = (family.announced_mtp_layers(&config)?, family.is_multimodal(&config)?);
    let setting = Setting { framework: family.frameworks()[0], mtp_layers, vision, ..Setting::default() };
    let layout = family.expand(&config, &setting)?;
    let named = config.text("dtype")?.or(config.text("torch_dtype")?);
    let dtype = named.and_then(DType::from_torch_name).unwrap_or(DType::BF16);

    let mut tensors = Tensors::new();
    for rule in &layout.rules {
        let dtype = match rule.role {
            Role::RouterBias => DType::F32,
            Role::Indices => DType::I64,
            _ => dtype,
        };
        for slot in &rule.hf[0].slots {
            let blank = Tensor::zeros(dtype, slot.shape());
            tensors.extend(slot.names().map(|name| (name, blank.clone())));
        }
    }
    layout.restore_copies(&mut tensors, &Tensors::new());
    let mut description = Description {
        format: CONFIG_ALONE.into(),
        model_type: Some(config.model_type()?.to_owned()),
        quantized_as: config.text("quantization_config.quant_method")?.map(str::to_owned),
        warnings: family.warnings(&config)?,
        ..of_files(Format::HuggingFace, Saved { tensors, ..Saved::default() })
    };
    description.add_layout(&Mapped { family, setting, layout }, &config, dtype, asked)?;
    Ok(description)
}

impl Description {
    fn add_layout(
        &mut self,
        mapped: &Mapped,
        config: &Config,
        dtype: DType,
        asked: Option<&Sharding>,
    ) -> Result<()> {
        ensure!(
            asked.is_none() || !config.is_diffusers(),
            "parallel sizes are Megatron's, and it has no layout for a diffusion model"
        );
        for rule in &mapped.layout.rules {
            let elements = rule.hf[0].slots.iter().map(|slot| slot.whole_shape().iter().product::<usize>());
            let total = self.parameters_by_section.entry(rule.section).or_default();
            *total = elements.fold(*total, usize::saturating_add);
        }
        self.parameters = self.parameters_by_section.values().copied().fold(0, usize::saturating_add);
        self.mtp_layers = Some(mapped.setting.mtp_layers);
        self.labels = match mapped.layout.head {
            Head::Vocabulary => None,
            Head::Scores { labels, .. } => Some(labels),
            Head::Absent => Some(0),
        };
        self.sizing = Sizing::of(mapped, config, dtype, asked)?;
        Ok(())
    }
}
