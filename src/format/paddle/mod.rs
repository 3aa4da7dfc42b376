//! Paddle's FlexCheckpoint: a `0.metadata` pickle that lists the shards of each tensor, and for each
//! rank a file that holds at most one shard of each, as pickled NumPy arrays or as safetensors.

mod arrays;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub use self::read::{Flex, read};
pub use self::write::{Sharded, plan};

const CLASSES: &str = "paddle.distributed.flex_checkpoint.dcp.metadata";
