//! Checks the flags of a run against a config, and works out which checkpoint they will load.

use serde::{Serialize, Serializer};
use serde_json::Value;

use super::accept::{self, Accepted};
use super::compare::{self, Disagreement};
use super::table::{self, HYBRID_PATTERN, SPEC, spec_function, spec_owner};
use super::trainer::{layout_of, positions_against_mtp, taken_by, usual_trainer};
use super::words;
use crate::checkpoint::MAX_RANKS;
use crate::config::{Config, Object, as_integer};
use crate::error::{Result, bail, ensure};
use crate::format::Format;
use crate::mapping::{Family, Flags, Framework, Head, LayerKeys, Layout, Parallelism, Setting};
use crate::settings;

const MTP_LAYERS: &str = "--mtp-num-layers";
/// Megatron does not start without these.
const REQUIRED: [&str; 3] = ["--num-layers", "--hidden-size", "--num-attention-heads"];
/// These share the layers out in further ways, which only per-rank files show.
const PIPELINE: [&str; 5] = [
    "--num-layers-per-virtual-pipeline-stage",
    "--num-virtual-stages-per-pipeline-rank",
    PIPELINE_LAYOUT,
    AS_LAYERS[0],
    AS_LAYERS[1],
];
const PIPELINE_LAYOUT: &str = "--pipeline-model-parallel-layout";
/// Each takes the place of one layer in a stage.
const AS_LAYERS: [&str; 2] =
    ["--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"];

/// What a run's flags settle of its checkpoint.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Run {
    /// Absent where both trainers take the same flags.
    pub trainer: Option<Framework>,
    pub layer_keys: Option<LayerKeys>,
    pub mtp_layers: Option<usize>,
    pub vision: Option<bool>,
    pub tp: Option<usize>,
    pub pp: Option<usize>,
    pub ep: Option<usize>,
    pub etp: Option<usize>,
    pub first_stage_layers: Option<usize>,
    pub last_stage_layers: Option<usize>,
    pub vocab_multiple: Option<usize>,
    /// Absent also where `--ckpt-format` names one that zoo does not write.
    #[serde(serialize_with = "by_name")]
    pub format: Option<Format>,
    /// Virtual stages and the like, as fields of the saved `args`.
    pub pipeline: Object,
    /// The formats in which the run, having no Transformer Engine, asks for other keys than zoo writes.
    #[serde(skip)]
    other_keys_in: &'static [Format],
    #[serde(skip)]
    ungrouped_experts: bool,
    #[serde(skip)]
    other_format: Option<String>,
}

fn by_name<S: Serializer>(format: &Option<Format>, serializer: S) -> Result<S::Ok, S::Error> {
    format.map(|format| format.to_string()).serialize(serializer)
}

#[derive(Debug, Serialize)]
pub struct Checked {
    pub disagreements: Vec<Disagreement>,
    /// Why Megatron cannot build the model, at least at this parallelism.
    pub refusal: Option<String>,
    /// Whether the flags describe a whole model. If not, none that is absent is missed.
    pub whole: bool,
    pub run: Run,
    pub notes: Vec<String>,
    /// On the flags that zoo does not know, and those whose disagreement was accepted.
    pub warnings: Vec<String>,
}

impl Checked {
    pub fn agrees(&self) -> bool {
        self.disagreements.is_empty() && self.refusal.is_none()
    }

    /// The run and the warnings, unless a flag disagrees with the config.
    pub fn agreed(self) -> Result<(Run, Vec<String>)> {
        let lines: String = self.disagreements.iter().map(|one| format!("\n  {one}")).collect();
        ensure!(
            lines.is_empty(),
            "the flags disagree with the model:{lines}";
            "correct them (`zoo args MODEL` prints the ones that fit), or give {} if they are meant so",
            accept::option_for(self.disagreements.iter().map(|one| one.flag.as_str()))
        );
        Ok((self.run, self.warnings))
    }
}

