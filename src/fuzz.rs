//! What the frameworks in `fuzz/` run. An error is a fine outcome; a panic, a hang or a large
//! allocation is a finding.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::digest::list::List;
use crate::error::Result;
use crate::format::files::Place;
use crate::format::pickle::Pickle;
use crate::format::torch_save::{self, Loaded};
use crate::format::{self, Format, legacy, paddle, state_dict, torch_dist};
use crate::lora::LoraFile;
use crate::mapping::{Evidence, Framework, Library, Parallelism, Position, Setting, Side};
use crate::ranks::Spread;
use crate::steps::delta::Chain;
use crate::steps::merge_models::MergeRecipe;
use crate::tensor::{self, DType, Tensor};

/// Starts each file in the input of [`checkpoint`]. Its name and a line break follow.
const FILE_MARK: &[u8] = b"\n--file ";
const FILE_NAMES: [&str; 12] = [
    ".metadata",
    "metadata.json",
    "common.pt",
    "__0_0.distcp",
    "0.metadata",
    "0_0.distcp",
    "1_0.distcp",
    "mp_rank_00/model_optim_rng.pt",
    "mp_rank_01/model_optim_rng.pt",
    "patch-000000000001.safetensors",
    "weight_v000001/model.safetensors.index.json",
    "weight_v000001/model-00000-of-00001.safetensors",
];

const CONFIG: &str = r#"{
    "model_type": "fuzzed", "num_hidden_layers": 2, "hidden_size": 8, "vocab_size": 10,
    "intermediate_size": 12, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 2,
    "num_experts": 2, "n_routed_experts": 2, "n_shared_experts": 1, "first_k_dense_replace": 1,
    "moe_intermediate_size": 4, "num_experts_per_tok": 1, "attention_bias": true, "mlp_bias": true,
    "layer_types": ["full_attention", "linear_attention"], "max_position_embeddings": 16
}"#;

/// Reads the start of the first tensors, which is where strides and offsets come into play.
fn read_some(tensors: &Tensors) -> Result<()> {
    for tensor in tensors.values().take(32) {
        tensor.fill_flat(0, &mut vec![0; tensor.bytes().min(1024)])?;
    }
    tensor::settle(tensors.values())
}

/// A pickle: parsed, and written out as JSON.
pub fn pickle(input: &[u8]) -> Result<()> {
    Pickle::parse(input.into())?.root().to_json().map(drop)
}

/// A `torch.save` file: the zip archive, the pickle in it and the views that it describes.
pub fn zip(input: &[u8]) -> Result<()> {
    let source = Arc::new(input.to_vec());
    Loaded::open_archive(Place::whole(source.clone())).ok();
    read_some(&torch_save::read_state_dict(source)?)
}

/// A safetensors file: its header, and the tensors that it describes, also as a diffusion model or its LoRA.
pub fn safetensors(input: &[u8]) -> Result<()> {
    let source = Arc::new(input.to_vec());
    let tensors = format::safetensors::read(source.clone())?;
    read_some(&tensors)?;

    let header = format::safetensors::all_metadata(source.as_ref())?;
    let base = Tensors::from([("a.to_q.weight".into(), Tensor::zeros(DType::BF16, vec![4, 6]))]);
    LoraFile { tensors: tensors.clone(), header, beside: None }.restate(&base, None).ok();

    let tensors = format::comfyui::unwrapped(&tensors)?;
    let Some(family) = Library::default().recognise(&tensors)? else { return Ok(()) };
    let setting = Setting { framework: Framework::Comfyui, ..Setting::default() };
    let layout = family.expand(&family.infer_config(&tensors)?.config, &setting)?;
    layout.check(Side::Sharded, &tensors).map(drop)
}

