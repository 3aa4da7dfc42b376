//! Changes the number of experts, or of tokens.

use std::sync::{Arc, OnceLock};

use crate::checkpoint::Checkpoint;
use crate::compare::tokenizer::tokens_of;
use crate::config::{Config, Object};
use crate::error::{AddContext, Result, counted, ensure};
use crate::mapping::{Role, Rule, Section, Side};
use crate::open::{Mapped, Model};
use crate::steps::merge::{Report, strip_mtp};
use crate::tensor::{DType, Region, Tensor, from_f32};

const EXPERTS: [&str; 5] =
    ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "num_routed_experts"];
const CHOSEN: [&str; 5] = ["num_experts_per_tok", "moe_k", "experts_per_token", "moe_top_k", "top_k_experts"];
const VOCABULARIES: [&str; 2] = ["vocab_size", "vocab_size_per_layer_input"];
const MOST_TOKENS: usize = 1 << 24;

fn size_of(config: &Config, key: &str) -> Option<usize> {
    config.size(key).ok().flatten().filter(|size| *size > 0)
}

/// Sets each of these keys that has a value above `most` to that.
fn at_most(config: Config, keys: &[&str], most: usize) -> Config {
    // A default may follow from another spelling, so what the file states comes first.
    let stated = config.with_defaults(Object::new());
    let source = if keys.iter().any(|key| size_of(&stated, key).is_some()) { &stated } else { &config };
    let larger: Vec<&&str> = keys.iter().filter(|key| size_of(source, key) > Some(most)).collect();
    larger.into_iter().fold(config.clone(), |config, key| config.set(key, most))
}

pub fn keep_experts(model: &mut Model, count: usize) -> Result<Report> {
    let config = &model.checkpoint.config;
    let has_experts = model.mapped()?.layout.rules.iter().any(|rule| rule.role == Role::Expert);
    let all = EXPERTS.iter().find_map(|key| size_of(config, key)).filter(|_| has_experts);
    let all = all.context("the model has no routed experts")?;
    ensure!(
        (1..=all).contains(&count),
        "the model has {}, so it cannot keep {count}",
        counted(all, "expert")
    );
    if count == all {
        return Ok(Report::default());
    }
    let mut report = without_unmapped_mtp(model)?;
    let mut config = at_most(at_most(model.checkpoint.config.clone(), &EXPERTS, count), &CHOSEN, count);
    let chosen = CHOSEN.iter().find_map(|key| size_of(&config, key)).unwrap_or(1);
    if let Some(groups) = size_of(&config, "n_group").filter(|groups| *groups > 1) {
        // A group is rated by its best two experts.
        let (size, kept) = (count / groups, size_of(&config, "topk_group").unwrap_or(groups));
        if !count.is_multiple_of(groups) || size < 2 || size.saturating_mul(kept) < chosen {
            config = at_most(config, &["n_group", "topk_group"], 1);
            report.notes.push(format!("{count} experts do not fill {groups} groups, so there is one"));
        }
    }
    report.extend(resize(model, &config, |rule, tensor, shape| match rule.role {
        Role::Indices if shape.len() == 2 => rerouted(tensor, shape, count),
        _ => tensor.crop(&Region::whole(shape)),
    })?);
    report.notes.push(format!("took the first {count} of {all} experts, of which a token gets {chosen}"));
    Ok(report)
}

/// A table of each token's experts, with those that are gone replaced by others that the token does not have.
fn rerouted(table: &Tensor, shape: &[usize], count: usize) -> Result<Tensor> {
    let input = table.crop(&Region::whole(shape))?;
    let rows = Tensor::computed(DType::I64, shape.into(), vec![input.clone()], move |region, out| {
        let (mut experts, columns) = (input.slice(0, region.range(0))?.to_indices()?, input.shape()[1]);
        for row in experts.chunks_mut(columns) {
            for at in 0..columns {
                let candidates =
                    (0..count as i64).map(|step| row[at].wrapping_add(step).rem_euclid(count as i64));
                row[at] = candidates.into_iter().find(|expert| !row[..at].contains(expert)).unwrap_or(0);
            }
        }
        let wanted = experts.chunks(columns).flat_map(|row| &row[region.range(1)]);
        out.as_chunks_mut()
            .0
            .iter_mut()
            .zip(wanted)
            .for_each(|(bytes, expert)| *bytes = expert.to_le_bytes());
        Ok(())
    });
    rows.cast_indices(table.dtype())
}

