//! PyTorch's distributed checkpoints: a `.metadata` pickle that lists the chunks of each tensor,
//! and `.distcp` files that hold each chunk as a `torch.save` archive.

mod chunk;
mod index;
mod model;
mod write;

pub use self::index::{Index, Metadata, mentions};
pub use self::model::read_model;
pub use self::write::{Chunked, plan_files};

pub const METADATA: &str = ".metadata";
