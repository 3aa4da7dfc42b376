//! The optimizer's state in a Megatron `torch_dist` checkpoint.
//!
//! An optimizer keeps several **states** for each parameter: the **master weight** in f32, and Adam's two
//! **moments**. A [`Listing`] is what the checkpoint's index says of them, and [`Summary`] what `inspect`
//! shows. [`States`] has each as tensors shaped like the model's, whichever format saved them.
//!
//! The default format saves nameless [`buckets`]. What puts a name to them is the [`proof`]: a master weight,
//! rounded, is the saved weight. [`resume`] writes the states as a checkpoint that resumes at any sizes.

mod buckets;
mod groups;
mod listing;
mod proof;
mod resume;
mod run;
mod states;

pub use self::listing::{Listing, Summary};
pub use self::resume::plan_resumable;
pub use self::states::{States, take_master_weights};
