//! The LoRA of a diffusion model, restated as a PEFT adapter.
//!
//! It is one file, in which each trainer has its own *spelling*. A key is a prefix, a module and an ending:
//! `diffusion_model.` `transformer_blocks.0.attn.to_q` `.lora_down.weight`. After `lora_unet_`, the module is
//! *flat*, with underscores for its dots.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use serde_json::{Value, json};

use super::Adapter;
use super::keys::ROOT;
use crate::checkpoint::{Tensors, module_of};
use crate::config::{Object, parse_json};
use crate::error::{AddContext, Result, bail, counted, ensure, some_of};
use crate::mapping::Layout;
use crate::tensor::Tensor;

/// How diffusers starts the keys of a pipeline's transformer, and those of its settings.
const COMPONENT: &str = "transformer.";
const PREFIXES: [&str; 5] = [COMPONENT, "diffusion_model.", "model.diffusion_model.", ROOT, ""];
const FLAT_PREFIX: &str = "lora_unet_";
/// The entry of the header in which diffusers keeps PEFT's config.
const METADATA: &str = "lora_adapter_metadata";
/// How LyCORIS starts its modules, and the tensors of LoKr, LoHa, OFT and (IA)^3.
const LYCORIS: [&str; 6] = ["lycoris_", "lokr_", "hada_", "oft_blocks", "oft_diag", "on_input"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Down,
    Up,
    Alpha,
    /// PEFT's `lora_bias`.
    UpBias,
    /// PEFT's DoRA. The `dora_scale` of other trainers does not say which axis it normalises.
    Magnitude,
}

/// The first ending of a part is PEFT's.
const ENDINGS: [(&str, Part); 12] = [
    (".lora_A.weight", Part::Down),
    (".lora_B.weight", Part::Up),
    (".lora_A.default.weight", Part::Down),
    (".lora_B.default.weight", Part::Up),
    (".lora_down.weight", Part::Down),
    (".lora_up.weight", Part::Up),
    (".lora.down.weight", Part::Down),
    (".lora.up.weight", Part::Up),
    (".alpha", Part::Alpha),
    (".lora_B.bias", Part::UpBias),
    (".lora_magnitude_vector", Part::Magnitude),
    (".lora_magnitude_vector.weight", Part::Magnitude),
];

/// A LoRA as it was saved.
pub struct LoraFile {
    pub tensors: Tensors,
    /// The `__metadata__` of its header.
    pub header: BTreeMap<String, String>,
    /// The `adapter_config.json` in its folder, if there is one.
    pub beside: Option<Object>,
}

/// What a file has for one module: each part with its key.
type Parts<'a> = BTreeMap<Part, (&'a str, &'a Tensor)>;

/// A matrix that a LoRA may name.
struct Matrix {
    columns: usize,
    /// The base's modules that it holds, each with its rows. A fused one has several.
    modules: Vec<(String, Range<usize>)>,
}

/// The matrices of a base, under its own names and under those of its single file.
struct Matrices {
    by_path: HashMap<String, Matrix>,
    /// Underscores cannot be turned back into dots by a rule, since names have underscores too.
    by_flat_path: HashMap<String, Vec<String>>,
}

impl Matrices {
    fn of(base: &Tensors, layout: Option<&Layout>) -> Self {
        let mut by_path = HashMap::new();
        for (name, tensor) in base {
            if let (Some(module), &[rows, columns]) = (name.strip_suffix(".weight"), tensor.shape()) {
                by_path
                    .insert(module.to_owned(), Matrix { columns, modules: vec![(module.into(), 0..rows)] });
            }
        }
        for (fused, parts) in layout.into_iter().flat_map(Layout::fused_by_rows) {
            let modules: Vec<_> =
                parts.into_iter().map(|(name, rows)| (module_of(&name).to_owned(), rows)).collect();
            if let Some(&Matrix { columns, .. }) = by_path.get(&modules[0].0) {
                by_path.insert(module_of(&fused).to_owned(), Matrix { columns, modules });
            }
        }
        let mut by_flat_path = HashMap::<_, Vec<_>>::new();
        for path in by_path.keys() {
            by_flat_path.entry(path.replace('.', "_")).or_default().push(path.clone());
        }
        Self { by_path, by_flat_path }
    }

    /// The path of the matrix that a key means, without its ending.
    fn find(&self, spelled: &str) -> Option<&str> {
        if let Some(flat) = spelled.strip_prefix(FLAT_PREFIX) {
            let [only] = self.by_flat_path.get(flat)?.as_slice() else { return None };
            return Some(only);
        }
        let known = |prefix: &&str| self.by_path.get_key_value(spelled.strip_prefix(prefix)?);
        PREFIXES.iter().find_map(known).map(|(path, _)| path.as_str())
    }

