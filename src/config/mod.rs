//! A model's `config.json`, read as leniently as Python reads it.
//!
//! A [`Config`] is the file. [`Settings`] reads values of a given type from it, or from any other JSON object.

mod per_layer;
mod settings;

use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};
use serde_json::{Map, Value};

pub use self::per_layer::{PER_LAYER, per_layer_lists};
pub use self::settings::Settings;
use self::settings::lookup;
use crate::error::{AddContext, Error, Result, bail};

/// The most bytes of a config or an index. The largest published index, of a trillion parameters, has 14 MB.
pub const LONGEST_JSON: u64 = 64 << 20;

/// Where a model that also hears or speaks has the config of the part that writes text.
pub const THINKER: &str = "thinker_config";

/// What diffusers' configs have in place of `model_type`.
pub const CLASS_NAME: &str = "_class_name";

/// A JSON object.
pub type Object = Map<String, Value>;

/// `config.json`. It is written back byte for byte unless it was edited.
///
/// The getters see the language model's settings: `text_config` first, then the levels around it, then the
/// family's defaults, with the older spellings of RoPE gathered under `rope_parameters`.
#[derive(Clone, Debug)]
pub struct Config {
    bytes: Arc<[u8]>,
    json: Object,
    defaults: Object,
    settings: Object,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Value::Object(json) = parse_json(bytes)? else {
            bail!("expected a JSON object");
        };
        let defaults = Object::new();
        Ok(Self { bytes: bytes.into(), settings: settings(&json, &defaults), json, defaults })
    }

    /// The file's content.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The file's values, as written.
    pub fn json(&self) -> &Object {
        &self.json
    }

    /// Everything that the getters see.
    pub fn settings(&self) -> &Object {
        &self.settings
    }

    /// The outer model's `model_type`, or the class of one of diffusers' models.
    pub fn model_type(&self) -> Result<&str> {
        let key = if self.is_diffusers() { CLASS_NAME } else { "model_type" };
        self.json.get(key).and_then(Value::as_str).context("config.json has no model_type")
    }

    /// Whether it is the config of one of diffusers' models, such as a diffusion transformer.
    pub fn is_diffusers(&self) -> bool {
        self.json.contains_key(CLASS_NAME) && !self.json.contains_key("model_type")
    }

    /// The same file, with values for the getters to fall back on where it has no key.
    pub fn with_defaults(&self, defaults: Object) -> Self {
        Self { settings: settings(&self.json, &defaults), defaults, ..self.clone() }
    }

    /// A copy with the file's values changed.
    pub fn edit(&self, change: impl FnOnce(&mut Object)) -> Self {
        let mut json = self.json.clone();
        change(&mut json);
        if json == self.json {
            return self.clone();
        }
        let text = format!("{:#}\n", Value::Object(json.clone()));
        let bytes = QUOTED_NON_FINITE.replace_all(&text, "$1").as_bytes().into();
        Self { bytes, settings: settings(&json, &self.defaults), json, defaults: self.defaults.clone() }
    }

    /// A copy with a setting of the language model changed wherever it stands, or else added.
    pub fn set(&self, key: &str, value: impl Into<Value>) -> Self {
        let value = value.into();
        self.edit(|json| {
            let on_top = json.contains_key(key);
            if let Some(text) = text_config_mut(json)
                && (!on_top || text.contains_key(key))
            {
                text.insert(key.into(), value.clone());
                if !on_top {
                    return;
                }
            }
            json.insert(key.into(), value);
        })
    }

    /// A copy that names another dtype, in the spelling and the places in which it names one.
    pub fn with_dtype(&self, name: &str) -> Self {
        self.edit(|json| {
            // diffusers' configs have no such key.
            if rename_dtypes(json, name, true) == 0 && !self.is_diffusers() {
                json.insert("dtype".into(), name.into());
            }
        })
    }

    /// The setting at a dotted path, such as `rope_parameters.rope_theta`. Null counts as absent.
    pub fn get(&self, path: &str) -> Option<&Value> {
        lookup(&self.settings, path).filter(|value| !value.is_null())
    }

    /// The typed reader of what the getters see.
    pub fn reader(&self) -> Settings<'_> {
        Settings::new("config.json", [&self.settings])
    }

    /// A whole number, which may be 0.
    pub fn size(&self, path: &str) -> Result<Option<usize>> {
        self.reader().whole(path)
    }

    pub fn flag(&self, path: &str) -> Result<Option<bool>> {
        self.reader().flag(path)
    }

    pub fn text(&self, path: &str) -> Result<Option<&str>> {
        self.reader().text(path)
    }
}

/// Returns how many there were. Below the second level, only the configs of a model's parts count.
fn rename_dtypes(object: &mut Object, name: &str, is_top: bool) -> usize {
    let rename = |(key, value): (&String, &mut Value)| match value {
        _ if matches!(key.as_str(), "dtype" | "torch_dtype") => {
            *value = name.into();
            1
        }
        Value::Object(inner) if is_top || key.ends_with("_config") => rename_dtypes(inner, name, false),
        _ => 0,
    };
    object.iter_mut().map(rename).sum()
}

/// The level that has `text_config` and the towers' configs.
pub fn multimodal_level(json: &Object) -> &Object {
    json.get(THINKER).and_then(Value::as_object).unwrap_or(json)
}

