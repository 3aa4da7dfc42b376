//! The formats against the files of real trainers. `tests/test_formats.py` has PyTorch read ours.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::dcp::Chunked;
use super::files::{FileBuilder, Place, check_inside};
use super::zip::{Archive, Content, Frame};
use super::{Format, dcp, detect, legacy, torch_dist, torch_save};
use crate::checkpoint::Tensors;
use crate::engine::{Plan, PlannedFile, Span};
use crate::error::Result;
use crate::tensor::{ByteSource, DType, Region, Tensor};

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

pub fn bytes_of(file: &PlannedFile) -> Vec<u8> {
    let (mut bytes, mut crcs) = (Vec::new(), Vec::new());
    for span in &file.spans {
        match span {
            Span::Bytes(_) | Span::Packed(_) => bytes.extend(span.own_bytes().unwrap().unwrap()),
            Span::Gap(length) => bytes.resize(bytes.len() + *length as usize, 0),
            Span::Tensor { tensor, crc_at, .. } => {
                let more = tensor.to_bytes().unwrap();
                crcs.extend(crc_at.iter().flatten().map(|&at| (at as usize, crc32fast::hash(&more))));
                bytes.extend(more);
            }
        }
    }
    for (at, crc) in crcs {
        bytes[at..at + 4].copy_from_slice(&crc.to_le_bytes());
    }
    bytes
}

pub fn written(plan: &Plan) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for file in &plan.files {
        let path = root.path().join(&file.path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes_of(file)).unwrap();
    }
    root
}

pub fn counting(dtype: DType, shape: &[usize]) -> Tensor {
    let bytes = (0..shape.iter().product::<usize>() * dtype.size()).map(|index| index as u8);
    Tensor::from_bytes(dtype, shape.into(), bytes.collect()).unwrap()
}

fn read_dist(path: &Path) -> Result<super::Saved> {
    torch_dist::read(&detect(path)?.dir)
}

#[test]
fn folders_are_recognised_at_each_level() {
    for (path, format, below) in [
        ("megatron/qwen3-tp2-pp2/hf", Format::HuggingFace, ""),
        ("megatron/qwen3-tp2-pp2/megatron", Format::TorchDist, "iter_0000010"),
        ("megatron/llama-main-optimizer/megatron/iter_0000010", Format::TorchDist, ""),
        ("native/qwen3_next/megatron", Format::TorchDist, "release"),
        ("megatron/qwen2-legacy-tp2-pp2/megatron", Format::Legacy, "iter_0000010"),
        ("megatron/qwen3-fsdp/dcp", Format::Dcp, "iter_0000010/model"),
        ("megatron/qwen3-fsdp/dcp/iter_0000010", Format::Dcp, "model"),
        ("paddle/tp2", Format::Paddle, ""),
        ("paddle/tp1_safetensors", Format::Paddle, ""),
    ] {
        let found = detect(&fixture(path)).unwrap();
        assert_eq!((found.format, found.dir), (format, fixture(path).join(below)));
    }
    let error = detect(&fixture("megatron/qwen3-tp2-pp2")).unwrap_err();
    assert!(error.to_string().contains("holds no checkpoint"));
    assert_eq!(error.way_out(), Some("give one of its folders: hf, megatron"));
}

#[test]
fn args_are_found_in_either_place_and_training_state_is_set_apart() {
    for (name, hidden) in [("qwen3-tp2-pp2", 48), ("llama-main-optimizer", 24)] {
        let saved = read_dist(&fixture(&format!("megatron/{name}/megatron"))).unwrap();
        let args = saved.args.unwrap();
        assert_eq!((&args["hidden_size"], &args["params_dtype"]), (&json!(hidden), &json!("torch.bfloat16")));
        assert_eq!(saved.iteration, Some(10));
        assert!(saved.training_state_bytes > 0 && !saved.objects.is_empty());
        assert!(
            saved.tensors.iter().all(|(key, tensor)| !key.contains("optim") && tensor.to_bytes().is_ok())
        );
    }
}

#[test]
fn an_fsdp_model_has_its_own_names() {
    let saved = dcp::read_model(&fixture("megatron/qwen3-fsdp/dcp/iter_0000010/model")).unwrap();
    let embedding = &saved.tensors["model.embed_tokens.weight"];
    assert_eq!((embedding.dtype(), embedding.shape()[0]), (DType::F32, 201));
}

