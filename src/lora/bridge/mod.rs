//! Megatron-Bridge's adapters, restated as PEFT's by the family's mapping.
//!
//! A rule moves a weight's rows and its columns apart from each other. So the rows of `B` go where
//! the weight's rows go, and the columns of `A` where its columns go. The [`Reader`] takes one module's
//! factors out of the checkpoint, a [`FusedWeight`] moves them, and [`peft`] gives them PEFT's keys.

mod biases;
mod factors;
mod peft;
mod reader;
mod weight;

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;

pub use self::biases::include_biases;
pub use self::peft::complete_experts;
use self::reader::Reader;
use self::weight::FusedWeight;
use super::Adapter;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Result};
use crate::mapping::{FormChoice, Layout, Role};

/// Stands between the wrapped module's key and the adapter's own.
pub const MARK: &str = ".adapter.";

/// What the training run's configuration says.
#[derive(Debug)]
pub struct Run {
    pub alpha: f64,
    pub tp: usize,
    pub expert_tp: usize,
    /// `dim`, if it is given.
    pub rank: Option<usize>,
    /// `normalize_moe_lora`: experts have a smaller rank.
    pub shrinks_experts: bool,
    /// The name of the adapter's class, if it is given.
    pub class: Option<String>,
    /// The last level of each entry of `target_modules`. Empty if they do not settle which modules are meant.
    pub targets: Vec<String>,
    pub warnings: Vec<String>,
}

/// How many of the checkpoint's tensors have a place in a layout.
pub fn fit(tensors: &Tensors, layout: &Layout) -> usize {
    let modules: BTreeSet<String> =
        FusedWeight::all(layout).into_iter().map(|weight| weight.module).collect();
    let has_place = |key: &&String| key.split_once(MARK).is_some_and(|(module, _)| modules.contains(module));
    tensors.keys().filter(has_place).count()
}

/// The adapter for the Hugging Face model whose experts are stored as in `base`.
pub fn to_peft(name: &str, tensors: &Tensors, run: &Run, layout: &Layout, base: &Tensors) -> Result<Adapter> {
    let (biases, tensors) = biases::split(tensors, layout);
    let mut reader = Reader::new(&tensors, run);
    let (mut factors, mut routers, mut stacked) = (BTreeMap::new(), BTreeSet::new(), IndexSet::new());
    for weight in FusedWeight::all(layout) {
        let named = weight.restate(&mut reader, base).context(&weight.module)?;
        if weight.rule.role == Role::Router {
            routers.extend(named.keys().cloned());
        }
        if named.values().any(|factors| factors.a.shape().len() == 3) {
            let forms = [weight.rule.hf_form(FormChoice::Like(base))].into_iter().chain(&weight.rule.hf);
            stacked.extend(forms.flat_map(|form| &form.slots).map(|slot| slot.name(0)));
        }
        factors.extend(named);
    }
    reader.finish()?;
    let adapter = peft::adapter(name, &factors, &routers, Vec::from_iter(stacked))?;
    let beside = biases::changed(&biases, layout, base, &routers)?;
    Ok(Adapter { beside, warnings: run.warnings.clone(), ..adapter })
}
