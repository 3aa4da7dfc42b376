//! Megatron's `--ckpt-format torch`: one `torch.save` file for each rank, under the names that the
//! rank's modules have in memory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::SetApart;
use super::files::{FileBuilder, copies, names_in};
use super::megatron::{RELEASE, read_common, release_tracker, write_common};
use super::pickle::Item;
use super::torch_save::{Loaded, save};
use crate::checkpoint::{MAX_RANKS, Tensors};
use crate::config::{Object, as_integer};
use crate::engine::Plan;
use crate::error::{Context, Error, Result, bail, ensure};
use crate::tensor::{DType, FileSource, Source, Tensor};

const FILE: &str = "model_optim_rng.pt";

/// The parallel sizes of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub tp: usize,
    pub pp: usize,
    pub ep: usize,
    pub etp: usize,
}

/// The place of one file in the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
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
    pub position: Position,
    /// One for each virtual pipeline stage.
    pub chunks: Vec<StateDict>,
}

/// All files of a checkpoint. Together they hold every share of every stage.
pub struct Ranks {
    pub grid: Grid,
    /// In the order of their positions.
    pub ranks: Vec<Rank>,
    pub args: Option<Object>,
    pub iteration: Option<u64>,
    pub set_apart: SetApart,
    pub dir: PathBuf,
}