#[test]
fn legacy_ranks_are_placed_by_the_args() {
    let read = legacy::read(&fixture("megatron/qwen2-legacy-tp2-pp2/megatron/iter_0000010")).unwrap();
    assert_eq!(read.grid, legacy::ParallelSizes { tp: 2, pp: 2, ep: 1, etp: 2 });
    let has_head = read.ranks.iter().map(|rank| rank.chunks[0].tensors.contains_key("output_layer.weight"));
    assert_eq!(has_head.collect::<Vec<_>>(), [false, false, true, true]);

    let grid = legacy::ParallelSizes { tp: 2, pp: 1, ep: 2, etp: 1 };
    let folders: Vec<_> = grid.positions().into_iter().map(|at| grid.folder(at)).collect();
    assert_eq!(folders, ["mp_rank_00_000", "mp_rank_01_001"]);
}

fn small_checkpoint(chunks: Vec<(Region, usize)>) -> (Tensor, tempfile::TempDir) {
    let tensor = counting(DType::F8E4M3, &[4, 50]);
    let entry = Chunked { key: "w".into(), tensor: tensor.clone(), chunks };
    let args = json!({"num_layers": 1}).as_object().cloned().unwrap();
    let plan = torch_dist::plan(vec![entry], &["w._extra_state/shard_0_1".into()], &args, &Tensors::new());
    (tensor, written(&plan.unwrap()))
}

#[test]
fn chunks_go_to_their_ranks_and_damage_is_found() {
    let half = |rank: usize| (Region::from_ranges([0..4, rank * 25..rank * 25 + 25]), rank);
    let (tensor, root) = small_checkpoint(vec![half(1), half(0)]);
    assert!(read_dist(root.path()).unwrap().tensors["w"].same_bytes(&tensor).unwrap());

    let path = root.path().join("release/__1_0.distcp");
    let whole = fs::read(&path).unwrap();
    let failure = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let error = read_dist(root.path()).and_then(|saved| saved.tensors["w"].to_bytes()).unwrap_err();
        assert!(error.is_damage() && error.to_string().contains("__1_0.distcp"), "{error}");
        error.to_string()
    };
    let mut flipped = whole.clone();
    flipped[whole.windows(3).position(|bytes| bytes == [25, 26, 27]).unwrap()] ^= 1;
    assert!(failure(&flipped).contains("bad CRC in w"));
    assert!(failure(&whole[..whole.len() - 1]).contains("truncated"));
    assert!(failure(&vec![0; whole.len()]).contains("corrupt"));
    assert!(failure(b"version https://git-lfs.github.com/spec/v1\n").contains("git-lfs"));
}

#[test]
fn a_name_cannot_leave_the_folder() {
    for name in ["../x", "/x", "a/../../x", ""] {
        assert!(check_inside(name).is_err(), "{name}");
    }
    check_inside("a/b..c").unwrap();
}

/// A planned file as a source, with zeros for its tensors, so that it can be huge.
struct Hollow(PlannedFile, u64);

impl ByteSource for Hollow {
    fn name(&self) -> String {
        self.0.path.clone()
    }

    fn size(&self) -> u64 {
        self.1
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let parts = self.0.spans.iter().map(|span| match span {
            Span::Bytes(_) | Span::Packed(_) => {
                Tensor::from_source(Arc::new(span.own_bytes().unwrap().unwrap()))
            }
            _ => Tensor::zeros(DType::U8, vec![span.size() as usize]),
        });
        Tensor::concat(parts.collect(), 0)?.fill_flat(offset as usize, out)
    }

    fn version(&self) -> String {
        String::new()
    }
}

#[test]
fn members_and_offsets_beyond_four_gigabytes_use_zip64() {
    let tensors = [("a", Tensor::zeros(DType::BF16, vec![3, 1 << 30])), ("b", counting(DType::F32, &[5]))];
    let mut file = FileBuilder::new("large.pt");
    torch_save::save(&mut file, |w, saver| {
        w.dict(&tensors, |w, (key, t)| saver.tensor(w.text(key), &key[..], t))
    });
    let size = file.size();
    let read = torch_save::read_state_dict(Arc::new(Hollow(file.finish(), size))).unwrap();
    assert_eq!((read["a"].bytes(), read["b"].shape()), (6 << 30, &[5][..]));
}

#[test]
fn archives_past_the_limit_are_refused() {
    let mut file = FileBuilder::new("many.zip");
    let members = (0..0x10000).map(|n| (format!("top/{n}"), Content::Bytes(vec![7])));
    Frame::new(members.collect()).append_to(&mut file, []);
    let mut bytes = bytes_of(&file.finish());
    let open = |bytes: &[u8]| Archive::open(Place::whole(Arc::new(bytes.to_vec())));
    assert_eq!(open(&bytes).unwrap().read("65535", 1).unwrap(), [7]);
    let count_at = bytes.len() - 22 - 20 - 56 + 32;
    bytes[count_at + 2] = 0xff;
    assert!(open(&bytes).err().unwrap().to_string().contains("exceeds a limit"));
}
