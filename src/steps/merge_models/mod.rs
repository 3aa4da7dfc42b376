//! Merges whole models.
//!
//! A [`MergeRecipe`] names a [`Method`], the models, and their [`parameters`]. Its *slices* say which layers
//! of which models make each layer of the result. For each tensor, [`resolve`] gives a [`formula`] over
//! [`vectors`]. What that must know of the whole tensor, such as a threshold for [`thinning`], comes from a
//! [`pass`] at the tensor's first read. So a merge is as lazy as any other step, and resumes and splits alike.

mod formula;
mod method;
mod parameters;
mod pass;
mod ranks;
mod recipe;
mod resolve;
mod sources;
mod thinning;
mod vectors;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use self::formula::Combination;
pub use self::method::{Conventions, METHODS, Method};
pub use self::parameters::Parameters;
use self::recipe::Slice;
pub use self::recipe::{Input, MergeRecipe, is_same};
use self::resolve::Place;
pub use self::sources::open_among;
use super::cut;
use super::merge::Report;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Result, counted, ensure, some_of};
use crate::hub::Download;
use crate::mapping::{FormChoice, Role, Section, Side};
use crate::open::{Changes, Layers, Model, OpenOptions};
use crate::tensor::Tensor;

/// Gives `model`, which was opened from `source`, the merged values. It keeps its names, dtypes, config and files.
pub fn merge_models(
    model: &mut Model,
    source: &Path,
    recipe: &MergeRecipe,
    options: &OpenOptions,
    add_missing: bool,
    changes: &mut Changes,
) -> Result<Report> {
    let (slices, mut report) = (recipe.all_slices(), Report::default());
    let mut whole = model.clone();
    whole.remap();
    let stored = &whole.checkpoint.tensors;
    let forms =
        if recipe.merge_method.is_elementwise() { FormChoice::Like(stored) } else { FormChoice::Split };
    let names = sources::weights_of(&whole, &whole, forms)?;
    let mut weights = BTreeMap::new();
    for path in slices.iter().flat_map(|slice| &slice.sources).map(|input| input.model.as_path()) {
        if weights.contains_key(path) {
            continue;
        }
        let other = sources::open_exact(path, recipe, options, add_missing)?;
        sources::check_alike([&whole, &other], [source, path], recipe, &mut report)?;
        let is_new = |warning: &&String| !whole.warnings.contains(warning);
        report
            .warnings
            .extend(other.warnings.iter().filter(is_new).map(|it| format!("{}: {it}", path.display())));
        let theirs = sources::weights_of(&other, &whole, forms)?;
        // Slices may take their layers from models of another depth.
        if recipe.slices.is_empty() {
            sources::check_same_names([&names, &theirs], [source, path])?;
        }
        weights.insert(path, theirs);
    }

    if let Some(quantization) = &model.quantization {
        report.notes.push(format!(
            "{} is {}, and was merged as its values",
            source.display(),
            quantization.describe()
        ));
    }
    model.forget_quantization(changes);
    model.quantization = None;
    model.cast(options.dtype, changes)?;
    let before = Layers::of(&whole);
    if !recipe.slices.is_empty() {
        let ranges = slices.iter().filter_map(|slice| slice.sources[0].layer_range);
        let layers: Vec<usize> = ranges.flat_map(|[first, end]| first..end).collect();
        report.extend(cut::keep_layers(model, &layers, options)?);
    }
    let bases = slices.iter().map(Slice::base).collect();
    let after = Layers::of(model);
    let merge = Merge {
        recipe,
        slices: &slices,
        bases,
        weights,
        before,
        after,
        reads: options.download != Download::Headers,
    };
    model.checkpoint.tensors = merge.all_tensors(model)?;
    report.warnings.extend(merge.unused(&model.checkpoint.tensors));
    report.changed = model.checkpoint.tensors.keys().cloned().collect();
    report.notes.push(format!("merged {} by {}", counted(merge.weights.len(), "model"), recipe.merge_method));
    Ok(report)
}

struct Merge<'a> {
    recipe: &'a MergeRecipe,
    slices: &'a [Slice],
    /// For each slice.
    bases: Vec<Option<usize>>,
    weights: BTreeMap<&'a Path, Tensors>,
    /// The layers of the models, and of the result.
    before: Layers,
    after: Layers,
    /// Whether weights may be read now. In a dry run they may not.
    reads: bool,
}

