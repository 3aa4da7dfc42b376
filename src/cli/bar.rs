//! Progress bars in bytes, with the rate and the time left.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

use super::output::{Output, bytes};
use crate::context::{Context, Event};

/// How often a log gets a line in place of the bar.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
/// Before this, a rate is noise.
const WARM_UP: Duration = Duration::from_millis(500);

/// The bars that are on the terminal, which must not draw over each other or over a message.
static SHOWN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Takes the bars off the terminal while something else is written to it.
pub fn aside<T>(write: impl FnOnce() -> T) -> T {
    SHOWN.suspend(write)
}

/// Shows from the first update, and is gone once dropped.
pub struct Bar {
    output: Output,
    label: &'static str,
    running: Mutex<Option<Running>>,
}

struct Running {
    bar: ProgressBar,
    last_logged: Instant,
}

impl Bar {
    pub fn new(output: &Output, label: &'static str) -> Self {
        Self { output: *output, label, running: Mutex::default() }
    }

    pub fn update(&self, done: u64, total: u64) {
        if self.output.quiet {
            return;
        }
        let mut running = self.running();
        let Running { bar, last_logged } = running.get_or_insert_with(|| self.start(done, total));
        if bar.length() != Some(total) {
            bar.set_length(total);
        }
        bar.set_position(done.max(bar.position()));
        if SHOWN.is_hidden() && last_logged.elapsed() >= LOG_INTERVAL {
            *last_logged = Instant::now();
            let pace = pace(bar.per_sec(), bar.eta());
            self.output.note(format_args!("{}: {} of {}{pace}", self.label, bytes(done), bytes(total)));
        }
    }

    /// Takes the bar away. The next update starts another.
    pub fn clear(&self) {
        *self.running() = None;
    }

    fn running(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&self, done: u64, total: u64) -> Running {
        let write_pace = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
            if state.elapsed() >= WARM_UP {
                let _ = out.write_str(&pace(state.per_sec(), state.eta()));
            }
        };
        // The figures have a fixed width, so that the bar keeps its own.
        let template = "{prefix} {wide_bar} {decimal_bytes:>9} of {decimal_total_bytes}{pace:<23}";
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = SHOWN
            .add(ProgressBar::new(total))
            .with_style(style.with_key("pace", write_pace))
            .with_prefix(self.label)
            .with_finish(ProgressFinish::AndClear)
            .with_position(done);
        // What an earlier run did is no part of the rate.
        bar.reset_eta();
        Running { bar, last_logged: Instant::now() }
    }
}

fn pace(bytes_per_second: f64, left: Duration) -> String {
    format!(", {}/s, {:#} left", bytes(bytes_per_second as u64), HumanDuration(left))
}

/// A context whose events are shown.
pub fn showing(output: &Output) -> Context {
    let bar = Bar::new(output, "downloading");
    Context::default().on_command_line().on_event(move |event| match event {
        Event::Progress { done, total, .. } => bar.update(done, total),
        Event::Ended(_) => bar.clear(),
        Event::Note(note) => bar.output.note(note),
        Event::Warning(warning) => bar.output.warning(warning),
    })
}
