//! Ctrl-C and SIGTERM.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::error::{Result, ensure};

/// Launchers send one signal to a process and again to its group. That is not a second one.
const ECHO: Duration = Duration::from_secs(1);

static STOP: AtomicBool = AtomicBool::new(false);
static EXIT: Mutex<Option<fn() -> !>> = Mutex::new(None);
static LISTENING: LazyLock<Result<()>> = LazyLock::new(|| {
    // Caught, a limit on file sizes makes a write fail as a full disk does.
    let signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ])?;
    std::thread::Builder::new().spawn(|| listen(signals))?;
    Ok(())
});

fn listen(mut signals: Signals) {
    let mut first = None;
    for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
        if let Some(exit) = *EXIT.lock().unwrap_or_else(PoisonError::into_inner) {
            exit();
        }
        STOP.store(true, Relaxed);
        if first.get_or_insert_with(Instant::now).elapsed() > ECHO {
            let _ = emulate_default_handler(signal);
        }
    }
}

fn react(exit: Option<fn() -> !>) -> Result<()> {
    *EXIT.lock().unwrap_or_else(PoisonError::into_inner) = exit;
    LISTENING.clone()
}

/// For as long as there is no work to save, a signal calls `exit`.
pub fn exit_on_signals(exit: fn() -> !) -> Result<()> {
    react(Some(exit))
}

/// From now on a signal makes [`check_stop`] fail, and a second one ends the process.
pub fn stop_on_signals() -> Result<()> {
    react(None)
}

/// Fails once a signal has asked the process to stop.
pub fn check_stop() -> Result<()> {
    ensure!(!STOP.load(Relaxed), "interrupted");
    Ok(())
}
