//! `zoo inspect`: what a checkpoint holds, or what a config calls for. No weight is read.

mod sizing;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

pub use self::sizing::Sizing;
use super::open::{self, Mapped, Model, OpenOptions};
use crate::checkpoint::Tensors;
use crate::config::{Config, Object};
use crate::error::{Context, Result};
use crate::format::hf::{self, Folder, Need};
use crate::format::{Format, Found, Saved, dcp, legacy, paddle, torch_dist};
use crate::mapping::{LayerKeys, Parallelism, Role, Section, Setting, Target};
use crate::tensor::{DType, Tensor};

#[derive(Default, Serialize)]
pub struct Description {
    /// `config` where there are no weights.
    pub format: String,
    pub family: Option<String>,
    /// Without padding and copies, where there is a mapping to say so.
    pub parameters: usize,
    pub parameters_by_section: BTreeMap<Section, usize>,
    pub tensors: usize,
    pub bytes: usize,
    pub bytes_by_dtype: BTreeMap<&'static str, usize>,
    pub quantization: Option<String>,
    pub mtp_layers: Option<usize>,
    pub trainer: Option<Target>,
    pub layer_keys: Option<LayerKeys>,
    pub iteration: Option<u64>,
    /// The sizes of the run that saved it.
    pub saved_parallelism: BTreeMap<&'static str, u64>,
    /// Of optimizer and RNG state.
    pub training_state_bytes: u64,
    #[serde(flatten)]
    pub sizing: Option<Sizing>,
    /// Why it could not be converted as it is.
    pub problem: Option<String>,
    #[serde(skip)]
    pub stored: Tensors,
}

/// `parallelism` is the one to give the bytes per rank for; without it, several usual ones are.
pub fn inspect(
    source: &Path,
    options: &OpenOptions,
    parallelism: Option<Parallelism>,
) -> Result<Description> {
    let Some((folder, found)) = weights_of(source)? else {
        return of_config(&open::config(source, None)?, options, parallelism).context(source.display());
    };
    let model = match open::open(source, &OpenOptions { need: Need::Headers, ..options.clone() }) {
        Ok(model) => model,
        Err(error) => {
            let problem =
                Some(error.to_string() + &error.way_out().map(|way| format!("; {way}")).unwrap_or_default());
            return Ok(Description { problem, ..of_files(found.format, stored(&folder, &found)?) });
        }
    };
    let Model { format, checkpoint, quantization, mapped, .. } = &model;
    let mut description = Description {
        family: checkpoint.config.model_type().ok().map(str::to_owned),
        parameters: checkpoint.tensors.values().map(Tensor::elements).sum(),
        quantization: quantization.as_ref().map(|quantization| quantization.describe()),
        problem: model.check().err().map(|error| error.to_string()),
        ..of_files(*format, model.stored.clone())
    };
    if let (Ok(mapped), None) = (mapped, &description.problem) {
        let largest = checkpoint.tensors.values().max_by_key(|tensor| tensor.bytes());
        let mut mapped = mapped.clone();
        if !model.has(Section::Vision) {
            mapped.layout = mapped.layout.without(Section::Vision);
        }
        if !matches!(format, Format::HuggingFace | Format::Dcp) {
            description.trainer = Some(mapped.setting.target);
            description.layer_keys = (*format == Format::TorchDist).then(|| mapped.layout.layer_keys());
        }
        description.add_layout(
            &mapped,
            &checkpoint.config,
            largest.map_or(DType::BF16, Tensor::dtype),
            parallelism,
        )?;
    }
    Ok(description)
}

fn weights_of(source: &Path) -> Result<Option<(Folder, Found)>> {
    if source.is_file() {
        return Ok(None);
    }
    let open::Located { folder, format, dir, .. } = open::locate(source, Need::Headers)?;
    let found = Found { format, dir };
    let is_bare = found.format == Format::HuggingFace
        && !hf::weight_files(&folder)?.iter().any(|file| folder.has(file));
    Ok((!is_bare).then_some((folder, found)))
}

