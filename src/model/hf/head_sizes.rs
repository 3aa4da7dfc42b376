//! The sizes of grouped attention, which may vary by layer.

use serde::Deserialize;
use serde_json::Value;

use super::{ConfigView, Reader};
use crate::config::{Object, PER_LAYER, Settings};
use crate::error::{Result, bail, ensure};

/// The keys of `per_layer_config` that the pass follows.
const BY_LAYER: [&str; 3] = ["num_attention_heads", "num_key_value_heads", "head_dim"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HeadSizes {
    pub heads: usize,
    /// How many key heads there are.
    pub groups: usize,
    /// Of a query too.
    pub key_size: usize,
    pub value_size: usize,
}

/// How the heads of layers with a window differ from those of the others.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HeadsByKind {
    #[default]
    Alike,
    /// Without `per_layer_config`, the others have `global_head_dim`. Where their keys serve as values,
    /// they also have `num_global_key_value_heads`.
    GlobalKeys,
    /// They have twice the key heads, or `swa_num_key_value_heads`. In both kinds, values have `v_head_dim`.
    TwiceLocal,
    /// They have `num_sliding_attention_heads`, or the heads of `attention_other_setting`.
    MoreLocal,
}

impl Reader<'_> {
    pub(super) fn sizes_of_layer(&self, layer: usize, window: Option<usize>) -> Result<HeadSizes> {
        let sizes = self.config.head_sizes(layer, window.is_some(), self.head_size)?;
        ensure!(
            sizes.key_size == self.config.head_size_of_kind(window.is_some(), self.head_size)?,
            "config.json: per_layer_config gives layers of one kind unlike values of head_dim"
        );
        Ok(sizes)
    }
}

impl ConfigView<'_> {
    /// What `per_layer_config` says of a layer.
    fn own_settings(&self, layer: usize) -> Result<Object> {
        let lists = self.settings.read(PER_LAYER, "an object for each of some layers", Value::as_object)?;
        let mut own = Object::new();
        for (key, list) in lists.into_iter().flatten() {
            if !BY_LAYER.contains(&key.as_str()) || !list.is_array() {
                return self.settings.refuse(&format!("{PER_LAYER}.{key}"));
            }
            own.extend(list.get(layer).map(|value| (key.clone(), value.clone())));
        }
        Ok(own)
    }

    /// That of the first layer with a window, or of the first without. RoPE is made for this size.
    pub(super) fn head_size_of_kind(&self, sliding: bool, usual: usize) -> Result<usize> {
        if self.conventions.heads_by_kind == HeadsByKind::Alike && self.settings.get(PER_LAYER).is_none() {
            return Ok(usual);
        }
        for layer in 0..self.settings.required_size("num_hidden_layers")? {
            if self.window(layer)?.is_some() == sliding {
                return Ok(self.head_sizes(layer, sliding, usual)?.key_size);
            }
        }
        Ok(usual)
    }

    /// `usual` is the size of a head where nothing says otherwise.
    fn head_sizes(&self, layer: usize, sliding: bool, usual: usize) -> Result<HeadSizes> {
        let (settings, kind, own) =
            (&self.settings, self.conventions.heads_by_kind, self.own_settings(layer)?);
        let own = Settings::new("config.json: per_layer_config", [&own]);
        let size = |key| own.size(key)?.map_or_else(|| settings.size(key), |size| Ok(Some(size)));
        let local = "num_sliding_attention_heads|attention_other_setting.num_attention_heads";
        let of_kind = if kind == HeadsByKind::MoreLocal && sliding { settings.size(local)? } else { None };
        let Some(heads) = own.size("num_attention_heads")?.or(of_kind).or(size("num_attention_heads")?)
        else {
            bail!("config.json: num_attention_heads is missing")
        };
        let mut groups = size("num_key_value_heads")?.unwrap_or(heads);
        let mut key_size = own.size("head_dim")?.unwrap_or(usual);
        if kind == HeadsByKind::GlobalKeys && !sliding && settings.get(PER_LAYER).is_none() {
            key_size = settings.size("global_head_dim")?.unwrap_or(512);
            if settings.is_set("attention_k_eq_v")? {
                groups = settings.size("num_global_key_value_heads")?.unwrap_or(groups);
            }
        }
        let mut value_size = key_size;
        if kind == HeadsByKind::TwiceLocal {
            if sliding {
                groups = settings.size("swa_num_key_value_heads")?.unwrap_or(2 * groups);
            }
            value_size = settings.required_size("v_head_dim")?;
        }
        ensure!(heads.is_multiple_of(groups), "config.json: {heads} heads cannot share {groups} key heads");
        Ok(HeadSizes { heads, groups, key_size, value_size })
    }
}
