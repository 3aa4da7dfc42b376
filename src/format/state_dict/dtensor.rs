//! One rank's *share* of a tensor, as `torch.save` pickles it, and the whole tensor from all shares.
//!
//! A `DTensor` lies on a *mesh* of ranks. Along each axis of the mesh it is either cut or repeated. A
//! `ShardedTensor`, which FSDP 1 saves where it has no mesh, lists its boxes. A plain tensor is whole.

use std::collections::BTreeMap;

use crate::error::{Error, Result, bail};
use crate::format::pickle::Item;
use crate::format::torch_save::Loaded;
use crate::tensor::Tensor;

const MOST_MESH_AXES: usize = 8;

/// What one rank holds of a tensor.
pub struct Share {
    /// The whole tensor's.
    shape: Vec<usize>,
    held: Held,
}

enum Held {
    OnMesh(Local),
    /// Boxes, each with its start in the whole.
    Boxes(Vec<(Vec<usize>, Tensor)>),
}

struct Local {
    tensor: Tensor,
    /// For each axis of the mesh, the tensor's axis that it cuts. None where it repeats the tensor.
    cuts: Vec<Option<usize>>,
    /// The rank's place on each axis of the mesh.
    coordinate: Vec<usize>,
}

impl Share {
    /// `name` is for messages.
    pub fn read(file: &Loaded, item: Item, name: &str) -> Result<Self> {
        let Some((class, shape, state)) = subclass(item) else {
            let tensor = file.view(item, name)?.tensor;
            let shape = tensor.shape().to_vec();
            let whole = Local { tensor, cuts: Vec::new(), coordinate: Vec::new() };
            return Ok(Self { shape, held: Held::OnMesh(whole) });
        };
        let held = match class {
            "DTensor" => Held::OnMesh(read_local(file, state, name)?),
            _ => Held::Boxes(read_boxes(file, state, name)?),
        };
        Ok(Self { shape, held })
    }
}

/// The class, whole shape and state of a `DTensor` or `ShardedTensor`.
fn subclass(item: Item<'_>) -> Option<(&str, Vec<usize>, Item<'_>)> {
    let ("_rebuild_from_type_v2", args) = item.call()? else { return None };
    let (_, class @ ("DTensor" | "ShardedTensor")) = args.element(1)?.global()? else { return None };
    let shape = args.element(2)?.element(2)?.sizes()?;
    Some((class, shape, args.element(3)?))
}

/// A field in an object's state. For a class with `__slots__`, that is a pair of dicts.
fn field<'a>(state: Option<Item<'a>>, name: &str) -> Result<Item<'a>> {
    let dicts = state.into_iter().chain(state.and_then(Item::elements).into_iter().flatten().take(2));
    let value = dicts.into_iter().find_map(|dict| dict.get(name));
    value.ok_or_else(|| malformed(name))
}

fn malformed(name: &str) -> Error {
    Error::damaged(format!("the field `{name}` is missing or malformed"))
}

fn read_local(file: &Loaded, state: Item, name: &str) -> Result<Local> {
    let tensor = file.view(field(Some(state), "_local_tensor")?, name)?.tensor;
    let spec = field(Some(state), "_spec")?;
    let mesh = field(spec.state(), "mesh")?;
    let coordinate = mesh.field("_coordinate_on_dim", Item::sizes)?;
    let placements = field(spec.state(), "placements")?.elements();
    let placements = placements.filter(|all| all.len() == coordinate.len() && all.len() <= MOST_MESH_AXES);
    let cuts = placements.ok_or_else(|| malformed("placements"))?.map(cut_of).collect::<Result<_>>()?;
    Ok(Local { tensor, cuts, coordinate })
}

fn cut_of(placement: Item) -> Result<Option<usize>> {
    match placement.call() {
        Some(("Replicate", _)) => Ok(None),
        Some(("Shard", _)) => placement.field("dim", Item::size).map(Some),
        Some((other, _)) => bail!(
            "it has the placement {other:.64}, and zoo reads only Shard and Replicate in a rank's own file";
            "save the model with torch.distributed.checkpoint, which records where each piece lies"
        ),
        None => Err(malformed("placements")),
    }
}

