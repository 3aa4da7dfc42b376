//! Builds a tower of a checkpoint's tensors, by its model type's design.
//!
//! Sizes come from the tensors, and each is checked against what the step before it gives.

mod block;

use serde_json::Value;

use super::design::{Design, FixedActivation, Given, NormKind, StepDesign, Stored, TokenTypes, designs};
use super::positions::LearnedPositions;
use super::prompt::PromptRules;
use super::{Outlet, Step, Tower, TowerStage, bare};
use crate::checkpoint::Tensors;
use crate::config::{Config, Object, Settings, as_integer};
use crate::device::{Activation, Norm};
use crate::error::{AddContext, Error, Result, ensure};
use crate::model::blocks::bounds::Bounds;
use crate::model::blocks::{Nonlinearity, Projection};
use crate::model::hf::{activation, is_vision, with_own_defaults};
use crate::model::weights::{NormStyle, Scope, WeightLoader};
use crate::tensor::{DType, Tensor};

/// None if the passes do not know this type's tower, or the checkpoint has none.
/// `overruling` has settings that count before those of the config.
pub fn read(
    tensors: &Tensors,
    config: &Config,
    overruling: &Object,
    stored: Stored,
) -> Result<Option<Tower>> {
    let own = tensors.iter().filter(|(name, _)| is_vision(name));
    let own: Tensors = own.map(|(name, tensor)| (bare(name), tensor.clone())).collect();
    let (designs, weights) = (designs(config.model_type()?, stored), WeightLoader::new(&own));
    let Some(usual) = designs.first().filter(|_| !own.is_empty()) else { return Ok(None) };
    let top = weights.root();
    let root_of = |design: &Design| {
        let names = Vec::from_iter(design.root.split('|'));
        top.any(&names).unwrap_or_else(|| top.at(names[0]))
    };
    let has_blocks = |design: &&Design| {
        design.blocks.as_ref().is_some_and(|blocks| root_of(design).at(&blocks.list).exists())
    };
    let design = match designs.iter().find(has_blocks) {
        Some(design) => design,
        // A trainer that the pass does not know may keep its tower anywhere.
        None if stored == Stored::Megatron && usual.blocks.is_some() => return Ok(None),
        None => usual,
    };
    let config = with_own_defaults(config)?;
    let settings = Settings::new("config.json", [overruling, config.settings(), &design.defaults]);
    design.only.iter().try_for_each(|(key, values)| settings.allow(key, values))?;
    let outer = Settings::new("config.json", [config.json(), config.settings(), &design.defaults]);
    let reader = Reader { design, settings, outer, root: root_of(design), top: top.clone() };
    let tower = reader.tower()?;
    let is_unused =
        |name: &str| design.unused.iter().any(|module| name.starts_with(&reader.root.at(module).name("")));
    weights.check_all_used(|name| is_unused(name) || name.ends_with(".inv_freq"))?;
    Ok(Some(tower))
}

struct Reader<'a> {
    design: &'a Design,
    settings: Settings<'a>,
    /// The same with the file's top level first, for the tokens. A text config may hide those with nulls.
    outer: Settings<'a>,
    top: Scope<'a>,
    root: Scope<'a>,
}

fn constant(size: usize, value: f32) -> Result<Tensor> {
    Tensor::zeros(DType::F32, vec![size]).map(DType::F32, move |values| values.fill(value))
}

/// Of a list of whole numbers.
fn wholes(value: &Value) -> Option<Vec<usize>> {
    value.as_array()?.iter().map(|item| usize::try_from(as_integer(item)?).ok()).collect()
}

impl<'a> Reader<'a> {
    fn tower(&self) -> Result<Tower> {
        let (design, patch) = (self.design, self.patch()?);
        let (embedding, width) = self.steps(&design.embedding, &self.root, patch.iter().product(), 1)?;
        let mut tower = Tower {
            pixels: design.pixels,
            patch,
            cell: [1, 1],
            embedding,
            width,
            blocks: Vec::new(),
            rope: None,
            outlets: Vec::new(),
            prompt: self.prompt()?,
        };
        tower.cell = self.cell(tower.largest_grid())?;
        if let Some(blocks) = &design.blocks {
            (tower.blocks, tower.rope) = self.blocks(blocks, width, tower.cell)?;
        }
        tower.outlets = self.outlets(&tower)?;
        Ok(tower)
    }

    /// What the first linear layer reads.
    fn patch(&self) -> Result<Vec<usize>> {
        let first = self.design.embedding.iter().find_map(|step| match step {
            StepDesign::Linear(module) => Some(self.module(&self.root, module)),
            _ => None,
        });
        Ok(first
            .context("the tower embeds no patches")?
            .of_any_shape("weight")?
            .shape()
            .iter()
            .skip(1)
            .copied()
            .collect())
    }

