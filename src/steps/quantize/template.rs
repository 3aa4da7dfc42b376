//! A quantized release, as the template for quantizing another model like it.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use crate::error::{Result, bail, ensure};
use crate::mapping::{Kind, Layout, Role, Section, unnumbered};
use crate::open::Model;
use crate::quant::{Asked, Codec, Container, Int4, Loaders, Method, Quantization, Scheme, Strategy};
use crate::tensor::DType;

/// A tensor's section and the end of its name, which prefixes such as `language_model.` do not change.
type Place = (Section, String);

#[derive(Clone, Debug)]
pub struct Template {
    /// With the static scales that the release has.
    pub scheme: Scheme,
    /// That of the routed experts, where an FP8 release has them in MXFP4.
    pub experts: Option<Scheme>,
    /// Its `input_activations`, where those need no calibration.
    pub inputs: Option<Value>,
    pub layers: usize,
    pub notes: Vec<String>,
    is_quantized: HashMap<Place, bool>,
    /// By places without their numbers: how many more are quantized than are not.
    majority: HashMap<Place, isize>,
}

impl Template {
    pub fn of(release: &Model) -> Result<Self> {
        let Some(quantization) = release.quantization.as_ref().filter(|it| !it.weights.is_empty()) else {
            bail!("it has no quantized weights"; "name a quantized release");
        };
        let mut notes = Vec::new();
        let experts = quantization.weights.values().find_map(|weight| weight.scheme.filter(is_fp4_in_fp8));
        notes.extend(experts.map(|scheme| format!("of those, the routed experts become {scheme}")));
        let mut scheme = scheme_of(quantization, &mut notes)?;
        if quantization.declared_weights().count() < quantization.weights.len() {
            notes.push("the release has a table in FP8, which zoo only reads: here it stays as it is".into());
        }
        let has_scale = |leaves: &[&str]| {
            quantization.extras.keys().any(|name| leaves.iter().any(|leaf| name.ends_with(leaf)))
        };
        scheme.static_inputs = has_scale(&[".input_scale", ".input_global_scale", ".activation_scale"]);
        scheme.kv_cache = has_scale(&[".k_scale"]);
        let declared = quantization.declared_inputs();
        ensure!(
            declared.iter().all(|inputs| *inputs == declared[0]),
            "its layers' inputs have several schemes"
        );
        let is_compressed_tensors = scheme.container == Container::CompressedTensors;
        let inputs = declared.first().filter(|_| is_compressed_tensors && !scheme.static_inputs);

        let layout = &release.mapped()?.layout;
        let (kinds, tensors) = (layout.kinds(), &release.checkpoint.tensors);
        let rules = |names: &mut dyn Iterator<Item = &String>| -> BTreeSet<usize> {
            names.filter_map(|name| Some(kinds.get(name)?.rule)).collect()
        };
        let (present, quantized) = (rules(&mut tensors.keys()), rules(&mut quantization.weights.keys()));
        let (mut is_quantized, mut majority) = (HashMap::new(), HashMap::new());
        for (name, kind) in kinds.iter().filter(|(_, kind)| present.contains(&kind.rule)) {
            // A name that is not stored belongs to another form, as split experts do beside stacked ones.
            let is = match tensors.contains_key(name) {
                true => quantization.weights.contains_key(name),
                false => quantized.contains(&kind.rule),
            };
            is_quantized.insert((kind.section, ending(name).to_owned()), is);
            *majority.entry((kind.section, unnumbered(ending(name)))).or_default() += if is { 1 } else { -1 };
        }
        let (inputs, layers) = (inputs.map(|inputs| (*inputs).clone()), layout.pipeline_layers());
        Ok(Self { scheme, experts, inputs, layers, notes, is_quantized, majority })
    }

    /// For a model whose `quantization_config` is all that there is of the release.
    pub fn of_config(asked: &Asked, layout: &Layout, loaders: &Loaders) -> Self {
        let is_quantized = |(name, kind): (String, Kind)| {
            let is_usual = matches!(kind.role, Role::Linear | Role::Expert) && !kind.section.is_tower();
            ((kind.section, ending(&name).to_owned()), is_usual && asked.quantizes(&name, loaders))
        };
        Self {
            scheme: asked.scheme,
            experts: None,
            inputs: None,
            layers: layout.pipeline_layers(),
            notes: Vec::new(),
            is_quantized: layout.kinds().into_iter().map(is_quantized).collect(),
            majority: HashMap::new(),
        }
    }

    /// Whether the release quantizes this tensor, or else most of its like. `None` if it has no such tensor.
    pub fn quantizes(&self, section: Section, name: &str) -> Option<bool> {
        let by_majority = || self.majority.get(&(section, unnumbered(ending(name)))).map(|lead| *lead > 0);
        self.is_quantized.get(&(section, ending(name).to_owned())).copied().or_else(by_majority)
    }
}

/// From the layer's number on, or else from the module's own name.
fn ending(name: &str) -> &str {
    let dots: Vec<usize> = name.match_indices('.').map(|(at, _)| at + 1).collect();
    let numbered = dots.iter().find(|&&at| name[at..].starts_with(|c: char| c.is_ascii_digit()));
    &name[numbered.or(dots.iter().nth_back(1)).copied().unwrap_or(0)..]
}

fn is_fp4_in_fp8(scheme: &Scheme) -> bool {
    scheme.container == Container::Fp8 && matches!(scheme.codec, Codec::Mxfp4 { .. })
}

/// The one scheme of all weights but such experts.
fn scheme_of(quantization: &Quantization, notes: &mut Vec<String>) -> Result<Scheme> {
    let schemes = quantization.declared_weights().map(|(_, weight)| weight.scheme);
    let mut schemes = schemes.filter(|scheme| !scheme.as_ref().is_some_and(is_fp4_in_fp8));
    let first = schemes.next().flatten();
    let Some(mut scheme) = first.filter(|_| schemes.all(|scheme| scheme == first)) else {
        bail!("zoo does not write its form, {}", quantization.describe(); "choose a format by its option");
    };
    let is_written = match scheme.container {
        Container::Fp8 => scheme.codec.strategy() != Strategy::Channel,
        container => matches!(container, Container::CompressedTensors | Container::Blocks),
    };
    if !is_written {
        notes.push(format!(
            "the release is {}, and this is the same as compressed-tensors",
            quantization.describe()
        ));
        scheme.container = Container::CompressedTensors;
    }
    // slime states a weight's shape in I32, and compressed-tensors in I64. Each has its own grid.
    let mut parts =
        quantization.declared_weights().take(1).flat_map(|(_, weight)| weight.parts().into_values());
    let is_slimes = is_written && parts.all(|part| part.dtype() != DType::I64);
    if let Codec::Int4(int4) = scheme.codec
        && quantization.method().is_none()
        && !is_slimes
    {
        scheme.codec = Codec::Int4(Int4 { method: Method::Minmax, ..int4 });
    }
    Ok(scheme)
}
