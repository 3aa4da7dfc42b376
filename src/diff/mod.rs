//! `zoo diff`: what moved between two versions of a model.
//!
//! Every weight that both have gets its [`Change`]. A [`Diff`] sums those up by layer, role, module and
//! expert. Unlike `verify`, it passes no judgement.

mod change;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

pub use self::change::Change;
use crate::checkpoint::leaf_of;
use crate::compare::settings::{self, Setting};
use crate::compare::{SIDES, tokenizer};
use crate::context::{Task, progress};
use crate::engine::Tiling;
use crate::error::{AddContext, Result, ensure, some_of};
use crate::format::hf::is_in_pipeline;
use crate::job::Source;
use crate::mapping::{Role, Section};
use crate::open::{self, Layers, Located, Model, OpenOptions};
use crate::tensor::{Tensor, settle};
use crate::verify::align::Aligned;
use crate::verify::tiles::reduce;
use crate::verify::view;

/// Each list of changes has the largest first.
#[derive(Default, Serialize)]
pub struct Diff {
    pub a: String,
    pub b: String,
    pub total: Change,
    pub layers: Vec<Group>,
    pub roles: Vec<Group>,
    pub modules: Vec<Group>,
    pub experts: Vec<Group>,
    /// Those that moved.
    pub tensors: Vec<Group>,
    pub unchanged: Vec<String>,
    pub only_in_a: Vec<String>,
    pub only_in_b: Vec<String>,
    pub other_shape: Vec<String>,
    pub settings: Vec<Setting>,
    /// How the tokenizers, chat templates and stop tokens differ.
    pub side_files: Vec<String>,
    pub notes: Vec<String>,
    /// Each module of each layer, for a heat map.
    #[serde(skip)]
    pub cells: Vec<Group>,
}

/// Some tensors, and how they moved together. `layer` and `expert` are absent unless all share them.
#[derive(Serialize)]
pub struct Group {
    pub name: String,
    pub layer: Option<usize>,
    pub expert: Option<usize>,
    #[serde(flatten)]
    pub change: Change,
}

/// Where a tensor is in its model.
struct Place {
    layer: Option<usize>,
    expert: Option<usize>,
    role: String,
    /// Its name within the layer, with `*` for any number, such as `mlp.experts.*.up_proj`.
    module: String,
}

pub fn diff(a: &Source, b: &Path) -> Result<Diff> {
    let models = open_both([&a.path, b], &a.options()?)?;
    let mut diff = Diff { a: a.path.display().to_string(), b: b.display().to_string(), ..Diff::default() };
    diff.compare_the_rest(&models)?;
    if models.iter().any(|model| is_in_pipeline(&model.checkpoint)) {
        diff.notes.push(
            "only the transformers were compared; `zoo verify` also compares a pipeline's other components"
                .into(),
        );
    }
    let weights = models.each_ref().map(view::weights);
    let Aligned { sides, names, absent } = Aligned::of_values(weights, None);
    diff.notes.extend(absent.iter().map(|absent| absent.sentence()));

    let mut pairs = Vec::new();
    for name in names {
        match sides.each_ref().map(|side| side.get(&name)) {
            [Some(ours), Some(theirs)] if ours.tensor.shape() == theirs.tensor.shape() => {
                pairs.push((name, [ours.tensor.clone(), theirs.tensor.clone()]));
            }
            [Some(_), Some(_)] => diff.other_shape.push(name),
            [Some(_), None] => diff.only_in_a.push(name),
            _ => diff.only_in_b.push(name),
        }
    }
    ensure!(!pairs.is_empty(), "the two have no tensor of the same name and shape"; "give two versions of one model");
    let tilings: Vec<Tiling> = pairs.iter().map(|(_, pair)| Tiling::of(pair, change::BATCH)).collect();
    let look = |index: usize, elements| Change::of(&pairs[index].1, elements).context(&pairs[index].0);
    let changes =
        reduce(&tilings, &progress(Task::Reading), look, |_, tiles| tiles.into_iter().sum::<Change>())?;
    settle(pairs.iter().flat_map(|(_, pair): &(_, [Tensor; 2])| pair))?;

    let (layers, roles) = (Layers::of(&models[0]), models[0].weights().unwrap_or_default());
    let placed = pairs.into_iter().zip(changes).map(|((name, _), change)| {
        let role = roles.get(&name).and_then(|weight| weight.kind).map(|kind| kind.role);
        (Place::of(&name, role, sides[0][&name].section, &layers), name, change)
    });
    diff.sum_up(&placed.collect::<Vec<_>>());
    Ok(diff)
}

