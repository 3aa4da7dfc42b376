//! The one pipeline: from a job to a plan and an account of it.

use std::path::{Path, PathBuf};

use super::account::{Account, ShardedLayout};
use super::{Job, Lora, OutputFormat, Step, step};
use crate::checkpoint::Checkpoint;
use crate::engine::{Plan, scratch_folder};
use crate::error::{AddContext, Result, bail, ensure, many_of};
use crate::format::{Format, hf};
use crate::hub::Download;
use crate::mapping::Setting;
use crate::open::{self, Changes, Located, Model, OpenOptions};
use crate::optimizer::{plan_resumable, take_master_weights};
use crate::option::{ADAPTER_ONLY, MASTER_WEIGHTS, MERGE_LORA, OPTIMIZER};
use crate::steps::convert::{self, Conversion, Request};
use crate::steps::delta;
use crate::steps::dequantize::stack_experts;
use crate::steps::merge::{self, Report};
use crate::steps::merge_models::{merge_models, open_among};

/// The format of an exported adapter.
pub const PEFT: &str = "peft";

/// A job's source, as far as the caller has it already.
pub enum Input {
    Located(Located),
    Opened(Box<Model>),
}

impl Input {
    pub fn locate(source: &Path, download: Download) -> Result<Self> {
        open::locate(source, download).map(Self::Located)
    }
}

/// A model on its way through a job.
struct Planner<'a> {
    job: &'a Job,
    options: &'a OpenOptions,
    account: &'a mut Account,
    model: Model,
    changes: Changes,
    merged: Report,
}

/// Takes a source through a job's steps, which have been checked, and lays the result out in files.
pub fn plan(job: &Job, input: Input, options: &OpenOptions, account: &mut Account) -> Result<Plan> {
    let is_export = job.target.format == OutputFormat::HuggingFace;
    if let (Input::Located(found), true) = (&input, is_export) {
        // A pipeline's other components are copied unread, so one that is not whole must be found here.
        hf::other_components(&found.folder)?;
    }
    let model = match input {
        Input::Located(found)
            if is_export && (job.target.adapter_only || merge::holds_only_an_adapter(&found)) =>
        {
            return plan_adapter(job, &found, options, account);
        }
        Input::Located(found) => match job.steps.iter().find(|step| matches!(step, Step::MergeModels(_))) {
            Some(Step::MergeModels(recipe)) => open_among(&found, recipe, options)?,
            _ => found.open(options)?,
        },
        Input::Opened(model) => *model,
    };
    ensure!(
        !job.target.adapter_only,
        "{ADAPTER_ONLY} needs a trainer's folder as the source, and Hugging Face as the target"
    );
    let planner = Planner::after_steps(job, model, options, account)?;
    match job.target.format.request(&planner.model, &options.accepted)? {
        Some(request) => planner.shard(request),
        None if job.target.format == OutputFormat::Comfyui => planner.single_file(),
        None => Ok(hf::plan(&planner.store()?, job.target.max_shard_size)),
    }
}

/// What a job would store in a Hugging Face folder.
pub fn stored(job: &Job, model: Model, options: &OpenOptions, account: &mut Account) -> Result<Checkpoint> {
    Planner::after_steps(job, model, options, account)?.store()
}

/// A trainer's LoRA adapter becomes a PEFT folder.
fn plan_adapter(job: &Job, found: &Located, options: &OpenOptions, account: &mut Account) -> Result<Plan> {
    ensure!(
        !job.steps.contains(&Step::MasterWeights),
        "{} holds only an adapter, whose master weights zoo does not read", found.source.display();
        "leave {MASTER_WEIGHTS} out"
    );
    ensure!(
        job.steps.iter().all(|step| matches!(step, Step::AddMissing | Step::Cast(_))),
        "{} holds only an adapter, which cannot be quantized or merged into", found.source.display();
        "give its base as the source, and merge it into that with {MERGE_LORA}"
    );
    let (plan, tensors, warnings) = merge::export_adapter(found, options)?;
    account.source_format = found.format.to_string();
    account.format = PEFT.into();
    account.tensor_counts.converted = tensors;
    if !job.target.adapter_only {
        account
            .notes
            .push("the checkpoint holds only adapters, so this is a PEFT adapter for the origin".into());
    }
    account.warn(warnings);
    Ok(plan)
}

