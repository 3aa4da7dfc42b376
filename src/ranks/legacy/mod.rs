//! Between Megatron's per-rank files and the global tensors that `torch_dist` would hold.

mod held;
mod read;
mod rejoin;
mod write;

pub use self::read::join;
pub use self::rejoin::rejoin;
pub use self::write::{plan, virtual_stages};
