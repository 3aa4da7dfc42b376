//! The optimizer's states as tensors shaped like the model's, from any format that zoo reads.

use std::collections::BTreeMap;

use super::buckets::{Bucket, MASTER, Scope, Weights, unpack};
use super::groups::Settings;
use super::listing::{DP_RESHARDABLE, FULLY_RESHARDABLE, Key, Listing, NOT_DISTRIBUTED};
use super::proof::proved;
use super::run::RunSettings;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, bail, ensure, some_of};
use crate::format::dcp::{self, Index, Metadata};
use crate::format::pickle::{Item, Tree};
use crate::format::torch_save::Loaded;
use crate::format::{Format, torch_dist};
use crate::mapping::{Layout, Role, Side};
use crate::open::{Model, guard_copies};
use crate::option::{MASTER_WEIGHTS, OptionName};
use crate::tensor::DType;

/// What the optimizer that is not distributed calls the master weight.
const PLAIN_MASTER: &str = "fp32_param";
/// Where verl's Megatron backend has the optimizer, seen from the weights in `model/dist_ckpt`.
const VERLS_FOLDER: &str = "../../optimizer/dist_ckpt";

/// The optimizer of a checkpoint.
pub struct States {
    pub(super) format: String,
    /// Under the keys of the weights. Reading one fails where it does not round to its weight.
    pub(super) masters: Tensors,
    /// The same for each other state, such as `exp_avg`.
    moments: BTreeMap<String, Tensors>,
    /// The dict with the `args`, the iteration and the scheduler.
    pub(super) common: Option<Loaded>,
    /// From `dp_reshardable`. The other formats have them in `common`.
    pub(super) chain: Vec<Settings>,
    /// The checkpoint's other objects, such as `rng_state`.
    pub(super) other_objects: Vec<String>,
}

impl States {
    /// None if the model's checkpoint has none. Only the first elements of each parameter are read.
    pub fn read(model: &Model) -> Result<Option<Self>> {
        if model.format != Format::TorchDist || model.stored.training_state_bytes == 0 {
            return Ok(None);
        }
        let dir = &model.stored.dir;
        let metadata = Metadata::read(dir)?;
        let listing = Listing::read(dir, &metadata)?;
        listing.map(|listing| Self::of(listing, model).context("the optimizer's state")).transpose()
    }

    /// The same, for an `option` that cannot do without.
    pub(super) fn needed_by(option: OptionName, model: &Model) -> Result<Self> {
        let apart = model.stored.dir.join(VERLS_FOLDER);
        ensure!(
            !apart.join(dcp::METADATA).exists(),
            "verl saved the optimizer apart from the weights, in {}, and zoo does not read it there", apart.display();
            "leave {option} out"
        );
        ensure!(
            model.format == Format::TorchDist,
            "{option} reads the optimizer of a Megatron torch_dist checkpoint, and this is {}", model.format;
            "leave {option} out"
        );
        let Some(states) = Self::read(model)? else {
            bail!("the checkpoint holds no optimizer state"; "leave {option} out");
        };
        Ok(states)
    }

    fn of(Listing { mut index, keys, common, format }: Listing, model: &Model) -> Result<Self> {
        ensure!(
            [DP_RESHARDABLE, FULLY_RESHARDABLE, NOT_DISTRIBUTED].contains(&format.as_str()),
            "its format is {format}, which zoo does not read";
            "resume from it in the Megatron that saved it, and save as {FULLY_RESHARDABLE}"
        );
        let run = RunSettings::read(&model.stored.dir, common.as_ref().map(torch_dist::common_dict))?;
        run.check_provable()?;
        let layout = held_layout(model)?;
        let mut weights = model.stored.tensors.clone();
        weights.extend(guard_copies(&layout, Side::Sharded, &model.stored.tensors)?);

        let (mut states, chain) = match format.as_str() {
            DP_RESHARDABLE => {
                from_buckets(&mut index, &keys, &Weights { layout: &layout, tensors: &weights }, &run)?
            }
            _ => (from_names(&mut index, &keys)?, Vec::new()),
        };
        for (state, tensors) in &states {
            check_shapes(state, tensors, &weights)?;
        }
        let mut masters = states.remove(MASTER).unwrap_or_default();
        for (key, master) in &mut masters {
            check_master(master.dtype())?;
            *master = proved(key, master.clone(), weights[key].clone());
        }
        let is_other = |key: &&str| {
            !index.is_tensor(key) && Key::parse(key).is_none() && !model.stored.objects.contains(*key)
        };
        let names = index.keys().into_iter().filter(is_other).filter_map(|key| key.split('/').next());
        let mut other_objects: Vec<String> = names.map(String::from).collect();
        other_objects.dedup();
        Ok(Self { format, masters, moments: states, common, chain, other_objects })
    }