impl Grid {
    /// A file's name tells its expert tensor rank only if that follows from its tensor rank.
    pub fn check(self) -> Result<Self> {
        let Self { tp, pp, ep, etp } = self;
        let ranks = [tp, pp, ep, etp].into_iter().fold(1, usize::saturating_mul) / etp.max(1);
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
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
    pub fn positions(self) -> Vec<Position> {
        let at = |pp, rank| Position { pp, ep: rank / self.etp % self.ep, tp: rank % self.tp };
        let all = (0..self.pp).flat_map(|pp| (0..self.tp * self.ep).map(move |rank| at(pp, rank)));
        all.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn folder(self, Position { pp, ep, tp }: Position) -> String {
        let part = |rank: usize, size: usize| if size > 1 { format!("_{rank:03}") } else { String::new() };
        format!("mp_rank_{tp:02}{}{}", part(pp, self.pp), part(ep, self.ep))
    }

    fn position(self, numbers: &[usize]) -> Option<Position> {
        let mut numbers = numbers.iter().copied();
        let tp = numbers.next()?;
        let mut next = |size| if size > 1 { numbers.next() } else { Some(0) };
        let (pp, ep) = (next(self.pp)?, next(self.ep)?);
        (numbers.len() == 0 && tp < self.tp && pp < self.pp && ep < self.ep).then_some(Position {
            pp,
            ep,
            tp,
        })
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
        Self { tp, pp, ep: size("expert_model").unwrap_or(1), etp: size("expert_tensor").unwrap_or(tp) }
            .check()
    }
}

/// The numbers in `mp_rank_00_001`.
fn numbers_of(folder: &str) -> Option<Vec<usize>> {
    folder.strip_prefix("mp_rank_")?.split('_').map(|number| number.parse().ok()).collect()
}

fn open(dir: &Path, folder: &str) -> Result<(Loaded, u64)> {
    let file = FileSource::open(&dir.join(folder).join(FILE))?;
    Ok((Loaded::open(file.clone())?, file.size()))
}

/// Reads one `release` or `iter_N` folder.
pub fn read(dir: &Path) -> Result<Ranks> {
    let folders = names_in(dir)?.into_iter().filter_map(|name| Some((numbers_of(&name)?, name)));
    let folders: Vec<_> = folders.collect();
    let (_, first) = folders.first().with_context(|| format!("{} has no mp_rank folder", dir.display()))?;
    let in_file = |folder: &str| dir.join(folder).join(FILE).display().to_string();
    let (args, iteration) = read_common(open(dir, first)?.0.root()).context(in_file(first))?;
    let grid = Grid::from_args(args.as_ref()).context(in_file(first))?;

    let read_rank = |(numbers, folder): &(Vec<usize>, String)| {
        let position = grid.position(numbers).ok_or_else(|| {
            let Grid { tp, pp, ep, .. } = grid;
            Error::damaged(format!("{} is no rank of TP {tp}, PP {pp}, EP {ep}", dir.join(folder).display()))
                .hint("the folder may be left from another run")
        })?;
        let (loaded, size) = open(dir, folder)?;
        let saved_at = loaded.root().get("iteration").and_then(Item::size).map(|at| at as u64);
        if saved_at != iteration {
            return Err(Error::damaged(format!("{} is of another iteration than {first}", in_file(folder))));
        }
        let (chunks, set_apart) = read_chunks(&loaded, size).with_context(|| in_file(folder))?;
        Ok((Rank { position, chunks }, set_apart))
    };
    let (mut ranks, mut set_apart) = (Vec::new(), SetApart::default());
    // Collected before the first error is taken, so that it is always the same one.
    for read in folders.par_iter().map(read_rank).collect::<Vec<_>>() {
        let (rank, others) = read?;
        ranks.push(rank);
        set_apart.entries += others.entries;
        set_apart.bytes += others.bytes;
    }
    ranks.sort_by_key(|rank| rank.position);
    check_complete(dir, grid, &ranks)?;
    Ok(Ranks { grid, ranks, args, iteration, set_apart, dir: dir.into() })
}

fn check_complete(dir: &Path, grid: Grid, ranks: &[Rank]) -> Result<()> {
    let dense = |at: Position| (at.pp, at.tp);
    let experts = |at: Position| (at.pp, at.ep, at.tp % grid.etp);
    let held: (BTreeSet<_>, BTreeSet<_>) =
        ranks.iter().map(|rank| (dense(rank.position), experts(rank.position))).unzip();
    for at in grid.positions() {
        if !held.0.contains(&dense(at)) || !held.1.contains(&experts(at)) {
            return Err(Error::damaged(format!(
                "{} is missing",
                dir.join(grid.folder(at)).join(FILE).display()
            ))
            .hint("the checkpoint is incomplete; a rank may have failed to save"));
        }
    }
    Ok(())
}

fn read_chunks(loaded: &Loaded, file_size: u64) -> Result<(Vec<StateDict>, SetApart)> {
    let root = loaded.root();
    let models: Vec<Item> = match root.get("model") {
        Some(model) => vec![model],
        None => (0..).map_while(|index| root.get(&format!("model{index}"))).collect(),
    };
    ensure!(!models.is_empty(), "it holds no model");
    let mut chunks = Vec::new();
    for model in models {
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
        chunks.push(chunk);
    }
    let entries =
        ["optimizer", "rng_state", "rerun_state_machine"].iter().filter_map(|key| root.get(key)).count();
    let weights = chunks.iter().flat_map(|chunk| chunk.tensors.values()).map(|tensor| tensor.bytes() as u64);
    let bytes = if entries == 0 { 0 } else { weights.fold(file_size, u64::saturating_sub) };
    Ok((chunks, SetApart { entries, bytes }))
}

/// A checkpoint root with a `release` folder. `extra` are further files by their path in that.
pub fn plan(grid: Grid, ranks: &[Rank], args: &Object, extra: &Tensors) -> Plan {
    let no_state = Tensor::zeros(DType::U8, vec![0]);
    let mut files = Vec::new();
    for Rank { position, chunks } in ranks {
        let mut file = FileBuilder::new(format!("{RELEASE}{}/{FILE}", grid.folder(*position)));
        save(&mut file, |w, saver| {
            w.fields(|w| {
                for (index, StateDict { tensors, objects }) in chunks.iter().enumerate() {
                    w.text(&if chunks.len() == 1 { "model".into() } else { format!("model{index}") });
                    let entries = tensors.iter().chain(objects.iter().map(|key| (key, &no_state)));
                    // Megatron's own output layer has None where Transformer Engine has no bytes.
                    w.dict(entries, |w, (key, tensor)| match key.ends_with("output_layer._extra_state") {
                        true => w.text(key).none(),
                        false => saver.tensor(w.text(key), key, tensor),
                    });
                }
                write_common(w, args)
            })
        });
        files.push(file.finish());
    }
    files.extend(copies(RELEASE, extra).chain([release_tracker()]));
    Plan { files }
}
