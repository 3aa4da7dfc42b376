//! Between Megatron's per-rank files and the global tensors that `torch_dist` would hold.

mod join;
mod names;
mod rejoin;
mod shares;
mod split;

pub use self::join::join;
pub use self::rejoin::rejoin;
pub use self::split::plan;