pub fn resize_vocabulary(model: &mut Model, rows: usize) -> Result<Report> {
    ensure!((1..=MOST_TOKENS).contains(&rows), "a vocabulary must have from 1 to {MOST_TOKENS} tokens");
    let old = size_of(&model.checkpoint.config, VOCABULARIES[0]).context("config.json has no vocab_size")?;
    if rows == old {
        return Ok(Report::default());
    }
    let padding = model.checkpoint.config.get("pad_token_id").and_then(|id| id.as_u64());
    ensure!(
        padding.is_none_or(|id| id < rows as u64 || id >= old as u64),
        "pad_token_id is {}, and transformers needs a row for it", padding.unwrap_or(0);
        "keep more tokens, or change that in config.json"
    );
    let mut report = without_unmapped_mtp(model)?;
    let config = &model.checkpoint.config;
    let keys = VOCABULARIES.iter().filter(|key| size_of(config, key) == Some(old));
    let config = keys.fold(config.clone(), |config, key| config.set(key, rows));
    report.extend(resize(model, &config, |_, tensor, shape| match rows < old || tensor.shape() == shape {
        true => tensor.crop(&Region::whole(shape)),
        false => Tensor::concat(vec![tensor.clone(), new_rows(tensor, rows - old)?], 0),
    })?);
    let lost = if rows < old {
        tokens_of(&model.checkpoint)?.iter().filter(|it| it.id as usize >= rows).count()
    } else {
        0
    };
    report.warnings.extend(
        (lost > 0).then(|| format!("the tokenizer has {} beyond the new vocabulary", counted(lost, "token"))),
    );
    report.notes.push(format!("the vocabulary went from {old} to {rows} rows"));
    Ok(report)
}

/// Each is the mean of the others. In a table of integers, they repeat the first rows.
fn new_rows(tensor: &Tensor, count: usize) -> Result<Tensor> {
    let (old, dtype) = (tensor.shape()[0], tensor.dtype());
    if !dtype.is_float() {
        let repeats = (0..count).step_by(old).map(|first| tensor.slice(0, 0..old.min(count - first)));
        return Tensor::concat(repeats.collect::<Result<_>>()?, 0);
    }
    let (matrix, mean) = (tensor.reshape(vec![old, tensor.elements() / old])?, Arc::new(OnceLock::new()));
    let rows =
        Tensor::computed(dtype, vec![count, matrix.shape()[1]], vec![tensor.clone()], move |region, out| {
            let mean =
                &mean.get_or_init(|| mean_row(&matrix)).as_ref().map_err(Clone::clone)?[region.range(1)];
            out.chunks_mut(mean.len() * dtype.size()).try_for_each(|row| from_f32(dtype, mean, row))
        });
    rows.reshape([&[count], &tensor.shape()[1..]].concat())
}

fn mean_row(matrix: &Tensor) -> Result<Vec<f32>> {
    let (rows, columns) = (matrix.shape()[0], matrix.shape()[1]);
    let (mut sums, step) = (vec![0f64; columns], (matrix.tile_bytes() / 2).div_ceil(columns));
    for first in (0..rows).step_by(step) {
        for row in matrix.slice(0, first..rows.min(first + step))?.to_f32()?.chunks(columns) {
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += f64::from(*value));
        }
    }
    Ok(sums.into_iter().map(|sum| (sum / rows as f64) as f32).collect())
}

/// MTP layers that no rule knows could not follow.
fn without_unmapped_mtp(model: &mut Model) -> Result<Report> {
    let layout = &model.mapped()?.layout;
    if !model.checkpoint.tensors.keys().any(|name| layout.ignores(name) == Some(Section::Mtp)) {
        return Ok(Report::default());
    }
    let mut report = strip_mtp(model)?;
    report.notes.push("the MTP layers are left out, since the mapping does not know all their shapes".into());
    Ok(report)
}

/// Gives the model a config that has the same rules at other sizes. `fit` gives a tensor its new shape.
fn resize(
    model: &mut Model,
    config: &Config,
    fit: impl Fn(&Rule, &Tensor, &[usize]) -> Result<Tensor>,
) -> Result<Report> {
    let (Mapped { family, setting, layout }, mut report) = (model.mapped()?.clone(), Report::default());
    let config = family.complete(&config.with_defaults(Object::new()))?;
    let resized = family.expand(&config, &setting)?;
    ensure!(resized.rules.len() == layout.rules.len(), "at that size, the model would have other modules");
    let mut tensors = layout.with_originals(Side::Hf, &model.checkpoint.tensors);
    for (old, new) in layout.rules.iter().zip(&resized.rules) {
        let Some(form) = old.form_in(Side::Hf, &tensors)? else { continue };
        let same = old.hf.iter().zip(&new.hf).filter(|(own, _)| std::ptr::eq(*own, form));
        for (was, is) in same.flat_map(|(was, is)| was.slots.iter().zip(&is.slots)) {
            report
                .left_out
                .extend(was.names().skip(is.count()).filter(|name| tensors.remove(name).is_some()));
            for name in is.names().filter(|_| was.shape() != is.shape() || old.role == Role::Indices) {
                let tensor = tensors.get(&name).with_context(|| format!("the model has no {name}"))?;
                let fitted = fit(old, tensor, &is.shape()).context(&name)?;
                tensors.insert(name.clone(), fitted);
                report.changed.insert(name);
            }
        }
    }
    for alias in resized.aliases_on(Side::Hf).filter(|alias| report.changed.contains(&alias.of)) {
        let original = tensors[&alias.of].clone();
        tensors.entry(alias.name.clone()).and_modify(|copy| *copy = original);
    }
    resized.check(Side::Hf, &tensors)?;
    model.checkpoint = Checkpoint { tensors, config, side_files: model.checkpoint.side_files.clone() };
    model.mapped = Ok(Mapped { family, setting, layout: resized });
    // The origin's shapes are no longer those that an export should give.
    model.origin = None;
    Ok(report)
}
