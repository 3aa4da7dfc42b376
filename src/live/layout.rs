//! A model spread over the ranks of a Megatron run.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Lazy, Model, Quantizer};
use crate::checkpoint::Tensors;
use crate::context::Context;
use crate::error::{AddContext, Result, ensure};
use crate::job::Sharding;
use crate::mapping::{
    self, Depth, FormChoice, Mark, Move, Moves, Parallelism, Parameter, Position, Segment, Share, Side,
};
use crate::open::guard_copies;
use crate::quant::Loaders;
use crate::ranks::{EMBEDDING, OUTPUT_LAYER, Spread, load_share};
use crate::steps::convert::choose;
use crate::tensor::Strided;

/// What each rank holds, under the names that it has in memory.
pub struct Layout {
    layout: mapping::Layout,
    spread: Spread,
    /// The model's tensors that the trainer has a place for, and the same under the trainer's keys.
    hf: Tensors,
    sharded: Tensors,
    left_out: Vec<String>,
    loaders: Loaders,
}

/// A [`Move`] as Python applies it.
#[derive(Serialize)]
struct Described {
    name: String,
    shape: Vec<usize>,
    #[serde(flatten)]
    strided: Strided,
    /// The start and the lengths of the box that it fills in Hugging Face's tensor, if it fills one.
    fills: Option<[Vec<usize>; 2]>,
    minus_one: bool,
    is_repeat: bool,
}

fn described(moves: &Moves, share: &Share) -> Result<Vec<Described>> {
    let describe = |Move { name, shape, lattice, minus_one, is_repeat }| {
        let bounds = lattice.target_box();
        let fills = (bounds.elements() == lattice.elements()).then_some([bounds.start, bounds.shape]);
        Described { name, strided: lattice.strided(&share.shape, &shape), shape, fills, minus_one, is_repeat }
    };
    Ok(moves.of(share)?.into_iter().map(describe).collect())
}

impl Layout {
    /// Reads no weights.
    pub fn new(
        model: &Model,
        mut sharding: Sharding,
        virtual_stages: usize,
        context: &Context,
    ) -> Result<Self> {
        // The per-rank files have the names of memory.
        sharding.per_rank = Some(true);
        // A live model's multiple is all the rows of its embedding, which the limit on sizes is not meant for.
        Sharding { vocab_multiple: None, ..sharding.clone() }.check()?;
        let is_multiple = |rows: usize| (1..=u32::MAX as usize).contains(&rows);
        ensure!(
            sharding.vocab_multiple.is_none_or(is_multiple),
            "the vocabulary's multiple must be from 1 to 2^32"
        );
        ensure!(virtual_stages > 0, "a rank cannot have 0 virtual stages");
        context.enter(|| {
            let Model { inner: model, accepted } = model;
            model.check()?;
            let (setting, layout) = choose(model, &sharding.request(model, accepted)?)?;
            let (kinds, mut hf) = (layout.kinds(), model.checkpoint.tensors.clone());
            let left_out =
                hf.extract_if(.., |name, _| !kinds.contains_key(name)).map(|(name, _)| name).collect();
            layout.check(Side::Hf, &hf)?;
            let mut sharded = layout.to_sharded(&guard_copies(&layout, Side::Hf, &hf)?)?;
            layout.keep_trained(&mut sharded, &model.stored.tensors);
            let spread = Spread::new(&layout, setting.parallelism, virtual_stages)?;
            // A size that does not divide is an error now, and not at the first rank that meets it.
            for (_, parameter) in &spread.parameters {
                parameter.share(&spread.sizes, Position::default(), 0)?;
            }
            let loaders = Loaders::new(Some(&model.mapped()?.family), &model.checkpoint.config)?;
            Ok(Self { layout, spread, hf, sharded, left_out, loaders })
        })
    }

    /// The trainer, the sizes, and what else a caller must know of the whole.
    pub fn describe(&self) -> Value {
        let names = self.spread.parameters.iter().map(|(_, parameter)| &parameter.name);
        let lists: BTreeSet<&str> = names.flat_map(|name| name.layer_lists()).collect();
        json!({
            "trainer": self.layout.framework, "sizes": self.spread.sizes, "notes": self.layout.notes,
            "left_out": self.left_out, "layer_lists": lists, "tied": self.tied(),
        })
    }

    /// Each output layer that is tied to an embedding, with that. Only a later stage has a tensor for it.
    fn tied(&self) -> BTreeMap<String, String> {
        let outside =
            self.spread.parameters.iter().filter(|(_, it)| !matches!(it.name.depth, Depth::Layer { .. }));
        let keys: BTreeMap<String, &str> =
            outside.map(|(_, it)| (it.name.written(None, 0), it.parts[0].key.as_str())).collect();
        let head = |(name, key): (&String, &&str)| {
            let head = format!("{}{OUTPUT_LAYER}", name.strip_suffix(EMBEDDING)?);
            keys.get(&head).is_none_or(|own| own == key).then(|| (head, name.clone()))
        };
        keys.iter().filter_map(head).collect()
    }