    /// Each state by its name, the master weights first.
    pub(super) fn each(&self) -> impl Iterator<Item = (&str, &Tensors)> {
        let moments = self.moments.iter().map(|(state, tensors)| (state.as_str(), tensors));
        [(MASTER, &self.masters)].into_iter().chain(moments)
    }

    /// The master weights, and the moments if they are wanted, under the keys of `fully_reshardable`.
    pub fn tensors(&self, with_moments: bool) -> Tensors {
        let mut all = Tensors::new();
        for (state, tensors) in self.each().filter(|(state, _)| with_moments || *state == MASTER) {
            all.extend(tensors.iter().map(|(key, tensor)| (key_of(state, key), tensor.clone())));
        }
        all
    }

    pub fn has_masters(&self) -> bool {
        !self.masters.is_empty()
    }

    /// A note on the weights that the optimizer does not have, other than buffers and copies.
    pub fn note_on_frozen(&self, model: &Model) -> Result<Option<String>> {
        let layout = held_layout(model)?;
        let mut keys = layout.stored()?;
        for copy in layout.aliases_on(Side::Sharded) {
            keys.remove(&copy.name);
        }
        keys.retain(|key, stored| {
            !matches!(stored.role, Role::RouterBias | Role::Indices)
                && !self.each().any(|(_, tensors)| tensors.contains_key(key))
        });
        let note = format!("the optimizer has no state for {}, as if they were frozen", some_of(keys.keys()));
        Ok((!keys.is_empty()).then_some(note))
    }
}

pub(super) fn key_of(state: &str, parameter: &str) -> String {
    format!("optimizer.state.{state}.{parameter}")
}

/// Gives a model its master weights in place of its weights, and returns the notes on that.
pub fn take_master_weights(model: &mut Model) -> Result<Vec<String>> {
    let states = States::needed_by(MASTER_WEIGHTS, model)?;
    ensure!(
        states.has_masters(),
        "the optimizer keeps no master weights, as in a run in f32";
        "leave {MASTER_WEIGHTS} out"
    );
    let mut notes = vec![format!("these are the optimizer's master weights ({})", states.format)];
    notes.extend(states.note_on_frozen(model)?);
    let layout = &model.mapped()?.layout;
    let mut tensors = guard_copies(layout, Side::Sharded, &model.stored.tensors)?;
    tensors.extend(layout.with_originals(Side::Sharded, &states.masters));
    let origin = model.origin.as_ref().context("the checkpoint has no origin")?;
    model.checkpoint.tensors = layout.to_hf(&tensors, &origin.inventory)?;
    Ok(notes)
}

/// The model's layout, without the sections that the checkpoint lacks.
pub(super) fn held_layout(model: &Model) -> Result<Layout> {
    let layout = &model.mapped()?.layout;
    let present = layout.sections_in(Side::Sharded, &model.stored.tensors);
    Ok(layout.clone().without(|section| !present.contains(&section)))
}

/// A saved value, with any tensors in it: a loss scale is one.
pub(super) fn tree_of(loaded: &Loaded, item: Item) -> Result<Tree> {
    Tree::read(item, &|item| {
        let is_tensor = item.call().is_some_and(|(name, _)| name.starts_with("_rebuild_"));
        is_tensor.then(|| Ok(loaded.view(item, "a setting of the optimizer")?.tensor)).transpose()
    })
}

