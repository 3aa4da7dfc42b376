//! The keys of a config that speak of layers, and what they become when only some layers are kept.

use serde_json::Value;

use crate::config::{Config, Object, PER_LAYER, text_config};
use crate::glob::any_matches;

const DEPTH: &str = "num_hidden_layers";
/// Any other list that is as long as the model is deep has an item for each layer.
const OF_OTHER_THINGS: &str = "architectures *token* mtp* *multipliers *_limit yarn_only_types keys_to_* \
    *vision* *visual* *audio* image_* mm_* quant* rope_parameters rope_scaling *label* auto_map";
/// Lists of layers' numbers, each with the number that it gives the first layer.
const NUMBERED: [(&str, usize); 6] = [
    ("mlp_only_layers", 0),
    ("moe_layers", 0),
    ("moe_layers_enum", 0),
    ("kda_layers", 0),
    ("full_attn_layers", 0),
    ("ple_layer_ids", 1),
];
/// Texts with a letter for each layer.
const LETTERS: [&str; 2] = ["hybrid_override_pattern", "index_topk_pattern"];
/// Counts of the first layers, which are of another kind than the rest.
const FIRST_FEW: [&str; 4] =
    ["first_k_dense_replace", "max_window_layers", "num_hash_layers", "moe_layer_start_index"];
const LAST_FEW: &str = "num_kv_shared_layers";
const LAST_WITH_EXPERTS: &str = "moe_layer_end_index";
/// Engines may go by these, even where a list says otherwise.
const PERIODS: [&str; 4] =
    ["full_attention_interval", "sliding_window_pattern", "no_rope_layer_interval", "index_topk_freq"];

/// The layers to keep, of a model that has `depth`.
pub struct Kept<'a> {
    pub layers: &'a [usize],
    pub depth: usize,
}

impl Kept<'_> {
    /// The new numbers of a layer.
    pub fn numbers_of(&self, layer: usize) -> Vec<usize> {
        match layer.checked_sub(self.depth) {
            // MTP layers are numbered on from the decoder's.
            Some(beyond) => vec![beyond.saturating_add(self.layers.len())],
            None => (0..self.layers.len()).filter(|new| self.layers[*new] == layer).collect(),
        }
    }

    pub fn config(&self, config: &Config) -> Config {
        let level = text_config(config.json()).unwrap_or(config.json());
        let mut changed: Object =
            level.iter().filter_map(|(key, it)| Some((key.clone(), self.follow(key, it)?))).collect();
        // These may be the family's defaults.
        let stated = |key: &str| config.get(key)?.as_u64().map(|number| number as usize);
        let before = |end: usize| self.layers.iter().filter(|layer| **layer < end).count();
        for key in FIRST_FEW {
            let count = stated(key).filter(|count| before(*count) != self.layers.len().min(*count));
            changed.extend(count.map(|count| (key.into(), before(count).into())));
        }
        let last_few =
            stated(LAST_FEW).map(|count| self.layers.len() - before(self.depth.saturating_sub(count)));
        changed.extend(
            last_few.filter(|count| Some(*count) != stated(LAST_FEW)).map(|it| (LAST_FEW.into(), it.into())),
        );
        let last = stated(LAST_WITH_EXPERTS).map(|last| before(last.saturating_add(1)).saturating_sub(1));
        changed.extend(last.map(|last| (LAST_WITH_EXPERTS.into(), last.into())));
        // Some configs have only a list, and refuse a number beside it.
        if level.contains_key(DEPTH)
            || !["layers_block_type", LETTERS[0]].iter().any(|key| level.contains_key(*key))
        {
            changed.insert(DEPTH.into(), self.layers.len().into());
        }
        changed.into_iter().fold(config.clone(), |config, (key, value)| config.set(&key, value))
    }

    /// The new value of a key, if it speaks of layers.
    fn follow(&self, key: &str, value: &Value) -> Option<Value> {
        let first = NUMBERED.iter().find(|(name, _)| *name == key).map(|(_, first)| *first);
        Some(match (value, first) {
            _ if any_matches(OF_OTHER_THINGS, key) => return None,
            (Value::Array(numbers), Some(first)) => {
                self.renumber(numbers.iter().map(|it| Some(it.as_u64()? as usize)), first)?.into()
            }
            (Value::String(numbers), Some(first)) => {
                let numbers =
                    self.renumber(numbers.split_terminator(',').map(|it| it.trim().parse().ok()), first)?;
                numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",").into()
            }
            (Value::Array(items), _) => self.pick(items)?.into(),
            (Value::String(text), _) if LETTERS.contains(&key) => {
                String::from_iter(self.pick(&Vec::from_iter(text.chars()))?).into()
            }
            (Value::Object(by_layer), _) if key == PER_LAYER => {
                let mut kept = Object::new();
                for (number, settings) in by_layer {
                    let numbers = self.numbers_of(number.parse().ok()?).into_iter();
                    kept.extend(numbers.map(|new| (format!("{new:00$}", number.len()), settings.clone())));
                }
                kept.into()
            }
            (Value::Object(inner), _) => {
                let followed =
                    |(key, it): (&String, &Value)| (key.clone(), self.follow(key, it).unwrap_or(it.clone()));
                Value::Object(inner.iter().map(followed).collect())
            }
            _ => return None,
        })
    }

    /// Items beyond the decoder's are those of the MTP layers.
    fn pick<T: Clone>(&self, items: &[T]) -> Option<Vec<T>> {
        let beyond = items.get(self.depth..)?;
        Some(self.layers.iter().map(|layer| &items[*layer]).chain(beyond).cloned().collect())
    }

    fn renumber(&self, numbers: impl Iterator<Item = Option<usize>>, first: usize) -> Option<Vec<usize>> {
        let mut kept = Vec::new();
        for number in numbers {
            kept.extend(self.numbers_of(number?.checked_sub(first)?).into_iter().map(|new| new + first));
        }
        kept.sort_unstable();
        Some(kept)
    }

    /// On the periods that the kept layers no longer follow.
    pub fn warnings(&self, config: &Config) -> impl Iterator<Item = String> {
        PERIODS.into_iter().filter_map(move |key| {
            let stated = text_config(config.json()).unwrap_or(config.json()).get(key)?;
            let period = stated
                .as_u64()
                .map(|it| it as usize)
                .or(stated.as_str().map(str::len))
                .filter(|it| *it > 1)?;
            let is_moved = self.layers.iter().enumerate().any(|(new, old)| new % period != old % period);
            is_moved.then(|| {
                format!(
                    "the layers no longer follow {key}, and an engine that goes by that will misread them"
                )
            })
        })
    }
}