impl Run {
    /// Fails if this run would not load the keys that zoo writes in a format.
    pub fn check_loads(&self, format: Format) -> Result<()> {
        if let Some(other) = &self.other_format {
            bail!("zoo does not write --ckpt-format {other}"; "use torch_dist or torch");
        }
        ensure!(
            !self.other_keys_in.contains(&format),
            "with Megatron's local layers this model has other keys than Transformer Engine's, which zoo writes";
            "train with --transformer-impl transformer_engine"
        );
        ensure!(
            !(format == Format::Legacy && self.ungrouped_experts),
            "per-rank files name their experts as --moe-grouped-gemm does, and the flags lack it";
            "add that flag, or write torch_dist"
        );
        Ok(())
    }
}

/// `config` is one that the family has completed, and `trainer` the one that the user named.
pub fn check(
    family: &Family,
    config: &Config,
    head: Option<Head>,
    trainer: Option<Framework>,
    words: &[String],
    accepted: &Accepted,
) -> Result<Checked> {
    let given = words::read(words)?;
    ensure!(!given.is_empty(), "there are no flags to check"; "give them after `--`, as in -- \"${{MODEL_ARGS[@]}}\"");
    let whole = REQUIRED.iter().filter(|flag| given.contains_key(**flag)).count() > 1;
    let mut run = sizes(&given)?;
    (run.trainer, run.vision) = by_spec(family, config, &given, whole)?;
    run.trainer = trainer.or(run.trainer);
    let depths = given.get(HYBRID_PATTERN).and_then(Value::as_str).map(|it| it.matches('/').count());
    run.mtp_layers = size(&given, MTP_LAYERS, 0)?.or(depths).or(whole.then_some(0));

    let framework = run.trainer.map_or_else(|| usual_trainer(family), Ok)?;
    family.check_framework(framework)?;
    let most_mtp = most_mtp_layers(family, config, framework)?;
    let (tp, ep) = (run.tp.unwrap_or(1), run.ep.unwrap_or(1));
    let setting = Setting {
        framework,
        mtp_layers: run.mtp_layers.unwrap_or(0).min(most_mtp),
        vision: run.vision == Some(true),
        head,
        parallelism: Parallelism { tp, ep, etp: run.etp.unwrap_or(tp), ..Parallelism::default() },
        ..Setting::default()
    };
    let expected = family.flags(config, &setting)?;
    // The flags show only whether a run has a vision tower, and say nothing of one that stands alone.
    if !family.is_multimodal(config)?
        && family.expand(config, &setting).is_ok_and(|layout| layout.has_named_section())
    {
        run.vision = None;
    }
    run.layer_keys = layer_keys(&given, &expected, whole);
    let mut unknown = compare::unknown_flags(&given, &expected);
    let unknown_spec = compare::unknown_spec(&given, &expected);
    // A mapping's `--zoo-NAME` is compared as `--NAME` if this trainer has that flag, and the run gives it.
    let mut optional = table::respelled(&expected);
    optional.retain(|flag, _| given.contains_key(flag) && !expected.contains_key(flag));
    let mut expected = taken_by(framework, expected);
    expected.extend(optional);
    let all = if whole { given.clone() } else { expected.clone().into_iter().chain(given.clone()).collect() };

    let mut disagreements = Vec::from_iter(other_spec(&all, &expected, unknown_spec.is_some()));
    disagreements.extend(compare::disagreements(&all, &expected));
    if run.mtp_layers.is_some_and(|layers| layers > most_mtp) {
        disagreements.push(Disagreement::new(
            MTP_LAYERS,
            &given,
            Some(most_mtp).filter(|most| *most > 0).into(),
        ));
    }
    if !disagreements.iter().any(|one| one.flag == SPEC) {
        unknown.extend(unknown_spec);
    }
    let mut warnings = Vec::from_iter(settings::warning("Megatron's flags", &unknown));
    let meant = disagreements.extract_if(.., |one| accepted.has(&one.flag));
    warnings.extend(meant.map(|one| format!("accepted: {one}")));
    accepted.check(|| expected.clone())?;

    let experts = expected.contains_key("--num-experts");
    run.ungrouped_experts = experts && !all.contains_key("--moe-grouped-gemm");
    if given.get("--transformer-impl").is_some_and(|kind| kind == "local") {
        let is_plain = !experts && !expected.contains_key("--multi-latent-attention");
        run.other_keys_in = if is_plain { &[Format::Legacy] } else { &[Format::Legacy, Format::TorchDist] };
    }
    let layout = layout_of(family, config, &setting)?;
    let fits = check_sizes(&layout, &setting.parallelism, experts).and_then(|()| check_pipeline(&run, &all));
    let against_mtp = positions_against_mtp(&given).filter(|_| framework == Framework::Megatron);
    let against_mtp = against_mtp
        .map(|kind| format!("Megatron-LM refuses {MTP_LAYERS} with --position-embedding-type {kind}"));
    let refusal = fits.err().map(|error| error.to_string()).or(against_mtp);
    Ok(Checked { disagreements, refusal, whole, run, notes: layout.notes, warnings })
}

