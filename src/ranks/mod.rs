//! What each rank of a run holds, and the way back to whole tensors.
//!
//! A [`Spread`] is a layout at some parallel sizes, and a [`RankView`] is one position in it: tensors under
//! their in-memory names, each made of boxes of the stored tensors. [`Joiner`] is the inverse. Megatron's
//! per-rank files ([`legacy`]) and Paddle's shards ([`paddle`]) are both written and read through these.
//!
//! [`RankView`]: view::RankView
//! [`Joiner`]: join::Joiner

mod join;
pub mod legacy;
pub mod paddle;
mod view;

pub use self::join::Joiner;
pub use self::view::{EMBEDDING, OUTPUT_LAYER, Spread, load_share};
