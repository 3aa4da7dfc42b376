//! Megatron's `--ckpt-format torch`: one `torch.save` file for each rank, under the names that the
//! rank's modules have in memory.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Saved;
use super::files::{FileBuilder, copies, names_in, read_each};
use super::megatron::{RELEASE, iteration_of, read_common, release_tracker, write_common};
use super::pickle::Item;
use super::torch_save::{Loaded, Series};
use crate::checkpoint::{MAX_RANKS, Tensors};
use crate::config::{Object, as_integer};
use crate::engine::Plan;
use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::tensor::{ByteSource, DType, FileSource, Tensor};

const FILE: &str = "model_optim_rng.pt";
/// The entries of a rank's file that only a resumed run needs.
const TRAINING_STATE: [&str; 3] = ["optimizer", "rng_state", "rerun_state_machine"];

/// The parallel sizes of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParallelSizes {
    pub tp: usize,
    pub pp: usize,
    pub ep: usize,
    pub etp: usize,
}

/// The place of one file in the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FilePosition {
    pub pp: usize,
    pub ep: usize,
    pub tp: usize,
}

/// One model chunk of a rank: consecutive layers, numbered from 0.
#[derive(Clone, Debug, Default)]
pub struct StateDict {
    pub tensors: Tensors,
    /// The `_extra_state` keys.
    pub objects: BTreeSet<String>,
}

#[derive(Clone, Debug)]
pub struct Rank {
    pub position: FilePosition,
    /// One for each virtual pipeline stage.
    pub chunks: Vec<StateDict>,
}

/// All files of a checkpoint. Together they hold every share of every stage.
#[derive(Clone, Debug)]
pub struct Ranks {
    pub grid: ParallelSizes,
    /// In the order of their positions.
    pub ranks: Vec<Rank>,
    pub args: Option<Object>,
    pub iteration: Option<u64>,
    pub training_state_bytes: u64,
    pub dir: PathBuf,
}

impl ParallelSizes {
    /// A file's name tells its expert tensor rank only if that follows from its tensor rank.
    pub fn check(self) -> Result<Self> {
        let Self { tp, pp, ep, etp } = self;
        ensure!(
            etp > 0 && (1..=MAX_RANKS).contains(&tp.saturating_mul(pp).saturating_mul(ep)),
            "TP {tp}, PP {pp}, EP {ep} and expert TP {etp} form no grid"
        );
        ensure!(
            tp.is_multiple_of(etp),
            "per-rank files cannot hold expert TP {etp} with TP {tp}: several ranks would share one file name";
            "use an expert TP that divides TP, or the torch_dist format"
        );
        Ok(self)
    }