/// A mapping file: parsed, checked, expanded, and applied in both directions.
pub fn mapping(input: &[u8]) -> Result<()> {
    let mut library = Library::default();
    library.add("fuzzed", "fuzzed.zoo", &String::from_utf8_lossy(input))?;
    let family = library.load("fuzzed")?;
    let config = family.complete(&Config::parse(CONFIG.as_bytes())?)?;
    let parallelism = Parallelism { tp: 2, pp: 2, ep: 2, ..Parallelism::default() };
    for &framework in family.frameworks() {
        let setting = Setting { framework, parallelism, mtp_layers: 1, ..Setting::default() };
        family.flags(&config, &setting).ok();
        let layout = family.expand(&config, &setting)?;
        let slots = layout.rules.iter().flat_map(|rule| &rule.hf[0].slots);
        let zeros =
            slots.flat_map(|slot| slot.names().map(|name| (name, Tensor::zeros(DType::F32, slot.shape()))));
        let hf: Tensors = zeros.take(1000).collect();
        layout.check(Side::Hf, &hf)?;
        let sharded = layout.to_sharded(&hf)?;
        layout.extra_states();
        for (key, stored) in layout.stored()? {
            stored.chunks(&key, &parallelism).ok();
        }
        let last = Position { tp: 1, pp: 1, ep: 1, ..Position::default() };
        Spread::new(&layout, parallelism, 1).and_then(|spread| spread.rank(last)?.load(&sharded)).ok();
        family.detect(&config, &setting, Evidence::Hf(&hf)).ok();
        layout.check(Side::Sharded, &sharded)?;
        read_some(&layout.to_hf(&sharded, &hf)?)?;
    }
    Ok(())
}

/// The files of a sharded checkpoint of any format, end to end.
pub fn checkpoint(input: &[u8]) -> Result<()> {
    in_folder(input, read_folder)
}

/// The files of a delta in either form, applied to one small tensor.
pub fn delta(input: &[u8]) -> Result<()> {
    in_folder(input, |dir| {
        let base = Tensors::from([("a.weight".into(), Tensor::zeros(DType::BF16, vec![4, 6]))]);
        read_some(&Chain::open(&[dir.into()], dir, &base)?.apply(&base, dir)?)
    })
}

/// A recipe for merging models.
pub fn recipe(input: &[u8]) -> Result<()> {
    MergeRecipe::from_yaml(input).map(drop)
}

/// A list of digests, as text or JSON: hashed, and joined as if it were the only part.
pub fn digests(input: &[u8]) -> Result<()> {
    let list = List::parse(input)?;
    list.digest_of_lines();
    List::join(vec![list]).map(drop)
}

fn in_folder(input: &[u8], read: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let dir = std::env::temp_dir().join(format!("zoo-fuzz-{}", std::process::id()));
    let outcome = unpack(input, &dir).and_then(|()| read(&dir));
    fs::remove_dir_all(&dir).ok();
    outcome
}

fn unpack(input: &[u8], dir: &Path) -> Result<()> {
    let marks = (0..input.len()).filter(|&at| input[at..].starts_with(FILE_MARK));
    let edges: Vec<usize> = marks.chain([input.len()]).take(16).collect();
    for edge in edges.windows(2) {
        let file = &input[edge[0]..edge[1]][FILE_MARK.len()..];
        for name in FILE_NAMES {
            if let Some(content) = file.strip_prefix(format!("{name}\n").as_bytes()) {
                let path = dir.join(name);
                fs::create_dir_all(path.parent().unwrap_or(dir))?;
                fs::write(path, content)?;
            }
        }
    }
    Ok(())
}

fn read_folder(dir: &Path) -> Result<()> {
    match format::detect(dir)?.format {
        Format::TorchDist => read_some(&torch_dist::read(dir)?.tensors),
        format @ (Format::Dcp
        | Format::DcpSafetensors
        | Format::Verl
        | Format::DeepSpeed
        | Format::FsdpDtensor) => read_some(&state_dict::read(format, dir)?.tensors),
        Format::Paddle => read_some(&paddle::read(dir)?.saved.tensors),
        Format::Legacy => {
            let ranks = legacy::read(dir)?.ranks;
            ranks.iter().flat_map(|rank| &rank.chunks).try_for_each(|chunk| read_some(&chunk.tensors))
        }
        Format::HuggingFace | Format::Comfyui => Ok(()),
    }
}
