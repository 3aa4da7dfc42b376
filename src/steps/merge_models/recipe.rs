//! Which models to merge and how, in the form of mergekit's files.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::method::{Conventions, Method};
use super::parameters::Parameters;
use crate::error::{AddContext, Result, bail, ensure};
use crate::open::parse_run_config;
use crate::steps::cut::MOST_LAYERS;
use crate::tensor::DType;

/// Each model takes a buffer on every thread.
const MOST_MODELS: usize = 256;
/// Keys of mergekit's that zoo refuses, with the way out.
const NOT_IMPLEMENTED: [(&str, &str); 5] = [
    ("modules", "use models or slices"),
    ("tokenizer", "leave it out: the models must have the same tokens, and the result has the base's files"),
    (
        "tokenizer_source",
        "leave it out: the models must have the same tokens, and the result has the base's files",
    ),
    ("chat_template", "leave it out, and copy the template into the result"),
    ("residual_weight", "leave it out"),
];

/// A merge of whole models: a method, the models, and their parameters. It has the fields of mergekit's files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MergeRecipe {
    pub(crate) merge_method: Method,
    #[serde(default)]
    pub(crate) base_model: Option<PathBuf>,
    #[serde(default)]
    pub(crate) models: Vec<Input>,
    #[serde(default)]
    pub(crate) slices: Vec<Slice>,
    #[serde(default)]
    pub(crate) parameters: Parameters,
    #[serde(default)]
    dtype: Option<String>,
    #[serde(default)]
    out_dtype: Option<String>,
    // The rest are zoo's own.
    #[serde(default)]
    pub(crate) seed: u64,
    #[serde(default)]
    pub(crate) conventions: Conventions,
    /// The settings in which the models may differ, and perhaps `tokenizer`.
    #[serde(default)]
    pub(crate) allow: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub model: PathBuf,
    /// In a slice: its first layer, and the one after its last.
    #[serde(default)]
    pub layer_range: Option<[usize; 2]>,
    #[serde(default)]
    pub parameters: Parameters,
}

/// Some consecutive layers of the result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slice {
    pub sources: Vec<Input>,
    #[serde(default)]
    pub base_model: Option<PathBuf>,
    #[serde(default)]
    pub parameters: Parameters,
}

