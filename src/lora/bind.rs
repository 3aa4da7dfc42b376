//! Matches each pair of factors of an adapter with a weight of the base, or fails.

use std::collections::BTreeSet;

use super::config::{AdapterConfig, FILE, endings};
use super::delta::{Delta, Placed, as_matrix};
use super::keys::{AdaptedModule, Pair};
use super::paths::halves;
use super::scaling::{Scaler, Scaling};
use super::{Adapted, kernel};
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::tensor::{DType, Tensor};

/// Adds the low-rank part of an adapter to `model`, times `scale`, and gives the warnings.
pub fn bind(
    model: &mut Adapted,
    settings: &AdapterConfig,
    targets: &[AdaptedModule],
    scale: f32,
) -> Result<Vec<String>> {
    let mut binder = Binder {
        scaler: Scaler::new(settings, scale).context(FILE)?,
        has_conv1d: has_conv1d(model, settings, targets),
        unused_parameters: settings.names("target_parameters").collect(),
        model,
        settings,
        swapped: None,
    };
    let with_pairs = || targets.iter().filter(|target| !target.pairs.is_empty());
    for target in with_pairs() {
        binder.learn_expert_layout(target).context(&target.path)?;
    }
    for target in with_pairs() {
        binder.add(target).context(&target.path)?;
    }
    // Of two stacked tensors, the shapes tell which pair is whose. Gate and up apart have one shape.
    let is_unsure = |target: &&AdaptedModule| {
        target.pairs.len() > 1 && binder.model.experts.parameters(&target.name).len() > 2
    };
    let order = with_pairs().find(is_unsure).map(|target| binder.parameters(target)).transpose()?;
    let mut warnings = binder.scaler.finish()?;
    if let Some(order) = order.map(|names| names.join(", ")) {
        warnings.push(format!(
            "its keys do not name the experts' tensors, so the mapping's order counts: {order}"
        ));
    }
    if !binder.unused_parameters.is_empty() {
        let names = some_of(binder.unused_parameters.iter().map(|name| format!("{name:?}")));
        warnings.push(format!("target_parameters has {names}, for which the adapter has no factors"));
    }
    Ok(warnings)
}

/// PEFT ignores `fan_in_fan_out` on a linear layer, so the flag counts only where some shape bears it out.
fn has_conv1d(model: &Adapted, settings: &AdapterConfig, targets: &[AdaptedModule]) -> bool {
    let shows_it = |target: &AdaptedModule| {
        let weight = model.checkpoint.tensors.get(&format!("{}.weight", target.name));
        let Some(&[rows, columns]) = weight.map(Tensor::shape) else { return false };
        let fits = |pair: &Pair| !pair.is_embedding && pair.b.shape().first() == Some(&columns);
        rows != columns && target.pairs.iter().any(fits)
    };
    let model_type = model.checkpoint.config.model_type().unwrap_or_default();
    let listed: Vec<String> = serde_saphyr::from_str(include_str!("conv1d.yaml")).expect("a valid list");
    listed.iter().any(|name| name == model_type)
        || settings.is_on("fan_in_fan_out") && targets.iter().any(shows_it)
}

struct Binder<'a> {
    model: &'a mut Adapted,
    settings: &'a AdapterConfig<'a>,
    scaler: Scaler,
    has_conv1d: bool,
    /// The entries of `target_parameters` that no pair has matched yet.
    unused_parameters: BTreeSet<&'a str>,
    /// Whether the adapter's fused experts are in PEFT's early layout, once some shape has shown it.
    swapped: Option<bool>,
}