/// A Megatron checkpoint again, with all that a run needs to resume from it.
fn with_optimizer(model: &Model, request: &Request, output: &OutputFormat) -> Result<Conversion> {
    ensure!(
        request.format == Format::TorchDist,
        "{OPTIMIZER} writes only torch_dist";
        "leave the format out: torch_dist serves any parallel sizes"
    );
    let (mut setting, layout) = convert::choose(model, request)?;
    setting.layer_keys = Some(layout.layer_keys());
    let has_sizes = matches!(output, OutputFormat::Megatron(it)
        if it.tp.or(it.pp).or(it.ep).or(it.etp).is_some() || !it.flags.is_empty());
    let (plan, notes) = plan_resumable(model, &layout, &setting.parallelism, has_sizes)?;
    let changes = Changes { notes, ..Changes::default() };
    Ok(Conversion { plan, setting, converted: model.checkpoint.tensors.len(), left_out: Vec::new(), changes })
}

/// Takes out what a single file has no room for, and returns what to say of it.
fn drop_side_files(checkpoint: &mut Checkpoint) -> Option<String> {
    let files = std::mem::take(&mut checkpoint.side_files);
    let mut places: Vec<&str> = files.keys().filter_map(|path| path.split('/').next()).collect();
    places.dedup();
    (!places.is_empty()).then(|| format!("the file holds the model alone, without {}", many_of(places)))
}

impl<'a> Planner<'a> {
    fn after_steps(
        job: &'a Job,
        mut model: Model,
        options: &'a OpenOptions,
        account: &'a mut Account,
    ) -> Result<Self> {
        let output = &job.target.format;
        step::check_model(&job.steps, output, &model.checkpoint.config).context(job.source.path.display())?;
        if *output == OutputFormat::Comfyui {
            account.notes.extend(drop_side_files(&mut model.checkpoint));
        }
        account.describe_source(&model);
        account.adapter_configs.extend(model.stored.adapter_config.clone());
        let mut planner =
            Self { job, options, account, model, changes: Changes::default(), merged: Report::default() };
        planner.prepare(matches!(output, OutputFormat::HuggingFace | OutputFormat::Comfyui))?;
        job.steps.iter().try_for_each(|step| planner.take(step))?;
        Ok(planner)
    }

    fn has(&self, is_it: impl Fn(&Step) -> bool) -> bool {
        self.job.steps.iter().any(is_it)
    }

    /// Before any step, an export restores the origin's form: a norm widened to f32 returns as bf16.
    fn prepare(&mut self, is_export: bool) -> Result<()> {
        if self.job.steps.contains(&Step::MasterWeights) {
            let notes = take_master_weights(&mut self.model).context(self.job.source.path.display())?;
            self.account.notes.extend(notes);
        }
        for step in &self.job.steps {
            if let Step::Adapt(adapters) = step {
                merge::drop_merged_adapters(&mut self.model, &Lora::pairs(adapters), self.options)?;
            }
        }
        if is_export {
            // An adapter is merged into a trainer's checkpoint as into its export, so that is cast first.
            let dtype = self.options.dtype.filter(|_| self.model.origin.is_some());
            let add_missing = self.job.steps.contains(&Step::AddMissing);
            self.changes = self.model.export(add_missing, dtype).context(self.job.source.path.display())?;
        }
        Ok(())
    }

