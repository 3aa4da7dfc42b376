//! Megatron's `--ckpt-format fsdp_dtensor`: a plain PyTorch distributed checkpoint of Megatron's modules.
//!
//! Its tensors are whole, and have the names that they have in memory. So it is read as the
//! [per-rank files](super::legacy) of a run with one rank. Only fused parameters differ: each is saved in
//! parts, such as `linear_fc1.weight_w` for the gate and `linear_fc1.weight_v` for up.

use serde_json::Value;

use super::Saved;
use super::dcp::Metadata;
use super::legacy::{FilePosition, ParallelSizes, Rank, Ranks, StateDict};
use crate::checkpoint::{Tensors, leaf_of, module_of};
use crate::config::{Object, as_integer};
use crate::error::{AddContext, Error, Result, ensure};
use crate::tensor::Tensor;

/// The endings of a fused parameter's parts, in the order in which it holds them: those of a gated MLP,
/// and those of Gated DeltaNet's projection and convolution.
const PARTS: [&[&str]; 3] =
    [&["_w", "_v"], &[".query", ".key", ".value", ".z", ".beta", ".alpha"], &[".query", ".key", ".value"]];
/// The modules that have such parameters.
const FUSED: [&str; 3] = ["linear_fc1", "in_proj", "conv1d"];

/// Whether the state dict of a distributed checkpoint is Megatron's.
pub fn is_megatrons(tensors: &Tensors) -> bool {
    tensors.keys().any(|key| key.ends_with("embedding.word_embeddings.weight"))
        && tensors.keys().any(|key| key.contains("decoder.layers."))
}

/// The state dict as that of a run's only rank. Megatron-Bridge saves no `args`, but a `run_config`.
pub fn as_one_rank(saved: Saved, run_config: Option<Object>) -> Result<Ranks> {
    let metadata = Metadata::read(&saved.dir)?;
    let mut index = metadata.index()?;
    let args = match index.has("args").then(|| index.take_object("args")?.root().to_json()).transpose()? {
        Some(Value::Object(args)) => Some(args),
        _ => None,
    };
    let iteration = index.has("iteration").then(|| index.take_object("iteration")).transpose()?;
    let iteration = iteration.and_then(|object| object.root().size()).map(|number| number as u64);

    let tensors = saved.tensors.into_iter().map(|(key, tensor)| (name_in_memory(&key), tensor)).collect();
    check_unsplit(&tensors, args.as_ref().or(run_config.as_ref()))?;
    let chunk = StateDict { tensors: fused(tensors)?, ..StateDict::default() };
    Ok(Ranks {
        grid: ParallelSizes { tp: 1, pp: 1, ep: 1, etp: 1 },
        ranks: vec![Rank { position: FilePosition { pp: 0, ep: 0, tp: 0 }, chunks: vec![chunk] }],
        args,
        iteration,
        training_state_bytes: saved.training_state_bytes,
        dir: saved.dir,
    })
}

/// Without the wrappers' prefixes. The format keeps the older name of the module in an MTP layer, which a
/// `HybridModel` has nowhere else.
fn name_in_memory(key: &str) -> String {
    let name = key.strip_prefix("model.").unwrap_or(key).trim_start_matches("module.");
    name.replace(".transformer_layer.layers.", ".mtp_model_layer.layers.")
}

/// A fused parameter that was saved in one piece has its rows rank by rank, and nothing records that order.
fn check_unsplit(tensors: &Tensors, args: Option<&Object>) -> Result<()> {
    let size = |kind: &str| as_integer(args?.get(&format!("{kind}_parallel_size"))?);
    if size("tensor_model") == Some(1) && size("expert_tensor").is_none_or(|size| size == 1) {
        return Ok(());
    }
    for key in tensors.keys().filter(|key| !key.starts_with("vision_model.")) {
        let parameter = leaf_of(key).trim_end_matches(|c: char| c.is_ascii_digit());
        ensure!(
            !(FUSED.contains(&leaf_of(module_of(key))) && ["weight", "bias"].contains(&parameter)),
            "{key} of this fsdp_dtensor checkpoint is not saved in parts, which zoo reads only where the \
             saved settings show a run without tensor parallelism";
            "load the checkpoint in Megatron and save it with --ckpt-format torch_dist"
        );
    }
    Ok(())
}

fn fused(mut tensors: Tensors) -> Result<Tensors> {
    for endings in PARTS {
        let names = tensors.keys().filter_map(|key| key.strip_suffix(endings[0]));
        let is_whole =
            |name: &&str| endings.iter().all(|ending| tensors.contains_key(&format!("{name}{ending}")));
        for name in names.filter(is_whole).map(String::from).collect::<Vec<_>>() {
            let parts =
                endings.iter().filter_map(|ending| tensors.remove(&format!("{name}{ending}"))).collect();
            let whole = Tensor::concat(parts, 0).map_err(Error::into_damaged).context(&name)?;
            ensure!(tensors.insert(name.clone(), whole).is_none(), "it holds {name} both whole and in parts");
        }
    }
    Ok(tensors)
}