impl Binder<'_> {
    /// Notes whether factors of stacked experts are swapped. A square `down_proj` does not show it, but
    /// the same adapter's `gate_up_proj` then does.
    fn learn_expert_layout(&mut self, target: &AdaptedModule) -> Result<()> {
        if self.model.experts.parameters(&target.name).is_empty() {
            return Ok(());
        }
        for (parameter, pair) in self.parameters(target)?.iter().zip(&target.pairs) {
            let weight = self.model.experts.get(&format!("{}.{parameter}", target.name));
            self.swapped = self.swapped.or(weight.and_then(|weight| weight.swapped_by_shape(pair)));
        }
        Ok(())
    }

    /// The parameter that each pair of a module changes. The keys do not say: PEFT nests its wrappers in
    /// the module's own order, in which each bias follows its matrix.
    fn parameters(&self, target: &AdaptedModule) -> Result<Vec<String>> {
        let stacked = self.model.experts.parameters(&target.name);
        let (pairs, is_experts) = (target.pairs.len(), !stacked.is_empty());
        let mut names: Vec<String> = if is_experts {
            stacked.iter().flat_map(|name| [name.clone(), format!("{name}_bias")]).collect()
        } else {
            self.model.parameters_of(&target.name).map(String::from).collect()
        };
        names.retain(|name| self.settings.targets_parameter(&format!("{}.{name}", target.path)));
        Ok(match (names.len(), pairs) {
            (0, 1) if !is_experts => vec!["weight".into()],
            (0, _) if pairs == stacked.len() => stacked.to_vec(),
            (targeted, _) if targeted == pairs && (is_experts || pairs == 1) => names,
            (targeted, _) => bail!(
                "target_parameters in adapter_config.json names {targeted} of its parameters, and the adapter has \
                 {pairs} pairs of factors for it"
            ),
        })
    }

    fn add(&mut self, target: &AdaptedModule) -> Result<()> {
        for (parameter, pair) in self.parameters(target)?.iter().zip(&target.pairs) {
            let path = format!("{}.{parameter}", target.path);
            let is_parameter = parameter != "weight" || self.settings.targets_parameter(&path);
            let suffix = if is_parameter { &path[target.path.len()..] } else { "" };
            let scaling = self.scaler.scaling(target, suffix)?;
            for ending in endings(&path) {
                self.unused_parameters.remove(ending);
            }
            self.check_parts(pair)?;
            for placed in self.place(&target.name, parameter, pair, scaling)? {
                self.check_fit(&placed)?;
                self.model.deltas.push(placed);
            }
            if let Some(bias) = &pair.bias {
                self.add_bias(&format!("{}.bias", target.name), bias, scaling.scale)?;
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
                (true, false) => bail!("{option} is true in {FILE}, and its {part} is missing"),
                (false, true) => bail!("it has a {part}, and {option} is not set in adapter_config.json"),
                _ => {}
            }
        }
        Ok(())
    }

    fn check_fit(&self, Placed { name, expert, delta }: &Placed) -> Result<()> {
        let weight = self.weight(name)?;
        let matrix = if expert.is_some() { weight.select(0, 0)? } else { as_matrix(weight)? };
        let product = [delta.left.shape()[0], delta.right.shape()[1]];
        ensure!(matrix.shape() == product, "{name} is {weight:?}, and its factors multiply to {product:?}");
        Ok(())
    }

    fn weight(&self, name: &str) -> Result<&Tensor> {
        let weight = self.model.tensor(name)?;
        let dtype = weight.dtype();
        ensure!(dtype.is_float(), "{name} is {dtype}, in a scheme that zoo cannot dequantize");
        ensure!(weight.shape().len() >= 2 && weight.elements() > 0, "{name} is {weight:?}, not a matrix");
        Ok(weight)
    }

    /// The deltas of a pair on a parameter of a module. The adapter, the base or both may fuse experts.
    fn place(&self, module: &str, parameter: &str, pair: &Pair, scaling: Scaling) -> Result<Vec<Placed>> {
        let name = format!("{module}.{parameter}");
        let placed = match self.model.experts.get(&name) {
            Some(weight) if weight.is_stacked() => {
                let swapped = match self.swapped {
                    Some(swapped) => swapped,
                    // The shapes fit neither way, which `place_all` reports.
                    None if pair.b.shape().first() != pair.a.shape().last() => false,
                    None => weight.swapped_by_version(self.settings.version())?,
                };
                weight.place_all(pair, scaling, swapped).context(parameter)?
            }
            Some(weight) => weight.place_one(pair, scaling)?,
            None => {
                let whole = |name: String, pair: &Pair| {
                    Ok(Placed { delta: self.delta_of(&name, pair, scaling)?, name, expert: None })
                };
                let is_absent = !self.model.checkpoint.tensors.contains_key(&name);
                let Some(both) = halves(module).filter(|_| is_absent) else {
                    return Ok(vec![whole(name, pair)?]);
                };
                let half = |(index, half)| whole(format!("{half}.{parameter}"), &pair.half(index)?);
                return both.into_iter().enumerate().map(half).collect();
            }
        };
        ensure!(
            pair.magnitude.is_none() && pair.bias.is_none(),
            "DoRA and lora_bias cannot be merged into fused experts"
        );
        Ok(placed)
    }

    /// The delta of a weight that is no fused tensor of experts.
    fn delta_of(&self, name: &str, pair: &Pair, Scaling { rank, scale }: Scaling) -> Result<Delta> {
        let weight = self.weight(name)?;
        let (rows, rest) = (weight.shape()[0], &weight.shape()[1..]);
        let transposed = self.is_transposed(name, weight, pair)?;
        if transposed {
            pair.check_shapes(&[rank, rows], &[rest[0], rank], rank)?;
        } else {
            // In a convolution, A has the kernel and B a kernel of size 1.
            let ones = vec![1; rest.len() - 1];
            pair.check_shapes(&[&[rank], rest].concat(), &[&[rows, rank][..], &ones].concat(), rank)?;
        }
        let delta = Delta::new(as_matrix(&pair.b)?, as_matrix(&pair.a)?, scale);
        let mut delta = delta.transposed_if(transposed)?;
        if let Some(magnitudes) = &pair.magnitude {
            let (outputs, axis) = (pair.b.shape()[0], if transposed { 1 } else { 0 });
            ensure!(
                magnitudes.elements() == outputs,
                "lora_magnitude_vector is {magnitudes:?}, and the base needs [{outputs}]"
            );
            let so_far = [self.model.deltas.of(name, None), &[delta.clone()]].concat();
            let sum = kernel::merged(name, &as_matrix(weight)?, &so_far, DType::F32)?;
            delta.gain = Some(kernel::gain(sum, axis, magnitudes.reshape(vec![outputs])?));
        }
        Ok(delta)
    }

    /// Whether a weight is `[in, out]`, as an embedding's and a `Conv1D`'s are.
    fn is_transposed(&self, name: &str, weight: &Tensor, pair: &Pair) -> Result<bool> {
        let &[rows, columns] = weight.shape() else { return Ok(false) };
        let is_head = self.model.vocabulary.as_ref().is_some_and(|vocabulary| vocabulary.head == name);
        let is_linear = is_head || rows != columns && pair.b.shape().first() == Some(&rows);
        ensure!(
            pair.is_embedding || is_linear || self.has_conv1d || rows != columns || !self.settings.is_on("fan_in_fan_out"),
            "fan_in_fan_out is true in {FILE}, and nothing shows that the base stores the square {name} transposed";
            "if the base has linear layers and not transformers' Conv1D, set it to false"
        );
        Ok(pair.is_embedding || self.has_conv1d && !is_linear)
    }

    /// Adds `lora_B.bias`. The sum stays in f32 until the merge rounds it.
    fn add_bias(&mut self, name: &str, added: &Tensor, scale: f32) -> Result<()> {
        let Some(bias) = self.model.checkpoint.tensors.get(name) else {
            bail!("it has a lora_B.bias, and the base has no {name} to add that to"; "serve the adapter unmerged");
        };
        let shape = bias.shape().to_vec();
        ensure!(
            added.shape() == shape,
            "lora_B.bias has the shape {:?}, and {name} {shape:?}",
            added.shape()
        );
        let added = kernel::finite(added.to_f32()?).context("lora_B.bias")?;
        let sum: Vec<f32> =
            added.iter().zip(bias.to_f32()?).map(|(added, bias)| added.mul_add(scale, bias)).collect();
        self.model.set(name, Tensor::from_bytes(DType::F32, shape, bytemuck::cast_slice(&sum).to_vec())?);
        Ok(())
    }
}
