//! Between Megatron's per-rank files and the global tensors that `torch_dist` would hold.
//!
//! [`plan`] and [`join()`] go by the mapping. [`rejoin()`] goes by Megatron's rules alone, as a check on
//! them.

mod held;
mod read;
mod rejoin;
mod write;

pub use self::read::join;
pub use self::rejoin::{rejoin, rejoin_tower};
pub use self::write::{plan, virtual_stages};