    fn cell(&self, grid: Option<[usize; 2]>) -> Result<[usize; 2]> {
        if let Some((key, grid)) = self.design.tokens_per_image.as_ref().zip(grid) {
            let tokens = self.settings.required_size(key)?;
            return if tokens.isqrt() <= grid[0] {
                Ok([grid[0] / tokens.isqrt(); 2])
            } else {
                self.settings.refuse(key)
            };
        }
        let Some(key) = &self.design.cell else { return Ok([1, 1]) };
        let sides = |value: &Value| {
            let sides = wholes(value).or_else(|| wholes(&[value.clone(), value.clone()].into()))?;
            <[usize; 2]>::try_from(sides)
                .ok()
                .filter(|sides| sides.iter().all(|side| (1..=1024).contains(side)))
        };
        self.settings
            .read(key, "one or two sizes", sides)?
            .with_context(|| format!("config.json: {key} is missing"))
    }

    fn list(&self, key: &str) -> Result<Vec<usize>> {
        Ok(self.settings.read(key, "a list of whole numbers", wholes)?.unwrap_or_default())
    }

    fn outlets(&self, tower: &Tower) -> Result<Vec<Outlet>> {
        let outlet = |after, stage, steps: &[StepDesign], scope: &Scope<'a>| -> Result<Outlet> {
            let (steps, width) = self.steps(steps, scope, tower.width, tower.cell[0] * tower.cell[1])?;
            Ok(Outlet { after, stage, steps, width })
        };
        let (mut outlets, depth) = (Vec::new(), tower.blocks.len());
        if let Some(deepstack) = &self.design.deepstack {
            let blocks = self.list(&deepstack.after)?;
            for (index, &block) in blocks.iter().enumerate() {
                if blocks[..index].contains(&block) {
                    return self.settings.refuse(&deepstack.after);
                }
                // Layers take the results in the order in which the tower makes them.
                let stage = TowerStage::DeepStack(blocks.iter().filter(|other| **other < block).count());
                let scope = self.root.at(&deepstack.list).at(index);
                outlets.push(outlet(block.saturating_add(1), stage, &deepstack.steps, &scope)?);
            }
            outlets.retain(|outlet| outlet.after <= depth);
        }
        outlets.push(outlet(
            self.feature_layer(depth)?,
            TowerStage::Projector,
            &self.design.projector,
            &self.root,
        )?);
        outlets.sort_by_key(|outlet| outlet.after);
        Ok(outlets)
    }

    /// After how many blocks the projector reads.
    fn feature_layer(&self, depth: usize) -> Result<usize> {
        let Some(key) = &self.design.feature_layer else { return Ok(depth) };
        let blocks = |value: &Value| {
            let index = match value.as_array().map(Vec::as_slice) {
                Some([only]) => as_integer(only)?,
                _ => as_integer(value)?,
            };
            let count = if index < 0 { index + depth as i64 + 1 } else { index };
            usize::try_from(count).ok().filter(|count| *count <= depth)
        };
        Ok(self.settings.read(key, "one of the tower's layers", blocks)?.unwrap_or(depth))
    }

    fn prompt(&self) -> Result<PromptRules> {
        let (design, settings) = (&self.design.prompt, &self.settings);
        let token = |key: &str| {
            let id = self.outer.read(key, "a token", |value| u32::try_from(as_integer(value)?).ok())?;
            id.with_context(|| format!("config.json: {} is missing", settings.spelling(key)))
        };
        let counts = || {
            const KEY: &str = "rope_parameters.mrope_section";
            <[usize; 3]>::try_from(self.list(KEY)?).or_else(|_| settings.refuse(KEY))
        };
        let is_on = design
            .bidirectional_if
            .as_ref()
            .is_none_or(|key| settings.get(key).is_some_and(|kind| kind == "vision"));
        Ok(PromptRules {
            image_token: token(&design.image_token)?,
            filler: design.filler.as_deref().map(token).transpose()?,
            token_types: match design.token_types {
                TokenTypes::TokenTypeIds => "token_type_ids",
                TokenTypes::MmTokenTypeIds => "mm_token_type_ids",
            },
            mrope: design.mrope.map(|sections| counts().map(|counts| (sections, counts))).transpose()?,
            bidirectional: design.bidirectional.filter(|_| is_on),
        })
    }

    /// The steps from rows of `width`, and how wide their result is. A cell has `area` patches.
    fn steps(
        &self,
        designs: &[StepDesign],
        scope: &Scope<'a>,
        mut width: usize,
        area: usize,
    ) -> Result<(Vec<Step>, usize)> {
        let mut steps = Vec::new();
        for design in designs {
            for step in self.step(design, scope, width, area)? {
                width = match &step {
                    Step::Project(projection) => projection.outputs(),
                    Step::Apply(Nonlinearity::Gated(_)) => width / 2,
                    Step::Merge => width * area,
                    _ => width,
                };
                steps.push(step);
            }
        }
        Ok((steps, width))
    }

    fn step(&self, design: &StepDesign, scope: &Scope<'a>, width: usize, area: usize) -> Result<Vec<Step>> {
        let tensor = |names: &str| {
            let (scope, name) = self.find(scope, names, |scope, name| scope.has(name));
            scope.of_any_shape(name).map(|tensor| (scope.name(name), tensor))
        };
        let fitting = |names: &str, shape: &dyn Fn(&[usize]) -> Vec<usize>| {
            let (name, tensor) = tensor(names)?;
            let shape = shape(tensor.shape());
            tensor.reshape(shape.clone()).map_err(|_| misfit(&name, tensor, &shape))
        };
        Ok(vec![match design {
            StepDesign::CentrePixels => Step::Standardise([constant(width, 0.5)?, constant(width, 2.0)?]),
            StepDesign::Linear(module) => Step::Project(self.linear(scope, module, None, width)?),
            StepDesign::LinearByChannel(module) => {
                let linear = self.linear(scope, module, None, width)?;
                Step::Project(linear.rearranged(&[linear.outputs(), width / area, area], &[0, 2, 1])?)
            }
            StepDesign::Transposed(names) => {
                let weight = fitting(names, &|shape| vec![width, shape.last().copied().unwrap_or(1)])?;
                Step::Project(Projection::new(tensor(names)?.0, weight.permute(&[1, 0])?, None))
            }
            StepDesign::Gated(gate, up, activation) => {
                let (up, nonlinearity) = self.up(scope, &[gate, up], activation, width)?;
                return Ok(vec![Step::Project(up), Step::Apply(nonlinearity)]);
            }
            StepDesign::Activation(given) => Step::Apply(Nonlinearity::Plain(self.activation(given)?)),
            StepDesign::Norm(kind, module, epsilon) => {
                Step::Normalise(self.norm(scope, module, *kind, width, epsilon)?)
            }
            StepDesign::WeightlessNorm(epsilon) => {
                Step::Normalise(Norm::weightless(width, self.number(epsilon)? as f32)?)
            }
            StepDesign::Positions(names, resampling) => {
                // A table of two axes is a square grid, row by row.
                let grid = |shape: &[usize]| match *shape {
                    [high, wide, _] => vec![high, wide, width],
                    _ => [vec![shape.first().map_or(1, |rows| rows.isqrt()); 2], vec![width]].concat(),
                };
                Step::AddPositions(LearnedPositions::Grid(fitting(names, &grid)?, *resampling))
            }
            StepDesign::PositionsByAxis(names, axis) => {
                let shape = |stored: &[usize]| {
                    let mut shape = vec![stored.get(1 - axis).copied().unwrap_or(1), width];
                    shape.insert(*axis, 2);
                    shape
                };
                Step::AddPositions(LearnedPositions::ByAxis(fitting(names, &shape)?.permute(&[
                    *axis,
                    1 - axis,
                    2,
                ])?))
            }
            StepDesign::Merge => Step::Merge,
            StepDesign::Pool => Step::Pool,
            StepDesign::TimesRootOfWidth => {
                Step::Standardise([constant(width, 0.0)?, constant(width, (width as f32).sqrt())?])
            }
            StepDesign::Standardise(.., key) if !self.settings.is_set(key)? => return Ok(Vec::new()),
            StepDesign::Standardise(centres, factors, _) => {
                Step::Standardise([scope.tensor(centres, &[width])?, scope.tensor(factors, &[width])?])
            }
        }])
    }

    /// The first of `a|b` that `exists`, or else the very first, with the scope that it is a name in.
    fn find<'n>(
        &self,
        scope: &Scope<'a>,
        names: &'n str,
        exists: fn(&Scope, &str) -> bool,
    ) -> (Scope<'a>, &'n str) {
        let place = |name: &'n str| {
            name.strip_prefix('/').map_or((scope.clone(), name), |name| (self.top.clone(), name))
        };
        let found = names.split('|').map(place).find(|(scope, name)| exists(scope, name));
        found.unwrap_or_else(|| place(names.split('|').next().unwrap_or(names)))
    }

    fn module(&self, scope: &Scope<'a>, names: &str) -> Scope<'a> {
        let (scope, name) = self.find(scope, names, |scope, name| scope.at(name).exists());
        scope.at(name)
    }

    /// With the bias and the bounds that it has.
    fn linear(
        &self,
        scope: &Scope<'a>,
        names: &str,
        outputs: Option<usize>,
        inputs: usize,
    ) -> Result<Projection> {
        let outer = self.module(scope, names);
        let module = outer.any(&["linear"]).unwrap_or_else(|| outer.clone());
        let (name, stored) = (module.name("weight"), module.of_any_shape("weight")?);
        let rows = stored.shape().first().copied().unwrap_or(1);
        let shape = [outputs.unwrap_or(rows), inputs];
        ensure_fits(rows == shape[0] && stored.elements() / rows == inputs, &name, stored, &shape)?;
        let mut linear =
            Projection::new(name, stored.reshape(shape.into())?, module.optional("bias", &[rows])?);
        if outer.has("input_min") {
            let pair = |side: &str| -> Result<_> {
                Ok([outer.tensor(&format!("{side}_min"), &[1])?, outer.tensor(&format!("{side}_max"), &[1])?])
            };
            ensure!(linear.linear.bias.is_none(), "{} has both bounds and a bias", outer.name("linear"));
            linear.bounds.push(Bounds { input: pair("input")?, output: pair("output")? });
        }
        Ok(linear)
    }

    /// The first half of an MLP, which is gated if it has two modules.
    fn up(
        &self,
        scope: &Scope<'a>,
        modules: &[&String],
        activation: &Given<FixedActivation>,
        width: usize,
    ) -> Result<(Projection, Nonlinearity)> {
        let (first, activation) =
            (self.linear(scope, modules[0], None, width)?, self.activation(activation)?);
        let Some(up) = modules.get(1) else { return Ok((first, Nonlinearity::Plain(activation))) };
        let up = self.linear(scope, up, Some(first.outputs()), width)?;
        Ok((packed(&[first, up])?, Nonlinearity::gated(activation)))
    }

    fn norm(
        &self,
        scope: &Scope<'a>,
        names: &str,
        kind: NormKind,
        size: usize,
        epsilon: &Given<f64>,
    ) -> Result<Norm> {
        let (module, start) =
            if names.ends_with('_') { (scope.clone(), names) } else { (self.module(scope, names), "") };
        let style =
            NormStyle { epsilon: self.number(epsilon)? as f32, zero_centred: kind == NormKind::ZeroCentred };
        let norm = module.norm(&format!("{start}weight"), size, style)?;
        let bias = (kind == NormKind::Layer).then(|| module.tensor(&format!("{start}bias"), &[size]));
        Ok(Norm { bias: bias.transpose()?, ..norm })
    }

    fn number(&self, given: &Given<f64>) -> Result<f64> {
        match given {
            Given::Fixed(number) => Ok(*number),
            Given::Key(key) => self.settings.required(key, Settings::positive),
        }
    }

    fn activation(&self, given: &Given<FixedActivation>) -> Result<Activation> {
        match given {
            Given::Fixed(FixedActivation::Gelu) => Ok(Activation::Gelu),
            Given::Fixed(FixedActivation::GeluTanh) => Ok(Activation::GeluTanh),
            Given::Key(key) => self.settings.required(key, activation),
        }
    }
}

fn misfit(name: &str, tensor: &Tensor, shape: &[usize]) -> Error {
    Error::damaged(format!("{name} has the shape {:?}, but the tower needs {shape:?}", tensor.shape()))
}

fn ensure_fits(fits: bool, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
    if fits { Ok(()) } else { Err(misfit(name, tensor, shape)) }
}

fn packed(all: &[Projection]) -> Result<Projection> {
    let packed = Projection::packed(all)?;
    ensure!(
        [0, all.len()].contains(&packed.bounds.len()),
        "only some of the layers beside {} have bounds",
        packed.parts[0].name
    );
    Ok(packed)
}

impl Projection {
    /// With its weight seen in this shape, and those axes put in another order. The bias stays as it is.
    fn rearranged(&self, shape: &[usize], order: &[usize]) -> Result<Self> {
        let stored = &self.linear.weight;
        let weight = stored.reshape(shape.into())?.permute(order)?.reshape(stored.shape().into())?;
        // Under another name, since an adapter of the stored weight would not fit this one.
        let moved =
            Self::new(format!("{}, rearranged", self.parts[0].name), weight, self.linear.bias.clone());
        Ok(Self { bounds: self.bounds.clone(), ..moved })
    }
}
