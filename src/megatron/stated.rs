//! Compares the settings that a run saved with the model that a config describes.
//!
//! Saved `args` come in three kinds. A trainer's are whole: a field that they lack is a feature that its
//! Megatron did not have. zoo's own stand beside the config that they were made from. Those of a converter
//! or a script may be a handful of sizes, and then only those are compared.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::accept::setting_name;
use super::table::{self, CATALOG, KNOWN, Known, field, is_read_by_slime_spec, is_zoos_own, respelled};
use super::{compare, words};
use crate::config::{Object, as_integer};
use crate::mapping::Flags;
use crate::settings::{self, shown};

/// Only whole `args` have all of these.
const IN_WHOLE_ARGS: [&str; 4] =
    ["normalization", "position_embedding_type", "add_bias_linear", "ffn_hidden_size"];
/// A field of Megatron's config that has no flag. It is compared as `--zoo-query-pre-attn-scalar`.
const SCALE: &str = "softmax_scale";
const KV_HEADS: [&str; 2] = ["--group-query-attention", "--num-query-groups"];

/// A setting in which a run and a config differ.
#[derive(Clone, Debug, Serialize)]
pub struct Disagreement {
    /// Its name in Megatron's `args`.
    pub setting: String,
    pub meaning: &'static str,
    pub checkpoint: Value,
    pub config: Value,
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { setting, meaning, .. } = self;
        let [checkpoint, config] = [&self.checkpoint, &self.config].map(|value| match value {
            Value::Null => "not set".to_owned(),
            Value::Array(_) => shown(&words::values(&table::flag(setting), value).join(" ").into()),
            _ => shown(value),
        });
        write!(f, "{meaning} ({setting}) is {checkpoint} in the checkpoint and {config} by config.json")
    }
}

/// The model that a run should have built.
pub struct Expected {
    /// The mapping's flags for the config.
    pub flags: Flags,
    /// Its flags for the config that zoo wrote this checkpoint from, if zoo did.
    pub written_from: Option<Flags>,
    /// Whether slime's spec builds some modules from config.json, whatever the flags say.
    pub by_slime_spec: bool,
}

pub struct Compared {
    pub disagreements: Vec<Disagreement>,
    /// The meanings of the config's settings that the run had no way to state.
    pub unconfirmed: Vec<&'static str>,
    /// Names the settings that zoo does not know.
    pub warning: Option<String>,
}

/// `subject` is what the warning calls these `args`.
pub fn compare(subject: &str, args: &Object, expected: &Expected) -> Compared {
    let model = respelled(&expected.flags);
    let stated = as_flags(args, &model);
    let is_whole = IN_WHOLE_ARGS.iter().all(|field| args.contains_key(*field));
    let mut unconfirmed = Vec::new();
    let mut run = match &expected.written_from {
        Some(flags) => respelled(flags),
        None if is_whole => Flags::new(),
        None => model.clone(),
    };
    if expected.written_from.is_none() && !is_whole {
        unconfirmed.push("all but a few sizes");
    } else if expected.written_from.is_none() {
        for (flag, value) in expected.flags.iter().filter(|(flag, _)| may_be_unstated(flag)) {
            let usual = table::usual(flag);
            run.insert(usual.into(), value.clone());
            unconfirmed.extend(
                Known::find(flag)
                    .filter(|_| !stated.contains_key(usual))
                    .map(|known| &known.entry.meaning[..]),
            );
        }
    }
    for (flag, value) in stated {
        match value {
            Value::Null if !is_whole => {}
            Value::Null | Value::Bool(false) => drop(run.shift_remove(&flag)),
            _ => drop(run.insert(flag, value)),
        }
    }

    let is_latent = model.contains_key("--multi-latent-attention");
    let counts = |one: &compare::Disagreement| {
        // More rows than tokens are padding, and the tensors show whether there are enough.
        one.flag != "--vocab-size"
            && !(is_latent && KV_HEADS.contains(&one.flag.as_str()))
            && !(expected.by_slime_spec && is_read_by_slime_spec(&one.flag))
    };
    let restated = |one: compare::Disagreement| Disagreement {
        setting: setting_name(&one.flag),
        meaning: one.meaning,
        checkpoint: one.given,
        config: one.expected,
    };
    let disagreements =
        compare::disagreements(&run, &model).into_iter().filter(counts).map(restated).collect();
    Compared { disagreements, unconfirmed, warning: unknown(subject, args, &run, &model) }
}