/// What can be said of a checkpoint without its config.
fn stored(folder: &Folder, Found { format, dir }: &Found) -> Result<Saved> {
    match format {
        Format::HuggingFace => Ok(Saved { tensors: hf::read(folder)?.tensors, ..Saved::default() }),
        Format::TorchDist => torch_dist::read(dir),
        Format::Dcp => dcp::read_model(dir),
        Format::Paddle => Ok(paddle::read(dir)?.saved),
        Format::Legacy => {
            let legacy::Ranks { grid, ranks, args, iteration, set_apart, .. } = legacy::read(dir)?;
            let mut tensors = Tensors::new();
            for rank in ranks {
                for (index, chunk) in rank.chunks.into_iter().enumerate() {
                    let named =
                        |(key, tensor)| (format!("{}/{index}/{key}", grid.folder(rank.position)), tensor);
                    tensors.extend(chunk.tensors.into_iter().map(named));
                }
            }
            Ok(Saved { tensors, args, iteration, set_apart, ..Saved::default() })
        }
    }
}

fn of_files(format: Format, Saved { tensors, args, iteration, set_apart, .. }: Saved) -> Description {
    let mut bytes_by_dtype = BTreeMap::new();
    for tensor in tensors.values() {
        *bytes_by_dtype.entry(tensor.dtype().torch_name()).or_default() += tensor.bytes();
    }
    let args: Object = args.unwrap_or_default();
    let sizes =
        [("tp", "tensor_model"), ("pp", "pipeline_model"), ("ep", "expert_model"), ("etp", "expert_tensor")];
    let size = |(name, field)| Some((name, args.get(&format!("{field}_parallel_size"))?.as_u64()?));
    Description {
        format: format.to_string(),
        parameters: tensors.values().map(Tensor::elements).sum(),
        tensors: tensors.len(),
        bytes: bytes_by_dtype.values().sum(),
        bytes_by_dtype,
        iteration,
        saved_parallelism: sizes.into_iter().filter_map(size).collect(),
        training_state_bytes: set_apart.bytes,
        stored: tensors,
        ..Description::default()
    }
}

fn of_config(
    config: &Config,
    options: &OpenOptions,
    parallelism: Option<Parallelism>,
) -> Result<Description> {
    let family = options.library.find(config)?;
    let config = family.complete(config)?;
    let (mtp_layers, vision) = (family.announced_mtp_layers(&config)?, family.has_vision(&config)?);
    let setting = Setting { target: family.targets()[0], mtp_layers, vision, ..Setting::default() };
    let layout = family.expand(&config, &setting)?;
    let named = config.text("dtype")?.or(config.text("torch_dtype")?);
    let dtype = named.and_then(DType::from_torch_name).unwrap_or(DType::BF16);

    let mut tensors = Tensors::new();
    for rule in &layout.rules {
        let dtype = if rule.role == Role::RouterBias { DType::F32 } else { dtype };
        for slot in &rule.hf[0].slots {
            let blank = Tensor::zeros(dtype, slot.shape());
            tensors.extend(slot.names().map(|name| (name, blank.clone())));
        }
    }
    layout.restore_copies(&mut tensors, &Tensors::new());
    let mut description = Description {
        format: "config".into(),
        family: Some(config.model_type()?.to_owned()),
        quantization: config
            .text("quantization_config.quant_method")?
            .map(|method| format!("{method}; bytes are without it")),
        ..of_files(Format::HuggingFace, Saved { tensors, ..Saved::default() })
    };
    description.add_layout(&Mapped { family, setting, layout }, &config, dtype, parallelism)?;
    Ok(description)
}

impl Description {
    fn add_layout(
        &mut self,
        mapped: &Mapped,
        config: &Config,
        dtype: DType,
        parallelism: Option<Parallelism>,
    ) -> Result<()> {
        for rule in &mapped.layout.rules {
            let elements = rule.hf[0].slots.iter().map(|slot| slot.whole_shape().iter().product::<usize>());
            let total = self.parameters_by_section.entry(rule.section).or_default();
            *total = elements.fold(*total, usize::saturating_add);
        }
        self.parameters = self.parameters_by_section.values().copied().fold(0, usize::saturating_add);
        self.mtp_layers = Some(mapped.setting.mtp_layers);
        self.sizing = Sizing::of(mapped, config, dtype, parallelism)?;
        Ok(())
    }
}
