//! Ctrl-C and SIGTERM.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use super::Output;
use crate::context::Context;
use crate::error::{Error, Result};

/// Launchers send one signal to a process and again to its group. That is not a second one.
const ECHO: Duration = Duration::from_secs(1);

static IS_WRITING: AtomicBool = AtomicBool::new(false);

/// From now on a signal ends the process with a message. After [`writing_starts`] it cancels `context`
/// instead, so that the work is saved, and only a second one ends the process.
pub fn listen(context: &Context) -> Result<()> {
    // Caught, a limit on file sizes makes a write fail as a full disk does.
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ])?;
    let context = context.clone();
    std::thread::Builder::new().spawn(move || {
        let mut first = None;
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            if !IS_WRITING.load(Relaxed) {
                let error = Error::new("interrupted").hint("run the same command again to continue");
                std::process::exit(Output::default().error(&error) as i32);
            }
            context.cancel();
            if first.get_or_insert_with(Instant::now).elapsed() > ECHO {
                let _ = emulate_default_handler(signal);
            }
        }
    })?;
    Ok(())
}

pub fn writing_starts() {
    IS_WRITING.store(true, Relaxed);
}