/// Whether two paths, or Hub ids, name one model.
pub fn is_same(a: &Path, b: &Path) -> bool {
    a == b || a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

impl Slice {
    /// Its base among its sources.
    pub(super) fn base(&self) -> Option<usize> {
        self.sources
            .iter()
            .position(|source| self.base_model.as_ref().is_some_and(|it| is_same(it, &source.model)))
    }
}

impl MergeRecipe {
    pub(crate) fn new(merge_method: Method) -> Self {
        Self {
            merge_method,
            base_model: None,
            models: Vec::new(),
            slices: Vec::new(),
            parameters: Parameters::default(),
            dtype: None,
            out_dtype: None,
            seed: 0,
            conventions: Conventions::default(),
            allow: Vec::new(),
        }
    }

    /// Reads a file of mergekit's. What zoo does not implement is an error.
    pub fn from_yaml(text: &[u8]) -> Result<Self> {
        let mut stated: Value = parse_run_config(text)?;
        let Some(keys) = stated.as_object_mut() else {
            bail!("expected a recipe, with merge_method and models")
        };
        // These change nothing.
        keys.retain(|key, value| key != "name" && !(key == "tokenizer_source" && value == "base"));
        tidy(&mut stated)?;
        let recipe: Self = serde_json::from_value(stated)?;
        recipe.check().map(|()| recipe)
    }

    /// The model whose config and side files the result has, and so the source of its job: the base, or the first.
    pub fn source(&self) -> &Path {
        let first = self.all_inputs().next().map(|input| input.model.as_path());
        self.base_model.as_deref().or(first).unwrap_or(Path::new(""))
    }

    pub(super) fn all_inputs(&self) -> impl Iterator<Item = &Input> {
        self.models.iter().chain(self.slices.iter().flat_map(|slice| &slice.sources))
    }

    pub(super) fn all_parameters(&self) -> impl Iterator<Item = &Parameters> {
        let of_slices = self.slices.iter().map(|slice| &slice.parameters);
        self.all_inputs().map(|input| &input.parameters).chain(of_slices).chain([&self.parameters])
    }

    pub(crate) fn paths_mut(&mut self) -> Vec<&mut PathBuf> {
        let mut paths = Vec::from_iter(self.models.iter_mut().map(|input| &mut input.model));
        for slice in &mut self.slices {
            paths.extend(slice.sources.iter_mut().map(|input| &mut input.model).chain(&mut slice.base_model));
        }
        paths.extend(&mut self.base_model);
        paths
    }

    /// What the result is stored as, if the recipe says. Sums are in f32 whatever it says.
    pub(crate) fn dtype(&self) -> Option<DType> {
        self.out_dtype.as_deref().or(self.dtype.as_deref()).and_then(float_named)
    }

    /// Each slice with its base. A list of models is one slice of all layers, and the base is one of its sources.
    pub(super) fn all_slices(&self) -> Vec<Slice> {
        let mut slices = self.slices.clone();
        slices.extend(
            (!self.models.is_empty()).then(|| Slice { sources: self.models.clone(), ..Slice::default() }),
        );
        for slice in &mut slices {
            slice.base_model = slice.base_model.take().or(self.base_model.clone());
            if let (Some(model), None, true) = (&slice.base_model, slice.base(), self.slices.is_empty()) {
                slice.sources.push(Input { model: model.clone(), ..Input::default() });
            }
        }
        slices
    }

    /// Finds what is wrong before any model is opened.
    pub(crate) fn check(&self) -> Result<()> {
        let method = self.merge_method;
        ensure!(self.models.is_empty() != self.slices.is_empty(), "a recipe needs either models or slices");
        ensure!(self.models.iter().all(|it| it.layer_range.is_none()), "layer_range belongs in slices");
        ensure!(
            self.conventions != Conventions::Paddle || method.is_in_paddle(),
            "PaddleFormers has no {method}"
        );
        for name in self.dtype.iter().chain(&self.out_dtype) {
            ensure!(float_named(name).is_some(), "zoo does not implement the dtype {name:?}"; "use bfloat16, float16 or float32");
        }
        for Input { model, .. } in self.all_inputs() {
            ensure!(
                model.exists() || !model.to_string_lossy().contains('+'),
                "zoo does not implement a model with a LoRA adapter, as {}", model.display();
                "merge the adapter first, with `zoo merge lora`"
            );
        }
        let mut layers = 0usize;
        for (index, slice) in self.all_slices().iter().enumerate() {
            match self.slices.is_empty() {
                true => self.check_sources(slice)?,
                false => {
                    let checked = self.check_sources(slice).and_then(|()| length_of(slice));
                    layers = layers.saturating_add(checked.context(format!("slice {}", index + 1))?);
                }
            }
        }
        ensure!(layers <= MOST_LAYERS, "the slices have more layers than the limit of {MOST_LAYERS}");
        Ok(())
    }

    fn check_sources(&self, slice: &Slice) -> Result<()> {
        let (method, count, has_base) = (self.merge_method, slice.sources.len(), slice.base().is_some());
        ensure!(count <= MOST_MODELS, "it has more models than the limit of {MOST_MODELS}");
        let is_optional =
            self.conventions == Conventions::Paddle || matches!(method, Method::Linear | Method::Passthrough);
        ensure!(has_base || is_optional, "{method} needs a base among its models"; "name the model that the others were trained from");
        let terms = count - usize::from(has_base && method.subtracts_base(self.conventions));
        let (fits, needed) = match method {
            Method::Passthrough => (terms == 1, "one model"),
            Method::Slerp => (terms == 2, "two models"),
            Method::ModelStock => (terms >= 2, "at least two models beside the base"),
            // A slice of the base alone keeps those layers.
            _ => (terms > 0 || (has_base && !self.slices.is_empty()), "a model beside the base"),
        };
        ensure!(fits, "{method} takes {needed}, and has {terms}");
        Ok(())
    }
}

fn float_named(name: &str) -> Option<DType> {
    DType::from_torch_name(name.trim_start_matches("torch."))
        .filter(|it| [DType::BF16, DType::F16, DType::F32].contains(it))
}

fn length_of(slice: &Slice) -> Result<usize> {
    let length = |source: &Input| source.layer_range.and_then(|[first, end]| end.checked_sub(first));
    let lengths: Option<Vec<usize>> = slice.sources.iter().map(length).collect();
    let lengths =
        lengths.filter(|all| !all.contains(&0)).context("each source needs a layer_range, such as [0, 8]")?;
    ensure!(
        lengths.iter().all(|it| *it == lengths[0]),
        "its sources have different numbers of layers: {lengths:?}"
    );
    Ok(lengths[0])
}

/// Takes out the keys that have no value, and refuses those that zoo does not implement.
fn tidy(value: &mut Value) -> Result<()> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(tidy),
        Value::Object(keys) => {
            keys.retain(|_, value| !value.is_null());
            if let Some((key, way_out)) = NOT_IMPLEMENTED.iter().find(|(key, _)| keys.contains_key(*key)) {
                bail!("zoo does not implement {key}"; "{way_out}");
            }
            for key in ["model", "base_model"].into_iter().filter(|key| keys.contains_key(*key)) {
                ensure!(keys[key].is_string(), "{key} must be a path or a Hub id, and is {}", keys[key]);
            }
            keys.values_mut().try_for_each(tidy)
        }
        _ => Ok(()),
    }
}
