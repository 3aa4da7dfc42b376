//! The mapping language: a family's tensors in each layout, stated once for both directions.
//!
//! A [`Library`] holds mapping files and finds the [`Family`] of a config. A family, a config and a
//! [`Setting`] expand to a [`Layout`]: plain [`Rule`]s with real names and sizes. A layout checks
//! tensors and rearranges them lazily. Nothing here does I/O.

mod algebra;
mod apply;
mod bind;
mod check;
mod constants;
mod detect;
mod eval;
mod expand;
mod family;
mod keys;
mod layout;
mod library;
mod parallel;
mod parse;
mod setting;
mod span;
mod stored;
mod syntax;
#[cfg(test)]
mod tests;
mod value;

pub use self::apply::FormChoice;
pub use self::detect::Evidence;
pub use self::family::{Family, Flags};
pub use self::layout::{
    Alias, Form, Kind, LayerKeys, Layout, Mark, Role, Rule, Section, Segment, Side, Slot, is_router_bias,
};
pub use self::library::Library;
pub use self::parallel::Parallelism;
pub use self::parse::MAX_FILE_BYTES;
pub use self::setting::{Setting, Target};
pub use self::stored::Stored;
