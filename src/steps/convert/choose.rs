//! Settles which sharded layout to write. Where a guess could load wrongly, it asks.

use crate::config::{Config, Object};
use crate::error::{Result, bail, ensure};
use crate::format::Format;
use crate::mapping::{Framework, LayerKeys, Layout, Parallelism, Role, Section, Setting, Side};
use crate::megatron::table::{HYBRID_PATTERN, has_paired_layers};
use crate::open::{Mapped, Model};
use crate::option::{EP, FLEET, GRAFT_MTP, MEGATRON_FLAGS, TEXT_ONLY, TRAINER};

/// What the user asked for. What is absent follows the source, or else the trainer's custom.
#[derive(Clone, Debug)]
pub struct Request {
    pub format: Format,
    pub trainer: Option<Framework>,
    pub layer_keys: Option<LayerKeys>,
    pub mtp_layers: Option<usize>,
    pub vision: Option<bool>,
    /// All but the expert TP, which is `etp`.
    pub parallelism: Parallelism,
    /// If absent, the mapping's `default_etp`, or else TP.
    pub etp: Option<usize>,
    /// The names of PaddleFleet's models, in place of PaddleFormers' own.
    pub fleet: bool,
    /// Virtual stages and the like, as fields of the saved `args`.
    pub pipeline: Object,
    /// Warnings about the given Megatron flags.
    pub warnings: Vec<String>,
}

impl Request {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            trainer: None,
            layer_keys: None,
            mtp_layers: None,
            vision: None,
            parallelism: Parallelism::default(),
            etp: None,
            fleet: false,
            pipeline: Object::new(),
            warnings: Vec::new(),
        }
    }
}

/// The setting to write in, and its layout without the sections that are left out.
pub fn choose(model: &Model, request: &Request) -> Result<(Setting, Layout)> {
    let mapped @ Mapped { family, .. } = model.mapped()?;
    let frameworks = match request.trainer {
        _ if request.format == Format::Paddle => vec![Framework::Paddle],
        Some(trainer) => vec![trainer],
        None if model.format == Format::TorchDist => vec![successor(model, request)?],
        None if model.format == Format::Legacy => possible_writers(mapped, &model.checkpoint.config),
        None => family.trainers(),
    };
    let mut layouts = frameworks.iter().map(|&framework| for_framework(model, request, framework));
    let Some(first) = layouts.next() else { bail!("{} has no Megatron layout", family.name()) };
    let rl = if frameworks.contains(&Framework::Miles) { Framework::Miles } else { Framework::Slime }.name();
    for other in layouts {
        let agree = match (&first, other) {
            (Ok((_, first)), Ok((_, other))) => first.writes_as(&other),
            (first, other) => first.is_err() && other.is_err(),
        };
        ensure!(
            agree,
            "{rl} and Megatron-Core want different keys for {}, and {rl} would start from random weights on the wrong ones",
            model.checkpoint.config.model_type()?;
            "give {TRAINER} {rl} or {TRAINER} megatron, or {MEGATRON_FLAGS}"
        );
    }
    let (setting, layout) = first?;
    layout.admissible()?;
    Ok((setting, layout))
}

/// The trainer of a `torch_dist` source. Bridge has no per-rank files: those of its `GPTModel` are Megatron's.
fn successor(model: &Model, request: &Request) -> Result<Framework> {
    let Mapped { family, setting, .. } = model.mapped()?;
    let is_for_megatron = setting.framework == Framework::Bridge
        && request.format == Format::Legacy
        && !family.flags(&model.checkpoint.config, setting)?.contains_key(HYBRID_PATTERN);
    Ok(if is_for_megatron { Framework::Megatron } else { setting.framework })
}

/// The trainers that could have saved these per-rank files. slime's and Megatron's often look the same.
fn possible_writers(Mapped { family, setting, layout }: &Mapped, config: &Config) -> Vec<Framework> {
    let saves_alike = |&framework: &Framework| {
        let setting = Setting { framework, layer_keys: Some(LayerKeys::PerLayer), ..setting.clone() };
        family.expand(config, &setting).is_ok_and(|theirs| theirs.writes_as(layout))
    };
    // Only its spec makes a checkpoint miles's, and that leaves no doubt.
    if setting.framework == Framework::Miles {
        return vec![Framework::Miles];
    }
    let mut trainers = family.trainers();
    trainers.retain(|framework| *framework == setting.framework || saves_alike(framework));
    trainers
}

