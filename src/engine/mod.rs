//! Runs a plan and commits its output. It knows no model and no format.
//!
//! A [`Plan`] is cut into *pieces* that depend on nothing but the plan. A run writes the pieces of
//! its [`Part`] into a *work folder* beside the destination, a tile at a time, and notes the
//! finished ones in a *journal*. The run that finds every piece finished adds the headers and
//! CRCs and renames the result into place.

mod clone;
mod destination;
mod disk;
mod finish;
mod guarded;
mod identity;
mod journal;
mod mapped;
mod output;
mod packed;
mod part;
mod pieces;
mod plan;
mod read_back;
mod replace;
mod run;
mod sink;
mod spill;
#[cfg(test)]
mod tests;
mod tiles;
mod visit;
mod work;
mod workers;
mod writer;

pub use self::destination::{Destination, check_local};
pub use self::disk::{sync_folder, unique_name, write_whole};
pub use self::packed::Packed;
pub use self::part::Part;
pub use self::plan::{Plan, PlannedFile, Span};
pub use self::replace::{Belonging, Entry, Replaceable, Replacement, list, shown};
pub use self::run::{Outcome, RunOptions, check_room, run};
pub use self::spill::{Spill, scratch_folder};
pub use self::visit::{Tiling, visit_each, visit_ranges};
pub use self::work::is_work_folder;
