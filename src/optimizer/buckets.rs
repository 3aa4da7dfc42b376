//! Puts names to the flat tensors of `dp_reshardable`.
//!
//! A [`Bucket`] holds some of one rank's shares end to end, each from a multiple of 64 elements on. The
//! checkpoint says neither which nor in what order, and both depend on the trainer's code. So nothing is
//! assumed: at each start, the share is the one whose weights the master weights there round to. That also
//! serves any pipeline, since a share is looked for among those of all stages.
//!
//! The first few elements find the share. All of them are compared when the result is read.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use super::proof::{OUT_OF_STEP, proved, round};
use super::run::RunSettings;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, bail, ensure, some_of};
use crate::mapping::{Layout, Mark, Parallelism, Parameter, Position, Role, Share, Side};
use crate::ranks::{Joiner, Spread};
use crate::tensor::{DType, Tensor};

/// The state that is the master weight.
pub const MASTER: &str = "param";
const ALIGNMENT: usize = 64;
/// So many elements of a share are read to find it.
const PROBE: usize = 64;

pub struct Bucket {
    /// Its key, without the state.
    pub name: String,
    /// Among the ranks that share out the model, or the experts. TP counts fastest, then EP, then PP.
    pub rank: usize,
    /// One flat tensor for each state.
    pub states: Tensors,
    /// Where its chunks end. Each share ends at one of these.
    pub ends: BTreeSet<usize>,
}

/// Which parameters an optimizer has. Under expert parallelism a run has one for the experts alone.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    All,
    Dense,
    Experts,
}

/// A model's weights under the trainer's keys, and how ranks hold them.
pub struct Weights<'a> {
    pub layout: &'a Layout,
    pub tensors: &'a Tensors,
}

/// Each state of these buckets, under the keys of the weights.
pub fn unpack(
    buckets: &[Bucket],
    scope: Scope,
    weights: &Weights,
    run: &RunSettings,
) -> Result<BTreeMap<String, Tensors>> {
    let ranks: BTreeSet<usize> = buckets.iter().map(|bucket| bucket.rank).collect();
    let Some(last) = ranks.last() else { return Ok(BTreeMap::new()) };
    // A stage may have no experts, but each has other parameters.
    if let (Some(tp), Some(pp)) = (run.size("tensor_model"), run.size("pipeline_model"))
        && scope != Scope::Experts
        && let Some(rank) = (0..tp * pp).find(|rank| !ranks.contains(rank))
    {
        bail!("rank {rank} of TP {tp} and PP {pp} saved no optimizer state");
    }
    let mut failures = Vec::new();
    for sizes in possible_sizes(scope, last + 1, run) {
        match unpack_at(buckets, scope, weights, sizes) {
            Ok(states) => return Ok(states),
            Err(error) => failures.push(error),
        }
    }
    match &failures[..] {
        [only] => Err(only.clone()),
        _ => bail!(
            "the checkpoint does not state its parallel sizes, and at none do its buckets fit its weights: {}",
            some_of(failures)
        ),
    }
}

/// The run's sizes. Where it states none, each that could be is tried: the proof tells which is right.
fn possible_sizes(scope: Scope, ranks: usize, run: &RunSettings) -> Vec<Parallelism> {
    let stated_or_any = |stated: Option<usize>, ranks: usize| match stated {
        Some(size) => vec![size],
        None => (1..=ranks).filter(|size| ranks.is_multiple_of(*size)).collect(),
    };
    let (tp, etp) = (run.size("tensor_model"), run.size("expert_tensor"));
    let mut all = Vec::new();
    if scope == Scope::Experts {
        for etp in stated_or_any(etp.or(tp), ranks) {
            let eps = stated_or_any(run.size("expert_model"), ranks / etp);
            all.extend(eps.into_iter().map(|ep| Parallelism { ep, etp, ..Parallelism::default() }));
        }
    } else {
        for tp in stated_or_any(tp, ranks) {
            let etp = if scope == Scope::All { etp.unwrap_or(tp) } else { 1 };
            all.push(Parallelism { tp, etp, ..Parallelism::default() });
        }
    }
    all
}

