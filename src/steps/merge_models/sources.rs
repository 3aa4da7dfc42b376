//! Opens the models of a merge, and refuses those that are not alike.

use std::path::Path;

use super::recipe::MergeRecipe;
use crate::checkpoint::Tensors;
use crate::compare::{settings, tokenizer};
use crate::error::{AddContext, Result, ensure, some_of};
use crate::mapping::{FormChoice, Section, Setting, Side};
use crate::open::{self, Located, Mapped, Model, OpenOptions};
use crate::option::{ADD_MISSING, ALLOW};
use crate::steps::merge::Report;

const TOKENIZER: &str = "tokenizer";

/// Opens one of the models. A trainer's checkpoint without a config takes another model as its origin.
pub fn open_among(found: &Located, recipe: &MergeRecipe, options: &OpenOptions) -> Result<Model> {
    let others = recipe.all_inputs().map(|input| input.model.as_path());
    found.open(&found.among([recipe.source()].into_iter().chain(others), options.clone()))
}

/// A model with its values as they are stored, even where an export would narrow them.
pub fn open_exact(
    path: &Path,
    recipe: &MergeRecipe,
    options: &OpenOptions,
    add_missing: bool,
) -> Result<Model> {
    let mut model = open_among(&open::locate(path, options.download)?, recipe, options)?;
    model.stored.left_behind.check_nothing_is_lost()?;
    if add_missing {
        let exact = model.checkpoint.tensors.clone();
        model.export(true, None).context(path.display())?;
        model.checkpoint.tensors.extend(exact);
    }
    model.remap();
    if model.mapped.is_ok() && !model.has_own_head() {
        model.check().context(path.display())?;
    }
    Ok(model)
}

/// Fails on a difference that the recipe does not allow. The result has the first model's config and files.
pub fn check_alike(
    models: [&Model; 2],
    paths: [&Path; 2],
    recipe: &MergeRecipe,
    report: &mut Report,
) -> Result<()> {
    let [ours, theirs] = paths.map(Path::display);
    let is_allowed = |name: &str| recipe.allow.iter().any(|allowed| allowed == name);
    let found = settings::compare(models, Vec::new(), true);
    let (allowed, refused): (Vec<_>, Vec<_>) = found.differences.iter().partition(|it| is_allowed(&it.name));
    ensure!(
        refused.is_empty(),
        "{ours} (A) and {theirs} (B) differ in their settings: {}", refused.iter().map(|it| it.to_string()).collect::<Vec<_>>().join("; ");
        "to merge them all the same, with A's values, name those settings in {ALLOW}"
    );
    report.notes.extend(
        allowed.iter().map(|it| format!("{theirs} has {} {}, and the result {}", it.name, it.b, it.a)),
    );
    if !found.doubtful.is_empty() {
        report.warnings.push(format!("only one of {ours} and {theirs} states {}", some_of(found.doubtful)));
    }

    let sides = models.map(|model| &model.checkpoint);
    let differences =
        tokenizer::differences_in_ids(sides).with_context(|| format!("{ours} (A) and {theirs} (B)"))?;
    ensure!(
        differences.is_empty() || is_allowed(TOKENIZER),
        "{ours} (A) and {theirs} (B) differ in their tokenizers: {}", differences.join("; ");
        "to merge them all the same, with A's, name {TOKENIZER} in {ALLOW}"
    );
    let subjects =
        tokenizer::compare(sides)?.into_iter().filter(|(_, it)| it.is_lone || !it.differences.is_empty());
    let subjects: Vec<&str> = subjects.map(|(subject, _)| subject).collect();
    if !subjects.is_empty() {
        report.warnings.push(format!(
            "{ours} and {theirs} differ in the files of the {}, and the result has those of {ours}",
            subjects.join(" and the ")
        ));
    }
    Ok(())
}

/// A model's weights under the names that `like` has, and with each copy that it may have.
pub fn weights_of(model: &Model, like: &Model, forms: FormChoice) -> Result<Tensors> {
    let (Ok(Mapped { family, setting, layout: own }), Ok(wanted)) = (&model.mapped, &like.mapped) else {
        return Ok(model.checkpoint.tensors.clone());
    };
    let setting =
        Setting { variants: wanted.setting.variants.clone(), bare: wanted.setting.bare, ..setting.clone() };
    let is_kin = family.name() == wanted.family.name();
    let names = if is_kin { &family.expand(&model.checkpoint.config, &setting)? } else { own };
    let mut tensors = own.restate(&model.checkpoint.tensors, names, forms)?;
    tensors.take_if(|name| own.ignores(name) == Some(Section::Language));
    for alias in names.aliases_on(Side::Hf) {
        if let Some(original) = tensors.get(&alias.of).cloned() {
            tensors.entry(alias.name.clone()).or_insert(original);
        }
    }
    Ok(tensors)
}

pub fn check_same_names(sides: [&Tensors; 2], paths: [&Path; 2]) -> Result<()> {
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let alone: Vec<&String> =
            sides[ours].keys().filter(|name| !sides[theirs].contains_key(*name)).collect();
        ensure!(
            alone.is_empty(),
            "{} has {}, and {} does not", paths[ours].display(), some_of(alone), paths[theirs].display();
            "{ADD_MISSING} completes a trainer's checkpoint from its origin; or strip the MTP layers from the models that have them"
        );
    }
    Ok(())
}