/// Whether a run may have had a setting although its `args` lack it, as where Megatron has no flag for it
/// and the model's code sets it. Not so where Megatron is known to compute one thing only.
fn may_be_unstated(flag: &str) -> bool {
    match Known::find(flag) {
        Some(known) if is_zoos_own(&known.flag) => known.entry.default.is_null(),
        Some(_) => is_zoos_own(flag),
        None => true,
    }
}

/// The fields that zoo or the mapping understands, as flags. Null and false stay, to say that one is off.
fn as_flags(args: &Object, model: &Flags) -> Flags {
    let mut flags = Flags::new();
    for known in KNOWN.iter() {
        let opposite = args.get(&known.entry.opposite).and_then(Value::as_bool).map(|on| Value::Bool(!on));
        let values: Vec<&Value> = known.fields().filter_map(|field| args.get(field)).collect();
        let own =
            values.iter().find(|value| !value.is_null()).or(values.first()).map(|value| (*value).clone());
        flags.extend(opposite.or(own).map(|value| (known.flag.clone(), value)));
    }
    for flag in model.keys().filter(|flag| Known::find(flag).is_none()) {
        flags.extend(args.get(&field(flag)).map(|value| (flag.clone(), value.clone())));
    }

    if let Some(Value::Array(sides)) = flags.get("--window-size") {
        let sides: Vec<String> = sides.iter().map(Value::to_string).collect();
        flags.insert("--window-size".into(), sides.join(",").into());
    }
    // The number of KV heads counts only with its switch, which Bridge does not have.
    match flags.get(KV_HEADS[0]) {
        Some(Value::Bool(false)) => drop(flags.insert(KV_HEADS[1].into(), false.into())),
        None if flags.get(KV_HEADS[1]).is_some_and(Value::is_number) => {
            flags.insert(KV_HEADS[0].into(), true.into());
        }
        _ => {}
    }
    if args.get("use_gated_attention") == Some(&Value::Bool(true)) {
        flags.insert("--attention-output-gate".into(), true.into());
    }
    if let Some(scale) = args.get(SCALE).and_then(Value::as_f64) {
        // The scale is a root, so the size comes back only nearly.
        let (size, flag) = (scale.powi(-2), "--zoo-query-pre-attn-scalar");
        let expected = model.get(flag).and_then(Value::as_f64).filter(|own| (own / size - 1.0).abs() < 1e-9);
        let size = Value::from(expected.unwrap_or((size * 1e3).round() / 1e3));
        flags.insert(flag.into(), as_integer(&size).map_or(size, Value::from));
    }
    flags
}

fn unknown(subject: &str, args: &Object, run: &Flags, model: &Flags) -> Option<String> {
    let mut unknown = CATALOG.unknown_in(args);
    unknown.retain(|stated| stated.key != SCALE && !model.contains_key(&table::flag(&stated.key)));
    unknown.extend(compare::unknown_spec(run, model));
    settings::warning(subject, &unknown)
}

/// Makes `args` say nothing of a setting, so that whoever reads them falls back on the config.
pub fn forget(args: &mut Object, setting: &str) {
    let Some(known) = Known::find(setting).or_else(|| Known::find(&format!("zoo_{setting}"))) else {
        args.shift_remove(setting);
        return;
    };
    let scale = (known.field == "zoo_query_pre_attn_scalar").then_some(SCALE);
    for field in known.fields().chain([known.entry.opposite.as_str()]).chain(scale) {
        args.shift_remove(field);
    }
}