    /// Gives every key a module, or fails.
    fn sort<'a>(&'a self, tensors: &'a Tensors) -> Result<BTreeMap<&'a str, Parts<'a>>> {
        let is_lycoris =
            |key: &&String| key.split('.').any(|word| LYCORIS.iter().any(|it| word.starts_with(it)));
        if let Some(key) = tensors.keys().find(is_lycoris) {
            bail!("it is a LyCORIS adapter ({key}), and zoo merges only LoRA"; "merge it with LyCORIS or ComfyUI");
        }
        let (mut modules, mut unknown, mut homeless) = (BTreeMap::<_, Parts>::new(), Vec::new(), Vec::new());
        for (key, tensor) in tensors {
            let split = ENDINGS.iter().find_map(|(ending, part)| Some((key.strip_suffix(ending)?, *part)));
            match split.map(|(spelled, part)| (self.find(spelled), part)) {
                None => unknown.push(key),
                Some((None, _)) => homeless.push(key),
                Some((Some(path), part)) => {
                    if let Some((other, _)) = modules.entry(path).or_default().insert(part, (key, tensor)) {
                        bail!("{other} and {key} are the same tensor of {path}"; "save one adapter at a time");
                    }
                }
            }
        }
        ensure!(
            unknown.is_empty(),
            "it has tensors that are no part of a plain LoRA, and that zoo cannot apply: {}", some_of(unknown);
            "merge it with the program that trained it"
        );
        ensure!(
            homeless.is_empty(),
            "no matrix of the base matches {}", some_of(homeless);
            "check that this is the base it was trained on; zoo merges only into the transformer"
        );
        ensure!(!modules.is_empty(), "it holds no tensors");
        Ok(modules)
    }
}

impl Matrix {
    /// The rank of factors that fit it.
    fn rank_of(&self, parts: &Parts) -> Result<usize> {
        let (Some((key, down)), Some((_, up))) = (parts.get(&Part::Down), parts.get(&Part::Up)) else {
            bail!("it has {}, and not both of the factors", some_of(parts.values().map(|(key, _)| key)));
        };
        let rows = self.modules.iter().map(|(_, rows)| rows.len()).sum();
        let rank = down.shape().first().copied().unwrap_or(0);
        ensure!(
            rank > 0 && down.shape() == [rank, self.columns] && up.shape() == [rows, rank],
            "{key} and its partner have the shapes {:?} and {:?}, and the base's matrix is {:?}",
            down.shape(), up.shape(), [rows, self.columns];
            "check that this is the base it was trained on"
        );
        Ok(rank)
    }
}

impl LoraFile {
    /// The same change under PEFT's keys, with a config that gives each module its scale.
    pub fn restate(&self, base: &Tensors, layout: Option<&Layout>) -> Result<Adapter> {
        let matrices = Matrices::of(base, layout);
        let modules = matrices.sort(&self.tensors)?;
        let has = |part: Part| modules.values().any(|parts| parts.contains_key(&part));
        let mut adapter = Adapter::default();
        let stated = self.stated_config(has(Part::Alpha), &mut adapter.notes)?;
        let shared_alpha = self.shared_alpha()?.filter(|_| stated.is_none() && !has(Part::Alpha));
        adapter.notes.extend(shared_alpha.map(|alpha| format!("its header gives the alpha, {alpha}")));
        ensure!(
            stated.is_some() || shared_alpha.is_some() || has(Part::Alpha) || !self.tensors.keys().any(|key| key.starts_with(ROOT)),
            "it has PEFT's keys, and nothing gives its alpha"; "put its adapter_config.json beside it"
        );

        let (mut ranks, mut alphas, mut without_alpha) = (Object::new(), Object::new(), 0);
        for (path, parts) in &modules {
            let matrix = &matrices.by_path[*path];
            let rank = matrix.rank_of(parts).context(path)?;
            let own =
                parts.get(&Part::Alpha).map(|(key, tensor)| number_in(tensor).context(key)).transpose()?;
            let alpha = own.or(shared_alpha);
            without_alpha += usize::from(alpha.is_none());
            ensure!(
                matrix.modules.len() == 1 || !stated.as_ref().is_some_and(has_patterns),
                "its settings have patterns of modules, which would not match the parts of the fused {path}"
            );
            for (module, rows) in &matrix.modules {
                ensure!(
                    ranks.insert(pattern(module), rank.into()).is_none(),
                    "it has two pairs of factors for {module}"
                );
                alphas.insert(pattern(module), alpha.unwrap_or(rank as f64).into());
                adapter.tensors.extend(under_peft_keys(module, parts, rows.clone()).context(path)?);
            }
        }
        adapter.config = match stated {
            // The keys say which modules have factors, and a fused one has other names by now.
            Some(mut config) => {
                if modules.keys().any(|path| matrices.by_path[*path].modules.len() > 1) {
                    config.remove("target_modules");
                }
                config.entry("peft_type").or_insert("LORA".into());
                config
            }
            None => {
                ensure!(
                    alphas.values().any(|alpha| *alpha != 0.0),
                    "every alpha is 0, so it would change nothing"
                );
                if without_alpha > 0 {
                    let modules = counted(without_alpha, "module");
                    adapter
                        .notes
                        .push(format!("it states no alpha for {modules}, whose scale is therefore 1"));
                }
                let config = json!({
                    "peft_type": "LORA", "r": 1, "lora_alpha": 1, "rank_pattern": ranks, "alpha_pattern": alphas,
                    "use_dora": has(Part::Magnitude), "lora_bias": has(Part::UpBias),
                });
                serde_json::from_value(config)?
            }
        };
        Ok(adapter)
    }

