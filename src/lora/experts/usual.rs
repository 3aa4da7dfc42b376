//! transformers' usual names for experts, and the guess at their forms where no mapping states them.

use std::collections::BTreeSet;

use serde_json::json;

use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::error::Result;
use crate::mapping::{Library, Rule, Setting};
use crate::tensor::Tensor;

pub const GATE_UP: &str = "gate_up_proj";
pub const DOWN: &str = "down_proj";
/// One expert's gate and down projections, in both spellings.
const GATE_AND_DOWN: [(&str, &str); 2] = [("gate_proj", DOWN), ("w1", "w2")];

/// Whether a module is named as one of experts is.
pub fn holds_experts(module: &str) -> bool {
    module.ends_with("experts")
}

/// The path of one expert's projection, such as `mlp.experts.3.up_proj`.
pub struct ExpertPath<'a> {
    expert: &'a str,
    projection: &'a str,
}

impl<'a> ExpertPath<'a> {
    pub fn parse(path: &'a str) -> Option<Self> {
        let (expert, projection) = path.rsplit_once('.')?;
        let (module, number) = expert.rsplit_once('.')?;
        (holds_experts(module) && number.parse::<usize>().is_ok()).then_some(Self { expert, projection })
    }

    /// The path of the expert's down projection, if this is its gate.
    pub fn down_beside_gate(&self) -> Option<String> {
        let (_, down) = GATE_AND_DOWN.iter().find(|(gate, _)| *gate == self.projection)?;
        Some(format!("{}.{down}", self.expert))
    }
}

/// A rule of `usual.zoo` for each module that has the usual names.
pub fn rules(tensors: &Tensors) -> Result<Vec<Rule>> {
    let modules: BTreeSet<&str> =
        tensors.keys().filter_map(|name| Some(&name[..name.rfind("experts.")? + "experts".len()])).collect();
    if modules.is_empty() {
        return Ok(Vec::new());
    }
    let mut library = Library::default();
    library.add("usual", "usual.zoo", include_str!("usual.zoo"))?;
    let family = library.load("usual")?;
    let expand = |module| family.expand(&sizes(tensors, module)?, &Setting::default()).ok();
    Ok(modules.into_iter().filter_map(expand).flat_map(|layout| layout.rules).collect())
}

/// What `usual.zoo` reads, from the shapes of a module's tensors.
fn sizes(tensors: &Tensors, module: &str) -> Option<Config> {
    let tensor = |name: &str| tensors.get(&format!("{module}.{name}")).filter(|tensor| tensor.elements() > 0);
    let shape = |name: &str| tensor(name).map(Tensor::shape);
    let (experts, hidden, width, is_transposed) = match (shape(GATE_UP), shape(DOWN)) {
        (Some(gate_up), Some(&[experts, hidden, width])) if gate_up == [experts, 2 * width, hidden] => {
            (experts, hidden, width, false)
        }
        (Some(_), Some(&[experts, width, hidden])) => (experts, hidden, width, true),
        _ => {
            let down =
                |expert| GATE_AND_DOWN.iter().find_map(|(_, down)| shape(&format!("{expert}.{down}.weight")));
            let &[hidden, width] = down(0)? else { return None };
            ((0..).map_while(down).count(), hidden, width, false)
        }
    };
    // The one form in transformers that has biases also has gate and up in turns.
    let interleaved = is_transposed && shape(&format!("{GATE_UP}_bias")).is_some();
    let sizes = json!({"module": module, "experts": experts, "hidden": hidden, "width": width, "interleaved": interleaved});
    Config::parse(sizes.to_string().as_bytes()).ok()
}
