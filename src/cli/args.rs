//! `zoo args`.

use super::{Output, Status};
use crate::error::{Result, bail};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args, _output: &Output) -> Result<Status> {
    bail!("this command is not built yet")
}