pub fn text_config(json: &Object) -> Option<&Object> {
    multimodal_level(json).get("text_config")?.as_object()
}

pub fn text_config_mut(json: &mut Object) -> Option<&mut Object> {
    let has_thinker = json.get(THINKER).is_some_and(Value::is_object);
    let level = if has_thinker { json.get_mut(THINKER)?.as_object_mut()? } else { json };
    level.get_mut("text_config")?.as_object_mut()
}

/// The file's keys, under those of each level down to the language model's.
pub fn flattened(json: &Object) -> Object {
    let mut all = json.clone();
    let inner = [json.get(THINKER).and_then(Value::as_object), text_config(json)];
    all.extend(inner.into_iter().flatten().flat_map(Object::clone));
    all
}

/// An integer, also where it is written as a float (`4096.0`).
pub fn as_integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| whole_number(value.as_f64()?))
}

/// True or false, also where it is written as 1 or 0.
pub fn as_flag(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_u64().filter(|bit| *bit <= 1).map(|bit| bit == 1))
}

/// The integer that a float is, within the range where floats hold every integer.
pub fn whole_number(x: f64) -> Option<i64> {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    (x.fract() == 0.0 && x.abs() < EXACT).then_some(x as i64)
}

static STRING_OR_NON_FINITE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("a valid pattern"));
static QUOTED_NON_FINITE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""\\u0000(-?Infinity|NaN)""#).expect("a valid pattern"));

/// JSON as Python writes it, with a byte-order mark allowed. `Infinity` and `NaN`, which
/// serde_json cannot hold, become strings that start with NUL.
pub fn parse_json(bytes: &[u8]) -> Result<Value> {
    let text =
        str::from_utf8(bytes).map_err(|_| Error::new("not UTF-8 text").hint("save the file as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}');
    let quote = |found: &Captures| match found.get(1) {
        Some(word) => format!("\"\\u0000{}\"", word.as_str()),
        None => found[0].to_owned(),
    };
    serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&STRING_OR_NON_FINITE.replace_all(text, quote)))
        .context("not valid JSON")
}

fn settings(json: &Object, defaults: &Object) -> Object {
    let mut all = defaults.clone();
    all.extend(flattened(json));
    // The outer model owns the output layer.
    let tied = multimodal_level(json).get("tie_word_embeddings").and_then(as_flag);
    if let Some(tied) = tied.filter(|_| text_config(json).is_some()) {
        all.insert("tie_word_embeddings".into(), tied.into());
    }
    let by_layer =
        all.get(PER_LAYER).and_then(|stated| per_layer_lists(stated, all.get("num_hidden_layers")));
    all.extend(by_layer.map(|lists| (PER_LAYER.to_owned(), lists.into())));
    let rope = rope_parameters(&all);
    all.insert("rope_parameters".into(), rope.into());
    all
}

/// The RoPE settings in the form of transformers 5, whichever version wrote them.
fn rope_parameters(all: &Object) -> Object {
    let stated = |key: &str| all.get(key)?.as_object().filter(|object| !object.is_empty());
    let given = stated("rope_scaling").or_else(|| stated("rope_parameters"));
    let mut rope = given.cloned().unwrap_or_default();
    rope.retain(|_, value| !value.is_null());
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = all.get(key).filter(|value| !value.is_null()) {
            rope.entry(key).or_insert_with(|| value.clone());
        }
    }
    let kind = rope.remove("type").unwrap_or_else(|| "default".into());
    rope.entry("rope_type").or_insert(kind);
    rope
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &str) -> Config {
        Config::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn python_json_is_read_and_survives_an_edit() {
        let read = config("\u{feff}{\"limit\": [0, Infinity], \"name\": \"NaN\", \"size\": 8.0}\r\n");
        assert_eq!(read.size("size").unwrap(), Some(8));
        let written = String::from_utf8(read.set("size", 9).bytes().to_vec()).unwrap();
        assert!(written.contains(" Infinity\n") && written.contains("\"NaN\""), "{written}");
    }

    #[test]
    fn both_spellings_of_rope_agree() {
        let old = config(r#"{"rope_theta": 5e5, "rope_scaling": {"type": "yarn", "factor": 4}}"#);
        let new = config(r#"{"rope_parameters": {"rope_theta": 5e5, "rope_type": "yarn", "factor": 4}}"#);
        assert_eq!(old.get("rope_parameters"), new.get("rope_parameters"));
    }

    #[test]
    fn an_empty_rope_scaling_hides_nothing() {
        let read = config(r#"{"rope_scaling": {}, "rope_parameters": {"rope_theta": 5}}"#);
        assert_eq!(read.size("rope_parameters.rope_theta").unwrap(), Some(5));
    }

    #[test]
    fn the_text_model_comes_first_except_for_tying() {
        let read = config(
            r#"{"hidden_size": 1, "tie_word_embeddings": false,
                "text_config": {"hidden_size": 2, "tie_word_embeddings": true}}"#,
        );
        assert_eq!(read.size("hidden_size").unwrap(), Some(2));
        assert_eq!(read.flag("tie_word_embeddings").unwrap(), Some(false));
    }
}