fn unpack_at(
    buckets: &[Bucket],
    scope: Scope,
    weights: &Weights,
    sizes: Parallelism,
) -> Result<BTreeMap<String, Tensors>> {
    let mut spread = Spread::new(weights.layout, sizes, 1)?;
    let copies: BTreeSet<&String> = weights.layout.aliases_on(Side::Sharded).map(|it| &it.name).collect();
    spread.parameters.retain(|(_, parameter)| {
        let is_in_scope = scope == Scope::All || parameter.experts.is_some() == (scope == Scope::Experts);
        is_in_scope && !parameter.parts.iter().any(|part| copies.contains(&part.key))
    });
    // The run padded its vocabulary to the rows that it saved.
    if let Some(rows) = spread.parameters.iter().find_map(|(_, it)| vocabulary_rows(it, weights.tensors)) {
        spread.sizes.vocab_multiple = rows.div_ceil(sizes.tp).max(1);
    }

    let per_stage = if scope == Scope::Experts { sizes.ep * sizes.etp } else { sizes.tp };
    let mut by_place = BTreeMap::<usize, Vec<&Bucket>>::new();
    for bucket in buckets {
        by_place.entry(bucket.rank % per_stage).or_default().push(bucket);
    }
    let mut joiners = BTreeMap::<&String, Joiner>::new();
    // The ranks of a stage lay their buckets out alike. By stage and bucket: the name at each start.
    let mut by_neighbours = BTreeMap::<(usize, String), Names>::new();
    for (place, buckets) in by_place {
        let (tp, ep, etp) = (place % sizes.tp, place / sizes.etp % sizes.ep, place % sizes.etp);
        let mut finder = Finder::new(&spread, Position { tp, ep, etp, ..Position::default() }, weights)?;
        for bucket in buckets {
            let on_any_rank = bucket.name.replace(&format!("dp_group_idx_{}.", bucket.rank), "");
            let names = by_neighbours.entry((bucket.rank / per_stage, on_any_rank)).or_default();
            for (index, range) in finder.walk(bucket, names).context(&bucket.name)? {
                let share = &finder.candidates[index].share;
                for (state, flat) in &bucket.states {
                    let tensor = flat.slice(0, range.clone())?.reshape(share.shape.clone())?;
                    let holder = format!("{}.{state}", bucket.name);
                    joiners.entry(state).or_default().add(&holder, share, &tensor)?;
                }
            }
        }
    }
    joiners.into_iter().map(|(state, joiner)| Ok((state.clone(), joiner.finish()?))).collect()
}

fn vocabulary_rows(parameter: &Parameter, tensors: &Tensors) -> Option<usize> {
    let part = parameter.parts.first()?;
    let mut axes = part.axes.iter().rev().zip(tensors.get(&part.key)?.shape().iter().rev());
    axes.find(|(axis, _)| axis.iter().any(|it| it.mark == Some(Mark::Vocab))).map(|(_, rows)| *rows)
}

/// The names of the shares in a bucket, by the element at which each starts.
type Names = BTreeMap<usize, String>;

/// A share that a bucket may hold.
struct Candidate {
    name: String,
    share: Share,
    weight: Tensor,
    /// Whether several stages may hold it, as they do a tied embedding.
    may_repeat: bool,
    is_found: bool,
}

/// The shares of one place in a stage, by how their weights begin.
struct Finder {
    candidates: Vec<Candidate>,
    /// By length and type, and then by the bytes of the first elements.
    by_probe: BTreeMap<(usize, DType), HashMap<Vec<u8>, Vec<usize>>>,
}

impl Finder {
    fn new(spread: &Spread, at: Position, weights: &Weights) -> Result<Self> {
        let parameters = spread.parameters.iter().map(|(_, parameter)| parameter);
        let at_the_ends = parameters.filter(|it| matches!(it.role, Role::Embedding | Role::Head));
        let repeatable: BTreeSet<&String> = at_the_ends.flat_map(|it| &it.parts).map(|it| &it.key).collect();
        let view = spread.rank(at)?;
        let held = view.load(weights.tensors)?;
        let mut finder = Self { candidates: Vec::new(), by_probe: BTreeMap::new() };
        for ((name, share), weight) in view.shares.into_iter().zip(held.into_values()) {
            let (len, dtype) = (weight.elements(), weight.dtype());
            if len == 0 || !dtype.is_float() {
                continue;
            }
            let mut probe = vec![0; len.min(PROBE) * dtype.size()];
            weight.fill_flat(0, &mut probe)?;
            let alike = finder.by_probe.entry((len, dtype)).or_default().entry(probe).or_default();
            alike.push(finder.candidates.len());
            let may_repeat = share.pieces.iter().all(|piece| repeatable.contains(&piece.key));
            finder.candidates.push(Candidate { name, share, weight, may_repeat, is_found: false });
        }
        Ok(finder)
    }