    /// The files that the ranks of a run ask for. They need not form the whole grid, because the
    /// expert ranks and the tensor ranks are two numberings of the same processes.
    pub fn positions(self) -> Vec<FilePosition> {
        let at = |pp, rank| FilePosition { pp, ep: rank / self.etp % self.ep, tp: rank % self.tp };
        let all = (0..self.pp).flat_map(|pp| (0..self.tp * self.ep).map(move |rank| at(pp, rank)));
        all.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn folder(self, FilePosition { pp, ep, tp }: FilePosition) -> String {
        let part = |rank: usize, size: usize| if size > 1 { format!("_{rank:03}") } else { String::new() };
        format!("mp_rank_{tp:02}{}{}", part(pp, self.pp), part(ep, self.ep))
    }

    fn position(self, numbers: &[usize]) -> Option<FilePosition> {
        let mut numbers = numbers.iter().copied();
        let tp = numbers.next()?;
        let mut next = |size| if size > 1 { numbers.next() } else { Some(0) };
        let (pp, ep) = (next(self.pp)?, next(self.ep)?);
        let fits = numbers.len() == 0 && tp < self.tp && pp < self.pp && ep < self.ep;
        fits.then_some(FilePosition { pp, ep, tp })
    }

    fn from_args(args: Option<&Object>) -> Result<Self> {
        let size = |kind: &str| {
            let value = args?.get(&format!("{kind}_parallel_size"))?;
            usize::try_from(as_integer(value)?).ok()
        };
        let (Some(tp), Some(pp)) = (size("tensor_model"), size("pipeline_model")) else {
            bail!(
                "its args do not give the parallel sizes, without which the folder names are ambiguous";
                "only checkpoints that Megatron-LM saved, or that follow their form, can be read"
            );
        };
        let (ep, etp) = (size("expert_model").unwrap_or(1), size("expert_tensor").unwrap_or(tp));
        Self { tp, pp, ep, etp }.check()
    }
}

/// The numbers in `mp_rank_00_001`.
fn numbers_of(folder: &str) -> Option<Vec<usize>> {
    folder.strip_prefix("mp_rank_")?.split('_').map(|number| number.parse().ok()).collect()
}

/// Reads one `release` or `iter_N` folder.
pub fn read(dir: &Path) -> Result<Ranks> {
    let mut folders = names_in(dir)?;
    folders.retain(|name| numbers_of(name).is_some());
    let first = folders.first().with_context(|| format!("{} has no mp_rank folder", dir.display()))?;
    let file = FileSource::open(&dir.join(first).join(FILE))?;
    let Saved { args, iteration, .. } =
        read_common(Loaded::open(file.clone())?.root()).context(file.name())?;
    let grid = ParallelSizes::from_args(args.as_ref()).context(file.name())?;

    let read = read_each(&folders, |folder| {
        let position = numbers_of(folder).and_then(|numbers| grid.position(&numbers)).ok_or_else(|| {
            let ParallelSizes { tp, pp, ep, .. } = grid;
            Error::damaged(format!("{} is no rank of TP {tp}, PP {pp}, EP {ep}", dir.join(folder).display()))
                .hint("the folder may be left from another run")
        })?;
        let file = FileSource::open(&dir.join(folder).join(FILE))?;
        let loaded = Loaded::open(file.clone())?;
        if iteration_of(loaded.root()) != iteration {
            return Err(Error::damaged(format!("{} is of another iteration than {first}", file.name())));
        }
        let chunks = read_chunks(&loaded).with_context(|| file.name())?;
        let training_state = training_state_in(&loaded, file.size(), &chunks);
        Ok((Rank { position, chunks }, training_state))
    })?;
    let (mut ranks, training_state): (Vec<Rank>, Vec<u64>) = read.into_iter().unzip();
    ranks.sort_by_key(|rank| rank.position);
    check_complete(dir, grid, &ranks)?;
    let training_state_bytes = training_state.into_iter().sum();
    Ok(Ranks { grid, ranks, args, iteration, training_state_bytes, dir: dir.into() })
}

fn check_complete(dir: &Path, grid: ParallelSizes, ranks: &[Rank]) -> Result<()> {
    let dense_share = |at: FilePosition| (at.pp, at.tp);
    let expert_share = |at: FilePosition| (at.pp, at.ep, at.tp % grid.etp);
    let (dense, experts): (BTreeSet<_>, BTreeSet<_>) =
        ranks.iter().map(|rank| (dense_share(rank.position), expert_share(rank.position))).unzip();
    for at in grid.positions() {
        if !dense.contains(&dense_share(at)) || !experts.contains(&expert_share(at)) {
            let cause = format!("{} is missing", dir.join(grid.folder(at)).join(FILE).display());
            let way_out = "the checkpoint is incomplete; a rank may have failed to save";
            return Err(Error::damaged(cause).hint(way_out));
        }
    }
    Ok(())
}

fn read_chunks(loaded: &Loaded) -> Result<Vec<StateDict>> {
    let root = loaded.root();
    let models: Vec<Item> = match root.get("model") {
        Some(model) => vec![model],
        None => (0..).map_while(|index| root.get(&format!("model{index}"))).collect(),
    };
    ensure!(!models.is_empty(), "it holds no model");
    models.into_iter().map(|model| read_chunk(loaded, model)).collect()
}

fn read_chunk(loaded: &Loaded, model: Item) -> Result<StateDict> {
    let mut chunk = StateDict::default();
    for (key, value) in model.entries().context("its model is no state dict")? {
        let key = key.name().context("a key of its model is not a name")?;
        ensure!(
            key != "language_model",
            "its model is older than Megatron-Core, and is not supported";
            "convert it with Megatron-LM's tools/checkpoint/convert.py first"
        );
        if key.contains("_extra_state") {
            chunk.objects.insert(key.into());
        } else if !value.is_none() {
            chunk.tensors.insert(key.into(), loaded.view(value, key).context(key)?.tensor);
        }
    }
    Ok(chunk)
}

/// The bytes of optimizer and RNG state: the file's size less its weights, or 0 if it has no such entry.
fn training_state_in(loaded: &Loaded, file_size: u64, chunks: &[StateDict]) -> u64 {
    if TRAINING_STATE.iter().all(|key| loaded.root().get(key).is_none()) {
        return 0;
    }
    let weights = chunks.iter().flat_map(|chunk| chunk.tensors.values());
    weights.map(|tensor| tensor.bytes() as u64).fold(file_size, u64::saturating_sub)
}

/// A checkpoint root with a `release` folder. `extra` are further files by their path in that.
/// Each rank is dropped before the next is made.
pub fn plan(
    grid: ParallelSizes,
    ranks: impl Iterator<Item = Result<Rank>>,
    args: &Object,
    extra: &Tensors,
) -> Result<Plan> {
    let no_state = Tensor::zeros(DType::U8, vec![0]);
    // Each rank numbers its layers and experts from 0, so most names recur.
    let mut names = HashSet::<Arc<str>>::new();
    let mut shared = |name: &str| {
        let shared = names.get(name).cloned().unwrap_or_else(|| name.into());
        names.insert(shared.clone());
        shared
    };
    let (mut files, mut series) = (Vec::new(), Series::default());
    for rank in ranks {
        let Rank { position, chunks } = rank?;
        let mut file = FileBuilder::new(format!("{RELEASE}{}/{FILE}", grid.folder(position)));
        series.save(&mut file, |w, saver| {
            w.fields(|w| {
                for (index, StateDict { tensors, objects }) in chunks.iter().enumerate() {
                    w.text(&if chunks.len() == 1 { "model".into() } else { format!("model{index}") });
                    let entries = tensors.iter().chain(objects.iter().map(|key| (key, &no_state)));
                    // Megatron's own output layer has None where Transformer Engine has no bytes.
                    w.dict(entries, |w, (key, tensor)| match key.ends_with("output_layer._extra_state") {
                        true => w.text(key).none(),
                        false => saver.tensor(w.text(key), shared(key), tensor),
                    });
                }
                write_common(w, args)
            })
        });
        files.push(file.finish());
    }
    files.extend(copies(RELEASE, extra).chain([release_tracker()]));
    Ok(Plan { files })
}
