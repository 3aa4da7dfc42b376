//! Fields of Megatron-Bridge's own config classes, restated as the flags with which a mapping says the same.
//!
//! Some list a value for each layer, on into the MTP layers. The flags have one for each kind of layer.

use serde_json::{Value, json};

use crate::config::Object;

const SLIDING: &str = "sliding_attention";

pub fn translate(args: &mut Object) {
    for mark in args.get_mut("no_rope_freq").and_then(Value::as_array_mut).into_iter().flatten() {
        *mark = mark.as_bool().map_or_else(|| mark.clone(), |on| u8::from(on).into());
    }
    if args.contains_key("sliding_attention_setting") {
        translate_lists(args);
    }
}

/// What cannot be restated stays as it is, and so is reported as unknown.
fn translate_lists(args: &mut Object) -> Option<()> {
    let count = |field: &str| args.get(field)?.as_u64().map(|count| count as usize);
    let (layers, mtp) = (count("num_layers")?, count("mtp_num_layers").unwrap_or(0));
    let kinds = args.get("layer_types").and_then(Value::as_array).into_iter().flatten();
    let mut sliding: Vec<bool> = kinds.map(|kind| kind == SLIDING).collect();
    sliding.resize(layers.checked_add(mtp).filter(|all| *all <= super::table::MAX_LAYERS)?, false);
    translate_windows(args, &sliding, layers);
    translate_rope(args, &sliding[..layers]);
    for field in ["swiglu_limits", "swiglu_limits_shared"] {
        let listed = args.shift_remove(field).unwrap_or_default();
        let limits: Vec<f64> = (0..layers).map(|layer| listed[layer].as_f64().unwrap_or(0.0)).collect();
        let has_any = limits.iter().any(|limit| *limit != 0.0);
        args.insert(format!("zoo_{field}"), if has_any { limits.into() } else { Value::Null });
    }
    Some(())
}

fn translate_windows(args: &mut Object, sliding: &[bool], layers: usize) -> Option<()> {
    let setting = args.get("sliding_attention_setting")?.clone();
    let is_used = sliding.contains(&true);
    if is_used
        && ["num_query_groups", "kv_channels"].iter().any(|field| setting.get(field) != args.get(*field))
    {
        return None;
    }
    args.shift_remove("sliding_attention_setting");
    let window = setting["window_size"][0].as_u64().map_or(0, |earlier| earlier.saturating_add(1));
    let (decoder, mtp) = sliding.split_at(layers);
    let heads =
        setting.get("num_attention_heads").filter(|heads| Some(*heads) != args.get("num_attention_heads"));
    args.insert("zoo_window_heads".into(), heads.filter(|_| is_used).cloned().into());
    if decoder.contains(&true) {
        args.insert("window_size".into(), setting["window_size"].clone());
        args.insert("window_attn_skip_freq".into(), decoder.iter().map(|on| u8::from(*on)).collect());
    }
    let windows = mtp.iter().map(|on| u64::from(*on) * window).collect();
    args.insert("zoo_dense_mtp_windows".into(), if mtp.is_empty() { Value::Null } else { windows });
    Some(())
}

fn translate_rope(args: &mut Object, sliding: &[bool]) -> Option<()> {
    // The values of the layers without a window and of those with one, if all layers of a kind agree.
    let by_kind = |list: &str, single: &str| {
        let Some(Value::Array(items)) = args.get(list) else {
            return Some([args.get(single).and_then(Value::as_f64).unwrap_or(1.0); 2]);
        };
        let mut found = [None, None];
        for (item, &kind) in items.iter().zip(sliding) {
            let value = item.as_f64()?;
            (*found[usize::from(kind)].get_or_insert(value) == value).then_some(())?;
        }
        Some([found[0].or(found[1])?, found[1].or(found[0])?])
    };
    let bases = by_kind("rotary_base_per_layer", "rotary_base")?;
    let shares = by_kind("rotary_percents", "rotary_percent")?;
    let differ = bases[0] != bases[1] || shares[0] != shares[1];
    args.shift_remove("rotary_base_per_layer");
    args.shift_remove("rotary_percents");
    args.insert("rotary_base".into(), bases[0].into());
    args.insert("rotary_percent".into(), shares[0].into());
    args.insert("zoo_rope_local_base_freq".into(), json!(differ.then_some(bases[1])));
    args.insert("zoo_rope_local_percent".into(), json!(differ.then_some(shares[1])));
    Some(())
}