    /// Each candidate in a bucket, with the elements that it takes. `names` gains what was proved.
    fn walk(&mut self, bucket: &Bucket, names: &mut Names) -> Result<Vec<(usize, Range<usize>)>> {
        let master =
            bucket.states.get(MASTER).context("it has no master weights to tell its parameters by")?;
        let (mut found, mut start) = (Vec::new(), 0);
        while start < master.elements() {
            let index = self.find(bucket, master, start, names.get(&start))?;
            let candidate = &mut self.candidates[index];
            ensure!(
                !candidate.is_found || candidate.may_repeat,
                "it holds {} a second time, at element {start}",
                candidate.name
            );
            candidate.is_found = true;
            names.entry(start).or_insert_with(|| candidate.name.clone());
            let end = start + candidate.weight.elements();
            found.push((index, start..end));
            start = end.next_multiple_of(ALIGNMENT);
        }
        Ok(found)
    }

    /// The one candidate whose weights the master weights from `start` on round to.
    ///
    /// Among equal ones, it is that which a `neighbour` in the stage was proved to hold there: with a small
    /// vocabulary, the last TP rank has only padding, of the embedding and of the output layer alike.
    fn find(
        &self,
        bucket: &Bucket,
        master: &Tensor,
        start: usize,
        neighbour: Option<&String>,
    ) -> Result<usize> {
        let fits = |len: usize| bucket.ends.contains(&(start + len));
        let mut first = vec![0; PROBE.min(master.elements() - start) * DType::F32.size()];
        master.fill_flat(start, &mut first)?;
        let mut matches = Vec::<usize>::new();
        for (&(len, dtype), probes) in self.by_probe.iter().filter(|((len, _), _)| fits(*len)) {
            let mut probe = vec![0; len.min(PROBE) * dtype.size()];
            if round(&first[..len.min(PROBE) * DType::F32.size()], dtype, &mut probe) {
                matches.extend(probes.get(&probe).into_iter().flatten());
            }
        }
        if matches.len() > 1 {
            matches.retain(|&index| self.candidates[index].is_at(master, start));
        }
        if let Some(&index) = matches.iter().find(|&&index| Some(&self.candidates[index].name) == neighbour) {
            return Ok(index);
        }
        match matches[..] {
            [only] => Ok(only),
            [] => {
                let open = self.candidates.iter().filter(|it| !it.is_found && fits(it.weight.elements()));
                let open: Vec<&String> = open.map(|it| &it.name).collect();
                ensure!(
                    !open.is_empty(),
                    "no parameter of the model has the size of the one at element {start}"
                );
                let cause = format!(
                    "the master weights at element {start} round to no weight of their size ({})",
                    some_of(open)
                );
                Err(Error::damaged(cause).hint(OUT_OF_STEP))
            }
            _ => bail!(
                "{} have equal weights, so nothing proves whose state lies at element {start}",
                some_of(matches.iter().map(|&index| &self.candidates[index].name));
                "take a later save, in which training has told them apart; or resume at the old sizes and save \
                 with Megatron's --dist-ckpt-optim-fully-reshardable"
            ),
        }
    }
}

impl Candidate {
    /// Compares every element. What cannot be read does not match.
    fn is_at(&self, master: &Tensor, start: usize) -> bool {
        let len = self.weight.elements();
        let compare = || -> Result<()> {
            let both =
                proved(&self.name, master.slice(0, start..start + len)?, self.weight.reshape(vec![len])?);
            let mut tile = vec![0; both.bytes().min(1 << 20)];
            let step = tile.len() / DType::F32.size();
            let mut read =
                |at: usize| both.fill_flat(at, &mut tile[..step.min(len - at) * DType::F32.size()]);
            (0..len).step_by(step).try_for_each(&mut read)
        };
        compare().is_ok()
    }
}
