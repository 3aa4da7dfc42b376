//! Shows a context's events: notes, warnings, and a bar for the task at hand with its rate and time left.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

use super::output::{Output, bytes};
use super::signals;
use crate::context::{Context, Event, Task};

/// How often a log gets a line in place of the bar.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
/// Before this, a rate is noise.
const WARM_UP: Duration = Duration::from_millis(500);

/// The bars that are on the terminal, which must not draw over each other or over a message.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Takes the bars off the terminal while something else is written to it.
pub fn aside<T>(write: impl FnOnce() -> T) -> T {
    BARS.suspend(write)
}

/// A task that is shown. Its bar is gone once this is dropped.
struct Shown {
    task: Task,
    bar: ProgressBar,
    last_logged: Instant,
}

impl Shown {
    fn new(task: Task, done: u64, total: u64) -> Self {
        let write_pace = move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
            if state.elapsed() >= WARM_UP {
                let _ = out.write_str(&pace(task, state.per_sec(), state.eta()));
            }
        };
        // The figures have a fixed width, so that the bar keeps its own.
        let template = match task {
            Task::Calibrating => "{prefix} {wide_bar} {pos:>3} of {len} layers{pace:<23}",
            _ => "{prefix} {wide_bar} {decimal_bytes:>9} of {decimal_total_bytes}{pace:<23}",
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = BARS
            .add(ProgressBar::new(total))
            .with_style(style.with_key("pace", write_pace))
            .with_prefix(format!("{task:?}").to_lowercase())
            .with_finish(ProgressFinish::AndClear)
            .with_position(done);
        // What an earlier run did is no part of the rate.
        bar.reset_eta();
        Self { task, bar, last_logged: Instant::now() }
    }

    fn update(&mut self, done: u64, total: u64, output: &Output) {
        let Self { task, bar, last_logged } = self;
        if bar.length() != Some(total) {
            bar.set_length(total);
        }
        bar.set_position(done.max(bar.position()));
        if BARS.is_hidden() && last_logged.elapsed() >= LOG_INTERVAL {
            *last_logged = Instant::now();
            let share = match task {
                Task::Calibrating => format!("{done} of {total} layers"),
                _ => format!("{} of {}", bytes(done), bytes(total)),
            };
            output.note(format_args!("{}: {share}{}", bar.prefix(), pace(*task, bar.per_sec(), bar.eta())));
        }
    }
}

fn pace(task: Task, per_second: f64, left: Duration) -> String {
    let left = HumanDuration(left);
    match task {
        Task::Calibrating => format!(", {left:#} left"),
        _ => format!(", {}/s, {left:#} left", bytes(per_second as u64)),
    }
}

/// A context whose events are shown.
pub fn showing(output: &Output) -> Context {
    let (output, shown) = (*output, Mutex::new(None::<Shown>));
    Context::default().take_caller().on_event(move |event| {
        let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
        match event {
            Event::Started(Task::Writing) => signals::writing_starts(),
            Event::Progress { task, done, total } if !output.quiet => {
                shown.take_if(|shown| shown.task != task);
                shown.get_or_insert_with(|| Shown::new(task, done, total)).update(done, total, &output);
            }
            Event::Started(_) | Event::Progress { .. } => {}
            Event::Ended(_) => *shown = None,
            Event::Note(note) => output.note(note),
            Event::Warning(warning) => output.warning(warning),
        }
    })
}