impl Merge<'_> {
    fn all_tensors(&self, model: &Model) -> Result<Tensors> {
        let stored = &model.checkpoint.tensors;
        let Ok(layout) = model.mapped.as_ref().map(|mapped| &mapped.layout) else {
            let merged = |(name, like): (&String, _)| {
                Ok((name.clone(), self.tensor(name, name, like, name.contains("embed"))?))
            };
            return stored.iter().map(merged).collect();
        };
        let is_split = !self.recipe.merge_method.is_elementwise();
        let mut tensors =
            if is_split { layout.restate(stored, layout, FormChoice::Split)? } else { stored.clone() };
        let kinds = layout.kinds();
        for (name, tensor) in
            tensors.iter_mut().filter(|(name, _)| layout.ignores(name) != Some(Section::Language))
        {
            // A copy gets the parameters and the random drops of its original, and so stays a copy.
            let original =
                layout.aliases_on(Side::Hf).find(|alias| alias.name == *name).map_or(name, |it| &it.of);
            let is_first = kinds
                .get(original)
                .is_some_and(|kind| kind.role == Role::Embedding || kind.section.is_tower());
            *tensor = self.tensor(name, original, tensor, is_first)?;
        }
        layout.restate(&tensors, layout, FormChoice::Like(stored))
    }

    /// The slice of a layer of the result, the layer's place in that, and the slice's layers.
    fn slice_of(&self, mut layer: usize) -> Option<(usize, usize, usize)> {
        for (index, slice) in self.slices.iter().enumerate() {
            let count = slice.sources[0].layer_range.map_or(self.after.count, |[first, end]| end - first);
            match layer.checked_sub(count) {
                Some(later) => layer = later,
                None => return Some((index, layer, count)),
            }
        }
        None
    }

    /// As in mergekit, what comes before the layers belongs to the first slice, and the rest to the last.
    fn tensor(&self, name: &str, original: &str, like: &Tensor, is_first: bool) -> Result<Tensor> {
        let layer = self.after.of_tensor(name);
        let within = layer.and_then(|layer| self.slice_of(layer));
        let (index, depth) = match within {
            Some((index, offset, count)) => {
                (index, if count > 1 { offset as f64 / (count - 1) as f64 } else { 1.0 })
            }
            None => (if is_first { 0 } else { self.slices.len() - 1 }, 0.0),
        };
        let input = |source: &Input| {
            let theirs = match (within, layer) {
                (Some((_, offset, _)), _) => {
                    Some(source.layer_range.map_or(0, |[first, _]| first).saturating_add(offset))
                }
                // MTP layers are numbered on from the decoder's.
                (None, layer) => layer.map(|layer| layer - self.after.count + self.before.count),
            };
            let own = theirs.map_or(name.to_owned(), |layer| self.after.renumbered(name, layer));
            let path = source.model.display();
            let tensor = self.weights[source.model.as_path()]
                .get(&own)
                .with_context(|| format!("{path} has no {own}"))?;
            let fits = tensor.shape() == like.shape() && tensor.dtype().is_float() == like.dtype().is_float();
            ensure!(fits, "{path} has {own} as {tensor:?}, and the result needs {like:?}");
            Ok((if name == original { own } else { original.to_owned() }, tensor.clone()))
        };
        let slice = &self.slices[index];
        let inputs = slice.sources.iter().map(input).collect::<Result<Vec<_>>>()?;
        if !like.dtype().is_float() || like.elements() == 0 {
            return self.table(name, slice, &inputs, like);
        }
        let place =
            Place { recipe: self.recipe, slice, base: self.bases[index], name: original, depth, inputs };
        let formula = place.formula()?;
        match (&formula.vectors.base, &formula.terms[..]) {
            // A copy keeps its bytes, the sign of a zero included.
            (None, [only])
                if formula.combination == Combination::Sum { divisor: only.weight }
                    && self.recipe.merge_method.choice().is_none() =>
            {
                formula.vectors.models[0].cast(like.dtype())
            }
            _ => formula.into_tensor(like.dtype(), like.shape().into()),
        }
    }

    /// Integers have no mean, so all models must have the same.
    fn table(&self, name: &str, slice: &Slice, inputs: &[(String, Tensor)], like: &Tensor) -> Result<Tensor> {
        let typed = |table: &Tensor| {
            if like.dtype().is_index() { table.cast_indices(like.dtype()) } else { Ok(table.clone()) }
        };
        let first = typed(&inputs[0].1)?;
        for (source, (_, table)) in slice.sources.iter().zip(inputs).skip(1).filter(|_| self.reads) {
            ensure!(
                first.same_bytes(&typed(table)?)?,
                "{} and {} differ in {name}, a table of integers", slice.sources[0].model.display(), source.model.display();
                "merge only models that have the same table"
            );
        }
        Ok(first)
    }

    /// Warnings on what the recipe states to no effect, which mergekit passes over.
    fn unused(&self, tensors: &Tensors) -> Vec<String> {
        let method = self.recipe.merge_method;
        let stated: BTreeSet<&str> = self.recipe.all_parameters().flat_map(Parameters::names).collect();
        // int8_mask only saves mergekit some memory.
        let unread: Vec<&str> =
            stated.into_iter().filter(|name| !method.reads(name) && *name != "int8_mask").collect();
        let filters: BTreeSet<&str> = self.recipe.all_parameters().flat_map(Parameters::filters).collect();
        let names = || self.weights.values().take(1).chain([tensors]).flat_map(|all| all.keys());
        let unmet: Vec<&str> =
            filters.into_iter().filter(|filter| !names().any(|name| name.contains(filter))).collect();
        let unread = (!unread.is_empty()).then(|| format!("{method} does not read {}", some_of(unread)));
        let unmet =
            (!unmet.is_empty()).then(|| format!("no tensor's name holds the filter {}", some_of(unmet)));
        unread.into_iter().chain(unmet).collect()
    }
}
