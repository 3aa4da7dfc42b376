//! Takes a model's MTP layers out, or puts another model's in.

use super::{Report, as_stored};
use crate::checkpoint::{Checkpoint, Tensors, module_of};
use crate::error::{AddContext, Result, bail, ensure};
use crate::mapping::{Section, Setting, Side};
use crate::open::{Mapped, Model};
use crate::quant::{self, Dequantized, Quantization, SkipList};

/// Settings that must agree, beyond what the shapes of the MTP layers show.
const STRUCTURE: [&str; 9] = [
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "hidden_act",
    "rope_parameters.partial_rotary_factor",
];

/// Settings that a fine-tune may change, but under which the donor's layers were not trained.
const TUNING: [&str; 3] = ["rope_parameters.rope_theta", "rope_parameters.rope_type", "num_experts_per_tok"];

const SAME_ARCHITECTURE: &str =
    "give a donor of the same architecture, such as the model that the base was trained from";

/// The tensors of a model's MTP layers.
pub(super) fn mtp_tensors(model: &Model) -> Result<Tensors> {
    let tensors = model.mapped()?.layout.tensors_of(Section::Mtp, &model.checkpoint.tensors);
    Ok(tensors.map(|(name, tensor)| (name.clone(), tensor.clone())).collect())
}

/// Removes the MTP layers, and all that the config says of them.
pub fn strip_mtp(model: &mut Model) -> Result<Report> {
    let mut report = Report { left_out: mtp_tensors(model)?.into_keys().collect(), ..Report::default() };
    let config = model.mapped()?.family.with_mtp_layers(&model.checkpoint.config, 0)?;
    if report.left_out.is_empty() {
        report.notes.push("the model has no MTP layers".into());
    }
    model.checkpoint.config = config;
    for name in &report.left_out {
        model.checkpoint.tensors.remove(name);
    }
    if let Some(quantization) = &model.quantization {
        // Stored and read again, so that neither the skip list nor the scheme remembers the layers.
        let dtype = quantization.weights.values().next().map(|weight| weight.values.dtype());
        let loaders = quantization.loaders.clone();
        let Dequantized { checkpoint, mut quantization } = quant::dequantize(as_stored(model)?, dtype)?;
        quantization.iter_mut().for_each(|quantization| quantization.loaders = loaders.clone());
        (model.checkpoint, model.quantization) = (checkpoint, quantization);
    }
    model.remap();
    Ok(report)
}

/// Puts the donor's MTP layers in the place of any that the model has.
pub fn graft_mtp(model: &mut Model, donor: &Model) -> Result<Report> {
    check_architecture(model, donor)?;
    let warnings = differences(&TUNING, model, donor);
    let layers = mtp_tensors(donor)?;
    ensure!(!layers.is_empty(), "it has no MTP layers"; "give a model that has them, such as the original release");
    let replaced = strip_mtp(model)?.left_out;
    let has_copies = insert_layers(model, donor, &layers)?;

    let mut report =
        Report { changed: mtp_tensors(model)?.into_keys().collect(), warnings, ..Report::default() };
    let verb = if replaced.is_empty() { "added" } else { "replaced" };
    report.notes.push(format!("{verb} the MTP layers: {} tensors", report.changed.len()));
    report.left_out = replaced.into_iter().filter(|name| !report.changed.contains(name)).collect();
    if has_copies {
        report.notes.push("their copies of the embedding and the head are the base's".into());
    }
    if let Some(theirs) = &donor.quantization {
        let tensors = &model.checkpoint.tensors;
        let adopted = model.quantization.as_mut().map_or(Ok(0), |ours| adopt(ours, theirs, tensors))?;
        if adopted == 0 && layers.keys().any(|name| theirs.weights.contains_key(name)) {
            report.notes.push(format!("they are dequantized from the donor's {}", theirs.describe()));
        }
    }
    Ok(report)
}

/// Adds the donor's layers to a model that has none, and says whether they hold copies of its tensors.
fn insert_layers(model: &mut Model, donor: &Model, layers: &Tensors) -> Result<bool> {
    let Mapped { family, setting, .. } = model.mapped()?.clone();
    let Checkpoint { tensors, config, .. } = &mut model.checkpoint;
    let count = donor.mapped()?.setting.mtp_layers;
    // With no count, the layers are of a kind that the mapping passes on without knowing them.
    let announced = if count > 0 { count } else { family.announced_mtp_layers(&donor.checkpoint.config)? };
    *config = family.with_mtp_layers(config, announced)?;
    let layout = family.expand(config, &Setting { mtp_layers: count, ..setting })?;

    // The donor shows which copies are stored, unless it is a draft, which has none.
    let is_draft = donor.checkpoint.tensors.len() == layers.len();
    let mut grafted = tensors.clone();
    grafted.extend(layers.clone());
    let shown = if is_draft { Tensors::new() } else { layers.clone() };
    layout.restore_copies(&mut grafted, &shown);
    // Copies outside the new layers stay as the base has them.
    grafted.append(tensors);
    *tensors = grafted;
    layout.check(Side::Hf, tensors).context("with its MTP layers in the base")?;
    let has_copies =
        layout.aliases.iter().any(|copy| copy.section == Section::Mtp && tensors.contains_key(&copy.name));
    model.remap();
    Ok(has_copies)
}

/// If both are quantized alike, say FP8 in 128 x 128 blocks, the donor's weights keep their stored bytes.
fn adopt(ours: &mut Quantization, theirs: &Quantization, tensors: &Tensors) -> Result<usize> {
    if !ours.has_scheme_of(theirs) {
        return Ok(0);
    }
    let (list, before) = (SkipList::of(&ours.config)?, ours.weights.len());
    for (name, weight) in &theirs.weights {
        let module = module_of(name);
        if tensors.get(name).is_some_and(|tensor| tensor.is(&weight.values)) && !list.skips(module) {
            ours.weights.insert(name.clone(), weight.clone());
            let prefix = format!("{module}.");
            let extras =
                theirs.extras.range(prefix.clone()..).take_while(|(name, _)| name.starts_with(&prefix));
            ours.extras.extend(extras.map(|(name, tensor)| (name.clone(), tensor.clone())));
        }
    }
    Ok(ours.weights.len() - before)
}

fn check_architecture(base: &Model, donor: &Model) -> Result<()> {
    let family = base.mapped()?.family.name();
    if !donor.mapped.as_ref().is_ok_and(|mapped| mapped.family.name() == family) {
        let (ours, theirs) = (base.checkpoint.config.model_type()?, donor.checkpoint.config.model_type()?);
        if ours == theirs {
            // It is of this family and does not fit the mapping, which says why.
            donor.mapped()?;
        }
        bail!("it is of another architecture: {theirs}, and the base is {ours}"; "{SAME_ARCHITECTURE}");
    }
    let differences = differences(&STRUCTURE, base, donor);
    ensure!(differences.is_empty(), "it is of another architecture: {}", differences.join("; "); "{SAME_ARCHITECTURE}");
    Ok(())
}

/// In words, each of these settings that both configs have with different values.
fn differences(keys: &[&str], base: &Model, donor: &Model) -> Vec<String> {
    let difference = |key: &&str| {
        // As text, in which 10000 and 10000.0 are alike.
        let value = |model: &Model| {
            let value = model.checkpoint.config.get(key)?;
            Some(value.as_f64().map_or(value.to_string(), |number| number.to_string()))
        };
        let (ours, theirs) = (value(base)?, value(donor)?);
        (ours != theirs).then(|| format!("{key} is {theirs} in the donor and {ours} in the base"))
    };
    keys.iter().filter_map(difference).collect()
}
