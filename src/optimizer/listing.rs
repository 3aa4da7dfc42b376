//! What a checkpoint's index says of the optimizer: its format, and its keys. No model is needed.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Serialize;

use crate::error::{AddContext, Result};
use crate::format::dcp::{Index, Metadata};
use crate::format::pickle::Item;
use crate::format::torch_dist;
use crate::format::torch_save::Loaded;

/// The distributed optimizer's two current formats, by Megatron's names.
pub const DP_RESHARDABLE: &str = "dp_reshardable";
pub const FULLY_RESHARDABLE: &str = "fully_reshardable";
/// Without the distributed optimizer there is one format, for which Megatron has no name.
pub const NOT_DISTRIBUTED: &str = "not_distributed";
const MODEL_SPACE: &str = "fully_sharded_model_space";
const UNKNOWN: &str = "unknown";

/// The entry of the saved dict that describes the checkpoint, and its entry that names the format.
pub const CONTENT: &str = "content_metadata";
pub const FORMAT: &str = "distrib_optim_sharding_type";
/// Names the format among the optimizer's own settings.
pub const OWN_FORMAT: &str = "param_state_sharding_type";

/// What a key of the optimizer stands for. `chain` numbers the optimizers of a run that has several.
#[derive(Clone, Copy)]
pub enum Key<'a> {
    /// `optimizer.state.exp_avg.output_layer.weight`
    Named {
        state: &'a str,
        parameter: &'a str,
    },
    /// `optimizer.distributed.dp_group_idx_1.gbuf_idx_0.dtype_….bucket_idx_0.exp_avg`
    Bucket {
        chain: usize,
        rank: usize,
        bucket: &'a str,
        state: &'a str,
    },
    /// `optimizer.distributed.dp_group_idx_1.grad_scaler/shard_0_1`
    Object {
        chain: usize,
        rank: usize,
        name: &'a str,
    },
    Unknown,
}

impl<'a> Key<'a> {
    /// None if the key is not the optimizer's.
    pub fn parse(key: &'a str) -> Option<Self> {
        let (chain, own) = match key.strip_prefix("chained_").and_then(|rest| rest.split_once('.')) {
            Some((chain, own)) => (chain.parse().ok()?, own),
            None => (0, key),
        };
        let known = own.strip_prefix("optimizer.").and_then(|rest| Self::known(chain, key, rest));
        known.or((key.starts_with("optimizer.") || key.contains(".optimizer.")).then_some(Self::Unknown))
    }

    fn known(chain: usize, key: &'a str, rest: &'a str) -> Option<Self> {
        if let Some(rest) = rest.strip_prefix("state.") {
            let (state, parameter) = rest.split_once('.')?;
            return Some(Self::Named { state, parameter });
        }
        let (rank, rest) = rest.strip_prefix("distributed.dp_group_idx_")?.split_once('.')?;
        let rank = rank.parse::<u16>().ok()?.into();
        if let Some((name, _)) = rest.split_once('/') {
            return Some(Self::Object { chain, rank, name });
        }
        let (bucket, state) = key.rsplit_once('.')?;
        rest.starts_with("gbuf_idx_").then_some(Self::Bucket { chain, rank, bucket, state })
    }
}

/// A checkpoint that holds optimizer state.
pub struct Listing<'a> {
    pub(super) index: Index<'a>,
    pub(super) keys: Vec<(&'a str, Key<'a>)>,
    /// The dict with the `args`, the iteration and the scheduler.
    pub(super) common: Option<Loaded>,
    pub(super) format: String,
}

/// The optimizer as `inspect` describes it.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub format: String,
    /// Such as `param` and `exp_avg`.
    pub states: BTreeSet<String>,
    /// The parallel sizes that a run may change when it resumes.
    pub may_change: &'static [&'static str],
    /// Whether zoo can lift that limit.
    #[serde(skip)]
    pub is_worth_resharding: bool,
}

impl<'a> Listing<'a> {
    /// None if the checkpoint in `dir`, whose `metadata` this is, has no optimizer state.
    pub fn read(dir: &Path, metadata: &'a Metadata) -> Result<Option<Self>> {
        let mut index = metadata.index()?;
        let keys: Vec<_> = index.keys().into_iter().filter_map(|key| Some((key, Key::parse(key)?))).collect();
        if keys.is_empty() {
            return Ok(None);
        }
        let common = torch_dist::open_common(dir, &mut index).context(dir.display())?;
        let stated = common.as_ref().and_then(|common| stated_format(torch_dist::common_dict(common)));
        let has = |test: fn(&Key) -> bool| keys.iter().any(|(_, key)| test(key));
        let format = match stated {
            Some(stated) => stated,
            None if has(|key| matches!(key, Key::Bucket { .. })) => DP_RESHARDABLE,
            None if has(|key| matches!(key, Key::Named { state: "param", .. })) => FULLY_RESHARDABLE,
            None if has(|key| matches!(key, Key::Named { .. })) => NOT_DISTRIBUTED,
            None => UNKNOWN,
        };
        let format = format.to_owned();
        Ok(Some(Self { index, keys, common, format }))
    }

    /// Of the checkpoint in `dir`, if it has optimizer state.
    pub fn summary(dir: &Path) -> Result<Option<Summary>> {
        let metadata = Metadata::read(dir)?;
        let Some(Listing { keys, format, .. }) = Listing::read(dir, &metadata)? else { return Ok(None) };
        let states = keys.iter().filter_map(|(_, key)| match *key {
            Key::Named { state, .. } | Key::Bucket { state, .. } => Some(state.to_owned()),
            _ => None,
        });
        let may_change: &[&str] = match format.as_str() {
            FULLY_RESHARDABLE | NOT_DISTRIBUTED | MODEL_SPACE => &["TP", "PP", "EP", "ETP", "DP"],
            DP_RESHARDABLE | "dp_zero_gather_scatter" | "fully_sharded_bucket_space" => &["DP"],
            _ => &[],
        };
        let is_worth_resharding = format == DP_RESHARDABLE;
        Ok(Some(Summary { states: states.collect(), may_change, is_worth_resharding, format }))
    }
}

/// Older checkpoints name the format only among the settings of the optimizer, or of the first of several.
fn stated_format(common: Item<'_>) -> Option<&str> {
    let by_content = || common.get(CONTENT)?.get(FORMAT);
    let by_optimizer = || {
        let optimizer = common.get("optimizer")?;
        optimizer.get(OWN_FORMAT).or_else(|| optimizer.entries()?.next()?.1.get(OWN_FORMAT))
    };
    by_content().or_else(by_optimizer)?.name()
}
