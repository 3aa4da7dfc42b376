//! Matches each tensor of an adapter with a tensor of the base, or fails.

use std::collections::BTreeMap;

use super::adapted::as_matrix;
use super::experts::{self, DOWN, Experts, GATE_UP, PARAMETERS, Placed};
use super::keys::{self, Module, Pair};
use super::paths::Paths;
use super::settings::Settings;
use super::{Adapted, Adapter, Delta, kernel, replace};
use crate::error::{Context, Result, bail, ensure};
use crate::tensor::{DType, Tensor};

/// Models whose projections are transformers' `Conv1D`. PEFT saves `fan_in_fan_out` as it was for the
/// last module that it wrapped, so with a targeted head the flag is false even for these.
const CONV1D_MODELS: [&str; 3] = ["gpt2", "openai-gpt", "imagegpt"];

/// A module of the adapter, with its place in the base.
pub struct Target {
    /// In transformers' model, which is what the config's patterns match.
    pub path: String,
    /// In the checkpoint.
    pub name: String,
    pub module: Module,
}

/// Lays one more adapter over `model`.
pub fn bind(model: &mut Adapted, adapter: &Adapter, scale: f32) -> Result<()> {
    let settings = Settings::parse(&adapter.config).context("adapter_config.json")?;
    let modules = keys::modules(&adapter.tensors)?;
    let head = model.vocabulary.as_ref().map(|vocabulary| &vocabulary.head);
    let paths = Paths::new(model.checkpoint.tensors.keys().chain(head));
    let mut resolved =
        paths.resolve(modules.iter().map(|(path, module)| (path.as_str(), module.key.as_str())))?;
    for (ours, theirs) in &resolved.moved {
        model.notes.push(format!("{}: its prefix {ours:?} is {theirs:?} in the base", adapter.name));
    }
    let mut targets = Vec::new();
    for (path, module) in modules {
        let name = resolved
            .names
            .remove(&path)
            .with_context(|| format!("nothing in the base matches {}", module.key))?;
        targets.push(Target { path, name, module });
    }

    replace::replace(model, adapter, &settings, &targets)?;
    let mut binder = Binder { model, settings: &settings, scale, experts: BTreeMap::new(), swapped: None };
    for target in &targets {
        binder.learn_expert_layout(target).context(&target.path)?;
    }
    for target in &targets {
        binder.add(target).context(&target.path)?;
    }

    let mut pairs = targets.iter().flat_map(|target| &target.module.pairs).peekable();
    if pairs.peek().is_some()
        && pairs.try_fold(true, |all, pair| Ok::<_, crate::Error>(all && is_zero(pair)?))?
    {
        model.warnings.push(format!("{}: every low-rank product is zero, as before training", adapter.name));
    }
    Ok(())
}

fn is_zero(pair: &Pair) -> Result<bool> {
    let zero = |factor: &Tensor| Ok::<_, crate::Error>(factor.to_f32()?.iter().all(|&value| value == 0.0));
    Ok(zero(&pair.b)? || zero(&pair.a)?)
}

struct Binder<'a> {
    model: &'a mut Adapted,
    settings: &'a Settings<'a>,
    scale: f32,
    /// By the name of their module.
    experts: BTreeMap<String, Option<Experts>>,
    /// Whether the adapter's fused experts are in PEFT's early layout, once some shape has shown it.
    swapped: Option<bool>,
}