    /// The tensors of a position, which is JSON. Each has the spellings of its name there, and its global name.
    pub fn rank(&self, position: &str) -> Result<Vec<(Vec<String>, String, Lazy)>> {
        let (at, sizes): (Position, _) = (serde_json::from_str(position)?, &self.spread.sizes);
        let mut tensors = Vec::new();
        for (parameter, place, expert) in self.spread.held(at)? {
            let names: Vec<String> = parameter.name.spellings(place.layer, expert).collect();
            let global =
                parameter.name.written(None, at.ep * sizes.experts_per_rank(parameter.experts)? + expert);
            let tensor = load_share(&parameter.share(sizes, at, expert)?, &self.sharded).context(&global)?;
            let lazy = Lazy::new(&global, tensor);
            tensors.push((names, global, lazy));
        }
        Ok(tensors)
    }

    fn forms(&self, split_experts: bool) -> Result<Tensors> {
        match split_experts {
            true => self.layout.restate(&self.hf, &self.layout, FormChoice::Split),
            false => Ok(self.hf.clone()),
        }
    }

    /// The moves of each tensor of a position, by its name there.
    pub fn pieces(&self, position: &str, split_experts: bool) -> Result<String> {
        let moves = Moves::new(&self.layout, &self.forms(split_experts)?);
        let view = self.spread.rank(serde_json::from_str(position)?)?;
        let pieces = view.shares.iter().map(|(name, share)| Ok((name, described(&moves, share)?)));
        Ok(serde_json::to_string(&pieces.collect::<Result<BTreeMap<_, _>>>()?)?)
    }

    /// How whole parameters become Hugging Face's tensors, in the forms that `quantizer` wants, if there is one.
    pub fn routes(&self, quantizer: Option<&Quantizer>, split_experts: bool) -> Result<String> {
        #[derive(Serialize)]
        struct Whole {
            names: Vec<String>,
            shape: Vec<usize>,
            is_padded: bool,
            cut: Option<Cut>,
            moves: Vec<Described>,
        }
        let mut like =
            quantizer.map_or_else(|| self.hf.clone(), |quantizer| quantizer.live.tensors().clone());
        if split_experts {
            like = self.layout.restate(&like, &self.layout, FormChoice::Split)?;
        }
        let (moves, tied) = (Moves::new(&self.layout, &like), self.tied());
        let unpadded = Parallelism { vocab_multiple: 1, ..Parallelism::default() };
        let (mut wholes, mut seen) = (Vec::new(), BTreeSet::new());
        for (_, parameter) in &self.spread.parameters {
            // Another stage's copy of the embedding.
            let first = parameter.name.written(None, 0);
            if tied.contains_key(&first) || !seen.insert(first) {
                continue;
            }
            for expert in 0..parameter.experts.unwrap_or(1) {
                let share = parameter.share(&unpadded, Position::default(), expert)?;
                let (names, moves) =
                    (parameter.name.spellings(None, expert).collect(), described(&moves, &share)?);
                wholes.push(Whole {
                    names,
                    shape: share.shape,
                    is_padded: share.is_padded,
                    cut: Cut::of(parameter)?,
                    moves,
                });
            }
        }
        let dtypes: BTreeMap<_, _> = like.iter().map(|(name, it)| (name, it.dtype().torch_name())).collect();
        let copies = self.layout.aliases_on(Side::Hf).filter(|alias| like.contains_key(&alias.name));
        let copies: BTreeMap<_, _> = copies.map(|alias| (&alias.name, &alias.of)).collect();
        let mut together = BTreeMap::<_, Vec<&String>>::new();
        for (module, name) in like.keys().filter_map(|name| Some((self.loaders.sent_with(name)?, name))) {
            together.entry(module).or_default().push(name);
        }
        Ok(serde_json::to_string(&(wholes, dtypes, copies, Vec::from_iter(together.into_values())))?)
    }
}

/// How tensor parallelism cuts a parameter.
#[derive(Serialize)]
struct Cut {
    axis: usize,
    /// Whether it is the experts' tensor parallelism.
    of_experts: bool,
    /// The whole length of each part of that axis, and whether ranks share it out or each have all of it.
    parts: Vec<(usize, bool)>,
}

impl Cut {
    fn of(parameter: &Parameter) -> Result<Option<Self>> {
        let axes = parameter.parts.iter().map(|part| part.cut_axis()).collect::<Result<Vec<_>>>()?;
        let Some(axis) = axes.into_iter().flatten().next() else { return Ok(None) };
        // Stored parts lie end to end along the first axis, and are alike along the others.
        let stored = if axis == 0 { &parameter.parts[..] } else { &parameter.parts[..1] };
        let segments = stored.iter().flat_map(|part| &part.axes[axis]);
        let parts =
            segments.map(|&Segment { len, mark, .. }| (len, mark.is_some_and(|mark| mark != Mark::Ep)));
        Ok(Some(Self {
            axis,
            of_experts: parameter.marks().any(|mark| mark == Mark::Etp),
            parts: parts.collect(),
        }))
    }
}