fn layer_keys(given: &Flags, expected: &Flags, whole: bool) -> Option<LayerKeys> {
    // slime's specs for linear attention ask for a key per layer by themselves.
    if table::layer_keys(given) == LayerKeys::PerLayer
        || [table::LINEAR_LAYERS, table::BESIDE_MAMBA].iter().any(|flag| expected.contains_key(*flag))
    {
        return Some(LayerKeys::PerLayer);
    }
    (whole || given.contains_key(table::MOE_LAYERS)).then_some(LayerKeys::Stacked)
}

/// Fails where Megatron could not build the model at these sizes.
fn check_sizes(layout: &Layout, sizes: &Parallelism, has_experts: bool) -> Result<()> {
    ensure!(has_experts || sizes.ep == 1, "EP {} needs a model with experts", sizes.ep);
    layout.admissible()?;
    layout.stored()?.iter().try_for_each(|(key, stored)| stored.elements_per_rank(key, sizes).map(drop))
}

/// Fails where Megatron could not share the layers out. A layout of the user's own is taken on trust.
fn check_pipeline(run: &Run, flags: &Flags) -> Result<()> {
    let has_stages = flags.get(HYBRID_PATTERN).and_then(Value::as_str).is_some_and(|it| it.contains('|'));
    let pp = run.pp.filter(|_| !flags.contains_key(PIPELINE_LAYOUT) && !has_stages);
    let Some((pp, layers)) = pp.zip(size(flags, "--num-layers", 1)?) else { return Ok(()) };
    let Run { first_stage_layers, last_stage_layers, .. } = *run;
    let counted = AS_LAYERS.into_iter().filter(|flag| flags.contains_key(*flag));
    let layers = layers + counted.clone().count();
    if first_stage_layers.or(last_stage_layers).is_none() {
        ensure!(
            layers.is_multiple_of(pp),
            "{layers} layers do not divide by PP {pp}, and no stage's size is given"
        );
    } else if let Some(flag) = counted.min() {
        bail!("{flag} does not go with a size for the first or last stage");
    }
    let stages =
        Parallelism { pp, first_stage_layers, last_stage_layers, ..Parallelism::default() }.stages(layers)?;
    if table::has_paired_layers(flags) {
        Parallelism::check_whole_pairs(&stages)?;
    }
    Parallelism::virtual_stages(&stages, &run.pipeline).map(drop)
}

fn size(given: &Flags, flag: &str, least: usize) -> Result<Option<usize>> {
    let Some(value) = given.get(flag) else { return Ok(None) };
    match as_integer(value).and_then(|size| usize::try_from(size).ok()) {
        Some(size) if (least..=MAX_RANKS).contains(&size) => Ok(Some(size)),
        _ => bail!(
            "{}: expected a whole number from {least} to {MAX_RANKS}",
            words::write(flag, value).join(" ")
        ),
    }
}

/// The part of a run that does not depend on the model.
fn sizes(given: &Flags) -> Result<Run> {
    let pipeline = PIPELINE.iter().filter_map(|flag| Some((table::field(flag), given.get(*flag)?.clone())));
    let named = given.get("--ckpt-format").map(|name| words::values("--ckpt-format", name).join(" "));
    let format = match named.as_deref() {
        Some("torch_dist") => Some(Format::TorchDist),
        Some("torch") => Some(Format::Legacy),
        _ => None,
    };
    Ok(Run {
        tp: size(given, "--tensor-model-parallel-size", 1)?,
        pp: size(given, "--pipeline-model-parallel-size", 1)?,
        ep: size(given, "--expert-model-parallel-size", 1)?,
        etp: size(given, "--expert-tensor-parallel-size", 1)?,
        first_stage_layers: size(given, "--decoder-first-pipeline-num-layers", 1)?,
        last_stage_layers: size(given, "--decoder-last-pipeline-num-layers", 1)?,
        vocab_multiple: size(given, "--make-vocab-size-divisible-by", 1)?,
        format,
        other_format: named.filter(|_| format.is_none()),
        pipeline: pipeline.collect(),
        ..Run::default()
    })
}