impl Binder<'_> {
    /// Square matrices hide the layout, but another parameter of the same adapter may not.
    fn learn_expert_layout(&mut self, target: &Target) -> Result<()> {
        let module = experts::parse(&target.name).map_or(target.name.as_str(), |(module, ..)| module);
        if target.module.pairs.is_empty() || !module.ends_with("experts") {
            return Ok(());
        }
        let tensors = &self.model.checkpoint.tensors;
        self.experts.entry(module.into()).or_insert_with(|| Experts::find(tensors, module));
        if let Some(Some(experts)) = self.experts.get(&target.name) {
            for (parameter, pair) in self.parameters(target)?.iter().zip(&target.module.pairs) {
                if [GATE_UP, DOWN].contains(&parameter.as_str()) {
                    self.swapped = self.swapped.or(experts.swapped_by_shape(parameter, pair));
                }
            }
        }
        Ok(())
    }

    /// The parameter that each pair of a module changes. The keys do not say.
    fn parameters(&self, target: &Target) -> Result<Vec<String>> {
        let (pairs, start) = (target.module.pairs.len(), format!("{}.", target.name));
        let is_experts = matches!(self.experts.get(&target.name), Some(Some(_)));
        let mut names: Vec<&str> = if is_experts {
            PARAMETERS.into()
        } else {
            let below = self
                .model
                .checkpoint
                .tensors
                .range(start.clone()..)
                .map_while(|(name, _)| name.strip_prefix(&start));
            below.filter(|name| !name.contains('.')).collect()
        };
        names.retain(|name| self.settings.targets_parameter(&format!("{}.{name}", target.path)));
        let names = match (names.len(), pairs) {
            (0, 1) if !is_experts => vec!["weight"],
            (0, 2) if is_experts => vec![GATE_UP, DOWN],
            (targeted, _) if targeted == pairs && (is_experts || pairs == 1) => names,
            (targeted, _) => bail!(
                "target_parameters in adapter_config.json names {targeted} of its parameters, and the adapter has \
                 {pairs} pairs of factors for it"
            ),
        };
        Ok(names.into_iter().map(String::from).collect())
    }

    fn add(&mut self, target: &Target) -> Result<()> {
        if target.module.pairs.is_empty() {
            return Ok(());
        }
        for (parameter, pair) in self.parameters(target)?.iter().zip(&target.module.pairs) {
            let path = format!("{}.{parameter}", target.path);
            let is_parameter = parameter != "weight" || self.settings.targets_parameter(&path);
            let (rank, scale) =
                self.settings.rank_and_scale(if is_parameter { &path } else { &target.path })?;
            let scale = (scale * f64::from(self.scale)) as f32;
            ensure!(scale.is_finite(), "its scale is {scale}");
            self.check_parts(pair)?;
            let placed = match self.place_in_experts(&target.name, parameter, pair, rank, scale)? {
                Some(placed) => {
                    ensure!(
                        pair.magnitude.is_none() && pair.bias.is_none(),
                        "DoRA and lora_bias cannot be merged into fused experts"
                    );
                    placed
                }
                None => {
                    vec![self.place_in_matrix(format!("{}.{parameter}", target.name), pair, rank, scale)?]
                }
            };
            for (name, expert, delta) in placed {
                let tensor = self.weight(&name)?;
                let wanted = [delta.left.shape()[0], delta.right.shape()[1]];
                let have = if expert.is_some() { tensor.select(0, 0)? } else { as_matrix(&tensor)? };
                ensure!(
                    have.shape() == wanted,
                    "{name} is {tensor:?}, and its factors multiply to {wanted:?}"
                );
                self.model.deltas.push(&name, expert, delta);
            }
            if let Some(bias) = &pair.bias {
                replace::add_bias(self.model, &format!("{}.bias", target.name), bias, scale)?;
            }
        }
        Ok(())
    }

    /// The config and the tensors must agree, or PEFT would run another adapter than the one merged.
    fn check_parts(&self, pair: &Pair) -> Result<()> {
        for (option, part, present) in [
            ("use_dora", "lora_magnitude_vector", pair.magnitude.is_some()),
            ("lora_bias", "lora_B.bias", pair.bias.is_some()),
        ] {
            match (self.settings.is_on(option), present) {
                (true, false) => bail!("{option} is set, and its {part} is missing"),
                (false, true) => bail!("it has a {part}, and {option} is not set in adapter_config.json"),
                _ => {}
            }
        }
        Ok(())
    }

    fn weight(&self, name: &str) -> Result<Tensor> {
        let tensor =
            self.model.checkpoint.tensors.get(name).with_context(|| format!("the base has no {name}"))?;
        ensure!(
            tensor.dtype().is_float(),
            "{name} is {}, in a scheme that zoo cannot dequantize",
            tensor.dtype()
        );
        ensure!(tensor.shape().len() >= 2 && tensor.elements() > 0, "{name} is {tensor:?}, not a matrix");
        Ok(tensor.clone())
    }

    /// The deltas of a pair where either the adapter or the base fuses experts.
    fn place_in_experts(
        &self,
        name: &str,
        parameter: &str,
        pair: &Pair,
        rank: usize,
        scale: f32,
    ) -> Result<Option<Vec<Placed>>> {
        if let (Some(Some(experts)), GATE_UP | DOWN) = (self.experts.get(name), parameter) {
            let swapped = match self.swapped {
                Some(swapped) => swapped,
                // With shapes that fit neither way, the check of the shapes has more to say.
                None if pair.b.shape().first() != pair.a.shape().last() => false,
                None => experts.swapped_by_version(self.settings)?,
            };
            return experts.place_fused(parameter, pair, rank, scale, swapped).context(parameter).map(Some);
        }
        if let Some((module, expert, projection)) = experts::parse(name)
            && let Some(Some(experts)) = self.experts.get(module)
            && experts.is_fused()
        {
            let [outputs, inputs] = experts.projection(projection);
            check_shapes(pair, &[rank, inputs], &[outputs, rank], rank)?;
            return experts
                .place_one(expert, projection, Delta::new(pair.b.clone(), pair.a.clone(), scale))
                .map(Some);
        }
        Ok(None)
    }

    fn place_in_matrix(&self, name: String, pair: &Pair, rank: usize, scale: f32) -> Result<Placed> {
        let weight = self.weight(&name)?;
        let (rows, rest) = (weight.shape()[0], &weight.shape()[1..]);
        let is_head = self.model.vocabulary.as_ref().is_some_and(|vocabulary| vocabulary.head == name);
        let model_type = self.model.checkpoint.config.model_type().unwrap_or_default();
        let is_conv1d = (self.settings.is_on("fan_in_fan_out") || CONV1D_MODELS.contains(&model_type))
            && !is_head
            && (rest == [rows] || pair.b.shape().first() != Some(&rows));
        let transposed = rest.len() == 1 && (pair.is_embedding || is_conv1d);
        if transposed {
            check_shapes(pair, &[rank, rows], &[rest[0], rank], rank)?;
        } else {
            let ones = vec![1; rest.len() - 1];
            check_shapes(pair, &[&[rank], rest].concat(), &[&[rows, rank][..], &ones].concat(), rank)?;
        }
        let delta = Delta::new(as_matrix(&pair.b)?, as_matrix(&pair.a)?, scale);
        let mut delta = if transposed { delta.transposed()? } else { delta };
        if let Some(magnitudes) = &pair.magnitude {
            let outputs = pair.b.shape()[0];
            ensure!(
                magnitudes.elements() == outputs,
                "lora_magnitude_vector is {magnitudes:?}, and the base needs [{outputs}]"
            );
            let so_far = [self.model.deltas.of(&name, None), &[delta.clone()]].concat();
            let sum = kernel::merged(&name, &as_matrix(&weight)?, &so_far, DType::F32)?;
            delta.gain = Some(kernel::gain(sum, usize::from(transposed), magnitudes.reshape(vec![outputs])?));
        }
        Ok((name, None, delta))
    }
}

pub fn check_shapes(pair: &Pair, a: &[usize], b: &[usize], rank: usize) -> Result<()> {
    ensure!(
        pair.a.shape() == a && pair.b.shape() == b,
        "its factors have the shapes {:?} and {:?}, and the base at rank {rank} needs {a:?} and {b:?}",
        pair.a.shape(), pair.b.shape();
        "check that this is the base it was trained on, and r and rank_pattern in adapter_config.json"
    );
    Ok(())
}