fn from_names<'a>(index: &mut Index<'a>, keys: &[(&'a str, Key)]) -> Result<BTreeMap<String, Tensors>> {
    let mut states = BTreeMap::<String, Tensors>::new();
    for &(key, meaning) in keys {
        let (Key::Named { state, parameter }, true) = (meaning, index.is_tensor(key)) else {
            bail!("zoo does not know the key {key} in this format");
        };
        let of_state = states.entry(if state == PLAIN_MASTER { MASTER } else { state }.into()).or_default();
        let earlier = of_state.insert(parameter.into(), index.take_tensor(key)?);
        ensure!(earlier.is_none(), "two optimizers hold the {state} of {parameter}");
    }
    Ok(states)
}

fn from_buckets<'a>(
    index: &mut Index<'a>,
    keys: &[(&'a str, Key<'a>)],
    weights: &Weights,
    run: &RunSettings,
) -> Result<(BTreeMap<String, Tensors>, Vec<Settings>)> {
    ensure!(
        !run.is_on("use_layer_wise_distributed_optimizer"),
        "zoo does not know the buckets of the layer-wise optimizer"
    );
    let chain = read_settings(index, keys)?;
    let experts_apart = chain.values().any(Settings::is_for_experts);
    let (mut dense, mut experts) = (Vec::new(), Vec::new());
    for (number, bucket) in read_buckets(index, keys)? {
        let settings =
            chain.get(&number).with_context(|| format!("{} has no parameter groups", bucket.name))?;
        if settings.is_for_experts() { experts.push(bucket) } else { dense.push(bucket) }
    }
    let mut states = unpack(&dense, if experts_apart { Scope::Dense } else { Scope::All }, weights, run)?;
    for (state, tensors) in unpack(&experts, Scope::Experts, weights, run)? {
        states.entry(state).or_default().extend(tensors);
    }
    // A key that repeats another, such as a tied head's, has its state too.
    for copy in weights.layout.aliases_on(Side::Sharded).filter(|it| weights.tensors.contains_key(&it.name)) {
        for tensors in states.values_mut() {
            let state = tensors.get(&copy.of).map(|original| (copy.name.clone(), original.clone()));
            tensors.extend(state);
        }
    }
    Ok((states, chain.into_values().collect()))
}

/// Of each optimizer in the chain. Megatron keeps them alike on all ranks, so the first rank's serve.
fn read_settings<'a>(
    index: &mut Index<'a>,
    keys: &[(&'a str, Key<'a>)],
) -> Result<BTreeMap<usize, Settings>> {
    let (mut chain, mut first_ranks) = (BTreeMap::new(), BTreeMap::new());
    for &(key, meaning) in keys {
        let Key::Object { chain: number, rank, name } = meaning else { continue };
        if *first_ranks.entry(number).or_insert(rank) != rank || name.starts_with("per_bucket_numel") {
            continue;
        }
        let object = index.take_object(key)?;
        let value = object.root().element(0).unwrap_or(object.root());
        let Settings(settings) = chain.entry(number).or_insert(Settings(Tree::Dict(Vec::new())));
        settings.set(name, tree_of(&object, value).context(key)?);
    }
    Ok(chain)
}

/// Each with the number of its optimizer in the chain.
fn read_buckets<'a>(index: &mut Index<'a>, keys: &[(&'a str, Key<'a>)]) -> Result<Vec<(usize, Bucket)>> {
    let mut buckets = BTreeMap::new();
    for &(key, meaning) in keys {
        let (chain, rank, name, state) = match meaning {
            Key::Bucket { chain, rank, bucket, state } => (chain, rank, bucket, state),
            Key::Object { .. } => continue,
            _ => bail!("zoo does not know the key {key} in this format"),
        };
        let empty = || Bucket { name: name.into(), rank, states: Tensors::new(), ends: Default::default() };
        let (_, bucket) = buckets.entry(name).or_insert_with(|| (chain, empty()));
        let ends = index.chunk_ends(key);
        let flat = index.take_tensor(key)?;
        let is_like_the_rest = bucket.states.values().all(|other| other.shape() == flat.shape());
        if flat.shape().len() != 1 || !is_like_the_rest {
            return Err(Error::damaged(format!("{key} is {flat:?}, which does not fit its bucket")));
        }
        if state == MASTER {
            check_master(flat.dtype())?;
            bucket.ends = ends.into_iter().filter(|end| *end <= flat.elements()).collect();
        }
        bucket.states.insert(state.into(), flat);
    }
    Ok(buckets.into_values().collect())
}

fn check_master(dtype: DType) -> Result<()> {
    ensure!(
        dtype != DType::I16,
        "its master weights are only the bits that the weights lack (store_param_remainders), \
         so they cannot be held against the weights"
    );
    ensure!(dtype == DType::F32, "its master weights are {dtype}, and zoo proves only those in f32");
    Ok(())
}

fn check_shapes(state: &str, tensors: &Tensors, weights: &Tensors) -> Result<()> {
    for (key, tensor) in tensors {
        let weight =
            weights.get(key).with_context(|| format!("it has {state} for {key}, which is no weight"))?;
        ensure!(
            tensor.shape() == weight.shape() && weight.dtype().is_float(),
            "its {state} for {key} is {tensor:?}, and the weight is {weight:?}";
            "a rank's state may be missing, or some of the layers under this key were frozen"
        );
    }
    Ok(())
}
