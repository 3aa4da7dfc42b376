//! One rank's view of a model.

use std::collections::{BTreeMap, BTreeSet};

use super::join::tiled;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Result, ensure};
use crate::mapping::{
    Depth, Framework, Layout, MemoryName, Parallelism, Parameter, Piece, Placement, Position, Share,
};
use crate::tensor::Tensor;

pub const EMBEDDING: &str = "embedding.word_embeddings.weight";
/// What may be tied to the embedding. The two names have the same prefix.
pub const OUTPUT_LAYER: &str = "output_layer.weight";

/// A layout, spread over the ranks of a run.
pub struct Spread {
    pub sizes: Parallelism,
    pub virtual_stages: usize,
    pub parameters: Vec<(Placement, Parameter)>,
    /// Each `_extra_state`, and for how many of a rank's experts.
    states: Vec<(Placement, MemoryName, usize)>,
}

/// The state dict of one position, without its values.
#[derive(Debug, Default)]
pub struct RankView {
    pub shares: BTreeMap<String, Share>,
    pub extra_states: BTreeSet<String>,
}

impl Spread {
    pub fn new(layout: &Layout, sizes: Parallelism, virtual_stages: usize) -> Result<Self> {
        let (mut parameters, mut states) = (layout.parameters()?, Vec::new());
        let place = |name: &MemoryName| sizes.place(name.depth, virtual_stages);
        if layout.framework != Framework::Paddle {
            layout.check_indexed_keys(&sizes)?;
            states = layout.states_in_memory();
            add_output_layer(&mut parameters, &mut states, sizes.pp * virtual_stages > 1);
            if layout.head.is_scores() {
                // A value head is a plain `nn.Linear`.
                states.retain(|(name, _)| !name.written(None, 0).ends_with("output_layer._extra_state"));
            }
        }
        let parameters = parameters.into_iter().map(|parameter| Ok((place(&parameter.name)?, parameter)));
        let states = states
            .into_iter()
            .map(|(name, experts)| Ok((place(&name)?, name, sizes.experts_per_rank(experts)?)));
        Ok(Self {
            sizes,
            virtual_stages,
            parameters: parameters.collect::<Result<_>>()?,
            states: states.collect::<Result<_>>()?,
        })
    }

    /// Each tensor of a position: its parameter, where that lies, and which of the rank's experts it is.
    pub fn held(&self, at: Position) -> Result<Vec<(&Parameter, Placement, usize)>> {
        let Parallelism { tp, pp, ep, etp, .. } = self.sizes;
        ensure!(
            at.tp < tp && at.pp < pp && at.ep < ep && at.etp < etp && at.virtual_stage < self.virtual_stages,
            "{at:?} is no rank of TP {tp}, PP {pp}, EP {ep} and expert TP {etp}"
        );
        let mut held = Vec::new();
        for (place, parameter) in self.parameters.iter().filter(|(place, _)| place.is_at(at)) {
            let experts = 0..self.sizes.experts_per_rank(parameter.experts)?;
            held.extend(experts.map(|expert| (parameter, *place, expert)));
        }
        Ok(held)
    }

    pub fn rank(&self, at: Position) -> Result<RankView> {
        let mut view = RankView::default();
        for (parameter, place, expert) in self.held(at)? {
            let name = parameter.name.written(place.layer, expert);
            ensure!(!view.shares.contains_key(&name), "the mapping gives a rank two tensors named {name}");
            view.shares.insert(name, parameter.share(&self.sizes, at, expert)?);
        }
        for (place, name, experts) in self.states.iter().filter(|(place, ..)| place.is_at(at)) {
            view.extra_states.extend((0..*experts).map(|expert| name.written(place.layer, expert)));
        }
        Ok(view)
    }
}

/// Megatron's last stage always has an output layer. If that stage is not also the first, it has its own
/// copy of the embedding: as a tied output layer's weight, and for MTP.
fn add_output_layer(
    parameters: &mut Vec<Parameter>,
    states: &mut Vec<(MemoryName, Option<usize>)>,
    has_stages: bool,
) {
    let names: Vec<String> = parameters.iter().map(|parameter| parameter.name.written(None, 0)).collect();
    for (index, name) in names.iter().enumerate() {
        let Some(prefix) = name.strip_suffix(EMBEDDING) else { continue };
        let (head, mtp) = (format!("{prefix}{OUTPUT_LAYER}"), format!("{prefix}mtp."));
        let for_head = Some(head).filter(|head| !names.contains(head));
        let for_mtp = names.iter().any(|name| name.starts_with(&mtp)).then(|| name.clone());
        for copy in for_head.into_iter().chain(for_mtp).filter(|_| has_stages) {
            parameters
                .push(Parameter { name: MemoryName::fixed(copy, Depth::Last), ..parameters[index].clone() });
        }
        states.push((MemoryName::fixed(format!("{prefix}output_layer._extra_state"), Depth::Last), None));
    }
}

impl RankView {
    /// The rank's tensors, lazily, out of those of the layout's sharded side.
    pub fn load(&self, stored: &Tensors) -> Result<Tensors> {
        let named =
            |(name, share): (&String, _)| Ok((name.clone(), load_share(share, stored).context(name)?));
        self.shares.iter().map(named).collect()
    }
}

/// One tensor of a rank, lazily.
pub fn load_share(share: &Share, stored: &Tensors) -> Result<Tensor> {
    let mut tiles = Vec::new();
    for Piece { key, of_stored, of_share } in &share.pieces {
        let mut tensor = stored.get(key).with_context(|| format!("{key} is missing"))?.clone();
        let is_short =
            |&axis: &usize| tensor.shape().get(axis).is_some_and(|len| *len < of_stored.range(axis).end);
        if let Some(axis) = (0..of_stored.shape.len()).find(is_short).filter(|_| share.is_padded) {
            tensor = tensor.padded(axis, of_stored.range(axis).end)?;
        }
        tiles.push((&of_share.start[..], tensor.crop(of_stored)?.reshape(of_share.shape.clone())?));
    }
    tiled(&mut tiles, 0)
}
