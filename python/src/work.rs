//! Runs the library's work without the GIL, and turns its errors and warnings into Python's.

use std::panic::resume_unwind;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use zoo::{Context, Event};

/// How long a Ctrl-C may go unnoticed.
const PATIENCE: Duration = Duration::from_millis(50);

/// The threads and the bytes for buffers. Absent ones are as the library chooses.
pub type Resources = (Option<usize>, Option<u64>);

/// As `zoo.Error`.
pub fn raise(error: zoo::Error) -> PyErr {
    let arguments = (error.to_string(), error.way_out(), error.is_damage());
    Python::attach(|py| {
        match py.import("zoo._errors").and_then(|errors| errors.call_method1("Error", arguments)) {
            Ok(exception) => PyErr::from_value(exception),
            Err(failure) => failure,
        }
    })
}

/// Python runs signal handlers only on its own threads, so `work` gets another while this one waits.
/// An exception from a handler cancels the work, and is raised once that has saved what it has.
pub fn run<T: Send>(
    py: Python<'_>,
    (threads, max_memory): Resources,
    work: impl FnOnce(&Context) -> zoo::Result<T> + Send,
) -> PyResult<T> {
    let warnings = Arc::new(Mutex::new(Vec::new()));
    let heard = warnings.clone();
    let mut context = Context::default().threads(threads.unwrap_or(0)).on_event(move |event| {
        if let Event::Warning(warning) = event {
            heard.lock().unwrap_or_else(PoisonError::into_inner).push(warning.to_owned());
        }
    });
    if let Some(bytes) = max_memory {
        context = context.max_memory(bytes);
    }
    let tell = || {
        let new = std::mem::take(&mut *warnings.lock().unwrap_or_else(PoisonError::into_inner));
        match new.is_empty() {
            true => Ok(()),
            false => Python::attach(|py| py.import("zoo._errors")?.call_method1("warn", (new,)).map(drop)),
        }
    };
    let context = &context;
    let result = py.detach(|| {
        std::thread::scope(|scope| {
            let (working, ended) = channel::<()>();
            let worker = std::thread::Builder::new().spawn_scoped(scope, move || {
                let _working = working;
                work(context)
            })?;
            let mut heeded = Ok(());
            while heeded.is_ok() && ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                heeded = Python::attach(|py| py.check_signals()).and_then(|()| tell());
            }
            let heeded = heeded.inspect_err(|_| context.cancel());
            let result = worker.join().unwrap_or_else(|panic| resume_unwind(panic));
            heeded.map(|()| result)
        })
    })?;
    tell()?;
    result.map_err(raise)
}