fn read_boxes(file: &Loaded, state: Item, name: &str) -> Result<Vec<(Vec<usize>, Tensor)>> {
    let shards = state.element(0).and_then(Item::elements).ok_or_else(|| malformed("local_shards"))?;
    let read = |shard: Item| {
        let start = field(field(shard.state(), "metadata")?.state(), "shard_offsets")?.sizes();
        let tensor = file.view(field(shard.state(), "tensor")?, name)?.tensor;
        Ok((start.ok_or_else(|| malformed("shard_offsets"))?, tensor))
    };
    shards.map(read).collect()
}

/// The whole tensor from the shares of all ranks, in rank order. Reading it fails where repeats differ.
pub fn join(name: &str, shares: Vec<Share>) -> Result<Tensor> {
    let shape = shares.first().map(|share| share.shape.clone()).unwrap_or_default();
    let (mut locals, mut boxes) = (Vec::<(usize, Local)>::new(), Vec::new());
    for (rank, share) in shares.into_iter().enumerate() {
        let is_alike = match &share.held {
            Held::OnMesh(local) => {
                locals.len() == rank && locals.first().is_none_or(|(_, first)| first.cuts == local.cuts)
            }
            Held::Boxes(_) => locals.is_empty(),
        };
        if !is_alike || share.shape != shape {
            return Err(mixed(format!("ranks 0 and {rank} disagree on its shape, or on how it is cut")));
        }
        match share.held {
            Held::OnMesh(local) => locals.push((rank, local)),
            Held::Boxes(held) => boxes.extend(held),
        }
    }
    if let Some((_, first)) = boxes.first() {
        return Tensor::from_chunks(first.dtype(), shape, boxes);
    }
    // With more ranks than rows, the last ranks hold nothing.
    if !shape.contains(&0) {
        locals.retain(|(_, local)| local.tensor.elements() > 0);
    }
    let (_, whole) = join_from(name, 0, locals)?;
    if whole.shape() != shape {
        return Err(mixed(format!("the ranks' shares make {whole:?}, and its shape is {shape:?}")));
    }
    Ok(whole)
}

fn mixed(cause: String) -> Error {
    Error::damaged(cause).hint("the ranks' files may come from different saves")
}

/// Joins shares along the mesh's axes from `axis` on. Gives the first of their ranks too, for messages.
fn join_from(name: &str, axis: usize, locals: Vec<(usize, Local)>) -> Result<(usize, Tensor)> {
    let Some((first_rank, first)) = locals.first() else { return Err(mixed("no rank holds it".into())) };
    let first_rank = *first_rank;
    let Some(&cut) = first.cuts.get(axis) else {
        let repeats = locals.into_iter().map(|(rank, local)| (rank, local.tensor));
        return Ok((first_rank, one_of(name, repeats.collect())?));
    };
    let mut groups = BTreeMap::<usize, Vec<_>>::new();
    for (rank, local) in locals {
        groups.entry(local.coordinate[axis]).or_default().push((rank, local));
    }
    let parts = groups.into_values().map(|group| join_from(name, axis + 1, group));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let joined = match cut {
        Some(along) => Tensor::concat(parts.into_iter().map(|(_, part)| part).collect(), along),
        None => one_of(name, parts),
    };
    Ok((first_rank, joined.map_err(Error::into_damaged)?))
}

/// The first of some ranks' repeats, compared with the others as it is read.
fn one_of(name: &str, repeats: Vec<(usize, Tensor)>) -> Result<Tensor> {
    let (ranks, mut tensors): (Vec<usize>, Vec<Tensor>) = repeats.into_iter().unzip();
    if tensors.len() == 1 {
        return Ok(tensors.remove(0));
    }
    let name = name.to_owned();
    let differs = move |index: usize| {
        mixed(format!("ranks {} and {} should hold the same {name}, but differ", ranks[0], ranks[index]))
    };
    let is_unlike = |it: &Tensor| it.dtype() != tensors[0].dtype() || it.shape() != tensors[0].shape();
    match tensors.iter().position(is_unlike) {
        Some(index) => Err(differs(index)),
        None => Ok(Tensor::first_of_equal(tensors, differs)),
    }
}
