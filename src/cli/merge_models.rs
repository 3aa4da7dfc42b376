//! `zoo merge models` and `zoo merge recipe`.

use std::path::{Path, PathBuf};

use super::layout::LayoutArgs;
use super::quantize::QuantArgs;
use super::source::SourceArgs;
use super::values::one_of;
use super::write::{ExportArgs, WriteArgs};
use super::{Output, Status, account};
use crate::error::{AddContext, Result, counted, ensure, many_of};
use crate::format::files::read_whole;
use crate::format::saves_in;
use crate::job::{self, MergeRecipe, OutputFormat, Sharding, Step};
use crate::steps::merge_models::{Conventions, Input, METHODS, Method, is_same};
use crate::tensor::FileSource;

const LONGEST_RECIPE: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(mut_arg("method", |arg| arg.long("quant-method")))]
pub struct ModelsArgs {
    /// The models, in any mix of formats, or with --last the root of a run. Then the folder to write
    #[arg(value_name = "MODEL... DST", required = true)]
    paths: Vec<PathBuf>,
    /// How to merge, under mergekit's names and with its defaults
    #[arg(long = "method", value_name = "METHOD", default_value = "linear", value_parser = one_of(METHODS))]
    merge_method: Method,
    /// One for each model [default: 1]
    #[arg(long, value_name = "X,…", value_delimiter = ',', value_parser = number, allow_hyphen_values = true)]
    weights: Vec<f64>,
    /// The model that the others were trained from. The result has its config and tokenizer
    #[arg(long, value_name = "MODEL")]
    base: Option<PathBuf>,
    /// Merge the last N saves of the run
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    last: Option<u32>,
    /// Give each model D times the weight of the one after it
    #[arg(long, value_name = "D", value_parser = number, conflicts_with = "weights")]
    ema: Option<f64>,
    #[command(flatten)]
    parameters: ParameterArgs,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The method's parameters")]
struct ParameterArgs {
    /// The share of each difference from the base to keep: one for all models, or one for each
    #[arg(long, alias = "reserve-p", value_name = "X,…", value_delimiter = ',', value_parser = number)]
    density: Vec<f64>,
    /// For slerp: how far to go from the first model to the second [default: 0.5]
    #[arg(long, short, alias = "slerp-alpha", value_name = "X", value_parser = number, allow_negative_numbers = true)]
    t: Option<f64>,
    /// Multiply the merged difference from the base [default: 1]
    #[arg(long, value_name = "X", value_parser = number, allow_negative_numbers = true)]
    lambda: Option<f64>,
    /// For breadcrumbs: the share of the largest differences to drop [default: 0.01]
    #[arg(long, value_name = "X", value_parser = number)]
    gamma: Option<f64>,
    /// For DELLA: how far a chance may lie from the density. For ram: the largest change that counts as none
    #[arg(long, value_name = "X", value_parser = number)]
    epsilon: Option<f64>,
    /// Divide by the sum of the weights
    #[arg(long, conflicts_with = "no_normalize")]
    normalize: bool,
    /// Do not
    #[arg(long)]
    no_normalize: bool,
    /// Make up for what was dropped
    #[arg(long, conflicts_with = "no_rescale")]
    rescale: bool,
    /// Do not
    #[arg(long)]
    no_rescale: bool,
    /// Elect each sign by the weighted sum, or by a count of the models [default: sum]
    #[arg(long, alias = "ties-elect-type", value_name = "BY", value_parser = one_of([("sum", false), ("count", true)]))]
    elect: Option<bool>,
    /// For model_stock: take each row by itself
    #[arg(long)]
    filter_wise: bool,
    /// Whose meanings and defaults hold where the two differ
    #[arg(long, value_name = "TOOL", default_value = "mergekit")]
    #[arg(value_parser = one_of([("mergekit", Conventions::Mergekit), ("paddle", Conventions::Paddle)]))]
    conventions: Conventions,
}

#[derive(clap::Args)]
#[command(mut_arg("method", |arg| arg.long("quant-method")))]
pub struct RecipeArgs {
    /// A recipe of mergekit's
    #[arg(value_name = "FILE.yaml")]
    file: PathBuf,
    /// The folder to write
    dst: PathBuf,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
#[group(id = "of_any_merge")]
#[command(next_help_heading = "Merging")]
struct CommonArgs {
    /// Of the random drops [default: 0]
    #[arg(long, alias = "random-seed", value_name = "N")]
    seed: Option<u64>,
    /// Merge although the models differ in these settings, or in the `tokenizer`
    #[arg(long, value_name = "SETTING,…", value_delimiter = ',')]
    allow: Vec<String>,
    /// Write a Megatron checkpoint, as --trainer and the parallel sizes do
    #[arg(long)]
    megatron: bool,
    #[command(flatten)]
    quant: QuantArgs,
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    reading: SourceArgs,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    write: WriteArgs,
}

fn number(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|it: &f64| (*it as f32).is_finite())
        .ok_or("expected a number, such as 0.5")
}

pub fn recipe(RecipeArgs { file, dst, common }: RecipeArgs, output: &Output) -> Result<Status> {
    let text = read_whole(FileSource::open(&file)?.as_ref(), LONGEST_RECIPE)?;
    let recipe = MergeRecipe::from_yaml(&text).context(file.display())?;
    common.run(recipe.source().to_owned(), recipe, &dst, None, output)
}

pub fn models(args: ModelsArgs, output: &Output) -> Result<Status> {
    let ModelsArgs {
        paths: mut models,
        merge_method: method,
        mut weights,
        mut base,
        last,
        ema,
        parameters,
        common,
    } = args;
    let dst = models.pop().filter(|_| !models.is_empty()).context("DST is missing")?;
    if let Some(last) = last {
        models = last_saves(&models, last as usize)?;
    }
    let count = models.len();
    let has_other = base.as_ref().is_some_and(|base| !is_same(base, &models[0]));
    ensure!(
        count > 1 || has_other || last.is_some() || method == Method::Passthrough,
        "there is one model to merge";
        "give two or more and then DST, or a run with --last N"
    );
    if let Some(decay) = ema {
        ensure!(decay > 0.0 && decay <= 1.0, "--ema must be above 0 and at most 1");
        weights = (0..count).rev().map(|age| decay.powi(age as i32)).collect();
    }
    ensure!(
        [0, count].contains(&weights.len()),
        "there are {} for {}",
        counted(weights.len(), "weight"),
        counted(count, "model")
    );
    ensure!(weights.is_empty() || method.reads("weight"), "{method} takes no weights"; "leave them out; slerp takes --t");
    ensure!(
        base.is_none() || method == Method::Slerp || method.subtracts_base(parameters.conventions),
        "{method} takes no base";
        "leave --base out, or use --method task_arithmetic"
    );
    if method == Method::Slerp && parameters.conventions == Conventions::Mergekit {
        base.get_or_insert_with(|| models[0].clone());
    }
    let weight = |index: usize| weights.get(index).copied().unwrap_or(1.0);
    let listed =
        models.iter().enumerate().map(|(index, save)| format!("{} ({:.4})", save.display(), weight(index)));
    let note = (last.is_some() || ema.is_some())
        .then(|| format!("the models and their weights: {}", many_of(listed)));
    // The last save has the run's latest config.
    let source = base.clone().unwrap_or_else(|| models[if last.is_some() { count - 1 } else { 0 }].clone());

    let mut recipe = MergeRecipe::new(method);
    recipe.base_model = base;
    recipe.models = models.into_iter().map(|model| Input { model, ..Input::default() }).collect();
    for (index, input) in recipe.models.iter_mut().enumerate().filter(|_| method.reads("weight")) {
        input.parameters.set("weight", weight(index));
    }
    parameters.add_to(&mut recipe)?;
    common.run(source, recipe, &dst, note, output)
}

fn last_saves(roots: &[PathBuf], count: usize) -> Result<Vec<PathBuf>> {
    ensure!(roots.len() == 1, "--last takes one run, and there are {} models", roots.len());
    let mut saves = saves_in(&roots[0])?;
    ensure!(
        saves.len() >= count,
        "{} has {}, so there are no last {count}", roots[0].display(), counted(saves.len(), "finished save");
        "give the folder that holds iter_N, global_step_N or checkpoint-N"
    );
    Ok(saves.split_off(saves.len() - count))
}

impl ParameterArgs {
    fn add_to(&self, recipe: &mut MergeRecipe) -> Result<()> {
        let (method, count) = (recipe.merge_method, recipe.models.len());
        ensure!(
            [0, 1, count].contains(&self.density.len()),
            "give one density, or one for each of the {count} models"
        );
        let switch = |on: bool, off: bool| (on || off).then_some(f64::from(on));
        let given = [
            ("--density", "density", self.density.first().copied()),
            ("--t", "t", self.t.or(method.reads("t").then_some(0.5))),
            ("--lambda", "lambda", self.lambda),
            ("--gamma", "gamma", self.gamma),
            ("--epsilon", "epsilon", self.epsilon),
            ("--normalize", "normalize", switch(self.normalize, self.no_normalize)),
            ("--rescale", "rescale", switch(self.rescale, self.no_rescale)),
            ("--elect", "count_votes", self.elect.map(f64::from)),
            ("--filter-wise", "filter_wise", switch(self.filter_wise, false)),
        ];
        for (option, name, value) in given {
            let Some(value) = value else { continue };
            ensure!(method.reads(name), "{method} has no use for {option}"; "leave it out, or choose another --method");
            recipe.parameters.set(name, value);
        }
        recipe
            .models
            .iter_mut()
            .zip(&self.density)
            .for_each(|(input, it)| input.parameters.set("density", *it));
        recipe.conventions = self.conventions;
        Ok(())
    }
}

impl CommonArgs {
    fn run(
        self,
        source: PathBuf,
        mut recipe: MergeRecipe,
        dst: &Path,
        note: Option<String>,
        output: &Output,
    ) -> Result<Status> {
        recipe.seed = self.seed.unwrap_or(recipe.seed);
        recipe.allow.extend(self.allow);
        let (quantize, of_quantizing) = self.quant.step(false)?.unzip();
        let mut job =
            self.export.job(&self.write, self.reading.of(&source), dst, vec![Step::MergeModels(recipe)]);
        job.steps.extend(quantize);
        let sharding = self.layout.sharding(Vec::new());
        if self.megatron
            || sharding.trainer.is_some()
            || sharding.tp.or(sharding.pp).or(sharding.ep).is_some()
        {
            job = job.to(OutputFormat::Megatron(sharding));
        } else {
            ensure!(sharding == Sharding::default(), "the options of a layout are for a Megatron checkpoint"; "add --megatron");
        }
        let mut account = self.write.run(&job, output, job::Input::locate)?;
        account.notes.extend(note.into_iter().chain(of_quantizing.flatten()));
        account::print(&account, Some(self.reading.diff_command(&source, dst)), output)
    }
}
