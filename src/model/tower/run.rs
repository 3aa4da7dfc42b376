//! Runs towers side by side, a block at a time.

use super::{Images, Step, Tower, TowerBlock, TowerStage};
use crate::context::check_cancelled;
use crate::device::{Device, Matrix};
use crate::error::{AddContext, Result, ensure};
use crate::model::blocks::axial_rope::Place;
use crate::model::blocks::starts;
use crate::model::pass::{Pass, Placement, State};

/// Computes the towers in step, and hands `observe` the result of each at every stage.
pub fn run(
    device: &dyn Device,
    towers: &[&Tower],
    images: &Images,
    observe: &mut dyn FnMut(TowerStage, &[&Matrix]) -> Result<()>,
) -> Result<()> {
    let first = towers.first().context("there is no tower to run")?;
    ensure!(towers.iter().all(|other| other.is_sized_like(first)), "the vision towers differ in their sizes");
    let of_block =
        |index: usize| towers.iter().flat_map(move |tower| tower.blocks[index].layer.projections());
    let projections = (0..first.blocks.len()).flat_map(of_block);
    let whole = projections.filter(|projection| projection.bounds.is_empty());
    device.schedule(whole.map(|projection| projection.linear.weight.clone()).collect());
    let runs = towers.iter().map(|tower| TowerRun::start(device, tower, images));
    let result = runs.collect::<Result<Vec<_>>>().and_then(|mut runs| all_stages(&mut runs, observe));
    device.schedule(Vec::new());
    result
}

fn all_stages(
    runs: &mut [TowerRun],
    observe: &mut dyn FnMut(TowerStage, &[&Matrix]) -> Result<()>,
) -> Result<()> {
    let first = runs[0].tower;
    for done in 0..=first.blocks.len() {
        check_cancelled()?;
        let stage = done.checked_sub(1).map_or(TowerStage::Embedding, TowerStage::Block);
        if let TowerStage::Block(index) = stage {
            runs.iter_mut().try_for_each(|run| run.block(&run.tower.blocks[index])).context(stage)?;
        }
        observe(stage, &Vec::from_iter(runs.iter().map(|run| &run.state.hidden)))?;
        for (index, outlet) in first.outlets.iter().enumerate().filter(|(_, outlet)| outlet.after == done) {
            let project = |run: &TowerRun| run.steps(&run.tower.outlets[index].steps, &run.state.hidden);
            let results = runs.iter().map(project).collect::<Result<Vec<_>>>().context(outlet.stage)?;
            observe(outlet.stage, &Vec::from_iter(&results))?;
        }
    }
    Ok(())
}

/// An order of the patches in which those that see one another are neighbours.
struct Arrangement {
    window: Option<usize>,
    /// The row that comes at each place, and the way back. Whole images need neither.
    orders: Option<[Vec<u32>; 2]>,
    placement: Placement,
}

struct TowerRun<'a> {
    device: &'a dyn Device,
    tower: &'a Tower,
    images: &'a Images,
    /// One for each size of window.
    arrangements: Vec<Arrangement>,
    state: State,
}

impl<'a> TowerRun<'a> {
    fn start(device: &'a dyn Device, tower: &'a Tower, images: &'a Images) -> Result<Self> {
        let pixels = device.upload(&images.pixels, tower.patch.iter().product())?;
        let mut run = Self { device, tower, images, arrangements: Vec::new(), state: State::new(pixels) };
        run.state.hidden = run.steps(&tower.embedding, &run.state.hidden).context(TowerStage::Embedding)?;
        for TowerBlock { window, .. } in &tower.blocks {
            if run.arrangements.iter().all(|known| known.window != *window) {
                run.arrangements.push(run.arrange(*window)?);
            }
        }
        Ok(run)
    }

    fn arrange(&self, window: Option<usize>) -> Result<Arrangement> {
        let size = window.map_or([usize::MAX; 2], |cells| self.tower.cell.map(|patches| cells * patches));
        let (order, ranges) = self.images.by_window(size);
        let place = |&row: &u32| {
            let [down, right] = self.images.places[row as usize];
            [0, down as i32, right as i32]
        };
        let places: Vec<Place> = order.iter().map(place).collect();
        let rope = self.tower.rope.as_ref().map(|rope| rope.at(&places)).transpose()?;
        let mut back = starts(0, order.len(), 1);
        back.sort_unstable_by_key(|&place| order[place as usize]);
        let placement = Placement { rope, full: Some(ranges), sliding: None };
        Ok(Arrangement { window, orders: window.map(|_| [order, back]), placement })
    }

    fn block(&mut self, block: &TowerBlock) -> Result<()> {
        let found = self.arrangements.iter().find(|known| known.window == block.window);
        let Arrangement { orders, placement, .. } = found.context("the patches were not arranged")?;
        let pass = Pass::of_patches(self.device, self.images.count_patches(), placement);
        let Some([order, back]) = orders else { return pass.layer(&block.layer, &mut self.state) };
        let mut arranged = State::new(self.device.pick_rows(&self.state.hidden, order)?);
        pass.layer(&block.layer, &mut arranged)?;
        self.state.hidden = self.device.pick_rows(&arranged.hidden, back)?;
        Ok(())
    }

    fn steps(&self, steps: &[Step], x: &Matrix) -> Result<Matrix> {
        let (first, rest) = steps.split_first().context("a part of the tower has no steps")?;
        rest.iter().try_fold(self.step(first, x)?, |x, step| self.step(step, &x))
    }

    fn step(&self, step: &Step, x: &Matrix) -> Result<Matrix> {
        let (device, cell) = (self.device, self.tower.cell);
        let area = cell[0] * cell[1];
        match step {
            Step::Project(projection) => Pass::of_text(device, &[], x.rows).project(projection, x),
            Step::Apply(nonlinearity) => nonlinearity.apply(device, x),
            Step::Normalise(norm) => device.norm(x, norm),
            Step::Standardise([centres, factors]) => {
                let (mut values, centres, factors) =
                    (device.values(x)?, centres.to_f32()?, factors.to_f32()?);
                for (value, (centre, factor)) in values.iter_mut().zip(centres.iter().zip(&factors).cycle()) {
                    *value = (*value - centre) * factor;
                }
                device.upload(&values, x.columns)
            }
            Step::AddPositions(positions) => {
                let mut sum = device.upload(&positions.of(self.images)?, x.columns)?;
                device.add(&mut sum, x)?;
                Ok(sum)
            }
            Step::Merge => {
                Ok(device.pick_rows(x, &self.images.by_cell(cell))?.with_columns(area * x.columns))
            }
            Step::Pool => {
                let rows = self.images.by_cell(cell);
                device.mix_rows(x, &rows, &vec![1.0 / area as f32; rows.len()], area)
            }
        }
    }
}
