//! What can be wrong with a checkpoint's files and values, whatever it is compared with.

use super::SIDES;
use super::difference::{NonFinite, non_finite};
use super::report::{Report, SHAPES, Setting};
use super::tiles::{defer_checks, failed_checks, reduce};
use super::view::index_of;
use crate::checkpoint::Tensors;
use crate::context::{Task, progress};
use crate::engine::{Part, Tiling};
use crate::error::{Error, Result, counted, some_of};
use crate::format::Format;
use crate::mapping::Head;
use crate::open::{Located, Model, OpenOptions};
use crate::quant;
use crate::tensor::Tensor;

impl Report {
    /// Opens the checkpoint of side `index`, unless it is too damaged for that.
    pub(super) fn open(
        &mut self,
        index: usize,
        located: &Located,
        options: &OpenOptions,
    ) -> Result<Option<Model>> {
        let (side, options) = (SIDES[index], OpenOptions { lenient: true, ..options.clone() });
        let Some(model) = self.found(side, located.open(&options))? else { return Ok(None) };
        self.checkpoints[index].description = Some(describe(&model));
        self.made("files whole");
        match &model.mapped {
            Ok(mapped) => {
                self.made(SHAPES);
                if model.has_own_head() {
                    let names = some_of(&mapped.layout.own_head);
                    self.unproved(
                        "the head",
                        format!("{side} has one that zoo does not know or run: {names}"),
                    );
                }
            }
            Err(error) if options.library.find(&model.checkpoint.config).is_ok() => self.damage(side, error),
            Err(error) => self.unproved(
                "names and shapes",
                format!("{side}: {error}, so names and shapes were not checked"),
            ),
        }
        self.list_remarks(side, &model);
        if model.stored.args.is_some() {
            self.settings.get_or_insert_default().extend(model.disagreements.iter().map(|one| Setting {
                name: format!("{} ({})", one.setting, one.meaning),
                a: one.config.clone(),
                b: one.checkpoint.clone(),
                between: Some(["the config".into(), format!("{side}'s saved args")]),
            }));
        }
        Ok(Some(model))
    }

    /// Reads every byte of this part's tensors.
    pub(super) fn check_values(&mut self, side: &'static str, tensors: &Tensors) -> Result<()> {
        let all: Vec<(&String, &Tensor)> = tensors.iter().collect();
        let sizes: Vec<u64> = tensors.values().map(|tensor| tensor.bytes() as u64).collect();
        let ours = &all[self.part.unwrap_or(Part::WHOLE).share(&sizes)];
        self.values_were_read();
        self.all_found(side, scan(ours)?)
    }

    pub(super) fn values_were_read(&mut self) {
        self.made("CRCs where stored");
        self.made("no NaN or infinity");
    }

    /// Checks that the tensors are quantized as `quantization_config` says.
    pub(super) fn check_quantization(&mut self, side: &'static str, model: &Model) -> Result<()> {
        if model.format != Format::HuggingFace {
            return Ok(());
        }
        let mut faults = model.quantization_faults.clone();
        if let Some(quantization) = &model.quantization {
            self.made("skip list");
            self.made("quantization as declared");
            if self.part.is_none_or(|part| part.index == 0) {
                faults.extend(self.found(side, quant::scale_faults(quantization))?.unwrap_or_default());
            }
        }
        faults.iter().for_each(|fault| self.damage(side, &Error::damaged(fault)));
        Ok(())
    }
}

fn describe(model: &Model) -> String {
    let mut words = vec![model.format.to_string()];
    words.extend(model.checkpoint.config.model_type().ok().map(String::from));
    match model.head() {
        _ if model.has_own_head() => words.push("with a head of its own".into()),
        Head::Vocabulary => {}
        Head::Scores { labels, .. } => words.push(format!("a classifier with {}", counted(labels, "label"))),
        Head::Absent => words.push("a backbone with no head".into()),
    }
    words.extend(model.quantization.as_ref().map(|quantization| quantization.describe()));
    words.push(counted(model.stored.tensors.len(), "stored tensor"));
    words.join(", ")
}

/// The failed CRCs, and the tensors that cannot be read or are not finite.
fn scan(tensors: &[(&String, &Tensor)]) -> Result<Vec<Error>> {
    let all = || tensors.iter().map(|(_, tensor)| *tensor);
    defer_checks(all());
    let tilings: Vec<Tiling> = all().map(|tensor| Tiling::of(std::slice::from_ref(tensor), 1)).collect();
    let look = |index: usize, elements| Ok(non_finite(tensors[index].1, elements));
    let problems = reduce(&tilings, &progress(Task::Reading), look, |index, tiles| {
        let (name, tensor) = tensors[index];
        let tiles: Vec<NonFinite> = match tiles.into_iter().collect() {
            Ok(tiles) => tiles,
            Err(error) => return Some(error.context(name)),
        };
        let first = index_of(tensor, tiles.iter().find_map(|tile| tile.first)?);
        if quant::is_open_bound(name, tensor) {
            return None;
        }
        let count = counted(tiles.iter().map(|tile| tile.count).sum(), "value");
        Some(Error::damaged(format!("{name}: NaN or infinity in {count}, the first at {first:?}")))
    })?;
    Ok(failed_checks(all()).into_iter().chain(problems.into_iter().flatten()).collect())
}
