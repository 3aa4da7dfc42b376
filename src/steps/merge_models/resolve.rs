//! From a recipe's parameters to the formula of one tensor.

use super::formula::{Combination, Formula, Term};
use super::method::{Choice, Conventions, Method};
use super::ranks::{Rank, Ranking, Ties};
use super::recipe::{MergeRecipe, Slice};
use super::thinning::Thinning;
use super::vectors::Vectors;
use crate::error::{AddContext, Result, ensure};
use crate::tensor::Tensor;

/// One tensor of the result, within its slice.
pub struct Place<'a> {
    pub recipe: &'a MergeRecipe,
    pub slice: &'a Slice,
    /// The base's number among the slice's sources.
    pub base: Option<usize>,
    pub name: &'a str,
    /// From 0 for the slice's first layer to 1 for its last.
    pub depth: f64,
    /// Its name and its values in each source.
    pub inputs: Vec<(String, Tensor)>,
}

impl Place<'_> {
    /// A parameter of one source, or of all. The nearest statement of it holds.
    fn get(&self, parameter: &str, source: Option<usize>) -> Result<f64> {
        let Self { recipe, slice, .. } = self;
        let name = source.map_or(self.name, |index| &self.inputs[index].0);
        let own = source.map(|index| &slice.sources[index].parameters);
        let stated = own
            .into_iter()
            .chain([&slice.parameters, &recipe.parameters])
            .find_map(|it| it.get(parameter, name, self.depth));
        let default =
            || recipe.merge_method.parameters(recipe.conventions).into_iter().find(|it| it.0 == parameter)?.1;
        stated.or_else(default).with_context(|| match source {
            Some(index) => {
                format!("the recipe gives {} no {parameter} for {name}", slice.sources[index].model.display())
            }
            None => format!("the recipe gives no {parameter} for {name}"),
        })
    }

    fn is_on(&self, switch: &str) -> Result<bool> {
        Ok(self.recipe.merge_method.reads(switch) && self.get(switch, None)? != 0.0)
    }

    pub fn formula(&self) -> Result<Formula> {
        let MergeRecipe { merge_method: method, conventions, .. } = *self.recipe;
        let subtracted = self.base.filter(|_| method.subtracts_base(conventions));
        let mut sources: Vec<usize> =
            (0..self.inputs.len()).filter(|index| Some(*index) != subtracted).collect();
        if method == Method::Slerp {
            sources.sort_by_key(|index| Some(*index) != self.base);
        }
        let (mut terms, mut ranks) = (Vec::with_capacity(sources.len()), Vec::new());
        for (vector, &source) in sources.iter().enumerate() {
            let factor = ["weight", "scale"].into_iter().find(|name| method.reads(name));
            let weight = factor.map_or(Ok(1.0), |name| self.get(name, Some(source)))? as f32;
            terms.push(Term { weight, thinning: self.thinning(source, vector, &mut ranks)? });
        }
        let (is_mergekit, choice) = (conventions == Conventions::Mergekit, method.choice());
        let is_thinned =
            terms.iter().any(|term| !matches!(term.thinning, Thinning::Between { lower: None, upper: None }));
        let tensor = |index: usize| self.inputs[index].1.clone();
        Ok(Formula {
            vectors: Vectors {
                name: self.name.into(),
                base: subtracted.map(tensor),
                models: sources.iter().copied().map(tensor).collect(),
                by_rows: self.is_on("filter_wise")? || (is_mergekit && choice == Some(Choice::ByRank)),
            },
            combination: self.combination(terms.iter().map(|term| term.weight).sum())?,
            lambda: if method.reads("lambda") { self.get("lambda", None)? as f32 } else { 1.0 },
            restores_norms: is_thinned
                && self.is_on("rescale")?
                && (is_mergekit || choice == Some(Choice::Largest)),
            ranking: Ranking::new(ranks),
            terms,
        })
    }

    fn combination(&self, total_weight: f32) -> Result<Combination> {
        let (method, normalizes) = (self.recipe.merge_method, self.is_on("normalize")?);
        let divides = normalizes && total_weight.abs() >= 1e-8;
        ensure!(
            method != Method::Linear || divides == normalizes,
            "the weights for {} add up to 0, so they cannot be normalized",
            self.name
        );
        Ok(match method {
            Method::Slerp => Combination::Arc { t: self.get("t", None)? },
            Method::ModelStock => Combination::Stock,
            Method::Ram => Combination::MeanOfChanged { epsilon: self.get("epsilon", None)? as f32 },
            _ if method.elects_signs() => {
                Combination::ElectedSign { counts_votes: self.is_on("count_votes")?, normalizes }
            }
            _ => Combination::Sum { divisor: if divides { total_weight } else { 1.0 } },
        })
    }

    /// The ranks that it needs are added to `ranks`.
    fn thinning(&self, source: usize, vector: usize, ranks: &mut Vec<Rank>) -> Result<Thinning> {
        let Some(choice) = self.recipe.merge_method.choice() else { return Ok(Thinning::NONE) };
        let share = |name: &str| {
            let value = self.get(name, Some(source))?;
            // A gradient between two ones may come out a rounding above.
            ensure!((0.0..=1.0 + 1e-9).contains(&value), "{name} must be from 0 to 1, and is {value}");
            Ok(value)
        };
        let (density, all) = (share("density")?, self.inputs[source].1.elements());
        if density >= 1.0 || density == 0.0 {
            return Ok(if density == 0.0 { Thinning::ALL } else { Thinning::NONE });
        }
        let (is_paddle, kept) =
            (self.recipe.conventions == Conventions::Paddle, (density * all as f64) as usize);
        let mut bound = |below: usize, ties| {
            (1..all)
                .contains(&below)
                .then(|| ranks.push(Rank { vector, below, ties }))
                .map(|()| ranks.len() - 1)
        };
        let spread = match choice {
            Choice::Largest if is_paddle => {
                let below = ((1.0 - density) * (all - 1) as f64).ceil() as usize;
                return Ok(Thinning::Between { lower: bound(below, Ties::All), upper: None });
            }
            Choice::Largest => {
                return Ok(Thinning::Between { lower: bound(all - kept.max(1), Ties::Earlier), upper: None });
            }
            Choice::WithoutOutliers if kept == 0 => return Ok(Thinning::ALL),
            Choice::WithoutOutliers => {
                let below = (all - kept).saturating_sub((share("gamma")? * all as f64) as usize);
                return Ok(Thinning::Between {
                    lower: bound(below, Ties::Later),
                    upper: bound(below + kept, Ties::Later),
                });
            }
            Choice::AtRandom => 0.0,
            Choice::ByRank => share("epsilon")? / if is_paddle { 2.0 } else { 1.0 },
        };
        ensure!(
            density - spread > 0.0 && density + spread < 1.0,
            "the chances to stay, {density} ± {spread}, must lie between 0 and 1";
            "choose a smaller epsilon"
        );
        let hash = blake3::hash(format!("{} {vector} {}", self.recipe.seed, self.name).as_bytes());
        Ok(Thinning::Random {
            seed: u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]),
            chances: [density - spread, density + spread].map(|chance| chance as f32),
            divides: is_paddle && self.is_on("rescale")?,
        })
    }
}
