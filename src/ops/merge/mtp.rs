//! Takes a model's MTP layers out, or puts another model's in.

use super::{Report, as_stored};
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::error::{Context, Result, bail, ensure};
use crate::mapping::{Section, Setting, Side};
use crate::ops::open::{Mapped, Model};
use crate::quant::{self, Dequantized, Quantization, SkipList, module_of};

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
    if model.quantization.is_some() {
        // Stored and read again, so that neither the skip list nor the scheme remembers the layers.
        let dtype =
            model.quantization.iter().flat_map(|it| it.weights.values()).next().map(|it| it.values.dtype());
        let Dequantized { checkpoint, quantization } = quant::dequantize(as_stored(model)?, dtype)?;
        (model.checkpoint, model.quantization) = (checkpoint, quantization);
    }
    model.remap();
    Ok(report)
}

/// Puts the donor's MTP layers in the place of any that the model has.
pub fn graft_mtp(model: &mut Model, donor: &Model) -> Result<Report> {
    let mut report = Report::default();
    compare(model, donor, &mut report)?;
    let (layers, count) = (mtp_tensors(donor)?, donor.mapped()?.setting.mtp_layers);
    ensure!(!layers.is_empty(), "it has no MTP layers"; "give a model that has them, such as the original release");
    let replaced = strip_mtp(model)?.left_out;

    let Mapped { family, setting, .. } = model.mapped()?.clone();
    let checkpoint = &mut model.checkpoint;
    // With no count, the layers are of a kind that the mapping passes on without knowing them.
    let announced = if count > 0 { count } else { family.announced_mtp_layers(&donor.checkpoint.config)? };
    checkpoint.config = family.with_mtp_layers(&checkpoint.config, announced)?;
    let layout = family.expand(&checkpoint.config, &Setting { mtp_layers: count, ..setting })?;
    checkpoint.tensors.extend(layers.clone());
    let (before, copies) =
        (checkpoint.tensors.clone(), layout.aliases.iter().filter(|alias| alias.section == Section::Mtp));
    layout.restore_copies(&mut checkpoint.tensors, &copies_wanted(donor, &layers));
    // Only the copies in the new layers are refreshed.
    checkpoint.tensors.extend(before.into_iter().filter(|(name, _)| !layers.contains_key(name)));
    let refreshed = copies.filter(|alias| checkpoint.tensors.contains_key(&alias.name)).count();
    layout.check(Side::Hf, &checkpoint.tensors).context("with its MTP layers in the base")?;
    model.remap();

    report.changed = mtp_tensors(model)?.into_keys().collect();
    let kept = report.changed.clone();
    report.left_out = replaced.iter().filter(|name| !kept.contains(*name)).cloned().collect();
    let verb = if replaced.is_empty() { "added" } else { "replaced" };
    report.notes.push(format!("{verb} the MTP layers: {} tensors", kept.len()));
    if refreshed > 0 {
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

/// What decides which copies are stored: the donor's tensors, unless it is a draft, which has none.
fn copies_wanted(donor: &Model, layers: &Tensors) -> Tensors {
    if donor.checkpoint.tensors.len() > layers.len() { layers.clone() } else { Tensors::new() }
}

/// Lets the donor's weights keep their codes where the base's config describes them too.
fn adopt(ours: &mut Quantization, theirs: &Quantization, tensors: &Tensors) -> Result<usize> {
    let scheme = |quantization: &Quantization| {
        let mut config = quantization.config.as_object().cloned().unwrap_or_default();
        config
            .retain(|key, _| !["ignore", "ignored_layers", "modules_to_not_convert"].contains(&key.as_str()));
        config
    };
    if scheme(ours) != scheme(theirs) {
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

fn compare(base: &Model, donor: &Model, report: &mut Report) -> Result<()> {
    const WAY_OUT: &str =
        "give a donor of the same architecture, such as the model that the base was trained from";
    let (ours, theirs) = (&base.checkpoint.config, &donor.checkpoint.config);
    let family = &base.mapped()?.family;
    if !donor.mapped.as_ref().is_ok_and(|mapped| mapped.family.name() == family.name()) {
        donor.mapped.as_ref().map(drop).or_else(|error| {
            if ours.model_type()? == theirs.model_type()? { Err(error.clone()) } else { Ok(()) }
        })?;
        bail!("it is of another architecture: {}, and the base is {}", theirs.model_type()?, ours.model_type()?; "{WAY_OUT}");
    }
    let difference = |key: &&str| {
        let value = |config: &Config| {
            config.get(key).map(|value| value.as_f64().map_or(value.to_string(), |number| number.to_string()))
        };
        let (ours, theirs) = value(ours).zip(value(theirs))?;
        (ours != theirs).then(|| format!("{key} is {theirs} in the donor and {ours} in the base"))
    };
    if let Some(difference) = STRUCTURE.iter().find_map(difference) {
        bail!("it is of another architecture: {difference}"; "{WAY_OUT}");
    }
    report.warnings.extend(TUNING.iter().filter_map(difference));
    Ok(())
}