    fn take(&mut self, step: &Step) -> Result<()> {
        let Self { model, options, changes, merged, .. } = self;
        let source = &self.job.source.path;
        match step {
            Step::MergeModels(recipe) => {
                let add_missing = self.job.steps.contains(&Step::AddMissing);
                merged.extend(merge_models(model, source, recipe, options, add_missing, changes)?);
            }
            Step::Cut(cut) => merged.extend(cut.apply(model, options).context(source.display())?),
            Step::GraftMtp(donor) => {
                changes.mtp_notes.clear();
                merged.extend(merge::graft(model, source, donor, options)?);
            }
            Step::StripMtp => merged.extend(merge::strip_mtp(model).context(source.display())?),
            Step::Adapt(adapters) => {
                let adapters = merge::read_adapters(&Lora::pairs(adapters), model, options)?;
                self.account
                    .adapter_configs
                    .extend(adapters.iter().map(|(adapter, _)| adapter.config.clone()));
                merged.extend(merge::merge_adapters(model, &adapters, options.dtype)?);
            }
            Step::Cast(_) => model.cast(options.dtype, changes)?,
            // These are part of `prepare`, of `shard` and of `store`.
            Step::MasterWeights | Step::AddMissing => {}
            Step::KeepOptimizer => {}
            Step::ExtractMtp | Step::Dequantize | Step::Quantize(_) | Step::Patch(_) => {}
        }
        Ok(())
    }

    fn shard(self, request: Request) -> Result<Plan> {
        let is_cut = self.has(|step| matches!(step, Step::Cut(_)));
        let Self { job, options, account, model, changes, mut merged } = self;
        account.format = request.format.to_string();
        account.warn(request.warnings.clone());
        account.announce(&mut merged);
        account.add_changes(changes);

        let Conversion { plan, setting, converted, left_out, changes } =
            match job.steps.contains(&Step::KeepOptimizer) {
                true => {
                    with_optimizer(&model, &request, &job.target.format).context(job.source.path.display())?
                }
                false => convert::shard(model, &request, options.dtype)?,
            };
        account.tensor_counts.converted = converted;
        account.left_out = left_out;
        account.left_out.extend(merged.left_out.into_iter().filter(|_| is_cut));
        account.add_changes(changes);
        // Given the folder within this one, Megatron loads nothing and trains on random weights.
        let root: PathBuf = std::path::absolute(&job.target.folder)?.components().collect();
        let load = (request.format != Format::Paddle).then(|| root.display().to_string());
        let Setting { framework: trainer, layer_keys, mtp_layers, vision, parallelism, .. } = setting;
        account.layout = Some(ShardedLayout { trainer, layer_keys, mtp_layers, vision, parallelism, load });
        Ok(plan)
    }

    fn single_file(self) -> Result<Plan> {
        let Self { job, account, model, changes, mut merged, .. } = self;
        account.format = Format::Comfyui.to_string();
        account.announce(&mut merged);
        account.add_changes(changes);
        if let Some(quantization) = &model.quantization {
            account.notes.push(format!("the weights were {}, and are stored plain", quantization.describe()));
        }
        let (plan, warnings) = convert::plan_single_file(&model).context(job.source.path.display())?;
        account.warn(warnings);
        account.tensor_counts.converted = model.checkpoint.tensors.len();
        Ok(plan)
    }

