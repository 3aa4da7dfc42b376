//! `per_layer_config`, in which transformers states the settings that some layers have otherwise.
//!
//! The file has an object for each such layer: `{"05": {"head_dim": 512}}`. The getters see a list for each
//! key, with null for the layers that say nothing: `per_layer_config.head_dim` is `[null, …, 512]`.

use serde_json::Value;

use super::{Object, as_integer};

pub const PER_LAYER: &str = "per_layer_config";
/// Bounds the memory of the lists.
const MAX_ITEMS: usize = 1 << 20;

/// The lists by key. None unless `stated` is null, or has an object under each of some layers' numbers.
pub fn per_layer_lists(stated: &Value, layers: Option<&Value>) -> Option<Object> {
    let mut lists = Object::new();
    if stated.is_null() {
        return Some(lists);
    }
    for (number, settings) in stated.as_object()? {
        let layers = usize::try_from(as_integer(layers?)?).ok()?;
        let layer = number.parse().ok().filter(|layer: &usize| *layer < layers)?;
        for (key, value) in settings.as_object()? {
            if layers.saturating_mul(lists.len() + 1) > MAX_ITEMS {
                return None;
            }
            lists.entry(key).or_insert_with(|| vec![Value::Null; layers].into())[layer] = value.clone();
        }
    }
    Some(lists)
}