    /// PEFT's config, from the header or else from the file beside it.
    fn stated_config(&self, has_alphas: bool, notes: &mut Vec<String>) -> Result<Option<Object>> {
        let Some(text) = self.header.get(METADATA) else {
            // What the file itself says comes first: its neighbour may belong to another.
            let beside =
                self.beside.clone().filter(|_| !has_alphas && matches!(self.shared_alpha(), Ok(None)));
            notes
                .extend(beside.is_some().then(|| "the adapter_config.json beside it gives its scale".into()));
            return Ok(beside);
        };
        ensure!(
            !has_alphas,
            "both its {METADATA} and its tensors give an alpha, and programs differ in which they apply";
            "take one of them out"
        );
        let Value::Object(all) = parse_json(text.as_bytes()).context(METADATA)? else {
            bail!("{METADATA}: expected a JSON object");
        };
        // A pipeline saves each component's settings under its name, and a model saves its own bare.
        let is_of_a_pipeline = all.keys().any(|key| key.starts_with(COMPONENT));
        let prefix = if is_of_a_pipeline { COMPONENT } else { "" };
        let own = |(key, value): (String, Value)| Some((key.strip_prefix(prefix)?.to_owned(), value));
        Ok(Some(all.into_iter().filter_map(own).collect()))
    }

    /// miles writes one alpha for all modules into the header, beside the rank.
    fn shared_alpha(&self) -> Result<Option<f64>> {
        let text = self.header.get("lora_alpha").filter(|_| self.header.contains_key("lora_rank"));
        let parse = |text: &String| text.parse().ok().filter(|alpha: &f64| alpha.is_finite());
        text.map(|text| parse(text).with_context(|| format!("its header has the lora_alpha {text:.40}")))
            .transpose()
    }
}

fn has_patterns(config: &Object) -> bool {
    ["rank_pattern", "alpha_pattern"].iter().any(|key| config.get(*key).is_some_and(super::config::is_set))
}

/// A key of `rank_pattern` that matches this module alone.
fn pattern(module: &str) -> String {
    format!("^{}", regex::escape(module))
}

/// Some trainers store the alpha as an integer.
fn number_in(tensor: &Tensor) -> Result<f64> {
    ensure!(tensor.elements() == 1, "it is {tensor:?}, and an alpha is one number");
    let number =
        if tensor.dtype().is_index() { tensor.to_indices()?[0] as f64 } else { tensor.to_f32()?[0].into() };
    ensure!(number.is_finite(), "it is {number}");
    Ok(number)
}

/// The tensors for one of the base's modules, which has these `rows` of the matrix that was trained.
fn under_peft_keys(module: &str, parts: &Parts, rows: Range<usize>) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    let outputs = parts[&Part::Up].1.shape()[0];
    for (part, &(key, tensor)) in parts.iter().filter(|(part, _)| **part != Part::Alpha) {
        let is_shared = *part == Part::Down;
        ensure!(
            is_shared || tensor.shape().first() == Some(&outputs),
            "{key} is {tensor:?}, and needs {outputs} rows"
        );
        let own = if is_shared { tensor.clone() } else { tensor.slice(0, rows.clone())? };
        let ending = ENDINGS.iter().find(|(_, known)| known == part).map_or("", |(ending, _)| ending);
        tensors.insert(format!("{ROOT}{module}{ending}"), own);
    }
    Ok(tensors)
}