    /// The model as a Hugging Face folder will hold it.
    fn store(mut self) -> Result<Checkpoint> {
        let last = self.job.steps.last();
        let stays_quantized = self.job.target.keep_quantization
            && self.model.quantization.is_some()
            && !matches!(last, Some(Step::Dequantize | Step::Quantize(_)));
        if stays_quantized && self.has(|step| matches!(step, Step::GraftMtp(_))) {
            self.merged.note_plain_mtp(&self.model);
        }
        if !stays_quantized || last == Some(&Step::ExtractMtp) {
            self.model.forget_quantization(&mut self.changes);
        }
        self.account.format = Format::HuggingFace.to_string();
        let added = self.changes.added.len();
        self.account.add_changes(std::mem::take(&mut self.changes));
        match last {
            Some(Step::ExtractMtp) => return self.extract(),
            _ => self.account.announce(&mut self.merged),
        }
        if self.has(|step| matches!(step, Step::Cut(_) | Step::MergeModels(_))) {
            self.account.left_out = self.merged.left_out.clone();
        }
        let tensors = self.model.checkpoint.tensors.len();
        let is_merge = self
            .has(|step| matches!(step, Step::GraftMtp(_) | Step::StripMtp | Step::Adapt(_) | Step::Cut(_)));
        match last {
            Some(Step::Quantize(quantize)) => {
                let quantized = quantize.apply(
                    &self.model,
                    self.options,
                    &self.job.target.folder,
                    self.account.dry_run,
                )?;
                self.account.add_quantization(quantized.report, quantized.calibrated);
                Ok(quantized.checkpoint)
            }
            Some(Step::Dequantize) => self.dequantize(),
            Some(Step::Patch(deltas)) => self.patch(deltas),
            _ if stays_quantized || (is_merge && self.job.target.keep_quantization) => self.keep_as_stored(),
            _ => {
                self.account.count(tensors.saturating_sub(added), tensors);
                Ok(self.model.checkpoint)
            }
        }
    }

    /// A weight that no step changed keeps its bytes, and a quantized one that did is quantized again.
    fn keep_as_stored(self) -> Result<Checkpoint> {
        let Self { options, account, model, merged, .. } = self;
        let mut warnings = Vec::new();
        let checkpoint = merge::as_stored_with_warnings(&model, &mut warnings)?;
        account.warn(warnings);
        if let Some(requantization) = merge::requantization(&model, &merged, &checkpoint)? {
            account.warn(requantization.warning());
            account.notes.push(requantization.to_string());
            account.requantization = Some(requantization);
        }
        let tensors = model.checkpoint.tensors.len();
        account.count(if options.dtype.is_some() { tensors } else { merged.changed.len() }, tensors);
        account.left_out = merged.left_out;
        Ok(checkpoint)
    }

    fn patch(self, deltas: &[PathBuf]) -> Result<Checkpoint> {
        let Self { job, account, model, .. } = self;
        let mut checkpoint = merge::as_stored(&model)?;
        let chain = delta::Chain::open(deltas, &model.stored.dir, &checkpoint.tensors)?;
        account.warn(chain.warnings());
        account.notes.extend(chain.notes());
        account.count(chain.changed().len(), checkpoint.tensors.len());
        // A dry run reads no weights, and so checks no sums.
        if !account.dry_run {
            checkpoint.tensors = chain.apply(&checkpoint.tensors, &scratch_folder(&job.target.folder)?)?;
        }
        checkpoint.side_files.extend([chain.state_file()?]);
        Ok(checkpoint)
    }

    fn extract(self) -> Result<Checkpoint> {
        let Self { job, options, account, model, merged, .. } = self;
        let before = model.checkpoint.tensors.len();
        let (checkpoint, mut extracted) = merge::extract_mtp(model).context(job.source.path.display())?;
        extracted.warnings = merged.warnings;
        account.announce(&mut extracted);
        let tensors = before - extracted.left_out.len();
        account.count(if options.dtype.is_some() { tensors } else { extracted.changed.len() }, tensors);
        account.left_out = extracted.left_out;
        Ok(checkpoint)
    }

    /// Opening the model has decoded its weights already.
    fn dequantize(self) -> Result<Checkpoint> {
        let Self { job, account, mut model, .. } = self;
        let Some(quantization) = &model.quantization else {
            bail!("{} is not quantized", job.source.path.display(); "it can be used as it is");
        };
        let converted = quantization.weights.len();
        account.count(converted, model.checkpoint.tensors.len());
        account.left_out = quantization.extras.keys().cloned().collect();
        account.notes.push(format!("{converted} weights were {}", quantization.describe()));
        if stack_experts(&mut model)? {
            account.notes.push("the experts are stacked, as transformers needs them".into());
        }
        Ok(model.checkpoint)
    }
}
