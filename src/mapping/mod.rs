//! The mapping language: a family's tensors in each layout, stated once for both directions.
//!
//! A [`Library`] holds mapping files and finds the [`Family`] of a config. A family, a config and a
//! [`Setting`] expand to a [`Layout`]: plain [`Rule`]s with real names and sizes. A layout checks
//! tensors and rearranges them lazily. Its sharded side is [`Stored`] tensors in a checkpoint, and
//! [`Parameter`]s in a trainer's memory. Nothing here does I/O.

mod algebra;
mod apply;
mod bind;
mod check;
mod constants;
mod definitions;
mod detect;
mod eval;
mod evidence;
mod expand;
mod family;
mod head;
mod initial;
mod keys;
mod layout;
mod library;
mod memory;
mod moves;
mod parallel;
mod parameter;
mod parse;
mod primes;
mod setting;
mod single_file;
mod span;
mod spare;
mod stored;
mod surgery;
mod syntax;
mod terms;
#[cfg(test)]
mod tests;
mod value;

pub use self::apply::FormChoice;
pub use self::evidence::Evidence;
pub use self::family::{Family, Flags};
pub use self::head::Class;
pub use self::layout::{Alias, Form, Kind, Layout, Rule, Slot, is_router_bias};
pub use self::library::Library;
pub use self::memory::{MemoryName, unnumbered};
pub use self::moves::{Move, Moves};
pub use self::parallel::{Depth, Parallelism, Placement, Position};
pub use self::parameter::{Parameter, Piece, Share};
pub use self::parse::MAX_FILE_BYTES;
pub use self::primes::primes;
pub use self::setting::Setting;
pub use self::single_file::Inferred;
pub use self::stored::Stored;
pub use self::terms::{Framework, Head, LayerKeys, Mark, Role, Section, Segment, Side};