fn for_framework(model: &Model, request: &Request, framework: Framework) -> Result<(Setting, Layout)> {
    let (family, config) = (&model.mapped()?.family, &model.checkpoint.config);
    let mut setting = setting_for(model, request, framework)?;
    let layout = family.expand(config, &setting)?;
    if framework == Framework::Bridge && has_paired_layers(&family.flags(config, &setting)?) {
        keep_pairs_together(&mut setting.parallelism, layout.pipeline_layers())?;
    }
    let ep = setting.parallelism.ep;
    ensure!(
        ep == 1 || layout.rules.iter().any(|rule| rule.role == Role::Expert),
        "EP {ep} needs experts, and this model has none";
        "leave {EP} out"
    );
    // A mapping may have a section's rules whatever the setting says.
    let present = layout.sections_in(Side::Hf, &model.checkpoint.tensors);
    // Further towers go where the vision tower goes. Without one, they stay unless text alone is asked for.
    let tower = family.main_tower(config)?.unwrap_or(Section::Vision);
    let has_towers = if model.has(tower) { setting.vision } else { request.vision != Some(false) };
    let layout =
        layout.without(|section| !present.contains(&section) || (section.goes_with_towers() && !has_towers));
    Ok((setting, layout))
}

/// Gives each stage of a `HybridModel` whole pairs of attention and MLP: 6 layers at PP 2 become 4 and 2.
fn keep_pairs_together(sizes: &mut Parallelism, layers: usize) -> Result<()> {
    let pairs = layers / 2;
    if sizes.first_stage_layers.or(sizes.last_stage_layers).is_none() && !pairs.is_multiple_of(sizes.pp) {
        sizes.last_stage_layers = sizes.stages(pairs)?.last().map(|pairs| 2 * pairs);
    }
    Parallelism::check_whole_pairs(&sizes.stages(layers)?)
}

fn setting_for(model: &Model, request: &Request, framework: Framework) -> Result<Setting> {
    let Mapped { family, setting: source, layout: stored } = model.mapped()?;
    let config = &model.checkpoint.config;
    let as_source = matches!(model.format, Format::TorchDist | Format::Legacy)
        && [source.framework, source.framework.parent()].contains(&framework);

    let has_mtp = as_source || !family.leaves_out_mtp(config, framework)?;
    let mtp_layers = request.mtp_layers.unwrap_or(if has_mtp { source.mtp_layers } else { 0 });
    ensure!(
        mtp_layers <= source.mtp_layers,
        "the flags ask for {mtp_layers} MTP layer(s), and the model has {}", source.mtp_layers;
        "take --mtp-num-layers out, or add the layers with {GRAFT_MTP}"
    );
    let tower = family.main_tower(config)?.unwrap_or(Section::Vision);
    let has_tower = model.has(tower);
    let wanted =
        request.vision.unwrap_or(has_tower && (as_source || framework.parent() == Framework::Megatron));
    let vision = wanted && family.is_multimodal(config)?;
    ensure!(has_tower || !vision, "the source has no {} to write", tower.describe(); "give {TEXT_ONLY}");
    let layer_keys = match request.format {
        // A rank's file has its modules' own names.
        Format::Legacy | Format::Paddle => Some(LayerKeys::PerLayer),
        _ if as_source && model.format == Format::TorchDist => {
            request.layer_keys.or(Some(stored.layer_keys()))
        }
        _ => request.layer_keys,
    };
    let parallelism = request.parallelism;
    let mut setting = Setting { framework, layer_keys, mtp_layers, vision, parallelism, ..source.clone() };
    setting.parallelism.etp = request.etp.map_or_else(|| family.default_etp(config, &setting), Ok)?;
    if framework == Framework::Paddle {
        setting.variants.insert("fleet".into(), request.fleet.into());
        let is_fleet = family.constant("fleet", config, &setting)? == true;
        ensure!(is_fleet || !request.fleet, "{} has no PaddleFleet layout", family.name(); "leave {FLEET} out");
    }
    Ok(setting)
}