/// A trainer's checkpoint without a config takes the other side as its origin.
fn open_both(paths: [&Path; 2], options: &OpenOptions) -> Result<[Model; 2]> {
    let found = [open::locate(paths[0], options.download)?, open::locate(paths[1], options.download)?];
    let options = OpenOptions { lenient: true, ..options.clone() };
    let open = |ours: &Located| ours.open(&ours.among(paths, options.clone()));
    Ok([open(&found[0])?, open(&found[1])?])
}

impl Place {
    fn of(name: &str, role: Option<Role>, section: Section, layers: &Layers) -> Self {
        let within = layers.split(name).filter(|_| section.is_of_the_decoder());
        let rest = within.map_or(name, |(_, rest)| rest);
        let rest = rest.strip_suffix(".weight").unwrap_or(rest);
        let is_number = |word: &&str| word.parse::<usize>().is_ok();
        let words: Vec<&str> = rest.split('.').collect();
        let is_routed = within.is_some() && (role == Some(Role::Expert) || rest.contains("experts."));
        let role = match role.and_then(|role| serde_json::to_value(role).ok()) {
            _ if !section.is_of_the_decoder() => section.name().into(),
            Some(role) => role.as_str().unwrap_or_default().into(),
            None => leaf_of(name).into(),
        };
        Self {
            layer: within.map(|(layer, _)| layer),
            expert: words.iter().find(|word| is_routed && is_number(word)).and_then(|word| word.parse().ok()),
            role,
            module: words
                .iter()
                .map(|word| if is_number(word) { "*" } else { word })
                .collect::<Vec<_>>()
                .join("."),
        }
    }
}

impl Diff {
    fn compare_the_rest(&mut self, models: &[Model; 2]) -> Result<()> {
        let found = settings::compare(models.each_ref(), Vec::new(), true);
        self.settings = found.differences;
        let others: Vec<String> = found.harmless.into_iter().chain(found.doubtful).collect();
        self.notes
            .extend((!others.is_empty()).then(|| format!("the configs also differ in {}", some_of(others))));
        for (subject, outcome) in tokenizer::compare(models.each_ref().map(|model| &model.checkpoint))? {
            self.side_files.extend(outcome.differences.iter().map(|line| format!("{subject}: {line}")));
            self.notes.extend(outcome.doubts);
        }
        for (side, model) in SIDES.into_iter().zip(models) {
            let quantized = model
                .quantization
                .as_ref()
                .map(|it| format!("it is {}, and its values were compared", it.describe()));
            let disagreements = (!model.disagreements.is_empty())
                .then(|| "its run and its config disagree, which `zoo verify` shows".into());
            let all = model.warnings.iter().cloned().chain(quantized).chain(disagreements);
            self.notes.extend(all.map(|note| format!("{side}: {note}")));
        }
        Ok(())
    }

    fn sum_up(&mut self, all: &[(Place, String, Change)]) {
        type Key = (Option<usize>, Option<usize>, String);
        let by = |key: &dyn Fn(&Place, &String, &Change) -> Option<Key>| {
            let mut sums = BTreeMap::<Key, Change>::new();
            for (place, name, change) in all {
                key(place, name, change).into_iter().for_each(|key| *sums.entry(key).or_default() += *change);
            }
            let group = |((layer, expert, name), change)| Group { name, layer, expert, change };
            let mut groups: Vec<Group> = sums.into_iter().map(group).collect();
            groups.sort_by(|a, b| b.change.order().total_cmp(&a.change.order()));
            groups
        };
        self.total = all.iter().map(|(.., change)| *change).sum();
        self.layers = by(&|it, _, _| Some((it.layer, None, format!("layer {}", it.layer?))));
        self.roles = by(&|it, _, _| Some((None, None, it.role.clone())));
        self.modules = by(&|it, _, _| Some((None, None, it.module.clone())));
        self.experts = by(&|it, _, _| {
            Some((it.layer, it.expert, format!("layer {}, expert {}", it.layer?, it.expert?)))
        });
        self.cells = by(&|it, _, _| Some((Some(it.layer?), None, it.module.clone())));
        self.tensors =
            by(&|it, name, change| change.has_moved().then(|| (it.layer, it.expert, name.clone())));
        self.unchanged =
            all.iter().filter(|(.., change)| !change.has_moved()).map(|(_, name, _)| name.clone()).collect();
    }
}
