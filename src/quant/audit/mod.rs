//! Holds a checkpoint's declaration of its quantization against the tensors that it stores.
//!
//! zoo reads a weight by its tensors, but loaders build their layers from the declaration alone. Where
//! the two disagree, they fail or compute garbage. The checks are of the [`lists`] that say which
//! modules are quantized, of each weight's form under [`fp8`], [`compressed`]-tensors or the [`transposed`] containers, and of the
//! values of [`scales`].

mod compressed;
mod fp8;
mod lists;
mod scales;
mod transposed;

use indexmap::IndexMap;

pub use self::lists::{Module, Modules};
pub use self::scales::scale_faults;
use super::skip::is_compressed_tensors;
use super::{Declaration, Quantization, modelopt};
use crate::error::{Result, some_of};

/// Each disagreement, with the tensors that show it.
#[derive(Default)]
struct Faults(IndexMap<String, Vec<String>>);

impl Faults {
    fn add(&mut self, tensor: &str, fault: impl Into<String>) {
        self.0.entry(fault.into()).or_default().push(tensor.into());
    }

    fn into_lines(self) -> Vec<String> {
        self.0.into_iter().map(|(fault, tensors)| format!("{}: {fault}", some_of(tensors))).collect()
    }
}

/// The ways in which a declaration disagrees with the names, types and shapes of the tensors.
pub fn disagreements(
    declaration: &Declaration,
    quantization: Option<&Quantization>,
    modules: &Modules,
) -> Result<Vec<String>> {
    let subject = declaration.subject;
    let quantization = match quantization {
        None if subject.is_empty() => return Ok(Vec::new()),
        None => return Ok(vec![format!("{subject} declares a quantization, but no weight is quantized")]),
        Some(_) if subject.is_empty() => {
            return Ok(vec!["weights are quantized, but config.json has no quantization_config".into()]);
        }
        Some(quantization) => quantization,
    };
    let mut faults = Faults::default();
    let block = &declaration.block;
    if is_compressed_tensors(block) {
        lists::check(quantization, modules, &mut faults)?;
        compressed::check(quantization, modules, &mut faults)?;
    } else if block["quant_method"] == "awq" || block["quant_method"] == "gptq" {
        transposed::check(quantization, &mut faults);
    } else if !quantization.weights.is_empty() && block["quant_algo"] != modelopt::MIXED {
        lists::check(quantization, modules, &mut faults)?;
        fp8::check(quantization, &mut faults);
    }
    Ok(faults.into_lines())
}

/// Only the quantized weights that the skip list has.
pub fn wrongly_skipped(quantization: &Quantization) -> Result<Vec<String>> {
    let mut faults = Faults::default();
    lists::check(quantization, &Modules::default(), &mut faults)?;
    Ok(faults.into_lines())
}
