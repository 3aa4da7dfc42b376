//! A progress bar in bytes, with the rate and the time left.

use std::io::{IsTerminal, stderr};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::cli::Output;
use crate::format::hub::{self, Event};

const TEMPLATE: &str =
    "{prefix} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
/// How often a log gets a line in place of the bar.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Shows from the first update, and is gone once dropped.
pub struct Bar {
    output: Output,
    label: String,
    shown: Mutex<Option<(ProgressBar, Instant)>>,
}

impl Bar {
    pub fn new(output: &Output, label: &str) -> Self {
        Self { output: Output { ..*output }, label: label.into(), shown: Mutex::default() }
    }

    pub fn update(&self, done: u64, total: u64) {
        if self.output.quiet {
            return;
        }
        let mut shown = self.shown.lock().unwrap_or_else(PoisonError::into_inner);
        let (bar, logged) = shown.get_or_insert_with(|| {
            let style =
                ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = ProgressBar::new(total).with_style(style).with_prefix(self.label.clone());
            let bar = bar.with_finish(ProgressFinish::AndClear).with_position(done);
            // What an earlier run did is no part of the rate.
            bar.reset_eta();
            (bar, Instant::now())
        });
        bar.set_length(total);
        bar.set_position(done.max(bar.position()));
        if logged.elapsed() >= LOG_INTERVAL && !stderr().is_terminal() {
            *logged = Instant::now();
            let [done, total, rate] = [done, total, bar.per_sec() as u64].map(DecimalBytes);
            self.output.note(format!(
                "{}: {done} of {total}, {rate}/s, {} left",
                self.label,
                HumanDuration(bar.eta())
            ));
        }
    }
}

/// Shows the Hub's downloads and retries from now on.
pub fn show_downloads(output: &Output) {
    let bar = Bar::new(output, "downloading");
    hub::listen(move |event| match event {
        Event::Downloaded { done, total } => bar.update(done, total),
        Event::DownloadEnded => *bar.shown.lock().unwrap_or_else(PoisonError::into_inner) = None,
        Event::Note(note) => bar.output.note(note),
    });
}