/// The trainer, and whether it builds the vision tower.
fn by_spec(
    family: &Family,
    config: &Config,
    given: &Flags,
    whole: bool,
) -> Result<(Option<Framework>, Option<bool>)> {
    let (trainers, has_vision) = (family.trainers(), family.has_vision(config)?);
    // miles stands in for slime where only it has the family.
    let framework = if trainers.contains(&Framework::Miles) { Framework::Miles } else { Framework::Slime };
    let slime_spec = |vision| -> Result<Option<Value>> {
        let flags = family.flags(config, &Setting { framework, vision, ..Setting::default() })?;
        Ok(spec_function(&flags).filter(|_| trainers.contains(&framework)).cloned())
    };
    let (text, multimodal) = (slime_spec(false)?, slime_spec(has_vision)?);
    let owner = spec_owner(given.get(SPEC));
    if let Some(function) = spec_function(given).filter(|_| text.is_some()) {
        let is = |spec: &Option<Value>| spec.as_ref() == Some(function);
        if is(&text) || is(&multimodal) || owner.is_some() {
            let trainer = owner.filter(|owner| family.has(*owner)).unwrap_or(framework);
            return Ok((Some(trainer), Some(is(&multimodal) && !is(&text))));
        }
    }
    let bridge = Setting { framework: Framework::Bridge, ..Setting::default() };
    let is_hybrid = given.contains_key(HYBRID_PATTERN)
        && family.has(Framework::Bridge)
        && family.flags(config, &bridge)?.contains_key(HYBRID_PATTERN);
    let trainer = match is_hybrid {
        // Where both build a `HybridModel`, only Megatron-LM is told its spec.
        true if given.contains_key(SPEC)
            && family.flags(config, &Setting::default())?.contains_key(HYBRID_PATTERN) =>
        {
            Some(Framework::Megatron)
        }
        true => Some(Framework::Bridge),
        false => (whole && text.is_some()).then(|| usual_trainer(family)).transpose()?,
    };
    // Only a run that places image tokens has any use for M-RoPE.
    let sees = given.get("--position-embedding-type").is_some_and(|kind| kind == "mrope");
    Ok((trainer, (whole && !sees).then_some(false)))
}

/// A spec of the user's own gets only a warning where the model needs none.
fn other_spec(given: &Flags, expected: &Flags, is_unknown: bool) -> Option<Disagreement> {
    let owner = spec_owner(given.get(SPEC));
    let has = |flags, name: &str| spec_function(flags).is_some_and(|function| function == name);
    let differs = match spec_function(expected) {
        // Its name in older versions of Megatron.
        Some(_) if has(expected, "hybrid_stack_spec") && has(given, "mamba_stack_spec") => false,
        Some(function) => {
            // slime's and miles's specs have the same functions, and may order a tensor differently.
            let is_siblings = owner.zip(spec_owner(expected.get(SPEC))).is_some_and(|(a, b)| a != b);
            spec_function(given) != Some(function) || (is_siblings && is_unknown)
        }
        None => owner == Some(Framework::Slime),
    };
    differs.then(|| Disagreement::new(SPEC, given, expected.get(SPEC).cloned().unwrap_or_default()))
}

/// How many MTP layers a run may ask for: one, where the config is silent, and any if it has no key for them.
fn most_mtp_layers(family: &Family, config: &Config, framework: Framework) -> Result<usize> {
    let with_one = family.flags(config, &Setting { framework, mtp_layers: 1, ..Setting::default() })?;
    let announced = family.mtp_key(config)?.map_or(Ok(Some(MAX_RANKS)), |key| config.size(&key))?;
    Ok(if with_one.contains_key(MTP_LAYERS) { announced.unwrap_or(1) } else { 0 })
}
